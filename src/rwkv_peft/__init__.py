"""Fine-tune RWKV-4, 5, 6 and 7 language models."""
