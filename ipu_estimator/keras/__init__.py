"""Runs Keras 3's `fit`, `evaluate` and `predict` on the replicas of an `IPUStrategy`.

Keras keeps its own epochs, callbacks and step methods. Two parts are ours: the iterator over an
epoch's batches (`private.py`), and the function that runs steps on them (`steps.py`). Importing
`scopes.py`, where it all starts, does not import Keras.
"""
