"""The gradient of a convolution's filter, as matrix products over a few examples at a time.

The gradient of each tap (filter position) is the shifted input times the cotangent, summed over
examples and positions. Stacking every shift of the input turns that into one matrix product.
Shifting the cotangent along one axis instead needs only 3 + 3 copies for a 3x3 filter, not 9.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ipu_ops.lowering.cpu.branches import shortcut_if
from ipu_ops.lowering.cpu.windows import FEW_CHANNELS, Axis, pad, view

_CHUNK_ELEMENTS = 2**19  # In the shifted copies of one chunk, which should stay in the cache.
_CHUNK_POSITIONS = 2**10  # With fewer, adding up the chunks' results takes too long.


def correlate(x: jax.Array, cotangent: jax.Array, axes: Sequence[Axis]) -> jax.Array:
    """Returns the gradient of a convolution's filter, as `[*window, feature, output]`.

    `x` is the convolution's input and `cotangent` is the gradient of its output. Both are
    `[example, *space, channel]`. `axes` describe the convolution of `x` by `cotangent`.
    """
    features, outputs = x.shape[-1], cotangent.shape[-1]
    taps, first = math.prod(axis.size for axis in axes), axes[0]
    copied = taps * features
    shared = copied // first.size + first.size * outputs

    def total(method: Callable[..., jax.Array], copied: int) -> jax.Array:
        positions = max(_CHUNK_ELEMENTS // copied, _CHUNK_POSITIONS)
        examples = max(positions // math.prod(cotangent.shape[1:-1]), 1)
        result = _sum_chunks(partial(method, axes=axes), examples, x, cotangent)
        return result.reshape(*(axis.size for axis in axes), features, outputs)

    direct = partial(total, _shift_input, copied)
    is_dilated = {first.kernel_dilation, first.input_dilation} != {1}
    if features <= FEW_CHANNELS or is_dilated or shared > copied:
        return direct()
    # The zeros around the shifted cotangent would carry a NaN in `x` to taps that never read it.
    fast = total(_shift_both, shared)
    return shortcut_if(jnp.isfinite(fast).all(), lambda: fast, direct)


def _sum_chunks(fn: Callable[..., jax.Array], most: int, *arrays: jax.Array) -> jax.Array:
    """Splits `arrays` into chunks of at most `most` examples, and sums `fn` over the chunks.

    The loop slices the arrays without reshaping them, since XLA would recompute reshaped arrays.
    """
    examples = len(arrays[0])
    most = min(most, examples)
    size = next((n for n in range(most, most // 2, -1) if examples % n == 0), most)
    count, extra = divmod(examples, size)

    def part(start: jax.Array | int, size: int) -> jax.Array:
        return fn(*(lax.dynamic_slice_in_dim(array, start, size) for array in arrays))

    if count == 1 and not extra:
        return fn(*arrays)
    if extra:
        total = part(count * size, extra)
    else:  # In `shard_map`, these zeros vary between devices as the arrays do.
        shape = jax.eval_shape(partial(part, 0, size)).shape
        total = lax.add(*(jnp.zeros_like(array, shape=shape) for array in arrays))
    return lax.fori_loop(0, count, lambda i, total: total + part(i * size, size), total)


def _shift_input(x: jax.Array, cotangent: jax.Array, axes: Sequence[Axis]) -> jax.Array:
    x, window = pad(x, axes), cotangent.shape[1:-1]
    if x.shape[-1] > FEW_CHANNELS:
        return _product(jnp.concatenate(shifts(x, window, axes), -1), cotangent)
    # A short last axis is slow to copy, so the channels move to the front.
    matrix = jnp.stack(shifts(jnp.moveaxis(x, -1, 0), window, axes, first_axis=2))
    return matrix.reshape(len(matrix) * x.shape[-1], -1) @ lax.collapse(cotangent, 0, -1)


def _shift_both(x: jax.Array, cotangent: jax.Array, axes: Sequence[Axis]) -> jax.Array:
    first, *others = axes
    height, *window = cotangent.shape[1:-1]
    left = shifts(pad(x, others, first_axis=2), window, others, first_axis=2)
    right = []
    for tap in range(first.size):
        low = tap * first.stride - first.padding[0]
        opposite = first._replace(padding=(low, x.shape[1] - height - low))
        right.append(pad(cotangent, [opposite]))
    product = _product(jnp.concatenate(left, -1), jnp.concatenate(right, -1))
    return product.reshape(len(product), first.size, -1).swapaxes(0, 1)


def shifts(
    x: jax.Array, window: Sequence[int], axes: Sequence[Axis], first_axis: int = 1
) -> list[jax.Array]:
    """Returns, for each output position of a convolution, the `window` of `x` that it reads."""
    views = []
    for tap in np.ndindex(*(axis.size for axis in axes)):
        along = zip(tap, window, axes, strict=True)
        spans = [(t * axis.stride, n, axis.kernel_dilation) for t, n, axis in along]
        views.append(view(x, first_axis, spans))
    return views


def _product(left: jax.Array, right: jax.Array) -> jax.Array:
    left, right = lax.collapse(left, 0, -1), lax.collapse(right, 0, -1)
    return lax.dot_general(left, right, (((0,), (0,)), ((), ())))
