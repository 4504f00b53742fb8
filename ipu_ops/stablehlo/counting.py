"""Finds how many times a loop runs, if it only counts up to constants."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ipu_ops.stablehlo.graph import Op, Value
from ipu_ops.stablehlo.values import is_constant

_MOST = np.iinfo(np.int32).max
_SIGNS = {"add": 1, "subtract": -1}


def count_iterations(
    loop: Op, initial: Sequence[Any], outer: Mapping[Value, Any]
) -> tuple[int | None, dict[int, np.ndarray]]:
    """Returns the number of iterations, and by position the last value of each counter.

    A counter is an integer scalar that starts as a constant, and that each iteration changes by a
    constant. The number is `None` unless the condition is just `counter < constant and ...`.

    Args:
        outer: The arrays of the values that were computed before the loop.
    """
    condition, body = loop.regions
    if any(op.has_effects for op in condition.ops):
        return None, {}
    positions = {x: i for region in loop.regions for i, x in enumerate(region.parameters)}

    def integer(array: Any) -> int | None:
        is_integer = is_constant(array) and not array.ndim and array.dtype.kind == "i"
        return int(array) if is_integer else None

    def invariant(value: Value) -> int | None:
        if (i := positions.get(value)) is not None:
            return integer(initial[i]) if body.results[i] is body.parameters[i] else None
        if value.source and value.source.kind == "constant":
            return integer(value.source.attributes["value"])
        is_outer = value in condition.captures or value in body.captures
        return integer(outer[value]) if is_outer else None

    def step_of(i: int) -> int | None:
        op = body.results[i].source
        if not op or op.kind not in _SIGNS or op.operands[0] is not body.parameters[i]:
            return None
        step = None if integer(initial[i]) is None else invariant(op.operands[1])
        return step and _SIGNS[op.kind] * step

    steps = {i: step for i in range(len(initial)) if (step := step_of(i))}

    def count_while(flag: Value) -> int | None:
        op = flag.source
        if op and op.kind == "and":
            first, second = map(count_while, op.operands)
            return None if first is None or second is None else min(first, second)
        if op and op.attributes.get("comparison_direction") == "LT":
            i, limit = positions.get(op.operands[0], -1), invariant(op.operands[1])
            if steps.get(i, 0) > 0 and limit is not None:
                return len(range(int(initial[i]), limit, steps[i]))
        return None

    count = count_while(condition.results[0])
    if count is None or count > _MOST:
        return None, {}
    ends = {i: int(initial[i]) + count * step for i, step in steps.items()}
    if any(abs(end) > np.iinfo(initial[i].dtype).max for i, end in ends.items()):
        return None, {}
    return count, {i: np.asarray(end, initial[i].dtype) for i, end in ends.items()}
