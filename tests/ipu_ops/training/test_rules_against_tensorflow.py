import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose
from sparse_support import work_on_whole

from ipu_ops import Variable, extend, optimizers

pytestmark = pytest.mark.usefixtures("default_emitter")

ROWS = 211
PENALTIES = {
    "l1_regularization_strength": 0.3,
    "l2_regularization_strength": 0.2,
    "l2_shrinkage_regularization_strength": 0.1,
    "beta": 0.4,
}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdagradOptimizer", {"initial_accumulator_value": 0.3}),
        ("AdadeltaOptimizer", {"rho": 0.8, "epsilon": 1e-2}),
        ("FtrlOptimizer", {"initial_accumulator_value": 0.0}),
        ("FtrlOptimizer", {"learning_rate_power": -0.3, **PENALTIES}),
    ],
)
def test_a_table_and_a_dense_weight(name, options):
    random = np.random.default_rng(0)
    starts = [random.normal(size=shape).astype(np.float32) for shape in [(ROWS, 2), (2, 3)]]
    ours, theirs = list(map(Variable, starts)), list(map(tf.Variable, starts))
    optimizer = getattr(optimizers, name)(0.5, **options)
    reference = getattr(tf.compat.v1.train, name)(0.5, **options)

    def step(ids):
        optimizer.minimize(jnp.sin(ours[0][ids] @ ours[1]).sum())
        return [], None

    program = extend.Program(step, [np.zeros(5, np.int32)], owner=step)
    for ids in random.integers(0, 8, (6, 5), np.int32):
        program(ids)
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sin(tf.gather(theirs[0], ids) @ theirs[1]))
        grads = tape.gradient(loss, theirs)
        if name == "AdadeltaOptimizer":  # Ours decays the state of every row.
            grads = map(tf.convert_to_tensor, grads)
        reference.apply_gradients(zip(grads, theirs, strict=True))
    for mine, expected in zip(ours, theirs, strict=True):
        assert_allclose(mine, expected, atol=2e-5)
    assert name == "AdadeltaOptimizer" or not work_on_whole(program, ROWS)


@pytest.mark.parametrize(
    ("name", "argument", "value"),
    [
        ("AdagradOptimizer", "initial_accumulator_value", 0.0),
        ("FtrlOptimizer", "learning_rate_power", 0.5),
        ("FtrlOptimizer", "l1_regularization_strength", -1),
        ("FtrlOptimizer", "beta", float("nan")),
    ],
)
def test_settings_out_of_range_are_refused(name, argument, value):
    with pytest.raises(ValueError, match=f"`{argument}` must be finite and"):
        getattr(optimizers, name)(0.1, **{argument: value})
