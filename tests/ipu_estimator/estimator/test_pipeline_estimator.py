import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from compilations import compilations
from estimator_support import Crash, CrashAt, Fetch, events, numbers, scalars, variables
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ipu_options, variable_shards

import ipu_ops
from ipu_estimator import (
    EstimatorSpec,
    IPUEstimator,
    IPUPipelineEstimator,
    IPUPipelineEstimatorSpec,
    IPURunConfig,
    ModeKeys,
    RunConfig,
    get_global_step,
    hooks,
    metrics,
    summary,
)
from ipu_estimator.estimator.engine.training import TrainingCall
from ipu_ops import Dataset, OptimizerFunctionOutput, get_variable
from ipu_ops.layers import Dense
from ipu_ops.optimizers import CrossReplicaOptimizer, GradientDescentOptimizer, ShardedOptimizer

assert_close = functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-6)


def config(loop=8, shards=2, replicas=1, devices=1, autosharding=False, **options):
    ipus = ipu_options(shards * replicas, devices)
    return RunConfig(
        IPURunConfig(loop, ipus, replicas, shards, autosharding=autosharding), **options
    )


def scale(x):
    return get_variable("w", initializer=1.0) * x


def identity(x):
    return x


def descend(loss, rate=0.1):
    return OptimizerFunctionOutput(CrossReplicaOptimizer(GradientDescentOptimizer(rate)), loss)


def spec(mode, **changes):
    """The loss and the prediction are `w * x`."""
    fields = {
        "computational_stages": [scale, identity],
        "gradient_accumulation_count": 4,
        "optimizer_function": descend,
        "eval_metrics_fn": lambda y: {"loss": y, "mean": metrics.mean(y)},
    }
    return IPUPipelineEstimatorSpec(mode, **fields | changes)


def pipelined(directory, run_config=None, **changes):
    return IPUPipelineEstimator(
        lambda mode: spec(mode, **changes), directory, run_config or config()
    )


def one_to_eight():
    return Dataset.from_tensor_slices(np.arange(1.0, 9))


def run(model, mode, input_fn=one_to_eight):
    if mode == ModeKeys.PREDICT:
        return list(model.predict(input_fn))
    return model.train(input_fn) if mode == ModeKeys.TRAIN else model.evaluate(input_fn)


untrained = pytest.mark.filterwarnings("ignore:There is no checkpoint")

# A small network, and a plain loop that trains it.

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(32, 2, 3)), RANDOM.normal(size=(32, 2, 3))
INITIAL = {name: RANDOM.normal(size=(3, 3)).astype("f4") for name in "abc"}
MOMENTUM = optax.sgd(0.05, momentum=0.9)


def layer(name, x):
    return jnp.tanh(x @ get_variable(name, initializer=INITIAL[name]))


def error(x, y):
    return jnp.mean((layer("c", x) - y) ** 2)


def with_momentum(loss):
    return OptimizerFunctionOutput(CrossReplicaOptimizer(MOMENTUM), loss)


def batches():
    return Dataset.from_tensor_slices((X, Y))


@jax.jit
@jax.value_and_grad
def plain_loss(weights, x, y):
    return jnp.mean((functools.reduce(lambda h, n: jnp.tanh(h @ weights[n]), "abc", x) - y) ** 2)


def plain_loop(steps, replicas=1, window=4):
    """The weights, and the losses as `[steps, replicas]`."""
    weights, state, losses = INITIAL, MOMENTUM.init(INITIAL), []
    for group in np.arange(steps * replicas).reshape(-1, window * replicas):
        values, grads = zip(*(plain_loss(weights, X[i], Y[i]) for i in group), strict=True)
        total = jax.tree.map(lambda *each: np.sum(each, axis=0) / replicas, *grads)
        updates, state = MOMENTUM.update(total, state)
        weights = optax.apply_updates(weights, updates)
        losses += values
    return weights, np.reshape(losses, (steps, replicas))


