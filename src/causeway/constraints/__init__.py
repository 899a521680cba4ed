"""Constrained decoding, by llguidance."""
