"""`Dataset` and its transformations, which all run on the host.

A `Dataset` wraps a `plans.DatasetPlan`, which `sources` and `stages` build. Reading the plan opens
a generator of `Block`s (consecutive elements, stacked). The modules `streams`, `batching`,
`bucketing` and `shuffling` transform such generators, `threads` runs them ahead, and `seeking`
starts one in the middle of the dataset. `tables` and the `csv_` and `parquet_` modules read files.
"""
