"""Each call of an estimator sees the Python values and the configuration of that moment."""

import types

import jax
import numpy as np
import pytest
from compilations import compilations
from estimator_support import estimator, numbers, summing

import ipu_ops
from ipu_estimator import EstimatorSpec, IPUEstimator, RunConfig, hooks

pytestmark = pytest.mark.filterwarnings("ignore:There is no checkpoint")


def test_closures_and_params_are_read_in_every_call(tmp_path):
    knobs, box, table = {"rate": 0.5}, types.SimpleNamespace(shift=0.0), np.ones(2, "f")

    def model_fn(features, mode, params):
        w = ipu_ops.get_variable("w", initializer=1.0)
        op = ipu_ops.optimizers.SGD(knobs["rate"]).minimize(w * 1.0)
        return EstimatorSpec(mode, features * (w * table).sum() + params["box"].shift, 0.0, op)

    model = estimator(model_fn, tmp_path, params={"box": box}).train(numbers(1))
    assert list(model.predict(numbers(3, 2))) == [0, 1, 2]
    knobs["rate"], box.shift, table[:] = 0.25, 100.0, 20
    assert list(model.train(numbers(1)).predict(numbers(3, 2))) == [100, 110, 120]


def test_new_functions_and_arrays_with_the_same_meaning_compile_nothing(tmp_path):
    def model_fn(features, mode):
        policy = jax.checkpoint_policies.save_only_these_names("kept")
        w = ipu_ops.get_variable("w", initializer=np.ones(2))
        loss = jax.checkpoint(lambda w: jax.nn.relu(w * features).sum(), policy=policy)(w * table)
        return EstimatorSpec(mode, loss=loss, train_op=ipu_ops.optimizers.SGD(1.0).minimize(loss))

    table = np.ones(2, "f")
    model = estimator(model_fn, tmp_path).train(lambda: [np.full(2, 0.25)])
    table = np.full(2, 2, "f")
    with compilations() as compiled:
        model.train(lambda: [np.full(2, 0.25)])
    assert (model.get_variable_value("w").tolist(), compiled) == ([0.25, 0.25], [])


def test_one_call_never_mixes_old_and_new_values(tmp_path):
    knobs = {"scale": 1.0}

    def model_fn(features, mode):
        return EstimatorSpec(mode, features * knobs["scale"])

    items = estimator(model_fn, tmp_path).predict(numbers(5, 2))
    assert next(items) == 0
    knobs["scale"] = 10.0
    assert [next(items) for _ in range(3)] == [1, 2, 3]
    with pytest.raises(RuntimeError, match="changed during this call"):
        next(items)


def test_a_model_that_draws_from_numpy_has_not_changed(tmp_path):
    rng = np.random.default_rng(0)

    def model_fn(features, mode):
        return EstimatorSpec(mode, features + (rng.random() < 2) * rng.random())

    assert np.floor(list(estimator(model_fn, tmp_path).predict(numbers(3, 2)))).tolist() == [
        0,
        1,
        2,
    ]


def count_replicas():
    return int(ipu_ops.compile(lambda: ipu_ops.cross_replica_sum(1))[0])


def test_an_estimators_options_apply_to_its_calls_alone(tmp_path):
    inside, hook = [], hooks.SessionRunHook()
    hook.end = lambda session: inside.append(count_replicas())
    model = estimator(summing, tmp_path / "four", replicas=4).train(numbers(4), [hook])
    items = model.predict(numbers(9))
    assert (next(items), inside, count_replicas()) == (6, [4], 1)
    model.export_saved_model(tmp_path / "export", lambda: np.ones(1))
    assert count_replicas() == 1
    assert list(IPUEstimator(summing, tmp_path / "one", RunConfig()).predict(numbers(1))) == [0]
    assert list(items) == list(range(7, 15))
