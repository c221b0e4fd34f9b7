"""Writing a model, an adapter or a state as other programs read it."""
