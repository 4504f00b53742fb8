"""Indexing a variable, or with one, gives NumPy's result or raises."""

import jax.numpy as jnp
import numpy as np
import pytest

import ipu_ops
from ipu_ops import Variable, errors, function, losses, optimizers

TABLE = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
MASK = np.array([[True, False, False], [False, False, True]])

PLACES = [
    (lambda i: i, 2),
    (lambda i: np.s_[:, i], 3),
    (lambda i: np.s_[..., i], 4),
    (lambda i: np.s_[None, 1, ..., i, ::2], 3),
    (lambda i: np.s_[MASK, i], 4),
]


@pytest.mark.parametrize(("place", "size"), PLACES)
@pytest.mark.parametrize("run", [function, lambda fn: fn], ids=["device", "host"])
def test_an_index_is_checked_against_its_own_axis(place, size, run):
    table = Variable(TABLE, name="table")
    look_up = run(lambda i: table[place(i)])
    ids = np.array([size - 1, -size])
    np.testing.assert_array_equal(look_up(ids), TABLE[place(ids)])
    for bad in (size, -size - 1, 2**32):
        with pytest.raises(errors.InvalidArgumentError, match=f"index {bad} .* variable 'table'"):
            look_up(np.array([0, bad]))


def test_a_constant_index_is_checked():
    table = Variable(TABLE)
    with pytest.raises(errors.InvalidArgumentError, match="index 2 "):
        ipu_ops.compile(lambda: table[2])
    np.testing.assert_array_equal(table[[1, 0], -1], TABLE[[1, 0], -1])


def test_a_bad_index_trains_no_row():
    table, optimizer = Variable(np.zeros(3)), optimizers.SGD(1.0)
    step = function(lambda ids: optimizer.minimize(table[ids]))
    step([1, 1])
    with pytest.raises(errors.InvalidArgumentError):
        step([0, 3])
    assert table.numpy().tolist() == [0, -2, 0]


def test_a_variable_as_an_index_is_checked():
    step, rates = Variable(2, trainable=False), jnp.array([0.5, 1.5, 2.5])
    rate = function(lambda: rates[step])
    assert rate() == rates[step] == 2.5
    step.assign(3)
    for read in (rate, lambda: rates[step]):
        with pytest.raises(errors.InvalidArgumentError, match="index 3 "):
            read()
    assert rates.at[step].get(mode="clip") == 2.5


@pytest.mark.parametrize("weights", [1.0, [1.0]])
def test_a_64_bit_label_on_the_host_does_not_wrap_into_a_class(weights):
    with pytest.raises(errors.InvalidArgumentError, match="4294967297"):
        losses.sparse_softmax_cross_entropy(np.array([2**32 + 1]), np.zeros((1, 3)), weights)
