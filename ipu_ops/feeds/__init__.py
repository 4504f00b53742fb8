"""Datasets, and the queues that carry data to and from a running program.

A `dataset` is a chain of `plans`, begun by one of the `sources`. A plan opens a stream of `blocks`
of `elements`, through the stages in `streams`, `batching` and `shuffling`, or starts in the middle
by `seeking`. An `infeed` asks `prefetch` for elements, whose thread (`readahead`) gathers and
narrows them (`staging`). `iterators` keeps what was read ahead from an iterator for its next use.
`states`, `fingerprints` and `trails` let a checkpoint find its place again.
"""