def assert_has_weights(model, weights):
    for name, value in weights.items():
        assert_close(model.get_variable_value(name), value, atol=1e-5)


# Training.


@pytest.mark.parametrize(
    ("method", "weights", "loss"), [("sum", [0, -2.6], 1.25), ("mean", [0.75, 0.1], 3.6875)]
)
def test_a_window_makes_one_update(tmp_path, devices, method, weights, loss):
    seen = ipu_ops.IPUOutfeedQueue()

    def first(x):
        w = scale(1.0)
        return w * x, seen.enqueue(w)

    changes = {"computational_stages": [first, identity], "reduction_method": method}
    model = pipelined(tmp_path, config(devices=devices), **changes).train(one_to_eight, steps=8)
    assert_close(seen.dequeue(), [1] * 4 + [weights[0]] * 4)
    assert_close(model.get_variable_value("w"), weights[1])
    assert model.get_variable_value("global_step") == 8
    assert_close(scalars(tmp_path, "loss"), [(0, loss)])


def test_training_applies_a_window_that_the_data_cuts_short(tmp_path, devices):
    model = pipelined(tmp_path, config(replicas=2, devices=devices)).train(numbers(21, 2))
    gradient = sum(range(20)) / 2 + 20  # The last batch has no other to be averaged with.
    assert variables(model) == {"global_step": 6, "w": pytest.approx(1 - 0.1 * gradient)}


def test_the_global_step_in_inputs_is_that_of_the_windows_start(tmp_path, devices):
    seen = ipu_ops.IPUOutfeedQueue()

    def last(y, start):
        seen.enqueue((start, get_global_step()))
        return y, start

    def model_fn(mode):
        return spec(
            mode,
            computational_stages=[lambda start, x: (scale(x), start), last],
            optimizer_function=lambda loss, start: descend(loss, rate=1 / (1 + start)),
            eval_metrics_fn=lambda _, start: {"loss": start},
            inputs=[get_global_step()],
        )

    model = IPUPipelineEstimator(model_fn, tmp_path, config(devices=devices))
    model.train(one_to_eight).train(one_to_eight, steps=4)
    starts, steps = seen.dequeue()
    assert (starts.tolist(), steps.tolist()) == ([0] * 4 + [4] * 4 + [8] * 4, list(range(12)))
    assert_close(model.get_variable_value("w"), 1 - 10 / 1 - 26 / 5 - 10 / 9)
    assert model.evaluate(one_to_eight) == {"loss": 12, "global_step": 12}


def test_stages_reach_hooks_and_summaries(tmp_path, devices):
    logged, fetch = [], Fetch()
    logger = hooks.IPULoggingTensorHook(
        every_n_iter=1,
        formatter=lambda values: logged.append(values["x"]) or "",
        logging_mode=ipu_ops.IPUOutfeedMode.ALL,
    )

    def first(x):
        summary.scalar("x", x[0])
        logger.log({"x": x[0]})
        w = get_variable("w", initializer=1.0)
        fetch.fetches = {"w": w, "step": get_global_step()}
        return w * x

    def last(y):
        summary.histogram("y", y)
        fetch.fetches["y"] = y
        return y

    def model_fn(mode):
        return spec(mode, computational_stages=[first, last], training_hooks=[logger, fetch])

    run_config = config(4, replicas=2, devices=devices, save_summary_steps=3)
    IPUPipelineEstimator(model_fn, tmp_path, run_config).train(numbers(16))
    np.testing.assert_array_equal(logged, np.arange(16).reshape(2, 4, 2))
    assert scalars(tmp_path, "x") == [(0, 0.5), (3, 6.5), (6, 12.5)]
    assert [event.step for event in events(tmp_path).Histograms("y")] == [0, 3, 6]
    fetched = [(result["step"], result["w"], *result["y"]) for result in fetch.results]
    assert_close(fetched, [(0, -0.4, 6), (4, -5, -0.4 * 14)])


