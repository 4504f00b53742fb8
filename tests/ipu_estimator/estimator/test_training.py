import logging
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from compilations import compilations
from estimator_support import Fetch, estimator, numbers, scalars, summing, unsaved, variables
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import increasing

import ipu_ops
from ipu_estimator import (
    EstimatorSpec,
    IPUEstimator,
    IPUEstimatorSpec,
    ModeKeys,
    NanLossDuringTrainingError,
    get_global_step,
    hooks,
    metrics,
    summary,
    summary_iterator,
)
from ipu_ops import Dataset, optimizers

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(200, 2, 3)), RANDOM.normal(size=(200, 2))
START = {"w": np.float32([0.5, -0.3, 0.1]), "b": np.float32(0.2)}


def loss_of(weights, x, y):
    return jnp.mean((jnp.tanh(x @ weights["w"]) + weights["b"] - y) ** 2)


def regression(features, labels, mode, params):
    weights = {name: ipu_ops.get_variable(name, initializer=x) for name, x in START.items()}
    labels = jnp.zeros(len(features)) if labels is None else labels
    loss = loss_of(weights, features, labels)
    optimizer = optimizers.CrossReplicaOptimizer(optax.adam(0.05))
    if (window := params.get("window", 1)) > 1:
        optimizer = optimizers.GradientAccumulationOptimizerV2(optimizer, window)
    return EstimatorSpec(mode, features @ weights["w"], loss, optimizer.minimize(loss))


def regression_data():
    return Dataset.from_tensor_slices((X, Y))


gradient = jax.jit(jax.grad(loss_of))


def train_in_plain_loop(updates, replicas, window):
    weights, adam = START, optax.adam(0.05)
    state, batches = adam.init(weights), zip(X, Y, strict=True)
    for _ in range(updates):
        grads = [gradient(weights, *next(batches)) for _ in range(replicas * window)]
        change, state = adam.update(jax.tree.map(lambda *g: sum(g) / replicas, *grads), state)
        weights = optax.apply_updates(weights, change)
    return weights


def test_replicated_losses_are_logged_once_per_loop(tmp_path, devices):
    def model_fn(features, labels, mode):
        loss = ipu_ops.cross_replica_sum(features)
        return EstimatorSpec(mode, loss=loss, train_op=loss)

    hook = Fetch()
    model = estimator(
        model_fn, tmp_path, 2, 4, devices, save_summary_steps=1, log_step_count_steps=1
    )
    model.train(lambda: increasing(10, [1]).map(lambda x: (x, x)).batch(1), [hook], steps=6)
    (file,) = tmp_path.glob("*tfevents*")
    values = [(e.step, v) for e in summary_iterator(file) for v in e.summary.value]
    losses = [(step, value.simple_value) for step, value in values if "loss" in value.tag]
    assert losses == [(0, 14), (2, 16), (4, 18)]
    assert len(hook.results) == 3
    assert variables(model) == {"global_step": 6}


@settings(max_examples=8)
@example(windows_per_loop=2, replicas=4, window=3, devices=4, updates=5)
@example(windows_per_loop=3, replicas=8, window=1, devices=2, updates=4)
@given(
    windows_per_loop=st.integers(1, 5),
    replicas=st.sampled_from([1, 2, 4, 8]),
    window=st.integers(1, 3),
    devices=st.sampled_from([1, 2, 4]),
    updates=st.integers(2, 7),
)
def test_layout_does_not_change_the_weights(
    tmp_path_factory, windows_per_loop, replicas, window, devices, updates
):
    directory, loop = tmp_path_factory.mktemp("model"), windows_per_loop * window
    model = estimator(regression, directory, loop, replicas, devices, {"window": window})
    model.train(regression_data, steps=updates * window)
    for name, expected in train_in_plain_loop(updates, replicas, window).items():
        np.testing.assert_allclose(model.get_variable_value(name), expected, atol=2e-5)
    assert model.get_variable_value("global_step") == updates * window


def test_steps_are_relative_and_max_steps_absolute(tmp_path):
    model = estimator(summing, tmp_path, loop=4)
    assert model.train(numbers(99), steps=3) is model
    assert variables(model) == {"global_step": 3, "total": 3}
    model.train(numbers(99), steps=5).train(numbers(99), max_steps=10)
    model.train(lambda: pytest.fail("There is nothing to run."), max_steps=9)
    assert variables(model) == {"global_step": 10, "total": 3 + 10 + 1}


