"""Triton kernels. Each function has a twin in plain PyTorch, which says what it computes.

They are written in the subset of Triton that 3.1 and the newest release share.
"""
