import numpy as np
import optax
import pytest
from estimator_support import estimator, numbers

import ipu_ops
from ipu_estimator import EstimatorSpec
from ipu_ops.optimizers import AdamOptimizer, OptaxOptimizer


def model(make, order):
    def model_fn(features, mode):
        weights = {name: ipu_ops.get_variable(name, initializer=1.0) for name in "ab"}
        updates = []
        for name in order:
            optimizer, w = make(), weights[name]
            updates += [optimizer.minimize(w**2, var_list=[w]) for _ in range(1 + (name == "a"))]
        return EstimatorSpec(mode, loss=features.sum(), train_op=updates)

    return model_fn


@pytest.mark.parametrize(
    "make",
    [lambda: AdamOptimizer(0.1), lambda: OptaxOptimizer(optax.sgd(lambda step: 0.1 / (1 + step)))],
    ids=["slots", "only a counter"],
)
def test_optimizers_find_their_state_in_any_order(make, tmp_path):
    unbroken = estimator(model(make, "ab"), tmp_path / "unbroken").train(numbers(6))
    for order in ("ab", "ba", "ab"):
        resumed = estimator(model(make, order), tmp_path / "resumed").train(numbers(2))
    for name in "ab":
        expected = unbroken.get_variable_value(name)
        np.testing.assert_allclose(resumed.get_variable_value(name), expected, rtol=1e-6)


def test_an_optimizer_in_place_of_its_update_is_refused():
    with pytest.raises((TypeError, ValueError), match="result of an update"):
        EstimatorSpec("train", loss=np.float32(0), train_op=[np.float32(0), AdamOptimizer()])
