"""Seeded functions and arguments for the native kernels, and their comparison with plain XLA.

Run as a script with a library's path, it checks that library on some of each kind.
"""

import math
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ipu_ops.tuned import library, tune


class Dice:
    def __init__(self, *seed):
        self.random = np.random.default_rng(seed)

    def among(self, *choices):
        return choices[self.random.integers(len(choices))]

    def between(self, low, high):
        return int(self.random.integers(low, high + 1))

    def order(self, count):
        return tuple(self.random.permutation(count).tolist())

    def floats(self, *shape):
        return self.random.standard_normal(shape, np.float32)


def with_gradients(fn, dice, *args):
    """Returns a function that also gives the gradients of `fn`, and its arguments."""
    shapes = jax.eval_shape(fn, *args)
    cotangents = jax.tree.map(lambda x: dice.floats(*x.shape), shapes)

    def both(cotangents, *args):
        results, pull_back = jax.vjp(fn, *args)
        return results, pull_back(cotangents)

    return both, (cotangents, *args)


def plain_convolution(dice):
    rank, groups = dice.among(1, 2, 2, 2, 3), dice.among(1, 1, 1, 2, 3, 17, 40)
    widths = (1, 1, 2, 8) if groups > 3 else (1, 3, 8, 16, 22, 24, 40, 70)
    features, outputs = dice.among(*widths), dice.among(*widths)
    batch_groups = groups if dice.among(*[False] * 5, True) else 1
    window = [dice.among(1, 2, 3, 3, 5 if rank < 3 else 1) for _ in range(rank)]
    strides, spacing, dilation = ([dice.among(1, 1, 1, 2, 3) for _ in window] for _ in range(3))
    dilation = dice.among(dilation, [1] * rank, [1] * rank)
    padding = [(dice.between(-1, 3), dice.between(-1, 3)) for _ in window]
    longest = {1: 150, 2: 12, 3: 3}[rank]
    space = [n * d + dice.between(2, longest) for n, d in zip(window, spacing, strict=True)]
    x_shape = [dice.between(1, 6) * batch_groups, features * groups // batch_groups, *space]
    w_shape = [outputs * groups, features, *window]
    last = (0, rank + 1, *range(1, rank + 1)), (rank + 1, rank, *range(rank))
    first = tuple(range(rank + 2))
    specs = dice.among((*last, last[0]), (first,) * 3, [dice.order(rank + 2) for _ in range(3)])

    def convolve(x, w):
        numbers = lax.ConvDimensionNumbers(*specs)
        counts = groups // batch_groups, batch_groups
        return lax.conv_general_dilated(x, w, strides, padding, dilation, spacing, numbers, *counts)

    x, w = (
        dice.floats(*np.take(shape, np.argsort(spec)))
        for shape, spec in zip((x_shape, w_shape), specs, strict=False)
    )
    return convolve, x, w


def convolution(seed):
    dice = Dice(seed, 1)
    convolve, x, w = plain_convolution(dice)
    return with_gradients(convolve, dice, x, w)


def product(seed):
    """An einsum of transposed and sliced operands, with something to do on its result."""
    dice = Dice(seed, 2)
    rows, depth, columns = dice.among(
        (dice.between(17, 90), dice.between(40, 90), dice.between(50, 90)),
        (dice.between(300, 700), dice.between(20, 50), dice.among(6, 8, 16, 24, 40)),
        (dice.between(4, 40), dice.between(1100, 2700), dice.among(8, 16, 24, 33)),
        (dice.between(4, 20), dice.between(10, 30), dice.between(1030, 4500)),
        (dice.between(230, 500), dice.between(1300, 1400), dice.between(220, 300)),
    )
    small = (1, 2, 3) if rows * depth * columns < 10**6 else (1,)
    sizes = {name: dice.among(*small) for name in "bijl"} | {"m": rows, "k": depth, "n": columns}
    names = "bimlk", "blkjn", "bimjn"
    lhs, rhs, out = (dice.among(x, "".join(x[i] for i in dice.order(5))) for x in names)
    finish = dice.among(lambda y: y, jnp.tanh, lambda y: (y, y.sum(out.index("m"))), jax.nn.softmax)
    step = dice.among(1, 1, -1, 2)

    def multiply(a, b):
        y = jnp.einsum(f"{lhs},{rhs}->{out}", lax.rev(a, [0]) if step < 0 else a[::step], b)
        return finish(y / math.sqrt(depth))

    a_shape = [sizes[x] * (abs(step) if x == lhs[0] else 1) for x in lhs]
    return with_gradients(multiply, dice, dice.floats(*a_shape), dice.floats(*map(sizes.get, rhs)))


def network(seed):
    """Layers on enough examples that a call takes some of them through several passes."""
    dice = Dice(seed, 4)
    side, widths = dice.between(3, 9), [dice.among(3, 8, 16, 24, 50) for _ in range(4)]
    x = dice.floats(dice.among(16, 17, 24, 38), side, side + 1, widths[0])
    sizes = [dice.among(1, 3) for _ in widths]
    shapes = zip(sizes, sizes, widths, widths[1:], strict=False)
    kernels = [dice.floats(*shape) / math.sqrt(math.prod(shape[:3])) for shape in shapes]
    kinds = [(dice.between(0, 5), dice.among(1, 1, 2)) for _ in kernels]
    is_first = dice.among(False, True)  # Whether the program's own layout has the channels first.

    def layer(x, w, kind, stride):
        layout, axis = ("NCHW", 1) if is_first else ("NHWC", 3)
        x = lax.conv_general_dilated(
            x, w, [stride] * 2, "SAME", dimension_numbers=(layout, "HWIO", layout)
        )
        others, window = tuple({0, 1, 2, 3} - {axis}), [1, 1, 1, 1]
        window[others[1]] = min(2, x.shape[others[1]])
        if kind == 0:
            return lax.reduce_window(jnp.tanh(x), -np.inf, lax.max, window, window, "VALID")
        if kind == 1:
            return x + jnp.tanh(x[::-1])  # This links the examples.
        if kind == 2:
            rows = jnp.moveaxis(x, axis, 3).reshape(len(x), -1, x.shape[axis])
            mixed = jax.nn.softmax(rows @ rows.mT / 8) @ rows
            return jnp.moveaxis(mixed.reshape(jnp.moveaxis(x, axis, 3).shape), 3, axis)
        return jnp.tanh(_normalize(x, [axis, others, others[1:]][kind - 3]))

    def layers(x, kernels):
        x = jnp.moveaxis(x, 3, 1) if is_first else x
        for w, kind in zip(kernels, kinds, strict=True):
            x = layer(x, w, *kind)
        return x

    return with_gradients(layers, dice, x, kernels)


def recurrence(seed):
    dice = Dice(seed, 5)
    length, batch, width = dice.between(1, 4), dice.between(50, 70), dice.among(88, 96, 131)
    reverse = dice.among(False, True)

    def run(state, xs, w):
        def step(state, x):
            keep, new = jnp.split(x + state @ w / 10, 2, -1)
            state = jax.nn.sigmoid(keep) * state + jnp.tanh(new)
            return state, state

        return lax.scan(step, state, xs, reverse=reverse)

    arrays = (batch, width), (length, batch, 2 * width), (width, 2 * width)
    return with_gradients(run, dice, *(dice.floats(*shape) for shape in arrays))


def _normalize(x, axes):
    centred = x - x.mean(axes, keepdims=True)
    return centred * lax.rsqrt(jnp.square(centred).mean(axes, keepdims=True) + 0.1)


def _pick(x, _):
    labels = jnp.arange(math.prod(x.shape[:-1])).reshape(*x.shape[:-1], 1) * 7 % x.shape[-1]
    return x - jnp.take_along_axis(x, labels, -1)


def pooling(seed):
    dice = Dice(seed, 6)
    window, strides = ([1, dice.between(1, 3), dice.between(2, 4), 1] for _ in range(2))
    padding = [
        (0, 0),
        *((dice.between(0, n - 1), dice.between(0, n - 1)) for n in window[1:3]),
        (0, 0),
    ]
    padding = dice.among(padding, "VALID")
    combine, neutral = dice.among(
        (lax.max, -np.inf), (lax.max, -np.inf), (lax.min, np.inf), (lax.add, 0.0)
    )
    x = dice.floats(
        5, dice.between(20, 23), dice.between(24, 29), dice.among(24, 40)
    ).round()  # With ties.
    return with_gradients(
        lambda x: lax.reduce_window(x, neutral, combine, window, strides, padding), dice, x
    )


def _pooled(x, combine, neutral, window):
    return lax.reduce_window(x, neutral, combine, window, window, "VALID").mean(
        (2, 3), keepdims=True
    )


_STEPS = (
    lambda x, y: x + y,
    lambda x, y: x * jnp.tanh(y) + y,
    lambda x, y: jnp.where((y > 0) & ~(y > 1), x, y / 2),
    lambda x, y: x / (1 + y**2),
    lambda x, y: jax.nn.gelu(x, approximate=False) - y,
    lambda x, y: jax.nn.softplus(x) * jax.nn.sigmoid(y),
    lambda x, y: x * y[0, 0, 0][None, None, None],
    lambda x, y: x + y[:, :1],
    lambda x, y: x - y[..., :1],
    lambda x, y: x + y[::-1, :, ::-1],
    lambda x, y: jnp.concatenate(jnp.split(x, [x.shape[-1] // 2], -1)[::-1], -1) * y,
    lambda x, y: jnp.cumsum(x, 0) / 4,
    lambda x, y: (x.swapaxes(0, 2) * 2 - y.swapaxes(0, 2)).swapaxes(0, 2),
    lambda x, y: jnp.sin(x) + y.mean((1, 2), keepdims=True),
    lambda x, y: _normalize(x, -1),
    lambda x, y: _normalize(x, (-2, -1)) + y,
    lambda x, y: _normalize(x, (0, 1, 2)),
    lambda x, y: _normalize(x, (1, 2)) * y,
    lambda x, y: jax.nn.log_softmax(x) / 4,
    lambda x, y: x - x.max(-1, keepdims=True),
    lambda x, y: x @ jnp.full((x.shape[-1],) * 2, 1 / x.shape[-1]) + y,
    lambda x, y: lax.scan(lambda c, row: (jnp.tanh(c + row),) * 2, y[0], x)[1],
    lambda x, y: lax.scan(
        lambda c, r: (c * r[0] - r[1], (c, r[0] > c)), y[0], (jnp.tanh(x), y), reverse=True
    )[1][0],
    lambda x, y: lax.dynamic_update_slice_in_dim(
        y * 2, jax.nn.relu(x[:1]), jnp.argmax(x) % 5 - 1, 0
    ),
    lambda x, y: x + _pooled(y, lax.max, -np.inf, (1, 1, 2, 1)),
    lambda x, y: x * _pooled(y, lax.add, 0.0, (1, 1, 1, 3)),
    lambda x, y: lax.fori_loop(0, 2, lambda _, c: c / 2 + lax.optimization_barrier(c)[::-1], x),
    _pick,
)


def program(seed):
    """A random chain of elementwise operations, rearrangements and reductions."""
    dice = Dice(seed, 3)
    width = dice.among(5, 8, 16, 24, 37, 130, 1100, 4200)
    shape = [dice.between(1, 3), dice.between(1, 4), dice.between(2, 5), width]
    shape[dice.between(0, 2)] *= math.ceil(dice.between(4100, 40_000) / math.prod(shape))
    steps = [(dice.among(*_STEPS), dice.between(0, i + 1)) for i in range(dice.between(2, 6))]

    def chain(x, y):
        values = [y, x]
        for step, other in steps:
            values.append(step(values[-1], values[other]))
        return values[-1], values[len(values) // 2]

    fn, args = with_gradients(chain, dice, dice.floats(*shape), dice.floats(*shape))
    if dice.among(False, False, True):  # As replicas are.
        return jax.vmap(fn), jax.tree.map(lambda x: np.stack([x, x[::-1] / 2]), args)
    return fn, args


ROW_CELLS = (
    lambda h, x, w: jnp.tanh(h @ w + x),
    lambda h, x, w: jax.nn.sigmoid(x + h @ w.T) * h + jnp.tanh((h * x) @ w),
    lambda h, x, w: jnp.where(x[..., :1] > 0, h, jnp.tanh(h @ w + w[:1] @ w)[..., ::-1]),
    lambda h, x, w: jnp.tanh(h[..., 8:] @ w[8:] + (h * x)[..., :8] @ w[:8]),
    lambda h, x, w: lax.mul(*jnp.split(jnp.tanh(h @ lax.concatenate([w, w.T], 1)), 2, -1)) + x,
)
MIXING_CELLS = (  # Their rows meet.
    lambda h, x, w: jnp.tanh(h @ w + x)[::-1],
    lambda h, x, w: jnp.tanh(h[::-1] @ w + x),
    lambda h, x, w: jnp.tanh(h @ w + x) - h[:1] / 2,
    lambda h, x, w: jnp.tanh(h @ w + x) - h.mean(0, keepdims=True) / 2,
)


def cells(seed, among=ROW_CELLS * 2 + MIXING_CELLS):
    """A scan of one or two recurrent cells, whose states may change places."""
    dice = Dice(seed, 9)
    rows = dice.among(dice.between(9, 30), dice.between(31, 60), dice.between(97, 130))
    width, length = dice.among(72, 80, 104, 136), dice.between(2, 5)
    first, second = dice.among(*among), dice.among(*among, None)
    reverse = dice.among(False, True)

    def run(w, initial, xs):
        def step(state, x):
            new = first(state[0], x, w)
            other = second(state[1], new, w) if second else state[0]
            return (other, new) if seed % 2 else (new, other), (new, state[1][:, ::-1])

        return lax.scan(step, initial, xs, reverse=reverse)

    initial = dice.floats(rows, width), dice.floats(rows, width)
    w, xs = dice.floats(width, width) / math.sqrt(width), dice.floats(length, rows, width)
    return with_gradients(run, dice, w, initial, xs)


KINDS = convolution, pooling, product, program, network, recurrence, cells


def run_tuned(fn, args, kernels=None, threads=None):
    return jax.tree.leaves(jax.jit(tune(fn, kernels, threads))(*args))


def assert_close(found, wanted):
    for a, b in zip(found, jax.tree.leaves(wanted), strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=3e-5 * (np.abs(b).max() + 1), strict=True)


if __name__ == "__main__":
    path, *seeds = sys.argv[1:]
    for seed in range(*map(int, seeds)):
        for kind in KINDS:
            assert all(
                np.isfinite(x).all() for x in run_tuned(*kind(seed), library.load(Path(path)), 3)
            )
    print("done")
