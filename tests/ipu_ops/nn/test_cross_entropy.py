import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ipu_ops import errors, function
from ipu_ops.nn import softmax_cross_entropy_with_logits as dense
from ipu_ops.nn import sparse_softmax_cross_entropy_with_logits as sparse


@given(st.sampled_from([(), (5,), (2, 3)]), st.integers(0, 999))
def test_values_and_gradients_follow_the_formula(batch, seed):
    rng = np.random.default_rng(seed)
    logits, labels = rng.normal(0, 5, (*batch, 4)), rng.integers(4, size=batch)
    onehot, softmax = np.eye(4)[labels], np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
    for loss, target in [(sparse, labels), (sparse, labels[..., None]), (dense, onehot)]:
        losses, pullback = jax.vjp(jax.tree_util.Partial(loss, target), logits)
        assert losses.shape == batch
        np.testing.assert_allclose(losses, -np.log((softmax * onehot).sum(-1)), atol=1e-5)
        np.testing.assert_allclose(pullback(jnp.ones(batch))[0], softmax - onehot, atol=1e-5)


@pytest.mark.parametrize("label", [-1, 3, 0.5, np.nan])
def test_a_label_that_is_no_class_is_named(label):
    for run in sparse, function(sparse):
        with pytest.raises(errors.InvalidArgumentError, match=f"label {label} .* the 3 classes"):
            run(labels=np.array([2, label]), logits=np.zeros((2, 3)))


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_narrow_types_are_widened(dtype):
    loss = sparse(np.uint8(255), jnp.zeros(1000, dtype))
    assert loss.dtype == jnp.float32
    assert loss == pytest.approx(np.log(1000))


def test_extreme_logits():
    assert sparse(0, [-1e4, 1e4]) == 2e4
    assert dense([0, 1], [-np.inf, 3]) == 0


def test_wrong_shapes_point_to_the_other_function():
    with pytest.raises(ValueError, match="one-hot"):
        sparse(np.eye(3), np.zeros((3, 3)))
    with pytest.raises(ValueError, match="class ids"):
        dense([0, 1, 2], np.zeros((3, 3)))
    with pytest.raises(ValueError, match="classes"):
        sparse(0, 1.0)
