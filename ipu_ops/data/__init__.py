"""`Dataset` and its stages, all on the host.

A `dataset` is a chain of `plans`, which starts at one of the `sources`. A plan opens a stream of
`blocks` of `elements`, and passes it through the stages in `streams`, `batching` and `shuffling`.
`seeking` starts a stream in the middle.
"""
