"""Runs one replica's part of a program an operation at a time, recording each NaN's origin."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var, primitives

from ipu_ops.arrays import is_key
from ipu_ops.execution.lockstep import LockstepReplica, collective_results
from ipu_ops.execution.origins import Computed, Value
from ipu_ops.lowering import primitives as markers
from ipu_ops.lowering.bodies import CALLS, Atom, Body, callee, inner_bodies, variables
from ipu_ops.lowering.jax_control import scan_operands, where_running, while_operands
from ipu_ops.lowering.locations import Location

Stepping: TypeAlias = Generator[tuple[JaxprEqn, Any], Any, list[Value]]
"""Yields each collective with its operand, is sent the result, and returns the outputs."""

_PREPARATIONS = (primitives.broadcast_in_dim_p, primitives.convert_element_type_p)
_KEEP_MASKS = (*_PREPARATIONS, primitives.reshape_p, primitives.transpose_p)


@dataclasses.dataclass(frozen=True)
class Constant:
    """The origin of a value that the code contains, rather than computes."""

    location: Location


class Stepper:
    """Runs bodies for one replica, as generators for `run_in_lockstep`.

    Args:
        dequeue: Returns the next element of the infeed, given the step that it belongs to.
        exchanged: Shared by the replicas. It gets each one's operand of each collective.
        selects: Whether to multiply by a mask as XLA often does, by selecting. A NaN or an infinity
            times 0 is then 0.

    Attributes:
        step: The step that is running. Each element of the infeed starts one.
        sent: The arrays that the replica has enqueued, by the outfeed's index and the step.
    """

    def __init__(
        self,
        replica: LockstepReplica,
        dequeue: Callable[[int], list[Value]],
        exchanged: dict[int, dict[int, Value]],
        step: int = -1,
        *,
        selects: bool,
    ) -> None:
        self._replica, self._dequeue, self._exchanged = replica, dequeue, exchanged
        self.step, self._collectives, self._selects = step, 0, selects
        self.sent: dict[tuple[int, int], list[Value]] = {}

    def run(self, body: Body, args: Sequence[Value], at: Location) -> Stepping:
        env = body.environment(args)
        env |= {var: Value.of(_as_array(x, var), Constant(at)) for var, x in body.consts.items()}
        last_use = {var: eqn for eqn in body.eqns for var in variables(eqn.invars)}
        for var in variables(body.outvars):
            last_use.pop(var, None)
        primal = None
        for eqn in body.eqns:
            if primal is None or primal.source_info.traceback is not eqn.source_info.traceback:
                primal = None if eqn.primitive in _PREPARATIONS else eqn
            here = at.at(eqn, primal)
            results = yield from self._evaluate(eqn, _lookup(env, eqn.invars, here), here)
            env.update(zip(eqn.outvars, results, strict=True))
            for var in variables(eqn.invars):
                if last_use.get(var) is eqn:
                    env.pop(var, None)
        return _lookup(env, body.outvars, at)

    def _evaluate(self, eqn: JaxprEqn, args: list[Value], at: Location) -> Stepping:
        primitive = eqn.primitive
        if primitive in CALLS:
            return (yield from self.run(callee(eqn), args, at))
        if primitive in (markers.branch_p, primitives.cond_p):
            side = list(inner_bodies(eqn))[int(args[0].array)]
            results = yield from self.run(side, args[1:], at)
            return results if args[0].is_shared else list(map(_unshared, results))
        if primitive is markers.loop_p:
            return (yield from self._loop(eqn, args, at))
        if primitive is primitives.scan_p:
            return (yield from self._scan(eqn, args, at))
        if primitive is primitives.while_p:
            return (yield from self._while(eqn, args, at))
        if primitive in markers.COLLECTIVES:
            return (yield from self._collective(eqn, args[0], at))
        return self._operation(eqn, args, at)

    def _operation(self, eqn: JaxprEqn, args: list[Value], at: Location) -> list[Value]:
        primitive = eqn.primitive
        if primitive in markers.IDENTITIES:
            return args
        if primitive is markers.check_p:
            return eqn.params["check"].split(args)[2]
        if primitive is markers.divisor_p:
            count = self._replica.divide_by(float(args[0].array))
            return args[1:] if count is None else [Value(np.float32(count), is_shared=False)]
        if primitive is markers.replica_index_p:
            return [Value(np.int32(self._replica.index), is_shared=False)]
        if primitive is markers.dequeue_p:
            self.step += 1
            return self._dequeue(self.step)
        if primitive is markers.enqueue_p:
            self.sent[eqn.params["feed"], self.step] = args
            return []
        if primitive is primitives.mul_p and self._selects and any(x.is_mask for x in args):
            mask, other = args if args[0].is_mask else args[::-1]
            return [self._apply(functools.partial(_selected, eqn), [mask, other], at)]
        results = [
            self._result(array, lambda *xs, i=i: _bind(eqn, *xs)[i], args, at)
            for i, array in enumerate(_bind(eqn, *(x.array for x in args)))
        ]
        if primitive in _KEEP_MASKS and (args[0].is_mask or args[0].array.dtype == bool):
            return [dataclasses.replace(results[0], is_mask=True)]
        return results

    def _loop(self, eqn: JaxprEqn, args: list[Value], at: Location) -> Stepping:
        form, first = eqn.params["form"], self.step
        stop, constants, carry = form.split(args)
        for index in range(int(stop.array)):
            if form.conditional and not carry[0].array:
                break
            inputs = [Value(np.int32(index)), *constants, *carry]
            carry = yield from self.run(eqn.params["body"], inputs, at)
        if form.looks_ahead:
            self.step = first
        return carry

    def _scan(self, eqn: JaxprEqn, args: list[Value], at: Location) -> Stepping:
        constants, carry, xs = scan_operands(eqn, args)
        body, order = Body.of(eqn.params["jaxpr"]), -1 if eqn.params["reverse"] else 1
        rows = []
        for index in range(eqn.params["length"])[::order]:
            x = [self._apply(operator.itemgetter(index), [stack], at) for stack in xs]
            results = yield from self.run(body, [*constants, *carry, *x], at)
            carry = results[: len(carry)]
            rows.append(results[len(carry) :])
        return carry + [
            self._apply(functools.partial(_stack, var), [row[i] for row in rows[::order]], at)
            for i, var in enumerate(eqn.outvars[len(carry) :])
        ]

    def _while(self, eqn: JaxprEqn, args: list[Value], at: Location) -> Stepping:
        condition, body = (Body.of(eqn.params[name]) for name in ("cond_jaxpr", "body_jaxpr"))
        tested, constants, carry = while_operands(eqn, args)
        while True:
            (flag,) = yield from self.run(condition, [*tested, *carry], at)
            if not np.any(flag.array):
                return carry
            results = yield from self.run(body, [*constants, *carry], at)
            pairs = zip(results, carry, strict=True)  # Under `vmap`, each element has a flag.
            carry = [self._apply(where_running, [flag, *pair], at) for pair in pairs]

    def _collective(self, eqn: JaxprEqn, operand: Value, at: Location) -> Stepping:
        index, self._collectives = self._replica.index, self._collectives + 1
        operands = self._exchanged.setdefault(self._collectives, {})
        operands[index] = operand
        result = yield eqn, operand.array
        self._exchanged.pop(self._collectives, None)
        size = eqn.params["group"] or len(operands)
        group = [x for member, x in operands.items() if member // size == index // size]

        def again(*arrays: Any) -> Any:
            return collective_results(eqn, arrays, [1] * len(arrays))[index % size]

        is_shared = size == len(operands) and eqn.primitive not in markers.SCATTERS
        return [dataclasses.replace(self._result(result, again, group, at), is_shared=is_shared)]

    def _apply(self, fn: Callable[..., Any], operands: list[Value], at: Location) -> Value:
        return self._result(fn(*(x.array for x in operands)), fn, operands, at)

    def _result(
        self, array: Any, fn: Callable[..., Any], operands: list[Value], at: Location
    ) -> Value:
        origin = Computed(fn, operands, at, self._replica.index, max(self.step, 0))
        return Value.of(array, origin, is_shared=all(x.is_shared for x in operands))


def _lookup(env: dict[Var, Value], atoms: Sequence[Atom], at: Location) -> list[Value]:
    return [
        Value.of(_as_array(x.val, x), Constant(at)) if isinstance(x, Literal) else env[x]
        for x in atoms
    ]


def _as_array(value: Any, atom: Atom) -> Any:
    return value if is_key(value) else np.asarray(value, atom.aval.dtype)


def _bind(eqn: JaxprEqn, *arrays: Any) -> Sequence[Any]:
    results = eqn.primitive.bind(*arrays, **eqn.primitive.get_bind_params(eqn.params))
    return results if eqn.primitive.multiple_results else [results]


def _selected(product: JaxprEqn, mask: Any, other: Any) -> Any:
    (result,) = _bind(product, mask, other)
    return np.where(np.asarray(mask) == 0, np.zeros((), result.dtype), result)


def _stack(var: Atom, *rows: Any) -> Any:
    if not rows or is_key(rows[0]):
        return jnp.stack(rows) if rows else jnp.zeros(var.aval.shape, var.aval.dtype)
    return np.stack(rows)


def _unshared(value: Value) -> Value:
    return dataclasses.replace(value, is_shared=False)
