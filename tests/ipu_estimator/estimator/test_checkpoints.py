import jax.numpy as jnp
import numpy as np
import pytest
from estimator_support import Crash, CrashAt, estimator, numbers, summing, variables

import ipu_ops
from ipu_estimator import EstimatorSpec, ModeKeys, hooks, latest_checkpoint
from ipu_ops import Dataset, errors, layers, optimizers

X = np.random.default_rng(0).normal(size=(64, 3))


def saved_steps(directory):
    return sorted(int(path.stem.split("-")[1]) for path in directory.glob("*.index"))


def network(features, mode, params):
    x = layers.Dense(4, use_bias=False)(features)
    if params["per_replica"]:
        x = layers.BatchNormalization(momentum=0.5)(x, training=mode == ModeKeys.TRAIN)
        x = layers.Dropout(0.3)(x, training=mode == ModeKeys.TRAIN)
    loss = jnp.mean((layers.Dense(1)(x) - features[:, :1]) ** 2)
    optimizer = optimizers.CrossReplicaOptimizer(optimizers.AdamOptimizer(0.05))
    return EstimatorSpec(mode, loss=loss, train_op=optimizer.minimize(loss))


def shuffled(batch):
    return lambda: Dataset.from_tensor_slices(X).shuffle(64).repeat().batch(batch)


def assert_same_variables(model, other, atol):
    found, expected = variables(model), variables(other)
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], atol=atol, err_msg=name)


def test_resuming_after_a_crash_equals_an_unbroken_run(tmp_path, devices):
    def make(name):
        settings = {"tf_random_seed": 7, "save_checkpoints_steps": 4}
        return estimator(network, tmp_path / name, 2, 4, devices, {"per_replica": True}, **settings)

    unbroken = make("unbroken").train(shuffled(4), max_steps=9)
    with pytest.raises(Crash):
        make("broken").train(shuffled(4), [CrashAt(6)], max_steps=9)
    assert saved_steps(tmp_path / "broken") == [0, 4]
    assert_same_variables(make("broken").train(shuffled(4), max_steps=9), unbroken, atol=0)


def test_resuming_on_another_replica_count_equals_an_unbroken_run(tmp_path):
    def train(name, replicas, devices, steps):
        model = estimator(network, tmp_path / name, 2, replicas, devices, {"per_replica": False})
        return model.train(lambda: [*X[:8].reshape(replicas, -1, 3)] * steps)

    train("moved", 4, 4, steps=3)
    assert_same_variables(train("moved", 2, 1, steps=2), train("unbroken", 2, 1, 5), atol=1e-5)


def test_another_replica_count_starts_from_the_mean_of_the_copies(tmp_path):
    def model_fn(features, mode):
        own = ipu_ops.get_variable("own", initializer=0.0, trainable=False)
        total = ipu_ops.get_variable("total", initializer=0.0, trainable=False)
        own.assign_add(features[0] + 1)
        return EstimatorSpec(mode, loss=0, train_op=total.assign(ipu_ops.cross_replica_sum(own)))

    def total_after_a_step(replicas, devices):
        model = estimator(model_fn, tmp_path, 1, replicas, devices).train(numbers(replicas))
        return model.get_variable_value("total")

    assert total_after_a_step(4, devices=4) == 1 + 2 + 3 + 4
    assert total_after_a_step(4, devices=1) == 2 + 4 + 6 + 8
    assert total_after_a_step(2, devices=2) == (5 + 1) + (5 + 2)


SOURCES = {"dataset": numbers(6), "iterator": lambda: iter(np.arange(6.0)[:, None])}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(
    ("resume_input", "expected"),
    [(None, [[2, 3], [0, 1], [0, 1]]), (True, [[2, 3], [4, 5], [0, 1]]), (False, [[0, 1]] * 3)],
)
def test_resume_input(tmp_path, source, resume_input, expected):
    model = estimator(summing, tmp_path, 2, resume_input=resume_input, save_checkpoints_steps=2)
    with pytest.raises(Crash):
        model.train(SOURCES[source], [CrashAt(2)])
    for batches in expected:
        before = model.get_variable_value("total")
        model.train(SOURCES[source], steps=2)
        assert model.get_variable_value("total") - before == sum(batches)


def test_an_unseeded_shuffle_resumes_in_its_order_and_restarts_in_another(tmp_path):
    queue = ipu_ops.IPUOutfeedQueue()

    def model_fn(features, mode):
        return EstimatorSpec(mode, loss=0, train_op=queue.enqueue(features))

    model = estimator(model_fn, tmp_path, loop=10, resume_input=True)
    for steps in (10, 20, 30):
        model.train(lambda: Dataset.range(30).shuffle(30), steps=steps)
    first, second = queue.dequeue().reshape(2, 30).tolist()
    assert sorted(first) == sorted(second) == list(range(30))
    assert first != second


def test_resuming_at_a_short_batch(tmp_path):
    batches = [np.ones(size) for size in (2, 2, 1, 2, 2)]
    model = estimator(summing, tmp_path, replicas=2, resume_input=True)
    model.train(lambda: batches, steps=1)
    model.train(lambda: batches)
    assert variables(model) == {"global_step": 3, "total": 9}


