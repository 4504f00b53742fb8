"""Runs a counted loop over the rows of arrays, such as a recurrent layer, as a `lax.scan`.

In each iteration, TensorFlow's gradient of such a loop adds a whole array that is zero except in
one row. A `scan` writes only the row, and the CPU's lowering can move products out of it.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax import lax
from jax.core import ShapedArray

from ipu_ops.lowering.bodies import Body
from ipu_ops.lowering.interpreter import Interpreter
from ipu_ops.lowering.placement import tagged_shards
from ipu_ops.precision import x64_if
from ipu_ops.stablehlo.graph import Region, Value, without_dead_ops
from ipu_ops.stablehlo.interpreter import Node
from ipu_ops.stablehlo.rows import Rows, find_rows
from ipu_ops.stablehlo.values import Padded, on_device


def as_scan(
    node: Node, initial: Sequence[Any], count: int, counters: Mapping[int, np.ndarray]
) -> list[Any] | None:
    """Returns the results of a `while`, or `None` if it has to be one of the runtime's loops."""
    body, values = node.op.regions[1], node.interpreter.values
    before = dict(zip(body.parameters, initial, strict=True))
    before |= {x: values[x] for x in body.captures}
    if not _is_plain(node, before):
        return None
    rows = find_rows(body, before, count, counters)
    moving = (i for i, x in enumerate(body.parameters) if body.results[i] is not x)
    carried = [i for i in moving if i not in counters and i not in rows.writes]
    if not (rows.reads or rows.writes) or any(_is_patched(body.results[i]) for i in carried):
        return None
    with x64_if(node.op.is_wide):
        results = _scan(node, before, count, rows, carried)
    if results is None:
        return None
    return [results.get(i, counters.get(i, first)) for i, first in enumerate(initial)]


def _is_plain(node: Node, before: Mapping[Value, Any]) -> bool:
    """Returns whether a loop has fixed shapes, and needs nothing that only the runtime offers."""
    body = node.op.regions[1]
    return not (
        node.op.has_effects
        or any(op.kind in ("while", "if", "case") for op in body.ops)
        or any(x.type.dynamic for x in (*before, *body.results))
        or any(isinstance(x, Padded) for x in before.values())
    )


def _is_patched(result: Value) -> bool:
    """Returns whether an iteration updates a part of an array, which XLA might then copy whole."""
    op = result.source
    return bool(op and op.kind == "dynamic_update_slice" and op.operands[1].type != result.type)


def _scan(
    node: Node, before: Mapping[Value, Any], count: int, rows: Rows, carried: Sequence[int]
) -> dict[int, Any] | None:
    """Returns the last values of the `carried` and the written arrays, by their position."""
    body = node.op.regions[1]
    reverse = all(x.is_descending for x in rows.reads or rows.writes.values())
    stacked = {i: _unreshaped(x.row) for i, x in rows.writes.items() if x.row not in rows.known}
    given = {x.row: _flipped(x.array, x.is_descending != reverse) for x in rows.reads}
    given |= {value: _flipped(array, reverse) for value, array in rows.known.items()}

    results = [*(body.results[i] for i in carried), *stacked.values()]
    ops = without_dead_ops([op for op in body.ops if given.keys().isdisjoint(op.results)], results)
    used = {*results, *(x for op in ops for x in op.inputs)}
    xs = {value: on_device(array) for value, array in given.items() if value in used}
    initial = {body.parameters[i]: on_device(before[body.parameters[i]]) for i in carried}
    types = [*initial.values(), *(ShapedArray(x.shape[1:], x.dtype) for x in xs.values())]
    step = _traced(node, Region([*initial, *xs], ops, results), before, types)
    if tagged_shards(step):  # A `scan` would run on one shard.
        return None

    def iterate(carry: list[Any], items: list[Any]) -> tuple[list[Any], list[Any]]:
        results = Interpreter().run(step, [*carry, *items])
        return results[: len(carry)], results[len(carry) :]

    last, ys = lax.scan(iterate, [*initial.values()], [*xs.values()], count, reverse)
    found = dict(zip([*carried, *stacked], [*last, *ys], strict=True))
    for i, write in rows.writes.items():
        array = found[i] if i in stacked else given[write.row]
        array = _flipped(array, write.is_descending != reverse)
        array = array.reshape(body.parameters[i].type.shape)
        found[i] = on_device(before[body.parameters[i]]) + array if write.adds else array
    return found


def _traced(node: Node, step: Region, before: Mapping[Value, Any], types: Sequence[Any]) -> Body:
    def run(*args: Any) -> list[Any]:
        node.interpreter.values.update(before)
        shaped = [x.reshape(y.type.shape) for x, y in zip(args, step.parameters, strict=True)]
        return list(map(on_device, node.interpreter.run(step, shaped)))

    return Body.trace(run, types)


def _flipped(array: Any, flip: bool) -> Any:
    return array[::-1] if flip else array


def _unreshaped(row: Value) -> Value:
    """Returns what was reshaped into `row`, so that later passes see which value is stacked."""
    op = row.source
    return op.operands[0] if op and op.kind == "reshape" else row
