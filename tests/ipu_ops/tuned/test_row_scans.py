"""A scan that keeps its rows apart is one call of the kernels, with XLA's results."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from kernel_cases import MIXING_CELLS, ROW_CELLS, Dice, assert_close, run_tuned, with_gradients

from ipu_ops import tuned

pytestmark = pytest.mark.skipif(
    not tuned.is_available(jax.default_backend()), reason="the kernels are not in use"
)


def loops_left(fn, args):
    names = [eqn.primitive.name for eqn in jax.make_jaxpr(tuned.tune(fn))(*args).eqns]
    return names.count("while") + names.count("scan")


def in_turn(cells):
    def run(w, h, xs):
        for cell in cells:
            h, xs = lax.scan(lambda h, x, cell=cell: (cell(h, x, w), h), h, xs, reverse=True)
        return h, xs

    dice = Dice(0)
    return run, (dice.floats(72, 72) / 9, dice.floats(59, 72), dice.floats(4, 59, 72))


@pytest.mark.parametrize(("cells", "left"), [(ROW_CELLS, 0), (MIXING_CELLS, len(MIXING_CELLS))])
def test_only_a_scan_whose_rows_meet_stays_a_loop(cells, left):
    fn, args = in_turn(cells)
    assert loops_left(fn, args) == left
    assert_close(run_tuned(fn, args, threads=3), jax.jit(fn)(*args))


@pytest.mark.parametrize("cell", [nn.OptimizedLSTMCell, nn.GRUCell])
def test_a_layer_and_its_gradient_do_not_depend_on_the_threads(cell):
    dice, model = Dice(1), nn.RNN(cell(72))
    x = dice.floats(21, 5, 24)
    types = jax.eval_shape(model.init, jax.random.key(0), x)
    weights = jax.tree.map(lambda w: dice.floats(*w.shape) / 8, types)
    fn, args = with_gradients(model.apply, dice, weights, x)
    assert loops_left(fn, args) == 0
    found = run_tuned(fn, args, threads=4)
    assert_close(found, jax.jit(fn)(*args))
    np.testing.assert_equal(*jax.device_get([found, run_tuned(fn, args, threads=1)]))


def test_a_nan_spoils_only_the_later_steps_of_its_row():
    fn, (w, h, xs) = in_turn(ROW_CELLS[:1])
    xs[2, 7, 3] = np.nan
    spoiled = jnp.isnan(run_tuned(fn, (w, h, xs))[1]).any(-1)
    assert np.argwhere(spoiled).tolist() == [[0, 7], [1, 7]]
