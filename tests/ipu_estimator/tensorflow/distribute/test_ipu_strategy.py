"""Programs for `IPUStrategy`, compared with plain TensorFlow and with worked examples."""

import gc
import weakref

import numpy as np
import pytest
from tensorflow_ipu_support import strategy_for
from tensorflow_support import X, Y, tf, v1

from ipu_estimator.tensorflow.graphs.walking import variable_of
from ipu_ops.extend import current_store

# isort: split
from tensorflow.python import ipu

ReduceOp = tf.distribute.ReduceOp


def numbers(count):
    return tf.data.Dataset.from_tensor_slices(np.arange(1, count + 1, dtype=np.float32))


def own_index():
    return tf.cast(ipu.replication_ops.replication_index(), tf.float32)


def make_model():
    def dense(units, **options):
        start = tf.keras.initializers.GlorotUniform(seed=units)
        return tf.keras.layers.Dense(units, kernel_initializer=start, **options)

    norm = tf.keras.layers.BatchNormalization(momentum=0.8)
    return tf.keras.Sequential([dense(6, activation="tanh"), norm, dense(2)])


def gradients_of(model, x, y):
    with tf.GradientTape() as tape:
        logits = model(x, training=True)
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits))
    return loss, tape.gradient(loss, model.trainable_variables)


def test_a_custom_loop_on_replicas_equals_plain_tensorflow(devices):
    new, legacy = tf.keras.optimizers.Adam, tf.keras.optimizers.legacy.Adam
    make_optimizer = new if devices == 1 else legacy
    data = tf.data.Dataset.from_tensor_slices((X, Y)).repeat().batch(8, drop_remainder=True)
    strategy = strategy_for(4, devices)
    with strategy.scope():
        model, optimizer, mean = make_model(), make_optimizer(0.01), tf.keras.metrics.Mean()
        iterator, outfeed = iter(data), ipu.ipu_outfeed_queue.IPUOutfeedQueue()

        @tf.function(jit_compile=True)
        def train(iterator, steps, outfeed):
            for _ in tf.range(steps):
                loss, gradients = gradients_of(model, *next(iterator))
                optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
                mean.update_state(loss)
                outfeed.enqueue(loss)

        for steps in (12, 8):
            strategy.run(train, args=(iterator, tf.constant(steps), outfeed))

    plain, plain_optimizer = make_model(), make_optimizer(0.01)
    plain.build([8, 4])

    @tf.function
    def plain_step(batches):
        first = gradients_of(plain, *batches[0])
        statistics = [x.read_value() for x in plain.non_trainable_variables]
        losses, each = zip(first, *(gradients_of(plain, *x) for x in batches[1:]), strict=True)
        for variable, value in zip(plain.non_trainable_variables, statistics, strict=True):
            variable.assign(value)  # The host sees the first replica's statistics.
        sums = [tf.add_n(parts) for parts in zip(*each, strict=True)]
        plain_optimizer.apply_gradients(zip(sums, plain.trainable_variables, strict=True))
        return losses

    batches = iter(data)
    losses = np.array([plain_step([next(batches) for _ in range(4)]) for _ in range(20)])
    np.testing.assert_allclose(outfeed.dequeue(), losses, atol=1e-4)
    np.testing.assert_allclose(mean.result(), losses[:, 0].mean(), atol=1e-4)
    for ours, expected in zip(model.get_weights(), plain.get_weights(), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-4)
    assert optimizer.iterations.numpy() == 20


