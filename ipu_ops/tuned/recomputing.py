"""Chooses, for each value that a pass needs from an earlier one, to store it or compute it again.

A pass over memory takes as long as many operations on registers. Differentiation keeps several
arrays of each normalisation and activation, and all of them follow from one.
"""

from collections.abc import Iterable, Iterator

from ipu_ops.tuned.grouping import Group, Grouping
from ipu_ops.tuned.nodes import Map, Node, Operand

# In units of reading or writing one array.
_CHEAP, _COSTLY = 0.08, 0.6
_COSTLY_OPERATIONS = frozenset(
    ("div", "sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "tanh", "logistic", "erf", "erfc")
)


def recompute(grouping: Grouping, group: Group) -> list[Node]:
    """Returns the nodes that `group` computes, in order, and marks those it loads as stored."""
    computed = set(group.members)
    needed = {x.node for x in _operands(computed) if _is_whole(x, group)} - computed
    at_hand = computed | {node for node in needed if not _can_repeat(grouping, group, node)}
    for node in sorted(needed - at_hand, key=grouping.places.__getitem__):
        repeated, loaded = _cheapest(grouping, group, node, at_hand)
        computed |= repeated
        at_hand |= repeated | loaded
    grouping.stored.update(x.node for x in _operands(computed) if x.node not in computed)
    return sorted(computed, key=grouping.places.__getitem__)


def _cheapest(
    grouping: Grouping, group: Group, node: Node, at_hand: set[Node]
) -> tuple[set[Node], set[Node]]:
    """Returns what to compute and what to load, to get `node`. It tries ever earlier loads."""

    def load_cost(node: Node) -> int:
        return 0 if node in at_hand else 1 if node in grouping.stored else 2

    repeated, loaded, work = set[Node](), {node}, 0.0
    best, least = (repeated, loaded), float(load_cost(node))
    while work < least:
        options = [n for n in loaded - at_hand if _can_repeat(grouping, group, n)]
        if not options:
            break
        dearest = max(options, key=lambda n: (load_cost(n), grouping.places[n]))
        assert isinstance(dearest, Map)
        repeated = repeated | {dearest}
        loaded = (loaded | {x.node for x in dearest.operands if _is_whole(x, group)}) - repeated
        work += _COSTLY if dearest.operation in _COSTLY_OPERATIONS else _CHEAP
        work += sum(not (x.is_pointwise or x.node.size * 2 <= group.size) for x in dearest.operands)
        if (cost := work + sum(map(load_cost, loaded))) < least:
            best, least = (repeated, loaded), cost
    return best


def _can_repeat(grouping: Grouping, group: Group, node: Node) -> bool:
    # What XLA computes may round differently, and is not repeated.
    if not isinstance(node, Map) or node.row_length or node not in grouping.homes:
        return False
    return all(operand.walk.split(group.columns or 1) for operand in node.operands)


def _is_whole(operand: Operand, group: Group) -> bool:
    return operand.is_pointwise and operand.node.size == group.size


def _operands(nodes: Iterable[Node]) -> Iterator[Operand]:
    return (operand for node in nodes for operand in node.operands)
