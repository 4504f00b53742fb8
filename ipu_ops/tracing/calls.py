"""Calls a loop body on its carried values and an infeed element, and checks its signature."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from ipu_ops.callables import check_takes


class Infeed(Protocol):
    def __next__(self) -> Any: ...


def spread(element: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Returns `(args, kwargs)` for an infeed element: a tuple gives args, and a dict kwargs."""
    if isinstance(element, tuple):
        return tuple(element), {}
    if isinstance(element, dict) and all(isinstance(key, str) for key in element):
        return (), element
    return (element,), {}


def call_with_element(
    fn: Callable[..., Any], what: str, values: Sequence[Any], infeed: Infeed | None
) -> Any:
    """Calls `fn` on `values`, followed by the infeed's next element if there is an infeed."""
    fed, keywords = ((), {}) if infeed is None else spread(next(infeed))
    check_arguments(fn, what, values, fed, keywords)
    return fn(*values, *fed, **keywords)


def check_infeed(infeed: Any) -> None:
    if infeed is not None and not hasattr(infeed, "_dequeue"):
        raise TypeError(
            f"`infeed_queue` must be an IPUInfeedQueue, got {type(infeed).__name__}. "
            "Wrap a dataset as `IPUInfeedQueue(dataset)`."
        )


def as_list(values: Any) -> list[Any]:
    """Converts a list or tuple to a list, `None` to `[]`, and any other value to `[value]`."""
    if type(values) in (list, tuple):
        return list(values)
    return [] if values is None else [values]


def check_arguments(
    fn: Any,
    what: str,
    values: Sequence[Any],
    fed: Sequence[Any],
    keywords: dict[str, Any],
    advice: str = "",
) -> None:
    given = f"{len(values)} values and {len(fed) + len(keywords)} infeed arguments"
    if keywords:
        advice = f"A dict element is passed as keywords, here {list(keywords)}. {advice}"
    check_takes(fn, what, [*values, *fed], keywords, given, advice)
