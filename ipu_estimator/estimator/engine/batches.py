"""Infers the number of examples in a batch from the shapes of its arrays."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import jax

from ipu_ops.extend import ElementSpec


def examples_in(element: ElementSpec) -> int:
    """Guesses the number of examples in a batch, as the most common first dimension of its arrays.

    If the batch is `(features, labels)` and the labels have a batch axis, only the labels count.
    """
    votes = Counter(size for (size,) in _first_axes([element]))
    return max(votes, key=lambda size: (votes[size], size), default=1)


def batch_sizes(elements: Iterable[ElementSpec]) -> dict[ElementSpec, int]:
    """Returns a weight for each shape of batch, proportional to its number of examples.

    An array whose first dimension is the same in all batches, such as a lookup table, is ignored.
    """
    distinct = list(dict.fromkeys(elements))
    changing = sorted({axis for axis in _first_axes(distinct) if len(set(axis)) > 1})
    if len({tuple(size / axis[0] for size in axis) for axis in changing}) > 1:
        raise ValueError(
            f"It is unclear how many examples the batches {', '.join(map(str, distinct[:3]))} "
            "hold, since their arrays' first axes disagree. Make each element (features, labels), "
            "with labels that have one row for each example."
        )
    sizes = changing[0] if changing else [examples_in(distinct[0])] * len(distinct)
    return dict(zip(distinct, sizes, strict=True))


def _first_axes(elements: Sequence[ElementSpec]) -> list[tuple[int, ...]]:
    nests: list[Any] = [element.tree.unflatten(element.leaves) for element in elements]
    is_pair = isinstance(nests[0], tuple) and len(nests[0]) == 2
    return (_lengths([nest[1] for nest in nests]) if is_pair else []) or _lengths(nests)


def _lengths(nests: Sequence[Any]) -> list[tuple[int, ...]]:
    arrays = zip(*map(jax.tree.leaves, nests), strict=True)
    return [tuple(x.shape[0] for x in each) for each in arrays if all(x.shape for x in each)]
