"""Batch jobs: a file in, a file out, and nothing lost."""
