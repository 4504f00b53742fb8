"""Optimizers, gradient accumulation, pipelines and the loop of training steps."""
