import functools
import itertools

import numpy as np
import pytest
from support import ipu_options
from tensorflow_ipu_support import ipu, rows
from tensorflow_support import X, Y, assert_same_weights, dense, tf, v1, weights_of

from ipu_ops.execution import pipeline as executor

Estimator = ipu.ipu_pipeline_estimator.IPUPipelineEstimator
Spec = ipu.ipu_pipeline_estimator.IPUPipelineEstimatorSpec
pipelining = ipu.pipelining_ops
Output, Schedule = pipelining.OptimizerFunctionOutput, pipelining.PipelineSchedule
Mode = pipelining.RecomputationMode
SGD = v1.train.GradientDescentOptimizer


def estimator_for(path, stages, count, *, replicas=1, loop=None, devices=1, **fields):
    shards = len(set(fields.get("device_mapping") or range(len(stages))))
    shards = fields.pop("shards", shards)
    options = ipu_options(shards * replicas, devices)
    options.allow_recompute = "recomputation_mode" in fields
    layout = ipu.ipu_run_config.IPURunConfig(loop or count, options, replicas, shards)
    inputs = fields.pop("inputs", lambda: None)

    def model_fn(mode):
        return Spec(mode, stages, count, inputs=inputs(), **fields)

    return Estimator(model_fn, path, ipu.ipu_run_config.RunConfig(layout, tf_random_seed=1))


@tf.custom_gradient
def halving_the_gradient(x):
    return tf.identity(x), lambda gradient: gradient / 2


def embed(x, y):
    table = v1.get_variable("table", initializer=np.eye(3, 4, dtype=np.float32))
    return x + tf.nn.embedding_lookup(table, y), y


def hidden(x, y):
    x = dense(x, 6, "hidden")
    x = x if v1.get_default_session() else pipelining.recomputation_checkpoint(x)
    return halving_the_gradient(tf.tanh(x)) + tf.stop_gradient(x), y


def normalize(x, y):
    with tf.name_scope("scope"):
        return v1.layers.batch_normalization(x, training=True, momentum=0.5), y


def classify(x, y):
    return v1.losses.sparse_softmax_cross_entropy(y, dense(x, 2, "out"))


LAYERS = [embed, hidden, normalize, classify]


def joined(layers):
    return lambda *data: functools.reduce(lambda x, layer: layer(*x), layers, data)


def cut_at(*cuts):
    return [joined(LAYERS[a:b]) for a, b in itertools.pairwise([0, *cuts, len(LAYERS)])]


def momentum(loss):
    return Output(ipu.optimizers.CrossReplicaOptimizer(v1.train.MomentumOptimizer(0.1, 0.9)), loss)


@functools.cache
def accumulated_in_session(count, examples=48, size=4, mean=False):
    """Plain TensorFlow: sums the gradients of `count` batches in NumPy, then applies them."""
    with tf.Graph().as_default(), v1.Session() as session:
        x, y = v1.placeholder(tf.float32, [None, 4]), v1.placeholder(tf.int64, [None])
        loss, weights = joined(LAYERS)(x, y), v1.trainable_variables()
        gradients = list(map(tf.convert_to_tensor, tf.gradients(loss, weights)))
        pairs = zip(gradients, weights, strict=True)
        update = v1.train.MomentumOptimizer(0.1, 0.9).apply_gradients(pairs)
        session.run(v1.global_variables_initializer())
        starts = range(0, examples, size)
        for window in (starts[i : i + count] for i in range(0, len(starts), count)):
            fetches = [gradients, v1.get_collection(v1.GraphKeys.UPDATE_OPS)]
            feeds = [{x: X[i : i + size], y: Y[i : i + size]} for i in window]
            each = zip(*(session.run(fetches, feed)[0] for feed in feeds), strict=True)
            totals = [sum(parts) / (len(window) if mean else 1) for parts in each]
            session.run(update, dict(zip(gradients, totals, strict=True)))
        return session.run({v.op.name: v for v in v1.global_variables()})


DATA = rows((X[:48], Y[:48]), 4)


