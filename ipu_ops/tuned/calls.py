"""Replaces the equations of each group by one call of a kernel."""

import dataclasses
import itertools
import math
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Primitive, Var, no_effects

from ipu_ops.lowering.bodies import Body, variables
from ipu_ops.tuned.assembly import Assembly
from ipu_ops.tuned.graph import Graph
from ipu_ops.tuned.grouping import Grouping
from ipu_ops.tuned.library import Library
from ipu_ops.tuned.nodes import Given, Node, Slice, Window, Write
from ipu_ops.tuned.recomputing import recompute

# A key for an interpreter's rules. Its equations are never bound.
call_p = Primitive("ipu_call")
call_p.multiple_results = True


@dataclasses.dataclass
class Call:
    """`overwrites` maps an input to the output that takes over its buffer."""

    assembly: Assembly
    overwrites: dict[Node, Node] = dataclasses.field(default_factory=dict)

    def windows(self) -> dict[Node, Window]:
        nodes = *self.assembly.inputs, *self.assembly.outputs
        read = {node: node.window for node in nodes if isinstance(node, Slice)}
        return read | {
            n: n.window for n in self.assembly.outputs if isinstance(n, Write) and n.window
        }

    def operands(self) -> list[Node]:
        whole = (node for node in self.assembly.inputs if not isinstance(node, Slice))
        return list(dict.fromkeys([*whole, *itertools.chain(*self.windows().values())]))


def fuse(body: Body, library: Library) -> Body:
    """Returns a flat body with `call_p` equations in place of all that the kernels do faster."""
    graph = Graph(body, library.operations)
    grouping = Grouping(graph)
    computed = [recompute(grouping, group) for group in grouping.groups]
    calls = []
    for group, nodes in zip(grouping.groups, computed, strict=True):
        outputs = [node for node in group.members if node in grouping.stored]
        calls.append(Call(Assembly(group, nodes, outputs)))
    _reuse_buffers(calls, grouping, graph.results)

    # Each equation goes right after the last call that it waits for.
    ready = {node.atom: group.position for node, group in grouping.homes.items()}
    steps: list[tuple[int, bool, JaxprEqn]] = []
    sources, last_effect = {var: eqn for eqn in body.eqns for var in eqn.outvars}, -1
    for eqn in body.eqns:
        if not any(var in ready for var in eqn.outvars):
            waits = [ready.get(var, -1) for var in variables(eqn.invars)]
            position = max([last_effect if eqn.effects else -1, *waits])
            last_effect = position if eqn.effects else last_effect
            ready |= dict.fromkeys(eqn.outvars, position)
            steps.append((position, True, eqn))
    for group, call in zip(grouping.groups, calls, strict=True):
        steps.append((group.position, False, _equation(call, sources[group.members[0].atom])))
    return body.replace(eqns=[eqn for *_, eqn in sorted(steps, key=lambda step: step[:2])]).prune()


def _equation(call: Call, like: JaxprEqn) -> JaxprEqn:
    return like.replace(
        primitive=call_p,
        invars=[node.atom for node in call.operands()],
        outvars=[node.atom for node in call.assembly.outputs],
        params={"call": call},
        effects=no_effects,
    )


def _reuse_buffers(calls: Sequence[Call], grouping: Grouping, results: Collection[Node]) -> None:
    """Lets each output overwrite an input that nothing reads afterwards, which is in the cache.

    An input of the body is overwritten only by a result of the body, as when a weight is updated.
    XLA would otherwise have to copy the result into the loop's state.
    """
    last_reader = {node: call for call in calls for node in call.assembly.inputs}
    for call in calls:
        for output in call.assembly.outputs:
            if isinstance(output, Write) and output.window:
                call.overwrites[output.window.base] = output
            free = [
                node
                for node in call.assembly.may_overwrite(output)
                if last_reader[node] is call
                and node not in call.overwrites
                and not isinstance(node, Slice)
                and node not in (results if _is_argument(node) else grouping.read_by_xla)
                and _is_argument(node) == (output in results)
            ]
            call.overwrites |= dict.fromkeys(free[:1], output)


def _is_argument(node: Node) -> bool:
    return isinstance(node, Given) and not node.sources and isinstance(node.atom, Var)


def allocate(library: Library, types: Sequence[Any], after: Sequence[Any]) -> Sequence[Any]:
    """Returns arrays with unspecified contents, made once the arrays in `after` exist.

    XLA would fill an array with zeros, and copy it for each loop state that starts from it.
    """
    return jax.ffi.ffi_call(library.target, types)(*after) if types else []


class Caller:
    """The interpreter's rule for the `call_p` equations of one body.

    Each call takes a token from the one before. XLA would otherwise run several at once, although
    each can use every core, and would copy a buffer before a call that overwrites it.
    """

    def __init__(self, library: Library, threads: int) -> None:
        self._library, self._threads = library, threads
        self._token: list[Any] = []
        self._buffers: dict[Node, Any] = {}

    def __call__(self, eqn: JaxprEqn, *values: Any) -> list[Any]:
        call: Call = eqn.params["call"]
        inputs, outputs = call.operands(), call.assembly.outputs
        for node, value in zip(inputs, values, strict=True):
            if node not in self._buffers:
                self._buffers[node] = node.pack(jnp.asarray(value, node.atom.aval.dtype))
        first_output = len(inputs) + len(self._token)
        numbers = {node: i for i, node in enumerate(inputs)}
        numbers |= {node: i for i, node in enumerate(outputs, first_output)}
        words, within = [self._threads, len(windows := call.windows())], dict(numbers)
        for i, (node, (base, index)) in enumerate(windows.items(), first_output + len(outputs) + 1):
            size = node.targets[0].size if isinstance(node, Write) else node.size
            entry = math.prod(node.shape[1:])
            words += [numbers.get(node, numbers[base]), numbers[index], entry, base.size - size]
            within[node] = i
        words += call.assembly.words(self._library.operations, within)
        types = [jax.ShapeDtypeStruct(node.shape, node.atom.aval.dtype) for node in outputs]
        kernel = jax.ffi.ffi_call(
            self._library.target,
            [*types, jax.ShapeDtypeStruct((), np.bool_)],
            input_output_aliases={numbers[a]: outputs.index(b) for a, b in call.overwrites.items()},
        )
        operands = [*(self._buffers[node] for node in inputs), *self._token]
        *results, token = kernel(*operands, plan=np.array(words, np.int64))
        self._token = [token]
        self._buffers.update(zip(outputs, results, strict=True))
        return [node.unpack(buffer) for node, buffer in zip(outputs, results, strict=True)]
