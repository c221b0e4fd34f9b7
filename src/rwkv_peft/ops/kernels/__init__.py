"""Triton kernels. Import these only once a GPU backend has been chosen."""
