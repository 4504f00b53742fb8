"""Moving products out of a `scan` keeps its results, and leaves one product in each step."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import primitives

from ipu_ops.lowering.bodies import CALLS, Body, inner_bodies, walk
from ipu_ops.lowering.cpu import hoisting
from ipu_ops.lowering.interpreter import Interpreter, abstract

FEWEST = hoisting.FEWEST_MULTIPLICATIONS


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    monkeypatch.setattr(hoisting, "FEWEST_MULTIPLICATIONS", 1)


class Flattener(Interpreter):
    def __init__(self):
        super().__init__()
        self.rules = dict.fromkeys(CALLS, self.inline)

    def default(self, eqn, *args):
        return super().default(self.retrace(eqn), *args)


def flat(fn, *args):
    body = Body.of(jax.make_jaxpr(fn)(*args))
    return Body.trace(lambda *xs: Flattener().run(body, xs), map(abstract, body.invars)).prune()


def is_left_alone(fn, *args):
    return hoisting.hoist(body := flat(fn, *args)) is body


def scans(body):
    return [eqn for eqn in walk(body.eqns) if eqn.primitive is primitives.scan_p]


def products_in(eqn):
    return [x for x in walk(next(inner_bodies(eqn)).eqns) if x.primitive.name == "dot_general"]


def checked(fn, *args, tolerance=2e-5):
    """Returns the rewritten body of `fn`, once its results have been compared with the original."""
    old = flat(fn, *args)
    new, leaves = hoisting.hoist(old), jax.tree.leaves(args)
    assert [x.aval for x in new.outvars] == [x.aval for x in old.outvars]
    found, expected = jax.jit(lambda xs: [Interpreter().run(x, xs) for x in (new, old)])(leaves)
    for a, b in zip(found, expected, strict=True):
        scale = np.abs(b[...], dtype=float)[np.isfinite(b)].max(initial=1)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * scale)
    return new


def normal(*shapes, dtype=np.float32):
    rng = np.random.default_rng(0)
    return [rng.normal(scale=0.5, size=shape).astype(dtype) for shape in shapes]


def gradient_of(cell, shape=(3, 5, 6), **options):
    model, (x,) = nn.RNN(cell(4)), normal(shape)
    types, tree = jax.tree.flatten(jax.eval_shape(model.init, jax.random.key(0), x))
    weights = tree.unflatten(normal(*(x.shape for x in types)))
    loss = lambda weights, x: jnp.square(model.apply(weights, x, **options)).sum()  # noqa: E731
    return jax.value_and_grad(loss, (0, 1)), weights, x


@pytest.mark.parametrize(
    ("cell", "options"),
    [
        (nn.OptimizedLSTMCell, {}),
        (nn.LSTMCell, {"reverse": True}),
        (nn.GRUCell, {"seq_lengths": np.array([5, 2, 1], np.int32)}),
    ],
)
def test_a_recurrent_layer_keeps_one_row_major_product_in_each_step(cell, options):
    loops = scans(checked(*gradient_of(cell, **options)))
    assert len(loops) == 2
    for eqn in loops:
        (product,) = products_in(eqn)
        assert product.params["dimension_numbers"] == (((1,), (0,)), ((), ()))
    carries = [x for x in loops[1].outvars if x.aval.shape[0] != 5]
    assert {x.aval.shape for x in carries} == {(3, 4)}  # No gradient of a weight or a bias.


def test_a_loop_in_a_loop_stacks_only_an_lstms_gates_and_states():
    fn, weights, x = gradient_of(nn.OptimizedLSTMCell)
    body = checked(lambda *args: lax.map(partial(fn, args[0]), args[1]), weights, x[None])
    _, forward, _ = scans(body)
    assert sum(x.aval.shape == (5, 3, 4) for x in forward.outvars) == 4 + 2 + 1  # And the output.


def test_a_residual_that_is_compared_is_not_recomputed():
    def fn(weights, xs):
        def forward(h, x):
            h = jnp.tanh(h @ weights + x)
            return h, (h, square := h * h + h, square.max(1, keepdims=True))

        saved = lax.scan(forward, xs[0], xs)[1]
        return lax.scan(lambda n, x: (n + (x[1] == x[2]) * x[0], None), xs[0], saved, reverse=True)

    assert is_left_alone(fn, *normal((4, 4), (5, 2, 4)))


@pytest.mark.parametrize("weights_axis", [None, 0])
def test_replicas_may_add_an_axis(weights_axis):
    fn, weights, x = gradient_of(nn.OptimizedLSTMCell)
    if weights_axis == 0:
        weights = jax.tree.map(lambda w: np.stack([w, -w]), weights)
    body = checked(jax.vmap(fn, (weights_axis, 0)), weights, np.stack([x, 1 - x]))
    assert [len(products_in(eqn)) for eqn in scans(body)] == [1, 1]


def test_a_mask_of_lengths_leaves_the_loop():
    def fn(weights, xs, lengths):
        def step(h, item):
            return jnp.where((item[0] < lengths)[:, None], h @ weights + item[1], h), None

        return lax.scan(step, xs[0], (jnp.arange(5), xs))[0]

    (loop,) = scans(checked(fn, *normal((4, 4), (5, 2, 4)), np.int32([5, 2])))
    assert {x.aval.dtype.name for x in loop.invars} == {"float32", "bool"}


def test_a_nan_spoils_the_same_results():
    fn, weights, x = gradient_of(nn.SimpleCell)
    x[1, 3, 2] = np.nan
    checked(fn, weights, x)
    assert np.isnan(gradient := fn(weights, x)[1][1]).any() and np.isfinite(gradient).any()


def random_loop(seed):
    """Returns a scan whose body is a random graph on square matrices, and its arguments."""
    options = np.random.default_rng(seed)
    reverse, unroll = bool(options.integers(2)), int(options.integers(1, 3))
    operations = [
        *[jnp.matmul, lambda a, b: a @ b.T, lambda a, b: a.T @ b] * 2,
        *[jnp.add, jnp.add, jnp.subtract, jnp.multiply],
        lambda a, b: jnp.tanh(a),
        lambda a, b: a.T + 1,
        lambda a, b: jnp.outer(a[0], b[1]),
        lambda a, b: lax.dot_general(a[0], b[1], (((), ()), ((), ()))),
        lambda a, b: a.sum(0, keepdims=True) + b,
        lambda a, b: jnp.concatenate([jnp.split(a, 3)[1], b[1:]]),
        lambda a, b: jnp.pad(a[1:], ((1, 0), (0, 0))),
        lambda a, b: jnp.sort(a),
    ]

    def fn(constants, initial, xs):
        def step(carry, items):
            rng, (state, *sums) = np.random.default_rng(seed), carry
            values = [*constants, *items, state]

            def pick():
                return values[rng.integers(len(values))]

            for _ in range(12):
                values.append(operations[rng.integers(len(operations))](pick(), pick()))
            sums = [rng.choice([jnp.add, jnp.subtract])(x, pick()) for x in sums]
            if rng.integers(4) == 0:
                values[-4:] = sums * 2  # A sum that is read is no mere sum.
            state = jnp.tanh(pick() @ constants[0] + pick() @ constants[1].T + pick())
            return [state, *sums], [pick(), pick(), values[-1], 1.5]

        return lax.scan(step, initial, xs, reverse=reverse, unroll=unroll)

    arrays = normal(*[(3, 3)] * 5, *[(5, 3, 3)] * 2)
    return fn, arrays[:2], arrays[2:5], arrays[5:]


@pytest.mark.parametrize("seed", range(6))
def test_any_loop_keeps_its_results(seed):
    checked(*random_loop(seed))


@pytest.mark.parametrize("seed", range(6, 9))
def test_any_loop_keeps_its_gradients(seed):
    fn, *args = random_loop(seed)
    checked(jax.grad(lambda args: sum(jnp.sin(x).sum() for x in jax.tree.leaves(fn(*args)))), args)


def recurrence(weights, xs, *, extra=lambda h: h):
    def step(carry, x):
        h, total, count = carry
        h = extra(jnp.tanh(x @ weights + h @ weights.T))
        return (h, total + x.T @ h, count + 1.0), h

    zeros = partial(jnp.zeros, dtype=xs.dtype)
    return lax.scan(step, (zeros(xs.shape[1:]), zeros(weights.shape), 0.0), xs)


def test_weak_types_and_64_bits_are_kept():
    with jax.enable_x64():
        body = checked(recurrence, *normal((4, 4), (5, 2, 4), dtype=np.float64), tolerance=1e-13)
    assert len(products_in(*scans(body))) == 1


@pytest.mark.parametrize("length", [0, 1])
def test_a_loop_of_under_two_steps_is_left_alone(length):
    assert is_left_alone(recurrence, *normal((4, 4), (length, 2, 4)))


def test_a_loop_with_effects_is_left_alone():
    fn = partial(recurrence, extra=lambda h: jax.debug.print("{}", h) or h)
    assert is_left_alone(fn, *normal((4, 4), (5, 2, 4)))


def test_a_small_loop_is_left_alone(monkeypatch):
    monkeypatch.setattr(hoisting, "FEWEST_MULTIPLICATIONS", FEWEST)
    assert is_left_alone(recurrence, *normal((4, 4), (5, 2, 4)))
    assert not is_left_alone(recurrence, *normal((64, 64), (20, 8, 64)))


def test_a_loop_that_saves_memory_stacks_nothing_new():
    def gradients(weights, batches):
        def step(totals, x):
            new = jax.grad(lambda ws: jnp.square(jnp.tanh(x @ ws[0]) @ ws[1]).sum())(weights)
            return jax.tree.map(jnp.add, totals, new), None

        return lax.scan(step, weights, batches)[0]

    shapes = (8, 1024), (1024, 8), (64, 256, 8)
    *weights, batches = (jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes)
    body = hoisting.hoist(flat(gradients, weights, batches))
    assert max(x.aval.size for eqn in walk(body.eqns) for x in eqn.outvars) == 256 * 1024