@pytest.fixture
def dispatched(monkeypatch):
    """The pipelines that ran with their stages on several devices."""
    pipelines, run = [], executor.MultiDevicePipeline.__call__

    def record(self, *arguments):
        pipelines.append(self)
        return run(self, *arguments)

    monkeypatch.setattr(executor.MultiDevicePipeline, "__call__", record)
    return pipelines


@pytest.mark.parametrize(
    ("cuts", "options"),
    [
        ((2,), {"loop": 12}),
        ((1,), {"loop": 6, "devices": 2, "pipeline_schedule": Schedule.Interleaved}),
        ((1, 2, 3), {"devices": 4, "recomputation_mode": Mode.RecomputeThenBackpropagate}),
        (
            (1, 3),
            {
                "devices": 2,
                "device_mapping": [0, 1, 0],
                "pipeline_schedule": Schedule.Sequential,
                "recomputation_mode": Mode.RecomputeAndBackpropagateInterleaved,
            },
        ),
    ],
)
def test_any_split_and_schedule_gives_the_weights_of_accumulation(
    tmp_path, dispatched, cuts, options
):
    estimator = estimator_for(tmp_path, cut_at(*cuts), 3, optimizer_function=momentum, **options)
    estimator.train(DATA)
    expected = accumulated_in_session(3) | {"global_step": np.int64(12)}
    assert_same_weights(weights_of(estimator), expected, 1e-4)
    assert bool(dispatched) == ("devices" in options)
    for pipeline in dispatched:
        assert len(pipeline.tasks) == 2 * len(cuts) + 1


def test_each_stage_computes_its_own_products_and_their_gradients(tmp_path, dispatched):
    stages = [lambda x: dense(x, 6, "a"), lambda x: tf.reduce_mean(dense(x, 2, "b") ** 2)]
    estimator_for(tmp_path, stages, 2, devices=2, optimizer_function=momentum).train(rows(X[:8], 4))
    tasks = dispatched[0].tasks
    products = [sum(eqn.primitive.name == "dot_general" for eqn in t.body.eqns) for t in tasks]
    assert [(task.shard, task.backward) for task in tasks] == [(0, False), (1, False), (0, True)]
    assert products == [1, 3, 1]


@pytest.mark.parametrize("devices", [1, 4])
def test_replicas_and_a_short_last_window(tmp_path, devices):
    fields = {"optimizer_function": momentum, "reduction_method": "mean", "loop": 4}
    estimator = estimator_for(tmp_path, cut_at(2), 2, replicas=2, devices=devices, **fields)
    examples = 44 if devices == 1 else 48
    estimator.train(rows((X[:examples], Y[:examples]), 4))
    actual, expected = weights_of(estimator), accumulated_in_session(4, examples, mean=True)
    for name in (name for name in expected if "moving" not in name):
        np.testing.assert_allclose(actual[name], expected[name], atol=1e-4, err_msg=name)


def scale(x):
    return v1.get_variable("w", initializer=1.0) * x


ONE_TO_EIGHT = rows(np.arange(1, 9, dtype=np.float32))


@pytest.mark.parametrize(("method", "w", "loss"), [("sum", -2.6, 1.25), ("mean", 0.1, 3.6875)])
def test_reduction_methods(tmp_path, method, w, loss):
    fields = {"optimizer_function": lambda y: Output(SGD(0.1), y), "reduction_method": method}
    estimator_for(tmp_path, [scale, tf.identity], 4, loop=8, **fields).train(ONE_TO_EIGHT, steps=8)
    assert tf.train.load_variable(str(tmp_path), "w") == pytest.approx(w, abs=1e-6)
    assert tf.train.load_variable(str(tmp_path), "global_step") == 8
    (events,) = tmp_path.glob("*tfevents*")
    records = map(v1.Event.FromString, tf.data.TFRecordDataset(str(events)).as_numpy_iterator())
    logged = [x.simple_value for event in records for x in event.summary.value if x.tag == "loss"]
    assert logged == [pytest.approx(loss)]


