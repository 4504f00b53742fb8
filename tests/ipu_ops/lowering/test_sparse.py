"""Whatever is computed from a sparse array equals what NumPy computes from the dense one."""

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from ipu_ops import compile, extend, function

ROWS = 64
# Each takes the array library, the value so far, another sparse array and a dense one.
STEPS = [
    lambda xp, x, other, dense: x + other,
    lambda xp, x, other, dense: x - other,
    lambda xp, x, other, dense: x * other,
    lambda xp, x, other, dense: dense - x,
    lambda xp, x, other, dense: x - dense,
    lambda xp, x, other, dense: x * dense[:, :1] + dense[0],
    lambda xp, x, other, dense: x / (1 + dense**2),
    lambda xp, x, other, dense: xp.sqrt(x**2 + 4),
    lambda xp, x, other, dense: xp.clip(x, -0.5, 0.25),
    lambda xp, x, other, dense: xp.where((x != 0).any(1, keepdims=True), x + dense, dense),
    lambda xp, x, other, dense: xp.where(dense > 0, x, 0),
    lambda xp, x, other, dense: xp.where(x > 0, other, 2.0),
    lambda xp, x, other, dense: x * xp.max(-abs(x) - 1) + other * x.sum(),
    lambda xp, x, other, dense: x * (x + 1).sum(1, keepdims=True) * x.min(0),
    lambda xp, x, other, dense: x + x.sum(1) @ dense,
]


def scattered(ids, rows):
    table = np.zeros((ROWS, *rows.shape[1:]), np.float32)
    is_inside = (ids >= 0) & (ids < ROWS)
    np.add.at(table, ids[is_inside], rows[is_inside])
    return table


@settings(max_examples=40)
@given(st.lists(st.sampled_from(STEPS), min_size=1, max_size=4), st.integers(0, 99))
def test_arithmetic(steps, seed):
    random = np.random.default_rng(seed)
    ids = random.choice([-1, 0, 1, 2, 30, ROWS - 1, ROWS], (2, 6))
    rows, dense = (np.float32(random.normal(size=x)) for x in [(2, 6, 3), (ROWS, 3)])

    def evaluate(xp, x, other, dense):
        for step in steps:
            x = step(xp, x, other, dense)
        return x

    def on_device(ids, rows, dense):
        return evaluate(jnp, *map(extend.from_rows, ids, rows, [ROWS] * 2), dense)

    expected = evaluate(np, *map(scattered, ids, rows), dense)
    tolerance = 1e-4 * (1 + abs(expected).max())
    assert_allclose(compile(on_device, [ids, rows, dense])[0], expected, atol=tolerance)


@pytest.mark.parametrize("stride", [1, 4096, 65537])
def test_repeated_ids_are_found_whatever_their_pattern(stride):
    @function
    def counts(ids):
        return extend.to_rows(extend.from_rows(ids, jnp.ones(len(ids)), 2**30), len(ids))

    ids = np.random.default_rng(stride).integers(0, 3000, 5000) * stride
    found, sums = map(np.asarray, counts(ids))
    order = np.argsort(found)[: (found < 2**30).sum()]
    assert_array_equal([found[order], sums[order]], np.unique(ids, return_counts=True))
    assert sums.sum() == len(ids)


def test_capacities_and_the_rows_of_a_dense_array():
    def fn(ids, dense):
        sparse = extend.from_rows(ids, dense[:2], ROWS)
        arrays = [sparse * 2, sparse + extend.from_rows(ids + 1, dense[:2], ROWS), sparse + dense]
        assert extend.row_capacities([*arrays, sparse + 1, None]) == [2, 4, None, None, None]
        return extend.to_rows(dense, 3)

    ids, rows = compile(fn, [np.array([4, 9]), scattered(np.array([1, 8]), np.float32([2, 3]))])
    assert (ids.tolist(), rows.tolist()) == ([1, 8, ROWS], [2, 3, 0])
