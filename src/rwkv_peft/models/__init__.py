"""RWKV-4 to RWKV-7 behind one forward pass."""