def test_a_learning_rate_from_the_step_at_the_start_of_the_window(tmp_path):
    def optimize(y, step):
        return Output(tf.keras.optimizers.legacy.SGD(0.1 / tf.cast(1 + step, tf.float32)), y)

    stages = [lambda step, x: (scale(x), step), lambda y, step: {"y": y, "step": step}]
    fields = {"inputs": lambda: [v1.train.get_global_step()], "optimizer_function": optimize}
    fields |= {"gradient_accumulation_dtype": tf.float32}
    estimator = estimator_for(tmp_path, stages, 4, loop=8, devices=2, **fields).train(ONE_TO_EIGHT)
    assert estimator.get_variable_value("w") == pytest.approx(1 - 0.1 * 10 - 0.02 * 26)


def test_dropout_is_the_same_when_recomputed_on_other_devices(tmp_path):
    def drop(x):
        return tf.nn.dropout(v1.get_variable("w", initializer=np.ones(64, np.float32)) * x, 0.5)

    def train(name, **options):
        fields = {"optimizer_function": lambda y: Output(SGD(1.0), y), **options}
        estimator = estimator_for(tmp_path / name, [drop, tf.reduce_sum], 2, **fields)
        return estimator.train(rows(np.float32([1, 2]))).get_variable_value("w")

    plain = train("plain")
    assert set(plain) == {1, -1, -3, -5}  # Each micro-batch has a mask of its own.
    assert (train("spread", devices=2, recomputation_mode=Mode.Auto) == plain).all()


@pytest.mark.parametrize(("replicas", "devices"), [(1, 1), (2, 4)])
def test_evaluation_and_prediction_take_every_batch(tmp_path, replicas, devices):
    def metrics(y, label):
        assert y.shape.rank == 2 + (replicas > 1)
        return {"loss": y, "label": v1.metrics.mean(label)}

    stages = [lambda x, label: (2 * scale(x), label), lambda y, n: {"y": y + 1, "label": n}]
    fields = {"replicas": replicas, "devices": devices, "eval_metrics_fn": metrics}
    estimator = estimator_for(tmp_path, stages, 2, **fields)
    x = np.arange(11, dtype=np.float32)
    data = rows({"x": x, "label": x**2}, 2)
    with pytest.warns(UserWarning, match="checkpoint"):
        results, predictions = estimator.evaluate(data), list(estimator.predict(data))
    assert results == pytest.approx({"loss": 11, "label": 35, "global_step": 0})
    assert [each["y"] for each in predictions] == list(2 * x + 1)


def test_keras_layers_strings_and_branches_resume_exactly(tmp_path):
    def first(x, word):
        layers = tf.keras.layers
        x = (
            layers.Dense(3, kernel_initializer="ones")(x)
            * tf.cast(tf.equal(word, "a"), tf.float32)[:, None]
        )
        x = layers.Dropout(0.2, seed=1)(layers.BatchNormalization()(x, training=True), True)
        return tf.cond(x[0, 0] > 0, lambda: x, lambda: x * x)

    def optimize(y):
        return Output(v1.train.AdamOptimizer(0.1), y)

    def train(name, *lengths, **options):
        stages, data = [first, tf.reduce_mean], rows((X[:16], list("aaba") * 4), 4)
        for steps in lengths:
            estimator = estimator_for(
                tmp_path / name, stages, 2, optimizer_function=optimize, **options
            )
            estimator.train(lambda: data().take(2).repeat(), steps=steps)
        return weights_of(estimator)

    whole = train("whole", 4, loop=4, devices=2)
    assert whole["batch_normalization/moving_mean"].all()
    assert_same_weights(train("resumed", 2, 2), whole, 1e-4)


