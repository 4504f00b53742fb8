"""Checks the queues' arguments, which old and new Graphcore SDKs take in different orders."""

from collections.abc import Iterable, Mapping, Sequence
from inspect import Parameter, Signature
from typing import Any

import numpy as np

from ipu_ops import errors
from ipu_ops.data.dataset import Dataset, plan_of

_LIMITS = {
    "device_ordinal": (0, None),
    "prefetch_depth": (0, 255),
    "replication_factor": (1, None),
    "buffer_depth": (1, None),
    "data_to_prefetch": (1, None),
    "io_batch_size": (1, None),
}


def queue_options(
    args: Sequence[Any], kwargs: Mapping[str, Any], *, old: Sequence[str], new: Sequence[str]
) -> dict[str, Any]:
    """Checks the arguments of a queue's constructor, and returns those not `None` by name.

    `old` and `new` list the parameters in order. `old` applies if `args[0]` is a feed name (a str).
    """
    order = old if args and isinstance(args[0], str) else new
    others = [name for name in dict.fromkeys([*old, *new]) if name not in order]
    signature = Signature(
        [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=None) for name in order]
        + [Parameter(name, Parameter.KEYWORD_ONLY, default=None) for name in others]
    )
    given = signature.bind(*args, **kwargs).arguments
    options = {name: value for name, value in given.items() if value is not None}
    for name in options.keys() & _LIMITS.keys():
        _check_range(name, options[name], *_LIMITS[name])
    return options


def check_source(source: object) -> None:
    """Raises `TypeError` or `ValueError` if an infeed cannot read `source`. Reads no element."""
    kind = type(source)
    is_iterable = isinstance(source, Iterable) or hasattr(kind, "__getitem__")
    if not is_iterable or isinstance(source, str | bytes) or getattr(source, "shape", None) == ():
        advice = " Call it, or wrap it in `Dataset.from_generator`." if callable(source) else ""
        raise TypeError(
            f"Expected a Dataset or an iterable of arrays, but got a {kind.__name__}.{advice}"
        )
    if isinstance(source, Mapping) or (hasattr(kind, "columns") and hasattr(kind, "shape")):
        raise TypeError(
            f"Iterating over a {kind.__name__} gives its keys or columns, not its rows. Wrap it in "
            "`Dataset.from_tensor_slices`."
        )
    declared = plan_of(source).declared if isinstance(source, Dataset) else None
    if declared and any(None in leaf.shape for leaf in declared.leaves):
        raise ValueError(
            f"An infeed needs static shapes, but the dataset's elements are {declared.nest()!r}. "
            "Declare or pad to a fixed size for each dimension, and batch with drop_remainder=True."
        )


def check_replication_factor(given: int | None, replicas: int, queue: str) -> None:
    if given not in (None, replicas):
        raise errors.FailedPreconditionError(
            f"{queue} has replication_factor={given}, but the program has {replicas} replicas. "
            "Leave the argument out, and it is inferred."
        )


def _check_range(name: str, value: Any, low: int, high: int | None) -> None:
    is_integer = isinstance(value, int | np.integer) and not isinstance(value, bool)
    if not is_integer or value < low or (high is not None and value > high):
        expected = f"at least {low}" if high is None else f"from {low} to {high}"
        raise ValueError(f"`{name}` must be an integer {expected}, got {value!r}.")
