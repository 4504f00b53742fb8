"""`packedDataBlock`, against a loop over the packed sequences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from popart_support import assert_trees_close, inference, run, training

from ipu_estimator import popart

ROWS = np.arange(1, 13, dtype=np.float32).reshape(6, 2)


def runs(rng, count, most):
    """Random offsets and lengths, out of order and with gaps, in `count * most` rows."""
    lengths = rng.integers(most + 1, size=count)
    offsets = rng.permutation(count) * most + rng.integers(most + 1 - lengths)
    return np.uint32(offsets), np.uint32(lengths)


def add_inputs(builder, arrays):
    return [builder.addInputTensor(popart.TensorInfo(x), name) for name, x in arrays.items()]


def block(body, offsets=(0, 3), lengths=(3, 2), result=None, sizes=([3], 6, 1)):
    """A builder with `body(builder, callback, x)` on `ROWS`, the block's id, and its inputs."""
    builder = popart.Builder()
    values = ROWS, offsets, lengths, *(result or (offsets, lengths))
    inputs = {f"x{i}": np.asarray(x) for i, x in enumerate(values)}
    callback = builder.createSubgraphBuilder()
    callback.addOutputTensor(body(builder, callback, callback.addUntypedInputTensor()))
    y = builder.aiGraphcore.packedDataBlock(add_inputs(builder, inputs), *sizes, callback)
    return builder, y, inputs


def result_of(*args, **kwargs):
    builder, y, inputs = block(*args, **kwargs)
    return run(inference(builder.getModelProto(), popart.DataFlow(1, [y])), inputs)[y]


def same(builder, callback, x):
    return callback.aiOnnx.identity([x])


@pytest.mark.parametrize("batch", [1, 2, 4])
def test_results_and_gradients_are_those_of_a_loop(batch):
    rng = np.random.default_rng(batch)
    q, k, w = (np.float32(rng.normal(size=shape)) for shape in [(12, 3), (20, 3), (3, 2)])
    q_at, q_n, k_at, k_n = *runs(rng, 4, 3), *runs(rng, 4, 5)
    y_at = np.uint32(np.cumsum(q_n) - q_n)

    def plain(q, k, w):
        y = jnp.zeros((13, 2))
        for i in range(4):
            queries, keys = q[q_at[i] :][: q_n[i]], k[k_at[i] :][: k_n[i]]
            y = y.at[y_at[i] : y_at[i] + q_n[i]].set(jnp.tanh(queries @ keys.T) @ keys @ w + 1)
        return jnp.sin(y).sum(), y

    builder = popart.Builder()
    inputs = {"q": q, "q_at": q_at, "q_n": q_n, "k": k, "k_at": k_at, "k_n": k_n, "y_at": y_at}
    ids = add_inputs(builder, inputs)
    builder.addInitializedInputTensor(w, "w")
    callback = builder.createSubgraphBuilder()
    ops = callback.aiOnnx
    queries, keys = (callback.addInputTensor("FLOAT", [batch, most, 3]) for most in (3, 5))
    callback.addInputTensorFromParentGraph("w")
    scores = ops.tanh([ops.matmul([queries, ops.transpose([keys], [0, 2, 1])])])
    mixed = ops.matmul([ops.matmul([scores, keys]), "w"])
    callback.addOutputTensor(ops.add([mixed, ops.constant(np.float32(1))]))
    y = builder.aiGraphcore.packedDataBlock([*ids, "q_n"], [3, 5], 13, batch, callback)
    assert builder.getTensorShape(y) == [13, 2]
    loss = builder.aiGraphcore.identityloss([builder.aiOnnx.sin([y])], popart.ReductionType.Sum)

    wanted = [y, "Gradient___q", "Gradient___k", "w"]
    session = training(builder.getModelProto(), popart.DataFlow(1, wanted), loss=loss)
    (dq, dk, dw), expected = jax.jit(jax.grad(plain, (0, 1, 2), has_aux=True))(q, k, w)
    assert np.abs(dw).min() > 0
    assert_trees_close(list(map(run(session, inputs).get, wanted)), [expected, dq, dk, w - dw / 10])