def test_an_interrupted_run_resumes_under_another_split(tmp_path, devices):
    def model(stages, devices):
        run_config = config(4, len(stages), devices=devices, save_checkpoints_steps=4)
        changes = {"computational_stages": stages, "optimizer_function": with_momentum}
        return pipelined(tmp_path, run_config, **changes)

    a, b = (lambda x, y, name=name: (layer(name, x), y) for name in "ab")
    with pytest.raises(Crash):
        model([lambda x, y: b(*a(x, y)), error], devices).train(batches, [CrashAt(8)])
    resumed = model([a, b, lambda x, y: (x, y), error], 4).train(batches, max_steps=16)
    assert_has_weights(resumed, plain_loop(16)[0])


def test_later_calls_compile_nothing(tmp_path, devices):
    def use(steps, count):
        model.train(numbers(100), steps=steps)
        assert model.evaluate(numbers(count))["global_step"] % 12 == steps
        assert len(list(model.predict(numbers(count)))) == count

    model = IPUPipelineEstimator(lambda mode: spec(mode), tmp_path, config(devices=devices))
    use(8, 11)
    model.train(numbers(100), steps=4)
    with compilations() as compiled:
        use(4, 19)
    assert compiled == []


# Evaluation and prediction.


@pytest.mark.parametrize(("replicas", "devices"), [(1, 1), (1, 2), (3, 1), (2, 4)])
@untrained
def test_inference_sees_every_example_once(tmp_path, replicas, devices):
    stages = [scale, lambda y: y + 1]
    run_config = config(4, replicas=replicas, devices=devices)
    model = pipelined(tmp_path, run_config, computational_stages=stages)

    @settings(max_examples=8)
    @given(st.integers(2, 60))
    def check(count):
        mean = pytest.approx((count + 1) / 2)
        assert model.evaluate(numbers(count, 2)) == {"loss": mean, "mean": mean, "global_step": 0}
        assert list(model.predict(numbers(count, 2))) == list(range(1, count + 1))

    check()
    assert model.evaluate(numbers(60, 2), steps=5)["loss"] == (10 * replicas + 1) / 2


@pytest.mark.parametrize(("replicas", "shapes"), [(1, [(4, 3), (2, 3)]), (2, [(3, 2, 3)])])
@untrained
def test_dicts_become_keywords(tmp_path, replicas, shapes):
    seen = []

    def eval_metrics_fn(total, label):
        seen.append(total.shape)
        return {"loss": total - label}

    stages = [lambda y, x: {"b": y, "a": x}, lambda a, b: {"total": 2 * a + b, "label": b}]
    changes = {"computational_stages": stages, "eval_metrics_fn": eval_metrics_fn}
    model = pipelined(tmp_path, config(4, replicas=replicas), **changes)
    data = Dataset.from_tensor_slices({"x": np.arange(18), "y": np.full(18, 100)}).batch(3)
    assert (model.evaluate(lambda: data)["loss"], seen) == (17, shapes)
    steps = list(model.predict(lambda: data, ["total"], yield_single_examples=False))
    assert steps[0]["total"].shape == shapes[0][1:]
    assert np.ravel([step["total"] for step in steps]).tolist() == list(range(100, 136, 2))


@untrained
def test_prediction_keeps_the_labels(tmp_path):
    model = pipelined(tmp_path, computational_stages=[lambda x, y: x - y, identity])
    assert_close(run(model, ModeKeys.PREDICT, batches), (X - Y).reshape(-1, 3))


@untrained
def test_a_logging_hook_in_a_stage_sees_the_short_batch(tmp_path, devices):
    logged = []

    def model_fn(mode):
        logger = hooks.IPULoggingTensorHook(
            every_n_iter=1, formatter=lambda values: logged.append(values["y"].tolist()) or ""
        )
        stages = [scale, lambda y: (y, logger.log({"y": y}))]
        return spec(mode, computational_stages=stages, evaluation_hooks=[logger])

    model = IPUPipelineEstimator(model_fn, tmp_path, config(1, replicas=2, devices=devices))
    model.evaluate(numbers(5, 2))
    assert logged == [[[0, 1], [2, 3]], [[4]]]


