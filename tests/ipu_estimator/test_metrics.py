import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from estimator_support import estimator
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as reference

from ipu_estimator import EstimatorSpec, metrics


def value(*shares):
    states = (share.state for share in shares)
    total = jax.tree.map(lambda *parts: np.asarray(np.sum(parts, 0, np.float64)), *states)
    return shares[0].finalize(total)


def area_under_pr(labels, scores, sample_weight):
    """Takes each group of equal scores in many thin slices, and sums precision over recall."""
    groups = [scores == score for score in np.unique(scores)[::-1]]
    slices = [(sample_weight @ (g * labels), sample_weight @ g) for g in groups]
    true, size = np.repeat(slices, 2000, axis=0).T
    return true @ ((true.cumsum() - true / 2) / (size.cumsum() - size / 2)) / true.sum()


def classes(rng):
    return rng.permutation(np.arange(12) % 2)


def probabilities(rng):
    return rng.integers(11, size=12) / 10  # Coarse, so that some are equal.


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


def sigmoid(logits):
    return 1 / (1 + np.exp(-logits))


@pytest.mark.parametrize(
    ("centre", "spread", "dtype"),
    [
        (-7, 1, "f4"),
        (-16, 0.1, "f4"),
        (-60, 1, "f4"),
        (0, 1e-3, "f4"),
        (9, 0.1, "f4"),
        (25, 1, "f8"),
    ],
)
@pytest.mark.parametrize("share", [0.002, 0.5])
def test_auc_is_near_exact_wherever_scores_crowd(centre, spread, dtype, share):
    rng = np.random.default_rng(0)
    labels = rng.random(100_000) < share
    scores = sigmoid(centre + spread * (rng.normal(size=labels.size) + labels)).astype(dtype)
    roc, pr = (value(metrics.auc(labels, scores, curve=curve)) for curve in ("ROC", "PR"))
    assert roc == pytest.approx(reference.roc_auc_score(labels, scores), abs=2e-3)
    assert pr == pytest.approx(reference.average_precision_score(labels, scores), abs=3e-3)


@pytest.mark.parametrize(
    ("curve", "of_keras"),
    [("ROC", [0.7226001, 0.8048089, 0.8112686]), ("PR", [0.6717597, 0.8262186, 0.8314700])],
)
def test_even_thresholds_give_the_values_of_keras(curve, of_keras):
    rng = np.random.default_rng(0)
    scores = rng.random(60).astype("f4")
    labels, weights = rng.random(60) < scores, rng.uniform(0.1, 2, 60).astype("f4")
    areas = [value(metrics.auc(labels, scores, weights, n, curve)) for n in (3, 10, 200)]
    assert areas == pytest.approx(of_keras, abs=1e-6)


@pytest.mark.filterwarnings("ignore:There is no checkpoint")
def test_auc_of_an_evaluation_over_replicas_and_a_short_batch(tmp_path):
    rng = np.random.default_rng(0)
    labels = rng.random(10_500) < 0.01
    scores = sigmoid(rng.normal(size=labels.size) + labels - 7).astype("f4")

    def model_fn(features, labels, mode):
        areas = {"auc": metrics.auc(labels, features)}
        return EstimatorSpec(mode, loss=features.mean(), eval_metric_ops=areas)

    batches = [(scores[i : i + 1000], labels[i : i + 1000]) for i in range(0, labels.size, 1000)]
    results = estimator(model_fn, tmp_path, loop=3, replicas=2).evaluate(lambda: batches)
    assert results["auc"] == pytest.approx(reference.roc_auc_score(labels, scores), abs=1e-4)


def test_the_pr_area_of_a_constant_and_of_a_perfect_score():
    labels = np.arange(1000) < 10
    assert value(metrics.auc(labels, np.full(1000, 0.3), curve="PR")) == pytest.approx(0.01)
    assert value(metrics.auc(labels, labels, curve="PR")) == 1


def test_sums_within_a_batch_do_not_round():
    weights = np.float32([2**24, 1, 1, 1])
    for metric in (metrics.auc, metrics.recall, metrics.accuracy):
        state = jax.jit(metric)(np.ones(4, "f4"), np.ones(4, "f4"), weights).state
        assert np.sum(np.asarray(state.get("count", state.get("positives")))) == 2**24 + 3


def test_wide_data_on_the_host_keeps_its_value():
    ids = np.array([2**32, 2**53 + 1])
    assert value(metrics.accuracy(ids, np.array([0, 2**53]))) == 0
    assert value(metrics.accuracy(np.int32([2**24 + 1]), np.float32([2**24]))) == 0
    assert value(metrics.recall_at_k(ids[:1], [[1.0, 0.0]], k=1)) == 0
    assert value(metrics.precision(ids[:1], [1])) == 1
    assert value(metrics.mean_absolute_error([1.7e9 + 0.25], [1.7e9])) == 0.25
    assert value(metrics.mean(ids[:1] + 1)) == 2**32 + 1


@pytest.mark.parametrize(
    ("metric", "labels", "predictions", "message"),
    [
        (metrics.accuracy, [1, 0], [1, np.nan], "1 labels or predictions were NaN"),
        (metrics.accuracy, [1, np.nan], [1, 0], "1 labels or predictions were NaN"),
        (metrics.accuracy, [1, 0], [1, 0.2], "1 predictions were fractions"),
        (metrics.precision, [1, 0], [1, np.nan], "1 predictions were negative, fractional or NaN"),
        (metrics.recall, [1, 0], [1, 0.2], "probabilities > 0.5"),
        (metrics.recall, [1, -1], [1, 0], "labels > 0"),
        (metrics.auc, [1, -1], [0.9, 0.1], "labels > 0"),
        (metrics.auc, [1, 0.1], [0.9, 0.1], "labels > 0"),
        (functools.partial(metrics.recall_at_k, k=1), [0, 1.5], np.eye(2), "takes class ids"),
    ],
)
def test_data_with_no_value_is_refused_unless_its_weight_is_zero(
    metric, labels, predictions, message
):
    with pytest.raises(ValueError, match=message):
        value(metric(labels, predictions))
    without = value(metric(labels[:1], predictions[:1]))
    assert value(metric(labels, predictions, weights=[1, 0])) == without


def test_classes_may_be_fractions():
    assert value(metrics.accuracy([1.0], [1.5]), metrics.accuracy([1.5], [1.5])) == 0.5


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
    assert value(metrics.recall_at_k([0], [[0.0, np.nan]], k=1)) == 0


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
