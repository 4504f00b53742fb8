"""Datasets, and the queues that carry data to and from a running program."""
