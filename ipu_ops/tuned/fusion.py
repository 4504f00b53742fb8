"""Replaces the equations of a flat body by calls of the kernels, wherever those are faster."""

from collections.abc import Collection, Sequence

from jax.extend.core import JaxprEqn, Var, no_effects

from ipu_ops.lowering.bodies import Body, variables
from ipu_ops.tuned.assembly import Assembly
from ipu_ops.tuned.calls import call_p
from ipu_ops.tuned.chaining import Chain, chain
from ipu_ops.tuned.graph import Graph
from ipu_ops.tuned.grouping import Grouping
from ipu_ops.tuned.nodes import Given, Node, Slice, Write
from ipu_ops.tuned.recomputing import recompute


def fuse(body: Body, operations: Collection[str]) -> Body:
    """Returns `body` with `call_p` equations. `operations` are those that the kernels have."""
    graph = Graph(body, operations)
    grouping = Grouping(graph)
    computed = [recompute(grouping, group) for group in grouping.groups]
    stages = [
        Assembly(group, nodes, [node for node in group.members if node in grouping.stored])
        for group, nodes in zip(grouping.groups, computed, strict=True)
    ]
    chains = chain(stages, grouping.ready)
    _reuse_buffers(chains, grouping.read_by_xla, set(graph.results))
    return body.replace(eqns=_in_order(body, chains, grouping)).prune()


def _in_order(body: Body, chains: Sequence[Chain], grouping: Grouping) -> list[JaxprEqn]:
    """Returns the calls, with each of XLA's equations right after the last that it waits for."""
    ready = {node.atom: group.position for node, group in grouping.homes.items()}
    steps: list[tuple[int, bool, JaxprEqn]] = []
    last_effect = -1
    for eqn in body.eqns:
        if not any(var in ready for var in eqn.outvars):
            waits = [ready.get(var, -1) for var in variables(eqn.invars)]
            position = max([last_effect if eqn.effects else -1, *waits])
            last_effect = position if eqn.effects else last_effect
            ready |= dict.fromkeys(eqn.outvars, position)
            steps.append((position, True, eqn))
    sources = {var: eqn for eqn in body.eqns for var in eqn.outvars}
    for call in chains:
        groups = grouping.groups[call.position : call.position + len(call.stages)]
        named_after = next((x.product for x in groups if x.product), groups[0].members[-1])
        eqn = sources[named_after.atom].replace(
            primitive=call_p,
            invars=[node.atom for node in call.operands()],
            outvars=[node.atom for node in call.outputs],
            params={"chain": call},
            effects=no_effects,
        )
        steps.append((call.position, False, eqn))
    return [eqn for *_, eqn in sorted(steps, key=lambda step: step[:2])]


def _reuse_buffers(
    chains: Sequence[Chain], read_by_xla: Collection[Node], results: Collection[Node]
) -> None:
    """Lets each output overwrite an input that nothing reads afterwards, which is in the cache.

    An input of the body is overwritten only by a result of the body, as when a weight is updated.
    XLA would otherwise have to copy the result into the loop's state.
    """
    last_reader = {node: call for call in chains for node in call.inputs}
    for call in chains:
        windows = call.windows()
        call.overwrites = {w.base: node for node, w in windows.items() if isinstance(node, Write)}
        for place, stage in enumerate(call.stages):
            earlier, later = call.stages[:place], call.stages[place + 1 :]
            busy = {node for x in earlier for node in x.inputs if x.slices(node) % call.units}
            busy.update(node for x in later for node in x.inputs)
            busy.update(call.outputs, call.behind_windows())
            for output in stage.outputs:
                free = [
                    node
                    for node in stage.may_overwrite(output)
                    if node not in busy
                    and last_reader[node] is call
                    and node not in call.overwrites
                    and not isinstance(node, Slice)
                    and node not in (results if _is_argument(node) else read_by_xla)
                    and _is_argument(node) == (output in results)
                ]
                call.overwrites |= dict.fromkeys(free[:1], output)


def _is_argument(node: Node) -> bool:
    return isinstance(node, Given) and not node.sources and isinstance(node.atom, Var)
