"""The queues that carry data to and from a running program.

An `infeed` gets its elements from a `Prefetcher` (`prefetch`, `reader`). Its thread (`readahead`)
converts them to device dtypes (`staging`). `iterators` keeps elements that were read ahead from a
one-shot iterator. `states` and `history` let a checkpoint find its position in the data again.
"""
