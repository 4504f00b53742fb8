"""The table of operators, by domain, type and opset."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

GRAPHCORE = "ai.graphcore"


@dataclasses.dataclass(frozen=True)
class Operator:
    """An operator's implementation, with the options that the `operator` decorator was given."""

    fn: Callable[..., Any]
    since: int
    static: Collection[int]
    folds: bool


_operators: dict[tuple[str, str], list[Operator]] = defaultdict(list)


def operator(
    *types: str,
    since: int = 1,
    static: Collection[int] = (),
    folds: bool = True,
    domain: str = "",
) -> Callable[[F], F]:
    """Returns a decorator that registers `fn(node, *inputs)` as the implementation of operators.

    `fn` runs in JAX's 64-bit mode, and returns an array, or a tuple for several outputs. It gets
    constants as NumPy arrays. An omitted input is `None`, or is not passed if no input follows it.

    Args:
        since: The first opset that `fn` implements, until a registration with a later `since`.
        static: The positions of inputs that decide shapes. They must be constants, and arrive as
            NumPy arrays.
        folds: Whether to run `fn` on the host when all its inputs are constants.
    """

    def register(fn: F) -> F:
        for op_type in types:
            _operators[domain, op_type].append(Operator(fn, since, static, folds))
        return fn

    return register


def registered() -> list[tuple[str, str, int]]:
    """Returns the domain, type and first opset of each implementation."""
    return [(*key, op.since) for key, versions in _operators.items() for op in versions]


def find_operator(domain: str, op_type: str, opset: int) -> Operator | None:
    candidates = (op for op in _operators.get((domain, op_type), ()) if op.since <= opset)
    return max(candidates, key=lambda op: op.since, default=None)
