"""Areas under the ROC and precision-recall curves, from a histogram of each label's scores."""

import functools

import numpy as np

_BUCKETS = 2**14
_LOGITS = (-700, 37)  # Beyond these, float64 has next to no probabilities.
_EVEN_UP_TO = 0.25


@functools.cache
def fine_thresholds() -> np.ndarray:
    """Thresholds that tell probabilities apart wherever they crowd: near 0, 1/2 or 1.

    Their logits are evenly spaced around 0, and further out each is 0.09% beyond the last.
    """
    low, high = np.arcsinh(np.divide(_LOGITS, _EVEN_UP_TO))
    logits = _EVEN_UP_TO * np.sinh(np.linspace(low, high, _BUCKETS - 1))
    return 1 / (1 + np.exp(-logits))


def area_under_roc(positives: np.ndarray, negatives: np.ndarray) -> np.float64:
    """The chance that a positive outscores a negative. In one bucket that is one half.

    >>> print(area_under_roc(np.array([1.0, 1.0]), np.array([2.0, 0.0])))
    0.75
    """
    wins = positives @ (negatives.cumsum() - negatives / 2)
    pairs = positives.sum() * negatives.sum()
    return wins / pairs if pairs else np.float64(0)


def area_under_pr(positives: np.ndarray, negatives: np.ndarray) -> np.float64:
    """The integral of precision over recall, with each bucket's two labels evenly mixed.

    Precision is then not linear across a bucket, so trapezoids would overstate the area.

    >>> print(area_under_pr(np.array([1.0]), np.array([99.0])))
    0.01
    """
    true, size = positives[::-1], (positives + negatives)[::-1]
    true_above, size_above = (np.append(0, x[:-1]).cumsum() for x in (true, size))
    # Once a share s of a bucket is taken, precision is
    # (true_above + s * true) / (size_above + s * size). This is its mean over s.
    with np.errstate(divide="ignore", invalid="ignore"):
        own, growth = true / size, size / size_above
        pull = np.where(size_above == 0, 0, (true_above / size_above - own) * np.log1p(growth))
        precision = np.where(true == 0, 0, own + pull / growth)
    return true @ precision / true.sum() if true.any() else np.float64(0)
