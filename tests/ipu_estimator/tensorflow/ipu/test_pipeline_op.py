import numpy as np
import pytest
from support import configure, ipu_options
from tensorflow_loop_support import (
    Infeed,
    Outfeed,
    adam,
    assert_trained_alike,
    compiled,
    examples,
    hidden,
    loss_of,
    plain_training,
    started,
    variables,
)
from tensorflow_support import tf, v1

# isort: split
from tensorflow.python import ipu

ops = ipu.pipelining_ops
Output, Schedule = ops.OptimizerFunctionOutput, ops.PipelineSchedule


@pytest.fixture
def graph():
    with tf.Graph().as_default():
        yield


def recomputing(ipus, devices=1):
    config = ipu_options(ipus, devices)
    config.allow_recompute = True
    config.configure_ipu_system()


def increasing(n, shape):
    values = np.arange(n, dtype=np.float32).reshape(n, *[1] * len(shape))
    values = values * np.ones(shape, np.float32)
    return tf.data.Dataset.from_tensor_slices(values).repeat().batch(2, drop_remainder=True)


def images():
    return increasing(7, [4, 4, 2]).map(lambda v: (v / 7, v[0, 0, 0, 0]))


def ids():
    return increasing(10, [4]).map(lambda v: (tf.cast(v, tf.int32), tf.zeros(2, tf.int32)))


def halves(layer, x, *args):
    start = v1.constant_initializer(0.5)
    return layer(x, 2, *args, kernel_initializer=start, bias_initializer=start)


def printed(c, x, label):
    with tf.control_dependencies([ipu.internal_ops.print_tensor(label)]):
        return c, x * 20, label


def looked_up(x, label):
    table = v1.get_variable("table", [10, 1216], initializer=v1.constant_initializer(10.01))
    return tf.nn.embedding_lookup(table, x), label


def cross_entropy(x, label):
    logits = tf.reduce_sum(x, -1)
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(label, logits))


def same(*values):
    return values


STAGES_A = [
    lambda c, x, label: (c, halves(v1.layers.conv2d, x, 1), label),
    lambda c, x, label: (c, x * 20, label),
    lambda c, x, label: (c, halves(v1.layers.dense, x), label),
    lambda c, x, label: tf.reduce_sum(halves(v1.layers.dense, x)) + c + label,
]
STAGES_B = [same, printed, STAGES_A[2], lambda c, x, label: tf.reduce_sum(x) + c + label]
STAGES_C = [looked_up, same, same, cross_entropy]
LOSSES_A = {0: 805.4386, 1: 1173.1529, 19: 1357.01, 20: -1.483725e10, 39: -1.061909e10}
LOSSES_B = {0: 133.4386, 1: 501.1529, 16: -67168.20, 31: -44870.69}


@pytest.mark.parametrize(
    ("stages", "data", "inputs", "schedule", "count", "losses", "jax_devices"),
    [
        (STAGES_A, images, [10.01], Schedule.Interleaved, 20, LOSSES_A, 4),
        (STAGES_B, images, [10.01], Schedule.Grouped, 16, LOSSES_B, 1),
        (STAGES_C, ids, [], Schedule.Interleaved, 20, dict.fromkeys(range(40), np.log(4)), 1),
    ],
    ids="ABC",
)
def test_reference_cases(graph, stages, data, inputs, schedule, count, losses, jax_devices):
    recomputing(4, jax_devices)
    infeed, outfeed = Infeed(data()), Outfeed()

    def program(*inputs):
        return ops.pipeline(
            stages,
            pipeline_depth=count,
            repeat_count=2,
            inputs=inputs,
            infeed_queue=infeed,
            outfeed_queue=outfeed,
            optimizer_function=lambda loss: Output(v1.train.GradientDescentOptimizer(0.01), loss),
            pipeline_schedule=schedule,
        )

    run = compiled(program, *inputs)
    with started(infeed) as session:
        (found,) = session.run([run, outfeed.dequeue()])[1]
    assert found.shape == (2 * count,)
    np.testing.assert_allclose(found[list(losses)], list(losses.values()), rtol=1e-5)


def test_replicas_with_a_fed_rate_and_count(graph, devices):
    recomputing(4, devices)
    infeed, outfeed = Infeed(examples()), Outfeed()
    rate, count = v1.placeholder(tf.float32, []), v1.placeholder(tf.int32, [])

    def optimizer_function(rate, loss):
        return Output(ipu.optimizers.CrossReplicaOptimizer(v1.train.AdamOptimizer(rate)), loss)

    def program(rate, count):
        return ops.pipeline(
            [lambda rate, x, y: (rate, *hidden(x, y)), lambda rate, h, y: (rate, loss_of(h, y))],
            count,
            repeat_count=20,
            inputs=[rate],
            infeed_queue=infeed,
            outfeed_queue=outfeed,
            optimizer_function=optimizer_function,
            outfeed_mask=[True, False],
        )

    run = compiled(program, rate, count)
    with started(infeed) as session:
        (losses,) = session.run([run, outfeed.dequeue()], {rate: 0.02, count: 2})[1]
        assert_trained_alike(losses, variables(session), plain_training(adam, 2, 2))


