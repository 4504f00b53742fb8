"""How an estimator traces a `model_fn` and runs it: the parts behind `IPUEstimator`."""
