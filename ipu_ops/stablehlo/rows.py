"""Finds the arrays of which each iteration of a counted loop reads or writes one row.

That is how TensorFlow compiles a `TensorArray`, and the values that it saves for a loop's gradient.
"""

import collections
import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ipu_ops.stablehlo.graph import Op, Region, Value
from ipu_ops.stablehlo.values import is_constant


class Read(NamedTuple):
    """A `dynamic_slice` that gives each row of `array` in turn, as it was before the loop."""

    row: Value
    array: Any
    is_descending: bool


class Write(NamedTuple):
    """A carried array whose rows are each replaced by `row` in turn, or increased if `adds`."""

    row: Value
    adds: bool
    is_descending: bool


@dataclasses.dataclass
class Rows:
    """The reads and writes of a loop's body.

    Attributes:
        known: The values in all iterations of each integer that follows from the counters.
        writes: By the position of the array among the carried values.
    """

    known: dict[Value, np.ndarray]
    reads: list[Read]
    writes: dict[int, Write]


def find_rows(
    body: Region, before: Mapping[Value, Any], count: int, counters: Mapping[int, np.ndarray]
) -> Rows:
    """Returns the rows that `count` iterations of `body` use.

    Args:
        before: The arrays of the body's parameters and captures when the loop starts.
        counters: The last value of each counter, by its position.
    """
    if count < 2 or all(value.type.shape[:1] != (count,) for value in before):
        return Rows({}, [], {})
    return _Finder(body, before, count).find(counters)


class _Finder:
    def __init__(self, body: Region, before: Mapping[Value, Any], count: int) -> None:
        self._body, self._before, self._count = body, before, count
        self._moving = {x for x, y in zip(body.parameters, body.results, strict=True) if x is not y}
        self._known: dict[Value, np.ndarray] = {}
        self._users = collections.defaultdict[Value, list[Op | None]](list)
        for op in (*body.ops, None):
            for value in op.inputs if op else body.results:
                self._users[value].append(op)

    def find(self, counters: Mapping[int, np.ndarray]) -> Rows:
        body = self._body
        for position, last in counters.items():
            first = int(self._before[body.parameters[position]])
            steps = np.arange(self._count) * ((int(last) - first) // self._count)
            self._known[body.parameters[position]] = (first + steps).astype(last.dtype)
        for op in body.ops:
            if (values := self._in_all_iterations(op)) is not None:
                self._known[op.results[0]] = values
        writes = {i: x for i in range(len(body.parameters)) if (x := self._write(i))}
        readable = self._before.keys() - self._moving | {body.parameters[i] for i in writes}
        reads = [
            Read(op.results[0], self._before[op.operands[0]], is_descending)
            for op in body.ops
            if op.kind == "dynamic_slice" and op.operands[0] in readable
            if (is_descending := self._direction(op)) is not None
        ]
        return Rows(self._known, reads, writes)

    def _constant(self, value: Value) -> Any:
        if value.source and value.source.kind == "constant":
            return value.source.attributes["value"]
        array = None if value in self._moving else self._before.get(value)
        return array if is_constant(array) else None

    def _in_all_iterations(self, op: Op) -> np.ndarray | None:
        """Returns the values of an op's result, if it is one integer that follows from counters."""
        if self._known.keys().isdisjoint(op.operands) or len(op.results) != 1:
            return None
        shape, dtype, _ = op.results[0].type
        operands = [self._known.get(x, self._constant(x)) for x in op.operands]
        if dtype.kind != "i" or set(shape) - {1} or any(x is None for x in operands):
            return None
        match op.kind, [np.ravel(x) for x in operands]:
            case "reshape" | "convert", [x]:
                return x.astype(dtype)
            case "add", [x, y]:
                return x + y
            case "subtract", [x, y]:
                return x - y
            case "dynamic_slice", [table, index]:
                return None if op.operands[0] in self._known else table.take(index, mode="clip")
        return None

    def _direction(self, op: Op) -> bool | None:
        """Returns whether a slice or update starts at the last row, if it visits each in order."""
        array, *others = op.operands
        row, *starts = (*op.results, *others) if op.kind == "dynamic_slice" else others
        shape, rows = array.type.shape, np.arange(self._count)
        if shape[:1] != (self._count,) or row.type.shape != (1, *shape[1:]):
            return None
        if (indices := self._known.get(starts[0])) is None:
            return None
        return next((x for x in (False, True) if (indices == rows[:: -1 if x else 1]).all()), None)

    def _write(self, position: int) -> Write | None:
        array, result = self._body.parameters[position], self._body.results[position]
        op, adds = result.source, False
        if op and op.kind == "add" and array in op.operands:  # The gradient of a read.
            other = op.operands[op.operands[0] is array]
            update, adds = other.source if len(self._users[other]) == 1 else None, True
        else:
            update = op
        if not update or update.kind != "dynamic_update_slice" or self._users[result] != [None]:
            return None
        fits = self._is_zero(update.operands[0]) if adds else update.operands[0] is array
        if not fits or (is_descending := self._direction(update)) is None:
            return None
        for user in self._users[array]:  # Only the row that is about to change may be read.
            direction = self._direction(user) if user and user.kind == "dynamic_slice" else None
            if user is not op and direction is not is_descending:
                return None
        return Write(update.operands[1], adds, is_descending)

    def _is_zero(self, value: Value) -> bool:
        if value.source and value.source.kind == "broadcast_in_dim":
            value = value.source.operands[0]
        return (constant := self._constant(value)) is not None and not constant.any()