def test_each_replica_and_batch_has_its_own_sequences():
    builder, y, inputs = block(lambda _, callback, x: callback.aiOnnx.neg([x]))
    rng = np.random.default_rng(0)
    offsets, lengths = np.int64([runs(rng, 2, 3) for _ in range(4)]).swapaxes(0, 1)
    is_used = np.zeros((4, 6, 1), bool)
    for step, sequence in np.ndindex(4, 2):
        is_used[step, offsets[step, sequence] :][: lengths[step, sequence]] = True
    values = np.where(is_used, ROWS, np.nan), offsets, lengths, offsets, lengths
    session = inference(builder.getModelProto(), popart.DataFlow(2, [y]), ipus=2, replicas=2)
    anchors = run(session, dict(zip(inputs, values, strict=True)))
    assert_array_equal(anchors[y].reshape(4, 6, 2), np.where(is_used, -ROWS, 0))


def test_the_result_has_its_own_lengths():
    def total(builder, callback, x):
        return callback.aiOnnx.reducesum([x], axes=[1])

    y = result_of(total, result=([1, 0], [1, 1]), sizes=([3], 3, 2))
    assert_array_equal(y, [ROWS[3:5].sum(0), ROWS[:3].sum(0), [0, 0]])


def test_the_later_of_two_overlapping_results_wins():
    assert_array_equal(result_of(same, result=([0, 1], [3, 1]))[:3], ROWS[[0, 3, 2]])


def test_each_call_draws_its_own_dropout_mask():
    def dropped(builder, callback, x):
        one = builder.addInitializedInputTensor(np.ones((1, 1, 32, 1), np.float32))
        wide = callback.aiOnnx.mul([callback.aiOnnx.unsqueeze([x], [2]), one])
        return callback.aiOnnx.dropout([wide], 1, 0.5)[0]

    builder, y, inputs = block(dropped, lengths=(3, 3))
    loss = builder.aiGraphcore.identityloss([y])
    kept = run(training(builder.getModelProto(), popart.DataFlow(1, [y]), loss=loss), inputs)[y] > 0
    assert 0.35 < kept.mean() < 0.65
    assert 0.35 < (kept[:3] == kept[3:]).mean() < 0.65


def test_batch_statistics_are_updated_by_each_call():
    def normalized(builder, callback, x):
        names = "scale", "bias", "mean", "variance"
        ids = [builder.addInitializedInputTensor(np.ones(3, np.float32), name) for name in names]
        return callback.aiOnnx.batchnormalization([x, *ids], 5, momentum=0.5)[0]

    builder, y, inputs = block(normalized, lengths=(3, 3))
    loss = builder.aiGraphcore.identityloss([y])
    session = training(builder.getModelProto(), popart.DataFlow(1, ["mean"]), loss=loss)
    first, second = ROWS.mean(1).reshape(2, 3)
    assert_allclose(run(session, inputs)["mean"], ((1 + first) / 2 + second) / 2)


def test_a_callback_can_abort():
    def aborting(builder, callback, x):
        callback.aiGraphcore.abort([x])
        return same(builder, callback, x)

    assert not result_of(aborting, lengths=(0, 0)).any()
    with pytest.raises(popart.poplar_runtime_error, match="abort"):
        result_of(aborting, lengths=(1, 0))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lengths": (4, 2)}, "the length 4 is not from 0 to 3"),
        ({"offsets": (0, 5), "result": ((0, 3), (3, 2))}, r"2 rows at 5 overhangs \[6, 2\]"),
        ({"sizes": ([3], 4, 1)}, r"2 rows at 3 overhangs \[4, 2\]"),
        ({"offsets": (0.0, 3.0)}, "offsets must be integers"),
        ({"lengths": (3, 2, 1)}, "vectors of one size"),
        ({"sizes": ([3], 6, 3)}, "2 sequences do not divide into batches of callbackBatchSize, 3"),
        ({"sizes": ([3], 6, 0)}, "must be positive"),
        ({"sizes": ([3, 3], 6, 1)}, "given 5 inputs, but takes 8"),
        ({"sizes": (3, 6, 1)}, "'maxSequenceLengths' takes INTS"),
        ({"body": lambda _, c, x: c.aiOnnx.squeeze([x], [0])}, r"\[1, length, ...\], not \[3, 2\]"),
        ({"body": lambda _, c, x: c.addUntypedInputTensor()}, "passes 1 inputs .* takes 2"),
        ({"body": lambda _, c, x: c.addOutputTensor(x) or x}, "2 callback outputs, but takes 1"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(popart.popart_exception, match=message):
        result_of(**{"body": same} | options)