def test_the_specs_outfeed_queue_serves_every_mode(tmp_path):
    queue = ipu_ops.IPUOutfeedQueue()
    model = pipelined(tmp_path, outfeed_queue=queue, outfeed_loss=True)
    model.train(one_to_eight, steps=4)
    assert_close(queue.dequeue(), [1, 2, 3, 4])
    model.evaluate(one_to_eight, steps=3)
    assert_close(queue.dequeue(), [0, 0, 0])


# A plain IPUEstimator.


@pytest.mark.parametrize("route", ["arguments", "closure", "inputs"])
def test_a_plain_estimator_runs_a_pipeline(tmp_path, devices, route):
    def model_fn(features, labels, mode):
        def first(x, y=None):
            return layer("b", layer("a", x)), y

        def last(x, y=None):  # A prediction's `labels` are None, which a stage does not pass on.
            return layer("c", x) if mode == ModeKeys.PREDICT else error(x, y)

        closure = functools.partial(first, features, labels)
        return spec(
            mode,
            computational_stages=[closure if route == "closure" else first, last],
            inputs=[features, labels] if route == "inputs" else None,
            optimizer_function=with_momentum,
        )

    model = IPUEstimator(model_fn, tmp_path, config(devices=devices)).train(batches, steps=8)
    weights, _ = plain_loop(8)
    assert_has_weights(model, weights)
    loss, _ = plain_loss(weights, X, Y)
    assert_close(model.evaluate(batches)["loss"], loss)
    assert_close(np.mean((run(model, ModeKeys.PREDICT, batches) - Y.reshape(-1, 3)) ** 2), loss)


@pytest.mark.parametrize("route", ["default", "inputs", "variadic"])
@untrained
def test_the_element_does_not_replace_a_default_argument(tmp_path, route):
    def model_fn(features, mode):
        first, inputs = {
            "default": (lambda x=3 * features: x, None),
            "inputs": (lambda x, factor=3: factor * x, [features]),
            "variadic": (lambda *xs: 3 * xs[0], None),
        }[route]
        return spec(mode, computational_stages=[first, identity], inputs=inputs)

    model = IPUEstimator(model_fn, tmp_path, config())
    assert list(model.predict(numbers(4))) == [0, 3, 6, 9]


@pytest.mark.parametrize("devices", [1, 8])
def test_queues_stages_accumulation_replicas_and_events_together(tmp_path, devices):
    infeed, outfeed = ipu_ops.IPUInfeedQueue(batches()), ipu_ops.IPUOutfeedQueue()

    def model_fn(features, labels, mode):
        def middle(x):
            summary.scalar("label", labels.mean())
            return layer("b", x)

        def last(x):
            loss = error(x, labels)
            outfeed.enqueue({"loss": loss, "features": features})
            return loss

        stages = [lambda: layer("a", features), middle, last]
        return spec(mode, computational_stages=stages, optimizer_function=with_momentum)

    run_config = config(8, shards=4, replicas=2, devices=devices, save_summary_steps=4)
    model = IPUEstimator(model_fn, tmp_path, run_config)
    model.train(lambda: infeed, steps=12).train(lambda: infeed, steps=4)

    weights, losses = plain_loop(16, replicas=2)
    assert_has_weights(model, weights)
    entries = outfeed.dequeue()
    assert_close(entries["loss"], losses)
    assert_close(entries["features"], X.reshape(16, 2, 2, 3))
    loops = [(start, losses[start:stop].mean()) for start, stop in [(0, 8), (8, 12), (12, 16)]]
    assert_close(scalars(tmp_path, "loss"), loops)
    labels = [(step, Y[2 * step : 2 * step + 2].mean()) for step in (0, 4, 8, 12)]
    assert_close(scalars(tmp_path, "label"), labels)