def test_the_worked_examples():
    strategy = strategy_for(2)
    assert isinstance(strategy, tf.distribute.Strategy)
    assert strategy.num_replicas_in_sync == 1
    with strategy.scope():
        v, optimizer = tf.Variable(2.0), tf.keras.optimizers.SGD(0.5)
        infeed = ipu.ipu_infeed_queue.IPUInfeedQueue(
            numbers(2).repeat(3), feed_name="feed", replication_factor=2
        )

    @tf.function(experimental_compile=True)
    def step():
        optimizer.apply_gradients([(infeed._dequeue(), v)])
        context = tf.distribute.get_replica_context()
        return [context.all_reduce(op, own_index()) for op in (ReduceOp.SUM, "MEAN")]

    for expected in (0.5, -1.0, -2.5):
        assert strategy.experimental_run_v2(step) == [1.0, 0.5]
        assert v.numpy() == expected
    with pytest.raises(tf.errors.OutOfRangeError, match="ran out"):
        strategy.run(step)
    assert v.numpy() == -2.5
    assert strategy.reduce(ReduceOp.SUM, tf.constant(3.0), axis=None) == 3
    assert strategy.reduce("MEAN", tf.constant([1.0, 2.0]), axis=0) == 1.5


def test_each_optimizer_reduces_once():
    strategy, wrappers = strategy_for(2), ipu.optimizers
    outside = tf.keras.optimizers.SGD(1.0)
    with strategy.scope():
        weights = [tf.Variable(0.0, name="same") for _ in range(5)]
        table, sparse = tf.Variable(tf.zeros([3])), tf.keras.optimizers.legacy.SGD(1.0)
        optimizers = [
            outside,
            v1.train.GradientDescentOptimizer(1.0),
            wrappers.CrossReplicaOptimizer(v1.train.GradientDescentOptimizer(1.0)),
            wrappers.GradientAccumulationOptimizerV2(tf.keras.optimizers.legacy.SGD(1.0, 0.5), 2),
            wrappers.CrossReplicaGradientAccumulationOptimizerV2(tf.keras.optimizers.SGD(1.0), 2),
        ]

    def train(steps):
        for _ in tf.range(steps):
            for optimizer, weight in zip(optimizers, weights, strict=True):
                optimizer.apply_gradients([(own_index() + 1, weight)])
            with tf.GradientTape() as tape:
                row = tf.gather(table, [ipu.replication_ops.replication_index()])
            sparse.apply_gradients([(tape.gradient(row, table), table)])

    strategy.run(train, [tf.constant(4)])
    assert [weight.numpy() for weight in weights] == [-12, -12, -6, -15, -6]
    assert table.numpy().tolist() == [-4, -4, 0]


def test_any_nest_goes_in_and_comes_out(capfd):
    strategy, made = strategy_for(), []
    outside = tf.Variable([1, 2], dtype=tf.int64)

    @tf.function
    def step(nest, variable, scale, *, label, size):
        if not made:
            made.append(tf.Variable(10.0))
        made[0].assign_add(1.0)
        variable.assign_add([2**40, 0])
        tf.print(label, nest["x"][0])
        tf.print("text alone")
        large = tf.boolean_mask(nest["x"], nest["x"] > 1)
        return {"sum": nest["x"] * scale + made[0], "rest": (None, large, tf.ones([size]))}

    for count, size in ((1, 2), (2, 3)):
        keywords = {"label": "first:", "size": tf.constant(size)}
        result = strategy.run(step, ({"x": np.float32([1, 2])}, outside, 3), keywords)
        assert result["sum"].numpy().tolist() == [13 + count, 16 + count]
        nothing, large, ones = result["rest"]
        assert (nothing, large.numpy().tolist(), ones.shape) == (None, [2], [size])
    assert outside.numpy().tolist() == [2**41 + 1, 2]
    assert capfd.readouterr().err.count("first: 1\ntext alone\n") == 2


def test_a_function_that_is_called_directly_runs_on_the_replicas():
    strategy = strategy_for(2)
    total = tf.function(lambda: ipu.cross_replica_ops.cross_replica_sum(own_index() + 1))
    with strategy.scope():
        assert total() == 3

    @tf.function
    def outer():
        first = strategy.run(lambda: own_index() + 1)
        return strategy.run(ipu.cross_replica_ops.cross_replica_sum, [first])

    assert outer() == 2


