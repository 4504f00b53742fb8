"""Runs one piece of Keras 3 code plainly and in an `IPUStrategy`'s scope, and compares them."""

import jax
import keras
import numpy as np

from ipu_estimator import IPUStrategy

_random = np.random.default_rng(0)
X = _random.normal(size=(22, 3)).astype(np.float32)
Y = _random.integers(0, 2, 22)


def classifier(*middle, optimizer=None, **options):
    model = keras.Sequential([keras.Input((3,)), *middle, keras.layers.Dense(2, "softmax")])
    optimizer = optimizer or keras.optimizers.SGD(0.1)
    model.compile(optimizer, "sparse_categorical_crossentropy", **options)
    return model


def assert_close(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5, strict=True)


def plain_result(program):
    keras.utils.set_random_seed(0)
    return program()


def scoped_result(program):
    with IPUStrategy().scope():
        return plain_result(program)


def assert_as_plain(program):
    """Checks that `program` returns the same in a scope as outside one, and returns that."""
    assert_close(result := scoped_result(program), plain_result(program))
    return result
