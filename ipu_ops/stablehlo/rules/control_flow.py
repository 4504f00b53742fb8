"""Loops, branches and barriers.

In device code, loops and branches are the runtime's own, so that what replaces a barrier in them
may use variables, feeds, collectives and random numbers. A loop that needs none of those, and goes
over the rows of arrays, is a `lax.scan`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from ipu_ops.precision import x64_if
from ipu_ops.program import loops
from ipu_ops.stablehlo.counting import count_iterations
from ipu_ops.stablehlo.graph import Op, Region, Value
from ipu_ops.stablehlo.interpreter import Node, conformed
from ipu_ops.stablehlo.registry import direct_rule
from ipu_ops.stablehlo.scans import as_scan
from ipu_ops.stablehlo.values import FEW, on_device, padded_on, sizes_of, without_splat
from ipu_ops.tracing.frames import current_frame


@direct_rule("optimization_barrier")
def _barrier(node: Node, *operands: Any) -> Sequence[Any]:
    if node.interpreter.barrier is None:
        with x64_if(node.op.is_wide):
            return lax.optimization_barrier(list(map(on_device, operands)))
    given = jax.tree.map(_own_copy, list(operands))
    results = node.interpreter.barrier(given)
    if len(results) != len(operands):
        raise ValueError(f"`barrier` got {len(operands)} values, but returned {len(results)}.")
    pairs = enumerate(zip(results, node.op.results, strict=True))
    return [conformed(x, expected, f"Result {i} of `barrier`") for i, (x, expected) in pairs]


def _own_copy(value: Any) -> Any:
    """A trace knows an array by its identity, so to narrow a shared one narrows all its uses."""
    value = without_splat(value, FEW)
    return value.view() if isinstance(value, np.ndarray) else value


@direct_rule("while")
def _while(node: Node, *initial: Any) -> list[Any]:
    count, counters = count_iterations(node.op, initial, node.interpreter.values)
    if count == 0:
        return list(initial)
    if count and (scanned := as_scan(node, initial, count, counters)):
        return scanned
    results = _general_loop(node, initial, count)
    return [counters.get(i, result) for i, result in enumerate(results)]


def _general_loop(node: Node, initial: Sequence[Any], count: int | None) -> list[Any]:
    (condition, body), run = node.op.regions, node.interpreter.run
    moving = [i for i, before in enumerate(body.parameters) if body.results[i] is not before]
    dynamic = {
        i: _dynamic_axes(node.op.operands[i], body.parameters[i], body.results[i])
        | _padded_axes(initial[i])
        for i in moving
    }

    writes = {i: op for i in moving if not dynamic[i] and (op := _write_after_read(body, i))}

    def pack(values: Sequence[Any], pending: Callable[[int], list[Any]]) -> dict[int, Any]:
        return {
            i: [_carried(node, x, dynamic[i]) for x in (pending(i) if i in writes else [values[i]])]
            for i in moving
        }

    def unpack(carry: dict[int, Any]) -> list[Any]:
        values = list(initial)
        for i, parts in carry.items():
            values[i] = (Node(writes[i], node.interpreter).apply(parts) if i in writes else parts)[
                0
            ]
        return values

    def step(carry: dict[int, Any]) -> dict[int, Any]:
        results = run(body, unpack(carry))
        return pack(results, lambda i: [node.interpreter.values[x] for x in writes[i].operands])

    def holds(carry: dict[int, Any]) -> Any:
        return run(condition, unpack(carry))[0]

    first = pack(initial, lambda i: _write_of_nothing(writes[i], initial[i]))
    return unpack(_loop(node, holds, step, first, count))


def _write_after_read(body: Region, position: int) -> Op | None:
    """Returns the op that updates a part of a carried array, if other ops read the old array.

    XLA would copy the whole array in each iteration, as in the gradient of a recurrent layer. So
    the loop carries this op's operands, and applies it at the start of the next iteration.
    """
    array, write = body.parameters[position], body.results[position].source
    if not write or write.kind != "dynamic_update_slice" or write.operands[0] is not array:
        return None
    is_read = any(op is not write and array in op.inputs for op in body.ops)
    return write if is_read and not write.operands[1].type.dynamic else None


def _write_of_nothing(write: Op, array: Any) -> list[Any]:
    """Returns operands for a `dynamic_update_slice` that leaves `array` as it is."""
    _, update, *starts = (x.type for x in write.operands)
    corner = lax.slice(on_device(array), [0] * len(starts), update.shape)
    return [array, corner, *(np.zeros((), start.dtype) for start in starts)]


def _loop(
    node: Node,
    holds: Callable[[Any], Any],
    step: Callable[[Any], Any],
    carry: Any,
    count: int | None,
) -> Any:
    if current_frame():
        if count is None:
            return loops.while_loop(holds, lambda carry: (step(carry),), [carry])
        return loops.repeat(count, lambda carry: (step(carry),), [carry])
    if node.op.has_effects:  # On the host, a traced body would draw its random numbers only once.
        while holds(carry):
            carry = step(carry)
        return carry
    with x64_if(node.op.is_wide):
        return lax.while_loop(holds, step, carry)


@direct_rule("if", "case")
def _branch(node: Node, selector: Any) -> list[Any]:
    regions, run = node.op.regions, node.interpreter.run
    last = len(regions) - 1  # An index that is out of range selects the last branch.

    def selects(index: int) -> Any:
        return selector if node.op.kind == "if" else selector == np.int32(index)

    if not isinstance(selector, jax.core.Tracer):
        return run(regions[next(filter(selects, range(last)), last)], [])
    outcomes = list(zip(*(region.results for region in regions), strict=True))
    dynamic = {
        i: _dynamic_axes(node.op.results[i], *each)
        for i, each in enumerate(outcomes)
        if len(set(each)) > 1
    }

    def take(index: int) -> dict[int, Any]:
        results = run(regions[index], [])
        return {i: _carried(node, results[i], axes) for i, axes in dynamic.items()}

    def choose(index: int) -> dict[int, Any]:
        if index == last:
            return take(last)
        cond: Any = loops.cond if current_frame() else lax.cond
        return cond(selects(index), lambda: take(index), lambda: choose(index + 1))

    with x64_if(node.op.is_wide and not current_frame()):
        chosen = choose(0)
    return [chosen.get(i) for i in range(len(outcomes))]  # Nothing reads an unchanged result.


def _dynamic_axes(*values: Value) -> set[int]:
    return {axis for value in values for axis in value.type.dynamic}


def _padded_axes(value: Any) -> set[int]:
    return {axis for axis, size in enumerate(sizes_of(value)) if size is not None}


def _carried(node: Node, value: Any, axes: set[int]) -> Any:
    """Returns `value` in the one form that it has in every iteration or branch."""
    if not _padded_axes(value) <= axes:
        raise node.unsupported("with a result whose size depends on the data, unlike its type")
    return on_device(padded_on(value, axes))
