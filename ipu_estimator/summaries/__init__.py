"""Records summaries for TensorBoard, and the history of evaluations for early stopping."""
