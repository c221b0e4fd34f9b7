"""What changes a model for fine-tuning, says what trains, and folds the result back."""
