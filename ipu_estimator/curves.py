"""Areas under the ROC and precision-recall curves, from a histogram of each label's scores."""

import functools

import numpy as np

_BUCKETS = 2**14
_LOGITS = (-700, 37)  # Outside this range, a float64 probability is practically 0 or 1.
_EVEN_UP_TO = 0.25


@functools.cache
def fine_thresholds() -> np.ndarray:
    """Returns the default thresholds of `auc`, which are dense near 0, 1/2 and 1.

    The thresholds' logits are evenly spaced near 0, and grow by 0.09% each far from 0.
    """
    low, high = np.arcsinh(np.divide(_LOGITS, _EVEN_UP_TO))
    logits = _EVEN_UP_TO * np.sinh(np.linspace(low, high, _BUCKETS - 1))
    return 1 / (1 + np.exp(-logits))


def area_under_roc(positives: np.ndarray, negatives: np.ndarray) -> np.float64:
    """Returns the area under the ROC curve: the chance that a positive outscores a negative.

    The arguments count the examples in each bucket of scores, lowest first. A tie counts as half.

    >>> print(area_under_roc(np.array([1.0, 1.0]), np.array([2.0, 0.0])))
    0.75
    """
    wins = positives @ (negatives.cumsum() - negatives / 2)
    pairs = positives.sum() * negatives.sum()
    return wins / pairs if pairs else np.float64(0)


def area_under_pr(positives: np.ndarray, negatives: np.ndarray) -> np.float64:
    """Returns the area under the precision-recall curve, from counts of examples per score bucket.

    Positives and negatives are assumed to be evenly mixed within a bucket. Precision is then not
    linear across a bucket, so trapezoids would overstate the area.

    >>> print(area_under_pr(np.array([1.0]), np.array([99.0])))
    0.01
    """
    true, size = positives[::-1], (positives + negatives)[::-1]
    true_above, size_above = (np.append(0, x[:-1]).cumsum() for x in (true, size))
    # Once a share s of a bucket is taken, precision is
    # (true_above + s * true) / (size_above + s * size). This is its mean over s.
    with np.errstate(divide="ignore", invalid="ignore"):
        own, growth = true / size, size / size_above
        shift = np.where(size_above == 0, 0, (true_above / size_above - own) * np.log1p(growth))
        precision = np.where(true == 0, 0, own + shift / growth)
    return true @ precision / true.sum() if true.any() else np.float64(0)
