"""Sparse gradients give plain TensorFlow's weights in every layout, without whole-table work."""

import shutil

import numpy as np
from paths import FIXTURES
from support import configure
from tensorflow_ipu_support import estimator_for, strategy_for
from tensorflow_loop_support import Infeed, compiled, started, variables
from tensorflow_support import assert_same_weights, tf, train_in_session, v1, weights_of
from tensorflow_table_support import (
    IDS,
    ROWS,
    TABLE,
    TARGETS,
    WIDTH,
    examples,
    squared_error,
    whole_table_operations,
)

from ipu_estimator.tensorflow.private.optimizers import LazyAdamOptimizer

# isort: split
from tensorflow.python import ipu

opts, pipelining = ipu.optimizers, ipu.pipelining_ops
WHOLE_BATCH, SILENT_ID = 8, 5
RULES = {
    "descent": lambda: v1.train.GradientDescentOptimizer(0.1),
    "adagrad": lambda: v1.train.AdagradOptimizer(0.1),
    "ftrl": lambda: v1.train.FtrlOptimizer(0.1, l1_regularization_strength=0.01),
    "lazy_adam": lambda: LazyAdamOptimizer(0.1),
}


class EachByItsRule(v1.train.GradientDescentOptimizer):
    """Clips the gradients in both of TensorFlow's ways, and gives each table its own optimizer."""

    def apply_gradients(self, grads_and_vars, global_step=None, name=None):
        gradients, tables = zip(*grads_and_vars, strict=True)
        gradients, _ = tf.clip_by_global_norm(list(map(summed_by_id, gradients)), 3.0)
        pairs = zip(gradients, tables, strict=True)
        return tf.group(
            [RULES[x.op.name]().apply_gradients([(tf.clip_by_norm(g, 1.4), x)]) for g, x in pairs]
        )


def summed_by_id(slices):
    ids, places = tf.unique(slices.indices)
    values = tf.math.unsorted_segment_sum(slices.values, places, tf.size(ids))
    return tf.IndexedSlices(values, ids, slices.dense_shape)


def look_up(ids, targets, names, rows=ROWS):
    """One id is looked up but has no gradient. Ftrl must still reset its row, and only that one."""
    ids, start = ids % rows, v1.constant_initializer(TABLE[:rows])
    tables = [v1.get_variable(name, [rows, WIDTH], initializer=start) for name in names]
    mask = tf.cast(tf.not_equal(ids, SILENT_ID), tf.float32)[..., None]
    return tf.add_n([tf.nn.embedding_lookup(x, ids) for x in tables]) * mask, targets


def mean_error(rows, targets):
    return squared_error(rows, targets) / tf.cast(tf.shape(targets)[0], tf.float32)


def model_for(wrap, **options):
    def model_fn(features, labels, mode):
        loss = mean_error(*look_up(features, labels, **options))
        train_op = wrap(EachByItsRule(0.0)).minimize(loss)
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)

    return model_fn


def plain_weights(count=None, **options):
    weights, _ = train_in_session(
        model_for(lambda x: x, **options), lambda: examples(WHOLE_BATCH, count)
    )
    assert not weights["ftrl"][SILENT_ID].any() and (weights["ftrl"][4] == TABLE[4]).all()
    return {name: value for name, value in weights.items() if name != "global_step"}


def accumulating(optimizer):
    wrapper = opts.CrossReplicaGradientAccumulationOptimizerV2
    return wrapper(optimizer, 2, reduction_method="mean")


def test_a_replicated_pipeline_matches_tensorflow_on_the_whole_batch():
    names, optimizer = tuple(RULES), opts.CrossReplicaOptimizer(EachByItsRule(0.0))

    def pipeline():
        return pipelining.pipeline(
            [lambda ids, targets: look_up(ids, targets, names), mean_error],
            gradient_accumulation_count=2,
            repeat_count=len(IDS) // WHOLE_BATCH,
            infeed_queue=infeed,
            optimizer_function=lambda loss: pipelining.OptimizerFunctionOutput(optimizer, loss),
            reduction_method="mean",
            outfeed_mask=[True],
        )

    configure(4, 4)
    with tf.Graph().as_default():
        infeed = Infeed(examples(2))
        train = compiled(pipeline)
        with started(infeed) as session, whole_table_operations() as slow:
            session.run(train)
            assert_same_weights(variables(session), plain_weights(names=names))
    assert not slow


def test_a_small_table_and_a_short_last_batch(tmp_path):
    """The runtime exchanges and accumulates whole arrays here, which must not change the result."""
    options = {"names": ("ftrl",), "rows": 7}
    estimator = estimator_for(model_for(accumulating, **options), tmp_path, replicas=2, loop=2)
    estimator.train(lambda: examples(2, count=13))
    weights, expected = weights_of(estimator), plain_weights(13, **options)
    assert_same_weights({name: weights[name] for name in expected}, expected)


def test_a_dense_accumulator_in_an_earlier_checkpoint_is_applied(tmp_path):
    """The fixture has taken the ids 0 and 1, which are two of the three steps of an update."""

    def model_fn(features, mode):
        table = v1.get_variable("table", [4, 2], initializer=tf.zeros_initializer())
        loss, descent = tf.reduce_sum(tf.gather(table, features)), RULES["descent"]()
        optimizer = opts.GradientAccumulationOptimizer(descent, 3, verify_usage=False)
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=optimizer.minimize(loss))

    folder = shutil.copytree(FIXTURES / "tensorflow" / "dense_accumulator_1", tmp_path / "model")
    estimator = estimator_for(model_fn, folder).train(lambda: tf.data.Dataset.from_tensors([1]))
    np.testing.assert_allclose(estimator.get_variable_value("table")[:, 0], [-0.1, -0.2, 0, 0])