# Autosharding.


def test_an_autosharded_regression_learns(tmp_path, devices):
    random = np.random.RandomState(1234)
    w, x = random.rand(5, 1).astype("f4"), random.rand(1000, 5).astype("f4")

    def model_fn(features, labels, mode):
        loss = ipu_ops.losses.mean_squared_error(labels, Dense(1)(features))
        optimizer = ShardedOptimizer(GradientDescentOptimizer(0.1))
        return EstimatorSpec(mode, loss=loss, train_op=optimizer.minimize(loss))

    run_config = config(2, 4, devices=devices, autosharding=True, save_summary_steps=1)
    data = Dataset.from_tensor_slices((x, x @ w)).batch(2).repeat()
    IPUEstimator(model_fn, tmp_path, run_config).train(lambda: data, steps=10)
    steps, losses = zip(*scalars(tmp_path, "loss"), strict=True)
    assert steps == (0, 2, 4, 6, 8)
    assert losses[0] > losses[-1]


@pytest.mark.parametrize("devices", [1, 8])
def test_autosharding_changes_no_result(tmp_path, devices):
    def model_fn(features, labels, mode):
        hidden = layer("b", layer("a", features))
        if mode == ModeKeys.PREDICT:
            return EstimatorSpec(mode, predictions={"y": layer("c", hidden), "constant": [1, 2]})
        loss = error(hidden, labels)
        return EstimatorSpec(mode, loss=loss, train_op=with_momentum(loss).opt.minimize(loss))

    run_config = config(3, shards=4, replicas=2, devices=devices, autosharding=True)
    model = IPUEstimator(model_fn, tmp_path, run_config).train(batches, steps=4)
    weights, _ = plain_loop(4, replicas=2, window=1)
    assert_has_weights(model, weights)
    loss, _ = plain_loss(weights, X, Y)
    assert_close(model.evaluate(batches)["loss"], loss)
    predicted = [item["y"] for item in model.predict(batches)]
    assert_close(np.mean((predicted - Y.reshape(-1, 3)) ** 2), loss)


def test_autosharding_gives_equal_layers_a_shard_each(tmp_path, monkeypatch):
    def model_fn(features, mode):
        for name in "abcd":
            features = Dense(16, use_bias=False, name=name)(features)
        return EstimatorSpec(mode, loss=features.mean(), train_op=features)

    model = IPUEstimator(model_fn, tmp_path, config(shards=4, autosharding=True))
    calls = []
    monkeypatch.setattr(TrainingCall, "end", lambda call: calls.append(call))
    model.train(lambda: [np.ones((2, 16))])
    traced = calls[0].model
    kernels = [traced.store.variables[f"{name}/kernel"] for name in "abcd"]
    assert list(variable_shards(traced.main.program, kernels).values()) == [0, 1, 2, 3]


@untrained
def test_autosharding_accepts_a_constant_loss(tmp_path):
    def model_fn(features, mode):
        return EstimatorSpec(mode, loss=2.0)

    model = IPUEstimator(model_fn, tmp_path, config(autosharding=True))
    assert model.evaluate(one_to_eight)["loss"] == 2


# Mistakes.


@pytest.mark.parametrize("model_fn", [lambda features, mode: None, lambda labels, mode: None])
def test_the_data_goes_to_the_first_stage(tmp_path, model_fn):
    with pytest.raises(ValueError, match=r"`features` or `labels`.*first stage"):
        IPUPipelineEstimator(model_fn, tmp_path, config())


def test_model_fn_must_return_the_pipeline_spec(tmp_path):
    def model_fn(mode):
        return EstimatorSpec(mode, loss=0.0, train_op=0.0)

    with pytest.raises(TypeError, match="IPUPipelineEstimatorSpec, got EstimatorSpec"):
        IPUPipelineEstimator(model_fn, tmp_path, config()).train(one_to_eight)


