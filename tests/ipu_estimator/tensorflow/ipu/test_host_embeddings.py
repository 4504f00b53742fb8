import numpy as np
import pytest
from support import configure
from tensorflow_ipu_support import strategy_for
from tensorflow_loop_support import Infeed, compiled, started
from tensorflow_support import tf, v1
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

# isort: split
from tensorflow.python import ipu

ops = ipu.embedding_ops
RATE, BATCH = 0.05, 2


@pytest.fixture
def graph():
    with tf.Graph().as_default():
        yield


def embedding_for(factor=None, **options):
    spec = ops.HostEmbeddingOptimizerSpec(RATE)
    spec = ops.HostEmbeddingSGDGAOptimizerSpec(RATE, factor) if factor else spec
    return ops.create_host_embedding(
        "table", [ROWS, WIDTH], tf.float32, optimizer_spec=spec, initializer=TABLE, **options
    )


def trained_in_numpy(examples_per_update):
    table = TABLE.copy()
    for start in range(0, len(IDS), examples_per_update):
        ids, targets = (x[start : start + examples_per_update] for x in (IDS, TARGETS))
        np.subtract.at(table, ids, RATE * (table[ids].sum(1) - targets)[:, None])
    return table


@pytest.mark.parametrize(
    ("replicas", "devices", "factor", "stages"),
    [(2, 2, None, 0), (2, 4, 2, 2), (1, 1, 3, 2)],
)
def test_training_matches_numpy(graph, replicas, devices, factor, stages):
    """The model's own optimizer, whose update is dense, must neither move nor slow the table."""
    configure(replicas * (stages or 1), devices)
    embedding = embedding_for(factor, partition_strategy="ENCODING")
    infeed, steps = Infeed(examples(BATCH)), len(IDS) // BATCH // replicas // 2
    optimizer = ipu.optimizers.CrossReplicaOptimizer(v1.train.AdamOptimizer(0.1))

    def look_up(ids, targets):
        return embedding.lookup(ids[:, :1]), ids[:, 1:], targets

    def error(rows, more_ids, targets):
        return squared_error(tf.concat([rows, embedding.lookup(more_ids)], 1), targets)

    def step(*batch):
        return optimizer.minimize(error(*look_up(*batch)))

    def program():
        if not stages:
            return ipu.loops.repeat(steps, step, [], infeed)
        return ipu.pipelining_ops.pipeline(
            [look_up, error],
            gradient_accumulation_count=2,
            repeat_count=steps // 2,
            infeed_queue=infeed,
            outfeed_mask=[True],
            reduction_method="mean",
            optimizer_function=lambda x: ipu.pipelining_ops.OptimizerFunctionOutput(optimizer, x),
        )

    train = compiled(program)
    with started(infeed) as session, whole_table_operations() as slow:
        with embedding.register(session):
            session.run(train)
            session.run(train)
        table = session.run(embedding.get_embedding_tensor())
    np.testing.assert_allclose(table, trained_in_numpy(BATCH * replicas * (factor or 1)), atol=1e-5)
    assert not slow
    assert [x.op.name for x in v1.global_variables() if x.shape.rank] == ["table"]


def test_a_keras_model_trains_its_host_embedding():
    class Model(tf.keras.Model):
        def call(self, ids):
            return self.embedding.lookup(ids)

    with strategy_for(2).scope():
        model = Model()
        model.embedding = embedding_for()
        model.compile("sgd", lambda y, rows: squared_error(rows, y), steps_per_execution=4)
        model.fit(examples(BATCH), verbose=0)
    table = model.embedding.get_embedding_tensor().numpy()
    np.testing.assert_allclose(table, trained_in_numpy(2 * BATCH), atol=1e-5)


def test_lookups_clip_or_raise_and_the_table_is_saved(graph, tmp_path):
    configure(1)
    start = v1.constant_initializer([[1, 2], [3, 4], [5, 6]])
    embedding = ops.create_host_embedding("small", [3, 2], tf.float16, initializer=start)
    ids, scope = v1.placeholder(tf.int32, [1, 3]), ops.HostEmbeddingScope(embedding)
    (clipped,) = compiled(scope.lookup, ids)
    (exact,) = compiled(lambda x: embedding.lookup(x, clip_indices=False), ids)
    assert (clipped.shape, clipped.dtype, v1.trainable_variables()) == ([1, 3, 2], tf.float16, [])
    with started() as session, embedding.register(session):
        assert session.run(clipped, {ids: [[-1, 1, 3]]}).tolist() == [[[1, 2], [3, 4], [5, 6]]]
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"3, which is not in \[0, 3\)"):
            session.run(exact, {ids: [[0, 1, 3]]})
        session.run(embedding.get_embedding_tensor().assign(np.full((3, 2), 7)))
        assert (session.run(exact, {ids: [[0, 1, 2]]}) == 7).all()
        path = v1.train.Saver().save(session, str(tmp_path / "model"))
    assert tf.train.list_variables(path) == [("small", [3, 2])]


def test_bad_arguments_are_named(graph):
    spec = ops.HostEmbeddingOptimizerSpec(0.5)
    with pytest.raises(ValueError, match="'TOKEN' or 'ENCODING', got 'ROWS'"):
        embedding_for(partition_strategy="ROWS")
    with pytest.raises(TypeError, match="must be a HostEmbeddingOptimizerSpec"):
        ops.create_host_embedding("a", [3, 2], tf.float32, "TOKEN", v1.train.AdamOptimizer())
    assert not v1.global_variables()
    with pytest.raises(ValueError, match="must be 'SGD', got 'Adam'"):
        ops.HostEmbeddingOptimizerSpec(0.5, "Adam")
    with pytest.raises(TypeError, match="`learning_rate` must be a number"):
        ops.HostEmbeddingOptimizerSpec("0.5")
    with pytest.raises(ValueError, match="`accumulation_factor` must be at least 1"):
        ops.HostEmbeddingSGDGAOptimizerSpec(0.5, 0)
    with pytest.raises(TypeError, match="must be a resource variable of floats"):
        ops.HostEmbedding("b", tf.ones([3, 2]), optimizer_spec=spec)
    with pytest.raises(TypeError, match="`indices` must be integers"):
        ops.HostEmbedding("c", tf.ones([3, 2])).lookup([0.5])
