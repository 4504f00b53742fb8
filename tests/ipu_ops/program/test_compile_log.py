"""Each compilation of a user's program is announced once."""

import logging

import jax.numpy as jnp
import numpy as np
import pytest
from estimator_support import estimator, numbers, summing
from support import configure

import ipu_ops
from ipu_ops.execution import executable


@pytest.fixture
def announced(caplog):
    executable._cached_executable.cache_clear()
    caplog.set_level(logging.INFO, "ipu_ops")
    return lambda: [line for line in caplog.messages if line.startswith("Compiling")]


def test_a_program_is_announced_but_not_its_initializers_or_an_equal_one(announced):
    def scale(x):
        start = jnp.ones(2) + 1
        return (
            x * ipu_ops.get_variable("w", shape=[2]) * ipu_ops.get_variable("v", initializer=start)
        )

    configure(2)
    for _ in range(2):
        ipu_ops.compile(scale, [1.0])
    assert announced() == ["Compiling scale for 2 replicas."]
    ipu_ops.compile(scale, [np.ones(2)])
    assert len(announced()) == 2


def test_an_estimator_announces_each_mode_once(announced, tmp_path):
    model = estimator(summing, tmp_path)
    for _ in range(2):
        model.train(numbers(2))
        list(model.predict(numbers(2)))
    assert len(announced()) == 2