def counts_steps(loss):
    arguments = {"global_step": get_global_step()}
    return OptimizerFunctionOutput(descend(loss).opt, loss, apply_gradients_kwargs=arguments)


@pytest.mark.parametrize(
    ("mode", "changes", "kind", "message"),
    [
        ("train", {"gradient_accumulation_count": None}, ValueError, "gradient_accumulation_count"),
        ("train", {"gradient_accumulation_count": 16}, ValueError, "is 8.* 16"),
        ("train", {"gradient_accumulation_count": 3}, ValueError, "is 8.* 3"),
        ("train", {"pipeline_depth": 4}, ValueError, "not both"),
        ("train", {"optimizer_function": None}, ValueError, "optimizer_function"),
        ("train", {"optimizer_function": counts_steps}, ValueError, "increments the global step"),
        ("train", {"accumulate_outfeed": True}, ValueError, "accumulate_outfeed"),
        ("train", {"shedule": 1}, TypeError, "shedule"),
        ("eval", {"eval_metrics_fn": None}, ValueError, "eval_metrics_fn"),
        ("eval", {"eval_metrics_fn": {"loss": 1}}, TypeError, "eval_metrics_fn.*function.*dict"),
        ("eval", {"eval_metrics_fn": lambda: {}}, TypeError, "eval_metrics_fn.*last stage.* 1"),
        ("eval", {"eval_metrics_fn": identity}, TypeError, "must return a dict"),
        ("eval", {"eval_metrics_fn": lambda y: {"y": y}}, KeyError, "'loss'"),
        ("eval", {"eval_metrics_fn": lambda y: {"loss": metrics.mean(y)}}, TypeError, "plain"),
        ("eval", {"eval_metrics_fn": lambda y: {"loss": y, "y": y}}, TypeError, "`eval_metrics_fn"),
        ("eval", {"computational_stages": [scale, lambda y: None]}, ValueError, "must return"),
        ("infer", {"computational_stages": [scale, lambda y: (y, y)]}, ValueError, "2 outputs"),
    ],
)
@untrained
def test_a_bad_spec_is_explained(tmp_path, mode, changes, kind, message):
    with pytest.raises(kind, match=message):
        run(pipelined(tmp_path, **changes), mode)


@pytest.mark.parametrize(
    ("stages", "mapping", "used"), [(0, None, 0), (2, None, 2), (5, None, 5), (0, [0, 1, 0], 2)]
)
def test_the_shards_are_counted_before_the_stages_are_checked(tmp_path, stages, mapping, used):
    changes = {"computational_stages": [None] * stages, "device_mapping": mapping}
    with pytest.raises(ValueError, match=f"uses {used} shards.*`num_shards` is 4"):
        pipelined(tmp_path, config(shards=4), **changes).train(one_to_eight)


def test_replicas_need_a_cross_replica_optimizer(tmp_path):
    alone = functools.partial(OptimizerFunctionOutput, GradientDescentOptimizer(0.1))
    with pytest.raises(ValueError, match="CrossReplicaOptimizer"):
        pipelined(tmp_path, config(replicas=2), optimizer_function=alone).train(one_to_eight)


def test_the_steps_must_be_whole_windows(tmp_path):
    model = pipelined(tmp_path, gradient_accumulation_count=None, pipeline_depth=4)
    with pytest.raises(ValueError, match=r"6 steps.* 4"):
        model.train(one_to_eight, steps=6)


def test_replace_changes_fields_and_pipeline_arguments():
    original = spec("train", name="a", inputs=[1])
    changed = original._replace(mode="eval", name="b")
    assert (changed.mode, changed.pipeline_op_kwargs) == ("eval", {"name": "b", "inputs": [1]})
    assert (original.mode, original.pipeline_op_kwargs["name"]) == ("train", "a")
