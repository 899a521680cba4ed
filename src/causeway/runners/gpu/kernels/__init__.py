"""Triton kernels. Each function has a reference implementation in plain PyTorch.

They are written in the subset of Triton that 3.1 and the newest release share.
"""
