"""`Dataset` and its transformations, which all run on the host.

A `Dataset` wraps a `DatasetPlan` (`plans`), which starts at one of the `sources`. Reading it opens
a generator of blocks (`blocks`), each holding consecutive elements. The functions in `streams`,
`batching` and `shuffling` transform such generators, and `seeking` starts one in the middle.
"""
