import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as reference

from ipu_estimator import metrics


def value(*shares):
    states = (share.state for share in shares)
    total = jax.tree.map(lambda *parts: np.asarray(np.sum(parts, 0, np.float64)), *states)
    return shares[0].finalize(total)


def area_under_pr(labels, scores, sample_weight):
    precision, recall, _ = reference.precision_recall_curve(
        labels, scores, sample_weight=sample_weight
    )
    return reference.auc(recall, precision)


def classes(rng):
    return rng.permutation(np.arange(12) % 2)


def probabilities(rng):
    return rng.integers(11, size=12) / 10  # Coarse, so that 200 thresholds tell all apart.


@pytest.mark.parametrize(
    ("metric", "expected", "predict"),
    [
        (metrics.accuracy, reference.accuracy_score, classes),
        (metrics.precision, reference.precision_score, classes),
        (metrics.recall, reference.recall_score, classes),
        (metrics.mean_absolute_error, reference.mean_absolute_error, probabilities),
        (metrics.mean_squared_error, reference.mean_squared_error, probabilities),
        (metrics.root_mean_squared_error, reference.root_mean_squared_error, probabilities),
        (metrics.auc, reference.roc_auc_score, probabilities),
        (functools.partial(metrics.auc, curve="PR"), area_under_pr, probabilities),
    ],
)
@given(seed=st.integers(0, 999))
def test_uneven_traced_batches_match_scikit_learn(metric, expected, predict, seed):
    rng = np.random.default_rng(seed)
    labels, predictions, weights = classes(rng), predict(rng), rng.uniform(0.1, 2, 12)
    with jax.checking_leaks():
        head = jax.jit(metric)(labels[:7], predictions[:7, None], weights[:7])
    tail = metric(labels[7:].tolist(), predictions[7:], weights[7:])
    wanted = expected(labels, predictions, sample_weight=weights)
    assert value(head, tail) == pytest.approx(wanted, abs=1e-6)


@given(st.integers(0, 999), st.integers(1, 4), st.sampled_from([None, 0, 3]))
def test_recall_at_k_matches_python_sets(seed, k, class_id):
    rng = np.random.default_rng(seed)
    labels, scores = rng.integers(-1, 5, (6, 3)), rng.integers(3, size=(6, 4))
    weights = rng.uniform(size=6)
    wanted = [{i for i in row if class_id in (None, i)} for row in labels]
    best = [set(np.argsort(-row, kind="stable")[:k]) for row in scores]
    found = weights @ [len(a & b) for a, b in zip(wanted, best, strict=True)]
    total = weights @ [len(ids) for ids in wanted]
    share = jax.jit(metrics.recall_at_k, static_argnums=(2, 3))(
        labels, scores, k, class_id, weights
    )
    assert value(share) == pytest.approx(found / total if total else 0, abs=1e-6)


def test_integer_arrays_with_loop_and_replica_axes():
    predictions = np.reshape([0, 0, 0, 1, 0, 0, 0, 1], (1, 4, 2))
    labels = np.reshape([0, 1] * 4, (1, 4, 2))
    expected = {
        metrics.accuracy: 0.75,
        metrics.precision: 1,
        metrics.recall: 0.5,
        functools.partial(metrics.recall_at_k, k=1): 0.5,
        functools.partial(metrics.recall_at_k, k=2): 1,
        metrics.mean_squared_error: 0.25,
        metrics.root_mean_squared_error: 0.5,
    }
    assert {metric: value(metric(labels, predictions)) for metric in expected} == expected


def test_zero_over_zero_is_zero():
    assert value(metrics.mean([np.nan], weights=0)) == 0
    assert value(metrics.mean(np.zeros((0, 3)))) == 0
    assert value(metrics.precision([True], [False])) == 0
    assert value(metrics.auc([1, 1], [0.2, 0.9])) == 0


def test_narrow_floats_are_widened():
    assert value(metrics.mean(jnp.full(1000, 300, jnp.float16))) == 300
    assert value(metrics.accuracy([257], jnp.array([256], jnp.bfloat16))) == 0


def test_nan_scores_find_nothing():
    assert value(metrics.recall_at_k([0], [[np.nan, np.nan]], k=1)) == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: metrics.accuracy([0, 1], np.eye(2)), "argmax"),
        (lambda: metrics.mean([1, 2], weights=[1, 2, 3]), "Weights of shape"),
        (lambda: metrics.recall_at_k([0, 1], np.eye(2), k=3), "k must be from 1 to 2"),
        (lambda: metrics.recall_at_k([0, 1], np.eye(2), 1, class_id=2), "class_id"),
        (lambda: metrics.recall_at_k([0, 1, 1], np.eye(2), k=1), r"labels \(3,\)"),
        (lambda: metrics.auc([0], [0], curve="roc"), "'ROC' or 'PR'"),
        (lambda: metrics.auc([0], [0], num_thresholds=1), "at least 2"),
        (lambda: value(metrics.auc([0, 1, 1], [-2, 0.5, 3])), "2 predictions"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_finalize_must_be_callable():
    with pytest.raises(TypeError, match="finalize"):
        metrics.Metric(np.mean, 1.0)