def test_batch_serialization_with_a_summed_loss(graph):
    infeed, outfeed = Infeed(examples()), Outfeed()
    run = compiled(
        lambda: ops.pipeline(
            [hidden, loss_of],
            2,
            repeat_count=20,
            batch_serialization_iterations=2,
            infeed_queue=infeed,
            outfeed_queue=outfeed,
            optimizer_function=lambda loss: Output(adam(), loss),
            outfeed_loss=True,
            accumulate_outfeed=True,
            accumulate_outfeed_dtype=tf.float64,
        )
    )
    losses, weights = plain_training(adam, 4)
    with started(infeed) as session:
        sums = session.run([run, outfeed.dequeue()])[1]
        assert sums.dtype == np.float64
        assert_trained_alike(sums, variables(session), (losses.reshape(20, 4).sum(1), weights))


def test_inference_with_a_list_of_functions_as_a_stage(graph, devices):
    configure(4, devices)
    infeed, outfeed = Infeed(tf.data.Dataset.range(9)), Outfeed()
    repeats = v1.placeholder(tf.int32, [])
    stages = [lambda x: x + 1, [lambda x: 10 * x, lambda x: -x], lambda a, b: {"sum": a + b}]
    options = {"infeed_queue": infeed, "outfeed_queue": outfeed, "device_mapping": [0, [1, 3], 0]}
    run = compiled(lambda: ops.pipeline(stages, 3, repeat_count=repeats, **options))
    with started(infeed) as session:
        found = session.run([run, outfeed.dequeue()], {repeats: 2})[1]
    assert found["sum"].tolist() == [9, 18, 27, 36, 45, 54]


@pytest.mark.parametrize("has_tape", [False, True])
def test_keras_layers_and_optimizers_in_a_function(has_tape):
    def parts():
        start = tf.initializers.GlorotUniform(1)
        layers = [tf.keras.layers.Dense(size, kernel_initializer=start) for size in (3, 2)]
        tf.keras.Sequential(layers).build([4, 4])
        weights = [*layers[0].weights, *layers[1].weights]

        def last(h, y):
            return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, layers[1](h)))

        kind = tf.keras.optimizers.legacy.SGD if has_tape else tf.keras.optimizers.SGD
        return [lambda x, y: (layers[0](x), y), last], weights, kind(0.05, momentum=0.5)

    (first, last), expected, optimizer = parts()
    tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["unused"], [1]), 0)

    @tf.function
    def update(x, y):
        loss = last(*first(x[0], y[0])) + last(*first(x[1], y[1]))
        optimizer.apply_gradients(zip(tf.gradients(loss, expected), expected, strict=True))

    for pair in examples().batch(2).take(20):
        update(*pair)
    configure(2)
    strategy = ipu.ipu_strategy.IPUStrategy()
    with strategy.scope():
        (stages, weights, optimizer), infeed, outfeed = parts(), Infeed(examples()), Outfeed()

        @tf.function
        def program():
            with tf.GradientTape() as tape:
                ops.pipeline(
                    stages,
                    2,
                    repeat_count=20,
                    infeed_queue=infeed,
                    outfeed_queue=outfeed,
                    optimizer_function=lambda x: Output(
                        optimizer, x, tape=tape if has_tape else None
                    ),
                )

        strategy.run(program)
    assert outfeed.dequeue()[0].shape == (40,)
    for ours, theirs in zip(weights, expected, strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), atol=1e-4)


def test_bad_pipelines_are_refused_when_they_are_built(graph):
    def shared(x):
        with v1.variable_scope("shared", reuse=v1.AUTO_REUSE):
            return x * v1.get_variable("weight", [])

    with pytest.raises(ValueError, match="no `outfeed_queue`"):
        ops.pipeline([same, same], 2, inputs=[1.0])
    with pytest.raises(TypeError, match="`outfeed_queue` must be an IPUOutfeedQueue"):
        ops.pipeline([same, same], 2, outfeed_queue=[])
    with pytest.raises(ValueError, match="`gradient_accumulation_count` must be from 1"):
        ops.pipeline([same, same], 0)
    with pytest.raises(tf.errors.UnimplementedError, match="device_mapping"):
        ops.pipeline([shared, shared], 2, inputs=[1.0], outfeed_queue=Outfeed())
