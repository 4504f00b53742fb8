"""The CPU rewrites give JAX's own results.

Inputs are small whole numbers, so sums are exact in any order and ties are common.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.extend.core import Literal, jaxprs_in_params

import ipu_ops
from ipu_ops.lowering.cpu import RULES, constant_filters, winograd

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU uses the rules")

POOLS = {"max": (-np.inf, lax.max), "min": (np.inf, lax.min), "sum": (0, lax.add)}

# Optimising machine code is most of the cost of these small programs.
jit = partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def rewritten(fn, *examples):
    """`fn` with the rules in place of their primitives."""
    closed = jax.make_jaxpr(fn)(*examples)
    jaxpr = closed.jaxpr
    assert any(eqn.primitive in RULES for eqn in jaxpr.eqns)

    def run(*args):
        env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *args], strict=True))

        def read(atom):
            return atom.val if isinstance(atom, Literal) else env[atom]

        for eqn in jaxpr.eqns:
            rule = RULES.get(eqn.primitive, eqn.primitive.bind)
            out = rule(*map(read, eqn.invars), **eqn.params)
            outs = out if eqn.primitive.multiple_results else [out]
            env.update(zip(eqn.outvars, outs, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    return run


def whole_numbers(shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).integers(-2, 3, shape).astype(dtype)


def with_gradients(fn, *args):
    """A function that returns `fn`'s value and gradients, followed by its arguments."""

    def value_and_gradients(cotangent, *args):
        value, pullback = jax.vjp(fn, *args)
        return [value, *pullback(cotangent)]

    out = jax.eval_shape(fn, *args)
    return value_and_gradients, whole_numbers(out.shape, out.dtype, seed=1), *args