def test_one_graph_runs_on_any_number_of_replicas():
    with tf.Graph().as_default():
        table = v1.get_variable("table", initializer=tf.zeros([100]))
        descent = opts.CrossReplicaOptimizer(v1.train.GradientDescentOptimizer(4.0))

        def step():
            return descent.minimize(tf.gather(table, [ipu.replication_ops.replication_index()]))

        train = compiled(lambda: ipu.loops.repeat(1, step))
        for replicas, expected in ((1, [-4, 0, 0, 0, 0]), (4, [-1, -1, -1, -1, 0])):
            ipu.config.reset_ipu_configuration()
            configure(replicas)
            with started() as session:
                session.run(train)
                assert session.run(table)[:5].tolist() == expected


def test_the_dense_gradient_of_the_ipus_lookup_skips_unused_rows():
    configure(2)
    with tf.Graph().as_default():
        infeed, table = Infeed(examples(2)), v1.get_variable("table", initializer=TABLE)

        def step(ids, targets):
            loss = mean_error(ipu.embedding_ops.embedding_lookup(table, ids), targets)
            return accumulating(RULES["adagrad"]()).minimize(loss)

        train = compiled(lambda: ipu.loops.repeat(2, step, [], infeed))
        with started(infeed) as session, whole_table_operations() as slow:
            session.run(train)
            trained = session.run(table)
    gradient, ids = np.zeros_like(TABLE), IDS[:WHOLE_BATCH]
    np.add.at(gradient, ids, (TABLE[ids].sum(1) - TARGETS[:WHOLE_BATCH])[:, None] / WHOLE_BATCH)
    expected = TABLE - 0.1 * gradient / np.sqrt(0.1 + gradient**2)
    np.testing.assert_allclose(trained, expected, atol=1e-6)
    assert not slow


def test_optimizers_that_expect_dense_gradients_still_work():
    class OnlyDense(v1.train.Optimizer):
        def _resource_apply_dense(self, grad, var):
            return var.assign_sub(grad)

        def apply_gradients(self, grads_and_vars):
            (first, a), (second, b) = grads_and_vars
            return super().apply_gradients([(first, a), (1 + 4 * tf.cast(second, b.dtype) / 2, b)])

    configure(2)
    with tf.Graph().as_default():
        tables = [tf.Variable(tf.zeros([3])) for _ in range(2)]
        optimizer = opts.CrossReplicaOptimizer(OnlyDense(False, "OnlyDense"))
        train = compiled(lambda: optimizer.minimize(sum(tf.gather(x, [1, 1]) for x in tables)))
        with started() as session:
            session.run(train)
            assert np.array(session.run(tables)).tolist() == [[0, -2, 0], [-1, -5, -1]]


def test_keras_matches_tensorflow_on_the_whole_batch():
    def build(**options):
        model = tf.keras.Sequential([tf.keras.layers.Embedding(ROWS, WIDTH, weights=[TABLE])])
        adagrad = tf.keras.optimizers.Adagrad(0.1)
        model.compile(adagrad, lambda y, rows: squared_error(rows, y), **options)
        return model

    plain = build(run_eagerly=True)
    plain.fit(examples(WHOLE_BATCH), verbose=0)
    with strategy_for(2).scope(), whole_table_operations() as slow:
        model = build(steps_per_execution=4)
        model.set_gradient_accumulation_options(2)
        model.fit(examples(2), verbose=0)
    np.testing.assert_allclose(model.get_weights(), plain.get_weights(), atol=1e-5)
    assert not slow


def test_a_canned_estimator_on_a_mirrored_strategy(tmp_path):
    """Its ids come from a sparse tensor, so each replica has another number of them."""
    column = tf.feature_column.categorical_column_with_identity("ids", ROWS)
    padded = np.where(np.arange(IDS.size).reshape(IDS.shape) % 5, IDS, -1)

    def trained(name, size, strategy=None):
        estimator = tf.estimator.DNNLinearCombinedRegressor(
            tmp_path / name,
            [column],
            dnn_feature_columns=[],
            config=tf.estimator.RunConfig(train_distribute=strategy),
        )
        data = {"ids": padded}, TARGETS[:, 0]
        estimator.train(lambda: tf.data.Dataset.from_tensor_slices(data).batch(size))
        return weights_of(estimator)

    expected = trained("whole", WHOLE_BATCH)
    with whole_table_operations() as slow:
        weights = trained("mirrored", 4, tf.distribute.MirroredStrategy(["/gpu:0", "/gpu:1"]))
    assert_same_weights(weights, expected)
    assert not slow


def test_lazy_adam_matches_numpy():
    table, moments = TABLE[:9].copy(), np.zeros((2, 9, WIDTH))
    with tf.Graph().as_default():
        ids, variable = v1.placeholder(tf.int32, [None]), tf.Variable(table)
        train = LazyAdamOptimizer(0.1).minimize(tf.nn.l2_loss(tf.gather(variable, ids)))
        with started() as session:
            for step, batch in enumerate(IDS[:12].reshape(6, 4) % 9, 1):
                session.run(train, {ids: batch})
                used, counts = np.unique(batch, return_counts=True)
                gradient = table[used] * counts[:, None]
                mean = moments[0, used] = 0.9 * moments[0, used] + 0.1 * gradient
                square = moments[1, used] = 0.999 * moments[1, used] + 0.001 * gradient**2
                rate = 0.1 * np.sqrt(1 - 0.999**step) / (1 - 0.9**step)
                table[used] -= rate * mean / (np.sqrt(square) + 1e-8)
            np.testing.assert_allclose(session.run(variable), table, atol=1e-5)
