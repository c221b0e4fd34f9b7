"""Frozen, documented settings. Nothing here imports torch."""
