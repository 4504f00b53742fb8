"""Pipelines: a model as stages, each on an IPU, through which micro-batches flow."""
