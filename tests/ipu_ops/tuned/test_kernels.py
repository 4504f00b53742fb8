"""The kernels give XLA's results, forward and backward, for any shapes and number of threads."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import kernel_cases as cases
import numpy as np
import pytest
import scipy.special
from jax import lax
from kernel_cases import Dice, assert_close, run_tuned

from ipu_ops.tuned import pooling

pytestmark = pytest.mark.usefixtures("libraries")

COUNTS = {
    cases.convolution: 30,
    cases.pooling: 5,
    cases.product: 10,
    cases.program: 14,
    cases.network: 5,
    cases.recurrence: 2,
}


@pytest.mark.parametrize(("kind", "seed"), [(k, seed) for k in COUNTS for seed in range(COUNTS[k])])
def test_results_are_those_of_xla_whatever_the_threads(kind, seed, libraries):
    fn, args = kind(seed)
    kernels = libraries[seed % len(libraries)]
    found = run_tuned(fn, args, kernels, threads=[5, 2, 3, 19][seed % 4])
    assert_close(found, jax.jit(fn)(*args))
    if seed % 3 == 0:
        np.testing.assert_equal(*jax.device_get([found, run_tuned(fn, args, kernels, threads=1)]))


@pytest.mark.parametrize("seed", range(100, 112))
def test_a_nan_spoils_only_the_results_that_depend_on_it(seed, libraries):
    dice = Dice(seed)
    convolve, x, w = cases.plain_convolution(dice)
    fn, (cotangent, _, _) = cases.with_gradients(convolve, dice, x, w)

    def marked(array):
        marks = np.zeros_like(array)
        marks.flat[dice.random.integers(array.size, size=2)] = 1
        return marks

    def results(x, cotangent, *, others):
        y, (_, of_kernel) = fn(others[0], x, others[2])
        return y, of_kernel, fn(cotangent, others[1], others[2])[1][0]

    # With ones for the other operands, a result counts the marked elements that it reads.
    marks, others = [marked(x), marked(cotangent)], (cotangent, x, w)
    counts = jax.jit(results)(*marks, others=jax.tree.map(np.ones_like, others))
    spoiled = [np.where(m, np.nan, array) for m, array in zip(marks, (x, cotangent), strict=True)]
    found = run_tuned(
        lambda *args: results(*args[:2], others=args[2]),
        [*spoiled, others],
        libraries[seed % len(libraries)],
    )
    for result, count in zip(found, counts, strict=True):
        np.testing.assert_array_equal(np.isnan(result), count > 0)


def test_a_nan_stays_in_its_row_or_column():
    x, w = Dice(0).floats(130, 40), Dice(1).floats(40, 50)
    x[7, 3] = np.nan
    rows, columns = run_tuned(lambda x, w: (jax.nn.softmax(jax.nn.relu(x @ w)), x.sum(0)), [x, w])
    np.testing.assert_array_equal(np.isnan(rows), np.tile(np.arange(130) == 7, (50, 1)).T)
    assert np.flatnonzero(np.isnan(columns)).tolist() == [3]


FUNCTIONS = {
    lax.exp: np.exp,
    lax.expm1: np.expm1,
    lax.log: np.log,
    lax.log1p: np.log1p,
    lax.tanh: np.tanh,
    lax.logistic: scipy.special.expit,
    lax.erf: scipy.special.erf,
    lax.erfc: scipy.special.erfc,
    lax.sqrt: np.sqrt,
    lax.rsqrt: lambda x: 1 / np.sqrt(x),
    lax.sign: np.sign,
    lax.is_finite: np.isfinite,
}


def test_functions_are_right_to_a_few_units_in_the_last_place(libraries):
    sizes = np.concatenate(
        [np.geomspace(1e-30, 3e38, 3000), np.linspace(0, 110, 9000), [np.inf, np.nan]]
    )
    x = np.concatenate([sizes, -sizes, [-1]]).astype(np.float32)
    with np.errstate(all="ignore"):
        wanted = [fn(x.astype(np.float64)).astype(np.float32) for fn in FUNCTIONS.values()]
    for kernels in libraries:
        found = run_tuned(lambda x: [fn(x) for fn in FUNCTIONS], [x], kernels)
        for fn, a, b in zip(FUNCTIONS, found, wanted, strict=True):
            error = 6e-6 if fn is lax.erfc else 4e-7  # Its tail magnifies the rounding of x².
            np.testing.assert_allclose(a, b, rtol=error, atol=3e-38, err_msg=fn.__name__)


def test_comparisons_and_extremes_treat_special_values_as_numpy_does():
    special = np.float32([np.nan, -np.inf, -1, 0, 1, np.inf])
    a, b = (np.tile(x.ravel(), 120) for x in np.meshgrid(special, special))

    def fn(a, b, xp=jnp):
        truths = a == b, a != b, a < b, a <= b, a > b, a >= b, (a > 0) | (b > 0), (a > 0) ^ (b > 0)
        rows = (b - 1).reshape(-1, 9)
        return [*truths, xp.maximum(a, b), xp.minimum(a, b), rows.max(1), (rows > 0).max(1)]

    np.testing.assert_equal(jax.device_get(run_tuned(fn, [a, b])), fn(a, b, np))


@pytest.mark.parametrize(
    "weights",
    [lambda m: m, lambda m: m.T.astype(float).T, lambda m: m[:, :1], lambda m: m.astype(int)],
)
def test_a_product_with_a_mask_hides_a_nan_where_it_does_in_xla(weights):
    def loss(x):
        return (jnp.log(x) * weights(x > 0)).sum(1)

    x = Dice(0).floats(70, 80)
    np.testing.assert_allclose(*run_tuned(loss, [x]), jax.jit(loss)(x), rtol=1e-5)


def test_pooling_finds_a_maximum_that_was_rounded_differently(monkeypatch):
    """XLA may compute a pooled array twice, once with fused multiply-adds and once without."""

    def pool(x):
        return lax.reduce_window(x, -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")

    fn, args = cases.with_gradients(pool, Dice(0), Dice(1).floats(8, 16, 16, 8))
    rounding = vars(lax) | {"max": lambda a, b: lax.max(a, b) * np.float32(1 + 2**-23)}
    monkeypatch.setattr(pooling, "lax", SimpleNamespace(**rounding))
    assert_close(run_tuned(fn, args), jax.jit(fn)(*args))


@pytest.mark.parametrize("mode", ["fill", "promise_in_bounds"])
def test_a_label_out_of_range_is_treated_as_by_xla(mode):
    x, labels = Dice(0).floats(120, 40), np.arange(-60, 60)[:, None]
    fn, args = cases.with_gradients(lambda x: jnp.take_along_axis(x, labels, 1, mode), Dice(1), x)
    np.testing.assert_equal(
        *jax.device_get([run_tuned(fn, args), jax.tree.leaves(jax.jit(fn)(*args))])
    )


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, np.int32, np.complex64])
def test_other_types_keep_their_results(dtype):
    x, w = (
        Dice(0).floats(*shape).round().astype(dtype) for shape in [(4, 16, 9, 9), (8, 16, 3, 3)]
    )

    def fn(x, w):
        return lax.conv(x, w, (1, 1), "SAME"), jnp.einsum("bcij,bdij->bcd", x, x)

    np.testing.assert_equal(*jax.device_get([run_tuned(fn, [x, w]), list(jax.jit(fn)(x, w))]))


@pytest.mark.parametrize(
    "step",
    [
        lambda x, i: x / 2 + x[::-1],
        lambda x, i: x / 2 + lax.optimization_barrier(x)[::-1],
        lambda x, i: x - lax.dynamic_slice_in_dim(x, i, 1) / 2,
        lambda x, i: lax.dynamic_update_slice_in_dim(x, x[:2, ::-1] * 2, i - 1, 0),
        lambda x, i: lax.dynamic_update_slice_in_dim(lax.stop_gradient(x * 2), x[1:] + 1, i, 0),
        lambda x, i: jnp.tanh(x @ x[0, :64]) - x,
    ],
)
def test_a_state_that_is_updated_in_place_is_read_first(step):
    def loop(x):
        return lax.while_loop(lambda s: s[1] < 4, lambda s: (step(*s), s[1] + 1), (x, 0))[0]

    x = Dice(0).floats(3, 640, 64) / 8
    assert_close(run_tuned(loop, [x], threads=3), jax.jit(loop)(x))
