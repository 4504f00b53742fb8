"""The queues that carry data to a running program (infeeds) and from it (outfeeds).

An infeed gets its elements from a `Prefetcher`, whose thread reads ahead and casts them to device
dtypes. The modules `states` and `history` let a resumed run find its position in the data again.
"""