def test_a_call_that_ends_on_an_interval_is_not_taken_for_interrupted(tmp_path):
    model = estimator(summing, tmp_path, save_checkpoints_steps=2)
    model.train(numbers(2)).train(numbers(9), [hooks.StopAtStepHook(2)]).train(numbers(2))
    assert variables(model) == {"global_step": 6, "total": 3}


def test_labels_equal_the_steps_contained(tmp_path):
    model = estimator(summing, tmp_path, 2, save_checkpoints_steps=3, keep_checkpoint_max=None)
    model.train(lambda: [np.ones(1)] * 9)
    assert saved_steps(tmp_path) == [0, 4, 8, 9]
    for step in saved_steps(tmp_path):
        results = model.evaluate(numbers(1), checkpoint_path=f"{tmp_path}/model.ckpt-{step}")
        assert results["mean"] == results["global_step"] == step


def test_only_the_newest_checkpoints_stay(tmp_path):
    estimator(summing, tmp_path, save_checkpoints_steps=1, keep_checkpoint_max=2).train(numbers(3))
    assert saved_steps(tmp_path) == [2, 3]
    assert 'model_checkpoint_path: "model.ckpt-3"' in (tmp_path / "checkpoint").read_text()


def test_checkpoints_can_be_disabled(tmp_path):
    model = estimator(summing, tmp_path, save_checkpoints_secs=None).train(numbers(3))
    assert (model.latest_checkpoint(), saved_steps(tmp_path)) == (None, [])


class Listener(hooks.CheckpointSaverListener):
    def __init__(self, directory, stop_at=None):
        self.directory, self.stop_at, self.calls = directory, stop_at, []

    def begin(self):
        self.calls.append("begin")

    def before_save(self, session, global_step_value):
        self.calls.append(f"before {global_step_value}")

    def after_save(self, session, global_step_value):
        assert latest_checkpoint(self.directory).endswith(f"-{global_step_value}")
        self.calls.append(f"after {global_step_value}")
        return global_step_value == self.stop_at

    def end(self, session, global_step_value):
        self.calls.append(f"end {global_step_value}")


def saves(*steps):
    pairs = [f"{when} {step}" for step in steps for when in ("before", "after")]
    return ["begin", *pairs, f"end {steps[-1]}"]


def test_listeners_hear_of_each_checkpoint_and_can_stop_training(tmp_path):
    model = estimator(summing, tmp_path, save_checkpoints_steps=2)
    first, second = Listener(tmp_path), Listener(tmp_path, stop_at=5)
    model.train(numbers(3), saving_listeners=[first]).train(numbers(9), saving_listeners=[second])
    assert (first.calls, second.calls) == (saves(0, 2, 3), saves(3, 5))


def test_a_saver_hook_replaces_the_default(tmp_path):
    other = tmp_path / "other"
    own, passed = Listener(other), Listener(other)
    saver = hooks.CheckpointSaverHook(other, save_steps=2, listeners=[own])
    estimator(summing, tmp_path).train(numbers(4), [saver], saving_listeners=[passed])
    assert (saved_steps(tmp_path), saved_steps(other)) == ([], [0, 2, 4])
    assert own.calls == passed.calls == saves(0, 2, 4)


def test_a_listener_can_evaluate_during_training(tmp_path):
    model, totals = estimator(summing, tmp_path, save_checkpoints_steps=2), []

    class Evaluate(hooks.CheckpointSaverListener):
        def after_save(self, session, global_step_value):
            totals.append(model.evaluate(numbers(1))["mean"])

    model.train(numbers(5), saving_listeners=[Evaluate()])
    assert totals == [0, 1, 6, 10]


@pytest.mark.parametrize(
    ("name", "shape", "error"),
    [("other", [], errors.NotFoundError), ("total", [2], errors.InvalidArgumentError)],
)
@pytest.mark.parametrize("method", ["train", "evaluate"])
def test_a_checkpoint_of_another_model_is_refused(tmp_path, method, name, shape, error):
    def model_fn(features, mode):
        loss = jnp.sum(ipu_ops.get_variable(name, shape))
        return EstimatorSpec(mode, loss=loss, train_op=loss)

    estimator(summing, tmp_path).train(numbers(1))
    with pytest.raises(error, match=name):
        getattr(estimator(model_fn, tmp_path), method)(numbers(1))


def test_a_resumed_run_can_start_to_accumulate(tmp_path):
    def model_fn(features, mode, params):
        loss = ipu_ops.get_variable("w", initializer=0.0) * features.sum()
        optimizer = params["wrap"](ipu_ops.optimizers.SGD(1.0))
        return EstimatorSpec(mode, loss=loss, train_op=optimizer.minimize(loss))

    for wrap in (lambda x: x, lambda x: ipu_ops.optimizers.GradientAccumulationOptimizerV2(x, 2)):
        model = estimator(model_fn, tmp_path, loop=2, params={"wrap": wrap}).train(numbers(4))
    assert model.get_variable_value("w") == -12