def test_half_precision_weights_and_a_stage_of_two_functions(tmp_path):
    def first(x):
        return v1.get_variable("w", initializer=np.float16(1)) * tf.cast(x, tf.float16)

    fields = {
        "optimizer_function": lambda a, b: Output(SGD(0.125), a + b),
        "gradient_accumulation_dtype": lambda variable: tf.float32,
        "device_mapping": (0, (1, 0)),
    }
    estimator = estimator_for(tmp_path, [first, [tf.identity, tf.identity]], 2, shards=2, **fields)
    assert estimator.train(ONE_TO_EIGHT, steps=2).get_variable_value("w") == 1 - 0.125 * 2 * 3


def test_an_export_runs_the_stages_in_plain_tensorflow(tmp_path):
    def receiver():
        features = {"x": v1.placeholder(tf.float32, [None])}
        return tf.estimator.export.ServingInputReceiver(features, features)

    stages = [scale, lambda y: {"y": pipelining.recomputation_checkpoint(y)}]
    estimator = estimator_for(tmp_path, stages, 1, optimizer_function=descend)
    path = estimator.train(ONE_TO_EIGHT, steps=1).export_saved_model(tmp_path / "out", receiver)
    serve = tf.saved_model.load(path).signatures["serving_default"]
    assert serve(x=tf.constant([10.0]))["y"].numpy() == pytest.approx([9])


def shared(x):
    with v1.variable_scope("", reuse=v1.AUTO_REUSE):
        return scale(x)


def descend(y):
    return Output(SGD(0.1), y)


def accumulate(y):
    return Output(ipu.optimizers.GradientAccumulationOptimizerV2(SGD(0.1), 2), y)


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"optimizer_function": None}, ValueError, "optimizer_function"),
        ({"optimizer_function": lambda y: y}, TypeError, "OptimizerFunctionOutput"),
        ({"optimizer_function": lambda y: Output("sgd", y)}, TypeError, "`opt`"),
        ({"optimizer_function": accumulate}, ValueError, "accumulates gradients by itself"),
        ({"accumulate_outfeed": True}, ValueError, "accumulate_outfeed"),
        ({"shards": 4}, ValueError, "uses 2 shards, but `num_shards` is 4"),
        ({"loop": 3}, ValueError, "is 3, but gradients accumulate over 2"),
        ({"replicas": 2}, ValueError, "CrossReplicaOptimizer"),
        ({"stages": [shared, shared]}, tf.errors.UnimplementedError, "Stage 0 .* stage 1 .*'w'"),
        ({"stages": [scale, lambda a, b: a]}, TypeError, "Stage 1"),
    ],
)
def test_errors_in_training(tmp_path, fields, error, message):
    fields = {"stages": [scale, tf.identity], "optimizer_function": descend} | fields
    with pytest.raises(error, match=message):
        estimator_for(tmp_path, count=2, **fields).train(ONE_TO_EIGHT)
    assert tf.train.latest_checkpoint(str(tmp_path)) is None


def test_stages_on_one_shard_share_a_variable(tmp_path):
    fields = {"optimizer_function": descend, "device_mapping": [0, 0]}
    estimator = estimator_for(tmp_path, [shared, shared], 2, **fields).train(ONE_TO_EIGHT, steps=2)
    assert estimator.get_variable_value("w") == pytest.approx(1 - 0.1 * 2 * 3)


@pytest.mark.filterwarnings("ignore:.*checkpoint")
def test_other_errors(tmp_path):
    config = ipu.ipu_run_config.RunConfig()
    with pytest.raises(ValueError, match="first stage"):
        Estimator(lambda features, mode: None, tmp_path, config)
    with pytest.raises(TypeError, match="IPUPipelineEstimatorSpec"):
        Estimator(lambda mode: None, tmp_path, config).train(ONE_TO_EIGHT)
    for metrics, error in [(lambda a, b: a, TypeError), (lambda a, b: {}, KeyError)]:
        estimator = estimator_for(tmp_path, [scale, lambda y: (y, y)], 1, eval_metrics_fn=metrics)
        with pytest.raises(error, match="eval_metrics_fn"):
            estimator.evaluate(ONE_TO_EIGHT)
    with pytest.raises(ValueError, match="2 outputs"):
        next(estimator.predict(ONE_TO_EIGHT))
