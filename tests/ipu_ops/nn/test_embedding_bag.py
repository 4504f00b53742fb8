import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sparse_support import work_on_whole

from ipu_ops import errors, extend, layers, optimizers
from ipu_ops.nn import embedding_bag

RANDOM = np.random.default_rng(0)
TABLE = RANDOM.normal(size=(7, 2)).astype(np.float32)
IDS = np.array([[1, 1, 6], [4, -1, 2], [-1, -1, -1], [3, 5, -1]])
WEIGHTS = np.array([[1, 2, 0.5], [3, np.nan, -1], [1, 1, 1], [0, 0, 9]])


@pytest.mark.parametrize(
    ("combiner", "divisor"), [("sum", lambda _: 1), ("mean", np.sum), ("sqrtn", np.linalg.norm)]
)
def test_bags_equal_a_loop(combiner, divisor):
    def bags(table, weights):
        return embedding_bag(table, IDS, weights, combiner=combiner, padding_id=-1)

    for bag, ids, weights in zip(bags(TABLE, WEIGHTS), IDS, WEIGHTS, strict=True):
        ids, weights = ids[ids >= 0], weights[ids >= 0]
        assert_allclose(bag, weights @ TABLE[ids] / (divisor(weights) or 1), atol=1e-6)
    grads = jax.grad(lambda *args: bags(*args).sum(), (0, 1))(TABLE, np.float32(WEIGHTS))
    assert all(np.isfinite(grad).all() for grad in grads)


def test_the_layer_trains_only_the_rows_in_its_bags():
    layer = layers.EmbeddingBag(503, 2, "zeros", combiner="sum", padding_id=-1)
    optimizer = optimizers.SGD(1.0)

    def step():
        optimizer.minimize(-layer(IDS, weights=WEIGHTS).sum())
        return [], None

    (program := extend.Program(step, [], owner=step))()
    expected = np.bincount(IDS[IDS >= 0], WEIGHTS[IDS >= 0], minlength=503)
    assert_allclose(layer.variables[0].numpy()[:, 0], expected)
    assert not work_on_whole(program, 503)


def test_bad_arguments():
    with pytest.raises(errors.InvalidArgumentError, match="The id -1 is outside"):
        embedding_bag(TABLE, IDS)
    with pytest.raises(errors.InvalidArgumentError, match="The id 4294967297 is outside"):
        embedding_bag(TABLE, [[2**32 + 1, -1]], padding_id=-1)
    with pytest.raises(ValueError, match="`weights` the same shape"):
        embedding_bag(TABLE, IDS, WEIGHTS[0])
    with pytest.raises(ValueError, match="'sum', 'mean' or 'sqrtn', got 'max'"):
        layers.EmbeddingBag(7, 2, combiner="max")
    with pytest.raises(TypeError, match="weights=weights"):
        layers.EmbeddingBag(7, 2)(IDS, WEIGHTS)
