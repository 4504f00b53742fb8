"""What a run records for TensorBoard and for early stopping."""
