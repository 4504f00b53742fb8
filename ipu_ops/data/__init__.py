"""`Dataset` and its transformations, which all run on the host.

A `Dataset` wraps a `plans.DatasetPlan`. Reading the plan opens a generator of `Block`s (consecutive
elements, stacked). The modules `streams`, `batching` and `shuffling` transform such generators, and
`seeking` starts a generator in the middle of the dataset.
"""
