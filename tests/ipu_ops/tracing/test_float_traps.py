"""`IPUConfig.floating_point_behaviour`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from estimator_support import numbers, summing

import ipu_ops
from ipu_estimator import IPUEstimator, IPURunConfig, RunConfig
from ipu_ops import optimizers


def trapping(option, ipus=1):
    config = ipu_ops.IPUConfig()
    config.auto_select_ipus = ipus
    setattr(config.floating_point_behaviour, option, True)
    return config


@pytest.mark.parametrize(
    ("option", "trapped"),
    [("inv", [0]), ("div0", [1]), ("oflo", [1]), ("set_all", [0, 1]), ("nanoo", [])],
)
def test_each_option_traps_its_own_values(option, trapped):
    divide = ipu_ops.function(lambda x: x / 0)
    assert np.isnan(divide(0.0))
    trapping(option).configure_ipu_system()
    for x, name in enumerate(["A NaN", "An infinity"]):
        if x in trapped:
            with pytest.raises(FloatingPointError, match=f"{name} reached a result"):
                divide(float(x))
        else:
            assert not np.isfinite(divide(float(x)))


def test_a_trap_on_any_replica_leaves_the_last_good_weights():
    trapping("inv", ipus=2).configure_ipu_system()
    w = ipu_ops.Variable(0.0, name="w")
    optimizer = optimizers.CrossReplicaOptimizer(optimizers.SGD(1.0))
    infeed = ipu_ops.IPUInfeedQueue(iter(np.float32([1, 9, 1, -1, 1, 1])))

    def step(x):
        return optimizer.minimize(w * jnp.sqrt(x))

    with pytest.raises(FloatingPointError, match="variable 'w'"):
        ipu_ops.compile(lambda: ipu_ops.repeat(3, step, [], infeed))
    assert w.numpy() == -2


def test_values_that_are_discarded_pass():
    trapping("set_all").configure_ipu_system()

    def masked(x):
        return jax.nn.softmax(jnp.where(x > 0, jnp.log(x), -jnp.inf))

    np.testing.assert_allclose(ipu_ops.compile(masked, [[-1.0, 1.0, 3.0]]), [[0, 0.25, 0.75]], 1e-6)


@pytest.mark.filterwarnings("ignore:There is no checkpoint")
def test_an_estimators_predictions_are_trapped(tmp_path):
    config = RunConfig(IPURunConfig(ipu_options=trapping("set_all")))
    model = IPUEstimator(lambda features, mode: summing(1 / features, mode), tmp_path, config)
    with pytest.raises(FloatingPointError, match="An infinity reached"):
        list(model.predict(numbers(2)))
