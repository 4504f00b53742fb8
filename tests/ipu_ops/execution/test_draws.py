"""Bits that are drawn in NumPy against those that JAX draws."""

import jax
import numpy as np
import pytest
from jax import random
from jax.extend.core import primitives
from numpy.testing import assert_array_equal

from ipu_ops.execution import regions
from ipu_ops.execution.draws import draw_on_host
from ipu_ops.lowering.bodies import Body, contains
from ipu_ops.lowering.interpreter import Interpreter

WORDS = np.array([0xFFFFFFF1, 0x9E3779B9], np.uint32)


def is_drawn_on_host(draw, words=WORDS, impl="threefry2x32"):
    """Also checks that the rewritten body gives the same bits."""

    def from_words(words):
        return draw(random.wrap_key_data(words, impl=impl))

    body, args = draw_on_host(Body.trace(from_words, [words]), [words])
    assert_array_equal(Interpreter().run(body, args)[0], from_words(words), strict=True)
    return not contains(body.eqns, [primitives.random_bits_p])


@pytest.mark.parametrize(
    ("shape", "dtype"), [((), np.uint32), ((9, 1, 11), np.uint8), ((3, 12_345), np.uint16)]
)
def test_shapes_and_widths(shape, dtype):
    assert is_drawn_on_host(lambda key: random.bits(key, shape, dtype))


@pytest.mark.parametrize(
    "derive",
    [
        lambda key: random.fold_in(random.fold_in(key, 2**32 - 1), 0),
        lambda key: random.fold_in(key, jax.lax.add(np.uint32(2**32 - 1), np.uint32(3))),
        lambda key: random.split(key, (2, 3))[1, 2],
        lambda key: jax.vmap(random.split)(random.split(key, 5)[1::2])[1, 0],
        lambda key: [*random.split(key)][1],
    ],
)
def test_derived_keys(derive):
    assert is_drawn_on_host(lambda key: random.bits(jax.jit(derive)(key), [4]))


def test_other_draws_are_left_to_jax(monkeypatch):
    def draw(key):
        return random.bits(key, [4])

    assert not is_drawn_on_host(draw, np.tile(WORDS, 2), "rbg")
    assert not is_drawn_on_host(lambda key: jax.vmap(draw)(random.split(key)))
    assert not is_drawn_on_host(lambda key: draw(random.fold_in(key, draw(key).sum())))
    with jax.threefry_partitionable(False):
        assert not is_drawn_on_host(draw)
    monkeypatch.setattr(regions, "LARGE_BYTES", 16)
    assert not is_drawn_on_host(draw)
