"""The estimator classes, the specs that a `model_fn` returns, and `train_and_evaluate`."""