def test_an_input_that_ends_before_the_steps_is_logged(tmp_path, caplog):
    model = estimator(summing, tmp_path, loop=2)
    model.train(numbers(3), steps=3).train(numbers(1))
    model.train(numbers(9), [hooks.StopAtStepHook(1)], steps=9)
    assert caplog.messages == []
    model.train(numbers(3), steps=5).train(numbers(1), max_steps=20)
    assert [record.levelname for record in caplog.records] == ["WARNING"] * 2
    assert "after 3 of the 5 steps to run, at global step 9" in caplog.messages[0]
    assert "after 1 of the 11 steps" in caplog.messages[1]
    assert "`dataset.repeat()`" in caplog.messages[1]


def test_the_final_loss_is_logged_though_no_summary_is_due(tmp_path, caplog):
    caplog.set_level(logging.INFO, "ipu_estimator")
    unsaved(summing, tmp_path, loop=2).train(numbers(6))
    assert caplog.messages == ["loss = 0.5, step = 0", "final loss = 4.5, step = 4"]
    assert scalars(tmp_path, "loss") == [(0, 0.5)]


def test_intervals_may_exceed_any_run(tmp_path):
    model = estimator(summing, tmp_path, loop=sys.maxsize, save_summary_steps=sys.maxsize)
    assert model.train(numbers(4)).evaluate(numbers(3))["mean"] == 6 + 1


def test_one_replica_trains_on_short_batches_to_the_end(tmp_path):
    batches = [np.ones(size) for size in (3, 3, 1, 3, 2)]
    model = estimator(summing, tmp_path, loop=4).train(lambda: batches)
    assert variables(model) == {"global_step": 5, "total": 12}


def test_replicas_train_on_short_and_left_over_batches(tmp_path, devices):
    batches = [np.full(size, size) for size in (2, 2, 1, 2, 2, 2, 2, 2, 2, 2, 1)]
    model = estimator(summing, tmp_path, 3, 4, devices).train(lambda: batches)
    assert variables(model) == {"global_step": 3, "total": 38}


def test_empty_data_warns(tmp_path):
    with pytest.warns(UserWarning, match="empty"):
        model = estimator(summing, tmp_path).train(lambda: numbers(4)().take(0))
    assert model.get_variable_value("global_step") == 0


def test_each_step_sees_its_own_number_and_inference_the_checkpoints(tmp_path):
    def model_fn(features, mode):
        step = get_global_step() + 0
        total = ipu_ops.get_variable("total", initializer=0)
        return EstimatorSpec(mode, step, step, total.assign_add(step**2))

    model = estimator(model_fn, tmp_path, loop=3).train(numbers(9), steps=5)
    assert model.get_variable_value("total") == 0 + 1 + 4 + 9 + 16
    assert model.evaluate(numbers(4)) == {"loss": 5, "global_step": 5}
    assert list(model.predict(numbers(4))) == [5] * 4


def test_a_nan_loss_stops_training_before_it_is_saved(tmp_path):
    model = estimator(summing, tmp_path, loop=2, save_checkpoints_steps=2)
    with pytest.raises(NanLossDuringTrainingError, match="step 3"):
        model.train(lambda: [np.float32([x]) for x in (1, 2, 3, np.nan)])
    assert variables(model) == {"global_step": 2, "total": 3}


def test_minimize_changes_nothing_outside_training(tmp_path, devices):
    model = estimator(regression, tmp_path, 2, 4, devices, {"window": 2})
    weights = variables(model.train(regression_data, steps=2))
    data = regression_data().take(21)
    loss = np.mean([loss_of(weights, x, y) for x, y in data])
    np.testing.assert_allclose(model.evaluate(lambda: data)["loss"], loss, rtol=1e-5)
    predictions = list(model.predict(lambda: data))
    np.testing.assert_allclose(predictions, (X[:21] @ weights["w"]).ravel(), atol=1e-5)


