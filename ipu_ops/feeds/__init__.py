"""The queues that carry data to and from a running program.

An `infeed` asks `prefetch` for elements, whose thread (`readahead`) gathers and narrows them
(`staging`). `iterators` keeps what was read ahead from an iterator for its next use. `states` and
`trails` let a checkpoint find its position again.
"""
