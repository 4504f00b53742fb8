import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ipu_ops import errors, losses


@given(st.integers(0, 999), st.sampled_from([(), (3,), (3, 1), (1, 3), (3, 3), (3, 3, 1)]))
def test_weighted_sum_over_the_count_of_nonzero_weights(seed, weights_shape):
    rng = np.random.default_rng(seed)
    weights = rng.integers(3, size=weights_shape)
    full = np.ones((3, 3)) * weights.reshape((*weights_shape, 1, 1)[:2])
    labels, logits = rng.integers(4, size=(3, 3)), rng.normal(size=(3, 3, 4))
    onehot, logs = np.eye(4)[labels], logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    yes = 1 / (1 + np.exp(-logits[..., 0]))
    smooth = 0.8 * (labels > 1) + 0.1
    cases = [
        (
            losses.sigmoid_cross_entropy(labels > 1, logits[..., 0], weights, label_smoothing=0.2),
            -smooth * np.log(yes) - (1 - smooth) * np.log(1 - yes),
        ),
        (
            losses.mean_squared_error(labels, logits[..., 0], weights),
            (labels - logits[..., 0]) ** 2,
        ),
        (losses.sparse_softmax_cross_entropy(labels, logits, weights), -(onehot * logs).sum(-1)),
        (
            losses.softmax_cross_entropy(onehot.tolist(), logits, weights, label_smoothing=0.2),
            -((0.8 * onehot + 0.05) * logs).sum(-1),
        ),
    ]
    for loss, each in cases:
        assert loss == pytest.approx((full * each).sum() / max(np.count_nonzero(full), 1), rel=1e-5)


def test_a_column_pairs_with_a_vector():
    assert losses.mean_squared_error([1, 2], [[1], [4]], [1, 3]) == 6
    assert losses.mean_squared_error([[1], [2]], [1, 4], [[1], [3]]) == 6


def test_narrow_types_do_not_overflow():
    assert losses.mean_squared_error(np.uint8([200]), np.uint8([0])) == 40_000
    assert losses.mean_squared_error(np.float16([0, 0]), np.float16([300, 300])) == 90_000


def test_zero_weight_hides_a_missing_label_from_loss_and_gradient():
    squared = jax.value_and_grad(lambda x: losses.mean_squared_error([1, np.nan], x, [1, 0]))
    np.testing.assert_equal(jax.device_get(squared(jnp.zeros(2))), (1, [-2, 0]))
    entropy = jax.grad(lambda x, w: losses.sparse_softmax_cross_entropy([0, -100], x, w))
    np.testing.assert_allclose(entropy(jnp.zeros((2, 2)), [1, 0]), [[-0.5, 0.5], [0, 0]])
    with pytest.raises(errors.InvalidArgumentError, match="label -100"):
        losses.sparse_softmax_cross_entropy([0, -100], jnp.zeros((2, 2)))


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"\(2, 1\) and \(2, 3\)"):
        losses.mean_squared_error(np.zeros((2, 1)), np.zeros((2, 3)))
    with pytest.raises(ValueError, match=r"Weights of shape \(3,\)"):
        losses.mean_squared_error(np.zeros((2, 3)), np.zeros((2, 3)), np.ones(3))
    with pytest.raises(ValueError, match="label_smoothing"):
        losses.softmax_cross_entropy([[1, 0]], [[0, 0]], label_smoothing=2)


def test_timestamps_are_subtracted_before_they_are_rounded():
    times = np.array([1.7e9 + 1, 1.7e9 + 130])
    assert losses.mean_squared_error(times, times + 3).item() == 9


@pytest.mark.parametrize("smoothing", [0, 0.2])
def test_sigmoid_cross_entropy_and_its_gradient_are_tensorflows(smoothing):
    tf = pytest.importorskip("tensorflow")
    labels, weights = np.float32([[1, 0, 0.3], [0, 1, 1], [1, 1, 0]]), np.float32([[2], [1], [0]])
    logits = np.float32([[0, -3, 1], [1e4, 90, -1e4], [1, 2, 3]])
    with tf.GradientTape() as tape:
        tape.watch(x := tf.constant(logits))
        expected = tf.compat.v1.losses.sigmoid_cross_entropy(labels, x, weights, smoothing)
    loss, gradient = jax.value_and_grad(losses.sigmoid_cross_entropy, 1)(
        labels, logits, weights, smoothing
    )
    np.testing.assert_allclose(loss, expected, rtol=1e-6)
    np.testing.assert_allclose(gradient, tape.gradient(expected, x), atol=1e-6)


def test_sigmoid_cross_entropy_takes_infinite_logits_and_only_probabilities():
    assert losses.sigmoid_cross_entropy([1, 0, -1], [np.inf, -np.inf, np.nan], [1, 1, 0]) == 0
    with pytest.raises(errors.InvalidArgumentError, match="from 0 to 1, got -1"):
        losses.sigmoid_cross_entropy([1, -1], [0.0, 0.0])