def test_repeated_calls_compile_nothing(tmp_path, devices):
    totals = []

    def model_fn(features, mode):
        spec = summing(features, mode)
        summary.scalar("mean", spec.loss)
        return IPUEstimatorSpec(
            mode,
            spec.predictions,
            spec.loss,
            spec.train_op,
            {"mean": metrics.mean(spec.predictions)},
            host_call=(lambda loss: None, [spec.loss]),
            training_hooks=[Fetch(spec.loss)],
        )

    def use(steps):
        model.train(numbers(99, 2), steps=steps)
        totals.append(model.evaluate(numbers(19, 2))["mean"] - 9)
        assert min(model.predict(numbers(19, 2))) == totals[-1]

    model = estimator(model_fn, tmp_path, 3, 4, devices)
    use(steps=4)
    with compilations() as compiled:
        use(steps=2)
        use(steps=7)
    assert compiled == []
    assert totals == np.cumsum([sum(range(8 * steps)) for steps in (4, 2, 7)]).tolist()


def test_host_call_runs_for_each_step_with_variables_and_summaries(tmp_path, devices):
    def on_host(first, step):
        seen = ipu_ops.get_variable("seen", initializer=0.0, trainable=False)
        assert step == get_global_step().numpy()
        summary.scalar("first", first)
        return seen.assign(10 * seen + first[0] / 4 + 1)

    def model_fn(features, mode):
        loss = ipu_ops.cross_replica_mean(features)
        call = on_host, [features, get_global_step()]
        return IPUEstimatorSpec(mode, loss=loss, train_op=loss, host_call=call)

    model = estimator(model_fn, tmp_path, 2, 4, devices).train(numbers(99), steps=3)
    assert model.get_variable_value("seen") == 123
    model.train(numbers(99), steps=1)
    estimator(model_fn, tmp_path, 2, 4, devices).train(numbers(99), steps=2)
    assert variables(model) == {"global_step": 6, "seen": 123112}
    assert scalars(tmp_path, "first") == list(enumerate([0, 4, 8, 0, 0, 4]))


def test_host_call_may_take_no_arrays(tmp_path):
    steps = []

    def model_fn(features, mode):
        call = lambda: steps.append(get_global_step().numpy()), []
        return IPUEstimatorSpec(mode, loss=features, train_op=features, host_call=call)

    unsaved(model_fn, tmp_path, loop=2).train(numbers(3))
    assert steps == [0, 1, 2]


def test_the_seed_fixes_initial_values_and_defaults_to_zero(tmp_path):
    def model_fn(features, mode):
        return EstimatorSpec(mode, predictions=ipu_ops.get_variable("w", [1]) + features)

    def initial(seed):
        with warnings.catch_warnings(action="ignore"):
            return next(estimator(model_fn, tmp_path, tf_random_seed=seed).predict(numbers(1)))

    assert initial(None) == initial(0) != initial(1)


def test_batch_sizes_are_shared_among_replicas(tmp_path):
    seen = []

    def model_fn(features, mode, params, config):
        seen.append((mode, dict(params), config.model_dir))
        params["list"].append("changed")
        return summing(features, mode)

    def input_fn(params, mode):
        return numbers(99, params.get("batch_size", 1))().take(4)

    config = estimator(summing, tmp_path, replicas=2).config
    model = IPUEstimator(model_fn, config=config, params={"list": []}, train_batch_size=6)
    assert model.train(input_fn).get_variable_value("total") == sum(range(12))
    model.evaluate(input_fn)
    sizes = [(mode, params.get("batch_size"), directory) for mode, params, directory in seen]
    assert sizes == [(ModeKeys.TRAIN, 3, str(tmp_path)), (ModeKeys.EVAL, None, str(tmp_path))]
    assert model.params == {"list": []}
    assert model.model_fn is model_fn


@pytest.mark.parametrize(
    ("wanted", "is_terminal", "is_shown"),
    [(True, False, True), (None, True, True), (None, False, False), (False, True, False)],
)
def test_progress_bar(tmp_path, capsys, monkeypatch, wanted, is_terminal, is_shown):
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    unsaved(summing, tmp_path, loop=2, progress_bar=wanted).train(numbers(9), steps=5)
    out, err = capsys.readouterr()
    assert ("\r" in err) == is_shown
    is_silent = wanted is False
    assert not err if is_silent else all(part in err for part in ("5/5", "loss=4", "examples/s"))
    assert not out