def test_a_function_that_the_host_has_traced_is_traced_again_for_the_replicas():
    strategy = strategy_for(2)
    total = tf.function(lambda: tf.distribute.get_replica_context().all_reduce("SUM", tf.ones([])))
    assert (total(), strategy.run(total), total()) == (1, 2, 1)


def test_the_seed_restarts_the_random_numbers():
    strategy, noise = strategy_for(), tf.function(lambda: tf.random.uniform([]))

    def draws(seed):
        ipu.utils.reset_ipu_seed(seed)
        return [float(strategy.run(noise)) for _ in range(2)]

    assert draws(1) == draws(1) != draws(2)
    assert len(set(draws(1))) == 2


@pytest.mark.usefixtures("quick_collections")
def test_dropped_functions_and_variables_are_freed():
    strategy = strategy_for()

    def train_once():
        with strategy.scope():
            weight = tf.Variable(0.0)
        inner = v1.train.GradientDescentOptimizer(1.0)
        optimizer = ipu.optimizers.GradientAccumulationOptimizerV2(inner, 2)

        @tf.function
        def train():
            for _ in tf.range(2):
                optimizer.apply_gradients([(tf.constant(1.0), weight)])

        strategy.run(train)
        assert current_store().variables
        return weakref.ref(variable_of(weight.handle).variable)

    on_device = train_once()
    for _ in range(4):  # Each collection runs finalizers that let go of more.
        gc.collect()
    assert on_device() is None
    assert not current_store().variables


def test_bad_input_is_refused():
    strategy, one = strategy_for(), tf.constant(1.0)
    with pytest.raises(TypeError, match="inputs has the dtype float64"):
        strategy.run(lambda x: tf.cast(x, tf.float32), [np.ones(2)])
    with pytest.raises(TypeError, match="outputs has the dtype float64"):
        strategy.run(lambda x: tf.cast(x, tf.float64), [one])
    with pytest.raises(TypeError, match=r"args=\[x\]"):
        strategy.run(tf.square, one)
    with pytest.raises(ValueError, match="MAX"):
        strategy.run(lambda: tf.distribute.get_replica_context().all_reduce("MAX", one))
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"AsString.*test_ipu_strategy\.py"):
        strategy.run(tf.function(lambda x: tf.strings.length(tf.as_string(x))), [one])
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"inside `strategy\.scope"):
        strategy.run(lambda iterator: next(iterator), [iter(numbers(2))])
    with pytest.raises(tf.errors.InvalidArgumentError, match="no /device:IPU:1"):
        ipu.ipu_strategy.IPUStrategyV1("/device:IPU:1").run(lambda: one)
    with pytest.raises(ValueError, match="ipu_device"):
        ipu.ipu_strategy.IPUStrategy("/device:CPU:0")
    with tf.GradientTape() as tape:
        tape.watch(one)
        result = strategy.run(lambda x: 2 * x, [one])
    with pytest.raises(NotImplementedError, match="Put the tape inside"):
        tape.gradient(result, one)


def test_too_few_ipus_for_the_shards():
    def sharded(x):
        with ipu.scopes.ipu_shard(1):
            return x * x

    with pytest.raises(tf.errors.OpError, match="IPU"):
        strategy_for().run(sharded, [tf.constant(1.0)])


def test_mean_losses_and_loss_scaling_work_in_the_scope_without_run():
    with strategy_for(2).scope():
        v, mean_error = tf.Variable([1.0, 1.0]), tf.keras.losses.MeanAbsoluteError()
        optimizer = tf.keras.mixed_precision.LossScaleOptimizer(tf.keras.optimizers.SGD(0.25))

        def step():
            optimizer.minimize(lambda: mean_error(tf.zeros([2, 1]), v[:, None]), [v])

        step()
        assert v.numpy().tolist() == [0.875] * 2
        tf.function(step)()
        assert v.numpy().tolist() == [0.625] * 2
