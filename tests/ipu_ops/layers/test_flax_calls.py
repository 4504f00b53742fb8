"""The keywords of Linen's `apply`, and their NNX counterparts, in a call of a `Flax` layer."""

import flax.errors
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

import ipu_ops
from ipu_ops.layers import Flax
from ipu_ops.optimizers import SGD

X = np.random.default_rng(0).normal(size=(2, 3, 4)).astype("f")
ONES = np.ones(64, "f")
KEY = jax.random.key(7)


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(False, momentum=0, name="norm")(x)
        self.sow("losses", "size", (x**2).sum())
        return nn.Dropout(0.5, deterministic=False, name="drop")(x)


def assert_trees_close(*trees):
    jax.tree.map(lambda x, y: assert_allclose(x, y, atol=1e-5), *trees)


@pytest.mark.parametrize(
    "options",
    [
        {"rngs": {"dropout": KEY}, "mutable": ["batch_stats", "losses"]},
        {"rngs": KEY, "mutable": "batch_stats", "capture_intermediates": True},
        {"rngs": {"params": KEY}, "mutable": True},
        {"rngs": {"dropout": KEY}, "mutable": nn.DenyList("params")},
    ],
)
def test_a_linen_call_returns_what_apply_does_and_still_stores_statistics(options):
    variables = Linen().init(KEY, X)
    layer = Flax(Linen(), variables=variables)
    found = ipu_ops.function(lambda x: layer(x, **options))(X)
    del variables["losses"]
    assert_trees_close(found, jax.jit(lambda: Linen().apply(variables, X, **options))())
    assert_allclose(layer.to_flax()["batch_stats"]["norm"]["mean"], X.mean((0, 1)), atol=1e-6)


def test_a_loss_that_mutable_returns_counts_as_read():
    def step(mutable):
        return lambda: SGD().minimize(Flax(Linen())(X, mutable=mutable)[0].sum())

    ipu_ops.compile(step(["losses"]))
    with pytest.raises(ValueError, match="leaves out 'losses/size'"):
        ipu_ops.compile(step(["batch_stats"]))


def decoded(layer, cache, **options):
    def step(cache, token):
        y, cache = layer(token[:, None], variables=cache, **options)
        return cache, y[:, 0]

    return jax.lax.scan(step, cache, X.swapaxes(0, 1))[1].swapaxes(0, 1)


def test_linen_decodes_with_a_cache_that_the_caller_holds():
    attention = nn.MultiHeadAttention(1)
    variables = jax.jit(attention.clone(decode=True).init)(KEY, X)
    layer = Flax(attention.clone(decode=True), variables=variables)
    (y,) = ipu_ops.compile(lambda: decoded(layer, layer(X, mutable="cache")[1], mutable=["cache"]))
    expected = jax.jit(attention.apply)(variables, X, mask=nn.make_causal_mask(X[..., 0]))
    assert_allclose(y, expected, atol=1e-5)
    assert layer.variables == layer.trainable_variables
    with pytest.raises(ValueError, match=r"decodes with a cache.*variables=cache"):
        layer(X[:, :1])


def test_nnx_decodes_with_a_cache_that_the_caller_holds():
    attention = nnx.MultiHeadAttention(1, 4, decode=True, rngs=nnx.Rngs(0))
    layer = Flax(attention)

    def program():
        _, cache = layer(method=lambda model: model.init_cache(X.shape), mutable=nnx.Cache)
        return decoded(layer, cache, mutable=nnx.Cache)

    expected = attention(X, mask=nnx.make_causal_mask(X[..., 0]), decode=False)
    assert_allclose(ipu_ops.compile(program)[0], expected, atol=1e-5)
    assert layer.variables == layer.trainable_variables


class Nnx(nnx.Module):
    def __init__(self, rngs):
        self.drop = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        self.sow(nnx.Intermediate, "seen", x)
        return self.drop(x)


@pytest.mark.filterwarnings("ignore:.*sow:DeprecationWarning")
def test_nnx_returns_sown_values_through_mutable_or_capture():
    layer = Flax(lambda rngs: Nnx(rngs))
    captured = nnx.capture(Nnx.__call__, nnx.Intermediate)
    for options in ({"mutable": nnx.Intermediate}, {"method": captured}):
        _, state = layer(ONES, **options)
        assert_array_equal(state["seen"].get_value(), [ONES])


def test_an_nnx_method_gets_the_callers_rngs_which_advance():
    def masks(call):
        rngs = nnx.Rngs(dropout=KEY)
        return [call(ONES, rngs=rngs) for _ in range(2)]

    layer, expected = Flax(nnx.Dropout(0.5)), masks(nnx.Dropout(0.5))
    assert_array_equal(ipu_ops.compile(lambda: masks(layer)), expected)
    assert_array_equal(layer(ONES, rngs={"dropout": KEY}), expected[0])
    outside = nnx.Rngs(0)
    with pytest.raises(flax.errors.TraceContextError, match="Leave it out"):
        ipu_ops.compile(lambda: layer(ONES, rngs=outside))


def test_an_nnx_module_without_streams_gets_rngs_from_the_layer():
    layer = Flax(nnx.Sequential(nnx.Dropout(0.5)))
    assert (layer(ONES, training=True) != layer(ONES, training=True)).any()


@pytest.mark.filterwarnings("ignore:.*sow:DeprecationWarning")
def test_rngs_restart_the_streams_of_an_nnx_module_that_does_not_take_them():
    layer = Flax(lambda rngs: Nnx(rngs))
    first, again, other = (layer(ONES, rngs={"dropout": jax.random.key(n)}) for n in (1, 1, 2))
    assert_array_equal(first, again)
    assert (first != other).any()
    assert_array_equal(layer(jnp.asarray(ONES), method="drop", training=False), 1)


def test_a_dict_of_keys_reseeds_as_nnx_does():
    def make():
        return nnx.Sequential(nnx.Dropout(0.5, rngs=nnx.Rngs(dropout=0)))

    nnx.reseed(plain := make(), dropout=(key := jax.random.key(7)))
    call = {"method": lambda module, x: module(x), "rngs": {"dropout": key}}
    assert_array_equal(Flax(make())(np.ones(32), **call), plain(jnp.ones(32)))


def test_a_misspelt_stream_is_refused():
    with pytest.raises(ValueError, match=r"no random stream 'droput'\. Is it 'dropout'"):
        Flax(nn.Dropout(0.5, deterministic=False))(np.ones(4), rngs={"droput": jax.random.key(0)})
