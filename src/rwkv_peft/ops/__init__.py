"""Operators: each has one torch reference, which is its CPU path, and kernels behind it."""