def assert_same(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_array_equal(np.asarray(got, complex), np.asarray(wanted, complex))


def check(fn, *args, mapped=()):
    """Compares with JAX, under a `vmap` over the arguments that `mapped` marks, if any."""
    ours, theirs = rewritten(fn, *args), jit(fn)
    if not any(mapped):
        return assert_same(jit(ours)(*args), theirs(*args))
    others = [np.flip(arg) if m else arg for arg, m in zip(args, mapped, strict=True)]
    stacked = [np.stack([a, b]) if m else a for a, b, m in zip(args, others, mapped, strict=True)]
    actual = jit(jax.vmap(ours, [0 if m else None for m in mapped]))(*stacked)
    expected = [np.stack(pair) for pair in zip(theirs(*args), theirs(*others), strict=True)]
    return assert_same(actual, expected)


def conv(strides=(1, 1), padding="SAME", layout=("NHWC", "HWIO", "NHWC"), **options):
    return partial(
        lax.conv_general_dilated,
        window_strides=strides,
        padding=padding,
        dimension_numbers=layout,
        **options,
    )


def pool(kind, window, strides, padding="VALID", **options):
    identity, combine = POOLS[kind]
    return lambda x: lax.reduce_window(x, identity, combine, window, strides, padding, **options)


def tuples(rank, low, high):
    return st.tuples(*[st.integers(low, high)] * rank)


@st.composite
def convolutions(draw):
    rank = draw(st.integers(1, 3))
    window, strides = draw(tuples(rank, 1, 3)), draw(tuples(rank, 1, 3))
    lhs_dilation, rhs_dilation = draw(tuples(rank, 1, 2)), draw(tuples(rank, 1, 2))
    padding = draw(st.tuples(*[tuples(2, -1, 2)] * rank))
    space = np.multiply(window, rhs_dilation) + 2 + draw(tuples(rank, 0, 6 // rank))
    feature_groups, batch_groups = draw(st.sampled_from([(1, 1), (1, 1), (3, 1), (1, 2)]))
    batch, features, outputs = (draw(st.sampled_from([1, 2, 5])) for _ in range(3))
    lhs_spec, rhs_spec, out_spec = (tuple(draw(st.permutations(range(rank + 2)))) for _ in range(3))
    x = whole_numbers((batch * batch_groups, features * feature_groups, *space))
    kernel = whole_numbers((outputs * feature_groups * batch_groups, features, *window))
    fn = conv(
        strides,
        padding,
        lax.ConvDimensionNumbers(lhs_spec, rhs_spec, out_spec),
        lhs_dilation=lhs_dilation,
        rhs_dilation=rhs_dilation,
        feature_group_count=feature_groups,
        batch_group_count=batch_groups,
    )
    return fn, x.transpose(np.argsort(lhs_spec)), kernel.transpose(np.argsort(rhs_spec))


@st.composite
def poolings(draw):
    rank = draw(st.integers(1, 3))
    window = draw(tuples(rank, 1, 3))
    strides = draw(st.just(window) | tuples(rank, 1, 4))
    padding = draw(st.tuples(*[tuples(2, 0, 2)] * rank))
    x = whole_numbers((2, 3, *np.add(window, draw(tuples(rank, 0, 5)))))
    kind = draw(st.sampled_from(["max", "max", "min", "sum"]))
    if draw(st.booleans()):  # Ties with the padding.
        x[x < 2] = POOLS[kind][0]
    order = draw(st.permutations(range(rank + 2)))
    fields = [(1, 1, *window), (1, 1, *strides), ((0, 0), (0, 0), *padding)]
    return pool(kind, *([values[i] for i in order] for values in fields)), x.transpose(order)


@settings(max_examples=15)
@given(convolutions(), st.just(()) | st.tuples(*[st.booleans()] * 3))
def test_any_convolution_and_its_gradients(case, mapped):
    check(*with_gradients(*case), mapped=mapped)


@settings(max_examples=20)
@given(poolings(), st.tuples(st.booleans(), st.booleans()))
def test_any_pooling_and_its_gradient(case, mapped):
    check(*with_gradients(*case), mapped=mapped)


@pytest.mark.parametrize(
    ("fn", "x", "kernel"),
    [
        pytest.param(conv(), (37, 28, 28, 3), (3, 3, 3, 4), id="patches in uneven chunks"),
        pytest.param(conv(), (23, 32, 32, 5), (3, 3, 5, 6), id="shifts in uneven chunks"),
        pytest.param(conv((2, 1)), (2, 41, 20, 5), (3, 2, 5, 6), id="strided shifts"),
        pytest.param(
            conv((1, 2), [(-1, 3), (2, 0)], rhs_dilation=(2, 3)),
            (2, 22, 41, 6),
            (3, 2, 6, 5),
            id="dilated and cropped shifts",
        ),
        pytest.param(conv(), (11, 32, 32, 2), (9, 9, 2, 3), id="routine in uneven chunks"),
        pytest.param(conv(feature_group_count=8), (9, 32, 32, 8), (3, 3, 1, 16), id="depthwise"),
        pytest.param(conv(feature_group_count=2), (11, 32, 32, 16), (3, 3, 8, 4), id="grouped"),
        pytest.param(conv((2, 2)), (2, 17, 16, 3), (7, 7, 3, 8), id="7x7 stride 2"),
        pytest.param(conv((4, 4), "VALID"), (2, 9, 8, 3), (4, 4, 3, 8), id="patch embedding"),
        pytest.param(conv((), (), ("NC", "IO", "NC")), (3, 5), (5, 2), id="no spatial axes"),
        pytest.param(conv(), (0, 4, 4, 2), (3, 3, 2, 2), id="empty batch"),
    ],
)
def test_convolution_layers(fn, x, kernel):
    check(*with_gradients(fn, whole_numbers(x), whole_numbers(kernel)))


@pytest.mark.parametrize(
    ("dtype", "preferred"),
    [
        (np.float16, None),
        (jnp.bfloat16, None),
        (jnp.bfloat16, np.float32),
        (np.int8, np.int32),
        (np.complex64, None),
        (np.float64, None),
    ],
)
def test_convolution_sums_in_full_precision(dtype, preferred):
    x = whole_numbers((2, 6, 6, 2)) * 7 + 100 + np.float64(2**-30)
    kernel = whole_numbers((3, 3, 2, 4), dtype)
    fn = conv(preferred_element_type=preferred)
    with jax.enable_x64(dtype is np.float64):
        check(lambda x, kernel: [fn(x, kernel)], x.astype(dtype), kernel)


@pytest.mark.parametrize("kind", ["min", "sum"])
@pytest.mark.parametrize(
    ("window", "strides"), [((20, 19), (1, 1)), ((9, 8), (9, 10)), ((17, 4), (2, 2))]
)
def test_long_windows(kind, window, strides):
    fn = pool(kind, (1, *window), (1, *strides))
    check(*with_gradients(fn, whole_numbers((3, 20, 19))), mapped=(True, True))


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
@pytest.mark.parametrize("window", [2, 3])
def test_half_precision_pooling(dtype, window):
    fn = pool("max", (window, window), (2, 2), "SAME")
    check(*with_gradients(fn, whole_numbers((7, 8), dtype)))


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_dilated_and_cropped_pooling(dtype):
    options = {"base_dilation": (2, 1), "window_dilation": (3, 2)}
    fn = pool("sum", (2, 17), (1, 2), [(-1, 2), (1, -2)], **options)
    check(lambda x: [fn(x)], whole_numbers((6, 40), dtype))


def test_window_larger_than_the_input():
    check(*with_gradients(pool("max", (5,), (1,)), whole_numbers((3,))))


def test_first_maximum_takes_the_whole_gradient():
    x = np.float32([[0, 7], [7, 7]])
    gradient = jax.grad(lambda x: pool("max", (2, 2), (2, 2))(x).sum())
    np.testing.assert_array_equal(rewritten(gradient, x)(x), [[[0, 1], [0, 0]]])


@pytest.mark.parametrize("check_vma", [False, True])
def test_in_a_loop_over_replicas_on_several_devices(check_vma):
    def layer(x, kernel):
        return pool("max", (1, 3, 3, 1), (1, 2, 2, 1))(conv((2, 2))(x, kernel))

    x, kernel = whole_numbers((4, 2, 8, 8, 5)), whole_numbers((4, 3, 3, 5, 6))
    fn, cotangent, *_ = with_gradients(layer, x[0], kernel[0])
    args = np.stack([cotangent] * 4), x, kernel
    step = jax.vmap(rewritten(fn, cotangent, x[0], kernel[0]))

    def loop(*args):
        return lax.fori_loop(0, 2, lambda *_: step(*args), list(args))

    mesh, spec = jax.sharding.Mesh(jax.devices()[:2], "device"), jax.P("device")
    sharded = jax.shard_map(loop, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=check_vma)
    assert_same(jax.jit(sharded)(*args), jax.jit(jax.vmap(fn))(*args))


def test_chunks_of_a_filter_gradient_on_several_devices():
    fn, *example = with_gradients(
        conv(), whole_numbers((16, 32, 32, 8)), whole_numbers((3, 3, 8, 8))
    )
    args = [np.stack([arg, np.flip(arg)]) for arg in example]
    mesh, spec = jax.sharding.Mesh(jax.devices()[:2], "device"), jax.P("device")
    step = jax.shard_map(
        jax.vmap(rewritten(fn, *example)), mesh=mesh, in_specs=spec, out_specs=spec
    )
    assert_same(jit(step)(*args), jit(jax.vmap(fn))(*args))


@st.composite
def contractions(draw):
    """A product of transposed operands, itself transposed, with any number of axes of each kind."""
    kinds = zip(("ab", "cd", "ef", "gh"), draw(tuples(4, 0, 2)), strict=True)
    batch, summed, rows, columns = (letters[:count] for letters, count in kinds)
    sizes = dict(zip("abcdefgh", draw(tuples(8, 1, 3)), strict=True))
    axes = batch + rows + summed, batch + columns + summed, batch + rows + columns
    stored = [draw(st.permutations(letters)) for letters in axes[:2]]
    lhs, rhs, out = ("".join(draw(st.permutations(letters))) for letters in axes)

    def fn(x, y):
        x = x.transpose([stored[0].index(axis) for axis in lhs])
        y = y.transpose([stored[1].index(axis) for axis in rhs])
        return jnp.einsum(f"{lhs},{rhs}->{out}", x, y)

    return fn, *(whole_numbers([sizes[axis] for axis in letters]) for letters in stored)


@settings(max_examples=20)
@given(contractions())
def test_any_product_and_its_gradients(case):
    fn, *args = with_gradients(*case)
    assert_same(ipu_ops.function(fn)(*args), jit(fn)(*args))


@pytest.mark.parametrize(("dtype", "preferred"), [(np.int8, np.int32), (jnp.bfloat16, np.float32)])
def test_swapped_product_keeps_its_types(dtype, preferred):
    def fn(x, y):
        return [jnp.einsum("bkd,bqk->bqd", x, y, preferred_element_type=preferred)]

    args = whole_numbers((2, 9, 3), dtype) * 60, whole_numbers((2, 4, 9), dtype)
    assert_same(ipu_ops.function(fn)(*args), jit(fn)(*args))


def equations(jaxpr):
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from equations(inner)


@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        (conv((2, 2)), [(3, 3), (7, 7, 3, 64)]),
        (conv(feature_group_count=32), [(31, 32), (31, 31, 1, 32)]),
        (pool("max", (1, 224, 224, 1), (1, 1, 1, 1)), [(4, 8)]),
        (pool("sum", (1, 99, 99, 1), (1, 1, 1, 1), "SAME"), [(4, 8)]),
    ],
)
def test_large_windows_keep_the_program_and_its_arrays_small(fn, shapes):
    (batch, channels), *rest = shapes
    args = [jax.ShapeDtypeStruct(s, np.float32) for s in [(batch, 224, 224, channels), *rest]]
    gradient = jax.grad(lambda args: fn(*args).sum())
    program = list(equations(jax.make_jaxpr(rewritten(gradient, args))(*args).jaxpr))
    assert len(program) < 1000
    assert max(var.aval.size for eqn in program for var in eqn.outvars) < 20 * args[0].size


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def assert_close(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=5e-6 * np.abs(expected).max())


@settings(max_examples=4)
@given(tuples(2, 3, 11), st.tuples(*[tuples(2, 0, 2)] * 2), st.sampled_from([2, 4]))
def test_winograd_at_any_size_and_padding(sizes, padding, tile):
    x, kernel = normal(2, *sizes, 5), normal(3, 3, 5, 3)
    actual = jit(lambda x: winograd.convolve(x, kernel, padding, tile))(x)
    assert_close(actual, conv(padding=padding)(x, kernel))


@pytest.mark.parametrize("cores", [None, 4])
def test_winograd_on_any_number_of_cores(cores, monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: cores)
    x, kernel = normal(1, 9, 6, 256), normal(3, 3, 256, 2)
    actual = jit(lambda x: winograd.convolve(x, kernel, [(1, 1)] * 2, 4))(x)
    assert_close(actual, conv()(x, kernel))


@pytest.mark.parametrize(
    ("x", "w", "stride", "dilation", "groups", "dtype", "is_tiled"),
    [
        ((2, 32, 15, 14), (33, 32, 3, 3), 1, 1, 1, np.float32, True),
        ((1, 32, 7, 8), (33, 32, 3, 3), 1, 1, 1, np.float32, True),
        ((1, 32, 4, 4), (33, 32, 3, 3), 1, 1, 1, np.float32, False),
        ((2, 32, 15, 14), (33, 32, 3, 3), 2, 1, 1, np.float32, False),
        ((2, 32, 15, 14), (33, 32, 3, 3), 1, 2, 1, np.float32, False),
        ((2, 64, 15, 14), (64, 32, 3, 3), 1, 1, 2, np.float32, False),
        ((2, 32, 15, 14), (33, 32, 3, 3), 1, 1, 1, np.int32, False),
        ((2, 3, 9), (4, 3, 2), 1, 1, 1, np.float32, False),
    ],
)
def test_constant_filters(x, w, stride, dilation, groups, dtype, is_tiled):
    x, w, rank = whole_numbers(x, dtype), whole_numbers(w, dtype), len(x) - 2
    args = w, [stride] * rank, [(1, 1)] * rank
    options = {"rhs_dilation": [dilation] * rank, "feature_group_count": groups}
    traced = jit(lambda x: constant_filters.convolve(x, *args, **options)).trace(x)
    assert_close(traced.lower().compile()(x), lax.conv_general_dilated(x, *args, **options))
    assert ("dot_general" in str(traced.jaxpr)) == is_tiled


def test_gradient_through_a_constant_filter_in_a_loop():
    x, w = normal(1, 32, 8, 8), normal(32, 32, 3, 3) / 16

    def loss(convolve, x):
        y = convolve(x, w, (1, 1), [(1, 1)] * 2, rhs_dilation=(1, 1), feature_group_count=1)
        return jnp.sin(y).sum()

    def descend(x):
        return x - ipu_ops.gradients(loss(constant_filters.convolve, x), [x])[0] / 8

    actual = ipu_ops.function(lambda x: ipu_ops.repeat(2, descend, [x]))(x)
    for _ in range(2):
        x = x - jax.grad(partial(loss, lax.conv_general_dilated))(x) / 8
    assert_close(jax.tree.leaves(actual)[0], x)


def tap_by_tap(x, kernel, cotangent, stride, pad):
    """A convolution and its two gradients in NumPy, which multiplies only what has to meet."""
    padded = np.pad(x, [(0, 0), (pad, pad), (pad, pad), (0, 0)])
    y, dx, dk = np.zeros_like(cotangent), np.zeros_like(padded), np.zeros_like(kernel)
    for tap in np.ndindex(kernel.shape[:2]):
        along = zip(tap, y.shape[1:3], strict=True)
        read = np.s_[:, *(slice(t, t + (n - 1) * stride + 1, stride) for t, n in along)]
        y += np.einsum("bhwf,fo->bhwo", padded[read], kernel[tap])
        dx[read] += np.einsum("bhwo,fo->bhwf", cotangent, kernel[tap])
        dk[tap] = np.einsum("bhwf,bhwo->fo", padded[read], cotangent)
    return y, dx[:, pad : pad + x.shape[1], pad : pad + x.shape[2]], dk


@pytest.mark.parametrize("spoilt", ["input", "cotangent"])
@pytest.mark.parametrize(
    ("size", "taps", "stride", "features"),
    [(18, 3, 1, 6), (9, 3, 2, 6), (9, 1, 2, 2), (11, 5, 3, 2)],
)
def test_a_nan_reaches_only_the_results_that_read_it(size, taps, stride, features, spoilt):
    layer = conv((stride, stride), [(taps // 2, taps // 2)] * 2)
    arrays = whole_numbers((2, size, size, features)), whole_numbers((taps, taps, features, 5))
    fn, cotangent, x, kernel = with_gradients(layer, *arrays)
    if spoilt == "input":
        x[0, 0, 4, 1] = x[1, -1, -1, 0] = np.nan
    else:
        cotangent[1, 2, 1, 3] = np.nan
    actual = jit(rewritten(fn, cotangent, x, kernel))(cotangent, x, kernel)
    assert_same(actual, tap_by_tap(x, kernel, cotangent, stride, taps // 2))


@pytest.mark.parametrize("kind", POOLS)
@pytest.mark.parametrize("stride", [2, 3])
def test_pooling_keeps_infinities_and_nans_in_their_windows(kind, stride):
    fn, cotangent, x = with_gradients(pool(kind, (3, 3), (stride,) * 2), whole_numbers((11, 11)))
    x[1, 1], x[7, 4], x[4, 7], cotangent[2, 2] = np.inf, -np.inf, 2.0**20, np.nan
    check(fn, cotangent, x)


@pytest.mark.parametrize("shape", [(2, 2, 32, 15, 14), (2, 1, 32, 7, 8)])
def test_a_pixel_without_data_spoils_only_its_own_windows(shape):
    x, w = normal(*shape), normal(32, 32, 3, 3) / 17
    options = {"rhs_dilation": (1, 1), "feature_group_count": 1}
    ours, direct = (
        jit(jax.vmap(lambda x, fn=fn: fn(x, w, (1, 1), [(1, 1)] * 2, **options)))
        for fn in (constant_filters.convolve, lax.conv_general_dilated)
    )
    expected, rng = np.array(direct(x)), np.random.default_rng(0)
    for mark in (np.nan, np.inf, -9999, 1e20, 3e38):
        for channels in (0, slice(None)):
            marked, (row, column) = x.copy(), rng.integers(shape[-2:])
            marked[1, 0, channels, row, column] = mark
            is_near = np.zeros(expected.shape, bool)
            is_near[1, 0, :, max(row - 1, 0) : row + 2, max(column - 1, 0) : column + 2] = True
            assert_close(np.array(ours(marked))[~is_near], expected[~is_near])


def test_ordinary_activations_take_the_shortcut():
    x = np.maximum(normal(2, 15, 14, 32), 0) * np.exp(normal(2, 15, 14, 1) / 2)
    assert winograd.is_accurate(x, normal(3, 3, 32, 32), [(1, 1)] * 2, 4)
