"""Finds a model's side effects: updates of initializers, and `Abort` nodes, which stop a run.

A session acts only on tensors of the main graph. So a subgraph's effects become extra outputs of
its node, and a loop carries those outputs from one iteration to the next.
"""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Mapping

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto
from onnx.helper import make_node

from ipu_estimator.popart.errors import popart_exception
from ipu_estimator.popart.models.files import append_initializer
from ipu_estimator.popart.models.namespace import ModelNamespace
from ipu_estimator.popart.models.protos import make_tensor
from ipu_ops.onnx.loading import find_messages


@dataclasses.dataclass
class _GraphState:
    """Tracks which tensor holds each variable's value, as one graph's nodes are visited.

    A variable is an initializer, or a flag that an `Abort` node in a subgraph sets.

    Attributes:
        aliases: The variable that each id refers to.
        first: Returns the id of a variable's value on entry to the graph.
        latest: The id of the newest value of each variable that the graph has changed.
    """

    aliases: dict[str, str]
    first: Callable[[str], str]
    latest: dict[str, str] = dataclasses.field(default_factory=dict)

    def read(self, variable: str) -> str:
        return self.latest.get(variable) or self.first(variable)


class Effects:
    """Rewrites a model so that every side effect is a tensor of the main graph.

    Attributes:
        updates: For each initializer that a micro-batch updates, the id of its new value.
        aborts: Maps the id of each tensor that stops the run when nonzero to the id that the user
            passed to `abort`. Both ids are "" for an unconditional `abort`.
        statistics: The initializers that are batch normalization's running means and variances.
    """

    def __init__(self, model: onnx.ModelProto, *, training: bool) -> None:
        graph, self._training = model.graph, training
        self._new_id = functools.partial(ModelNamespace(model, {}).ids.take, "Effect___")
        self._flags: dict[str, str] = {}
        self._constants: set[str] = set()
        self.statistics: set[str] = set()
        self.aborts = {_condition(n): _condition(n) for n in graph.node if n.op_type == "Abort"}
        scope = _GraphState(
            {tensor.name: tensor.name for tensor in graph.initializer}, lambda id: id
        )
        self._visit(graph, scope)
        for flag, condition in self._flags.items():
            graph.node.insert(0, _constant(flag, 0))
            self.aborts[scope.latest.pop(flag)] = condition
        self.updates = scope.latest

    def _visit(self, graph: GraphProto, scope: _GraphState) -> None:
        for node in graph.node:
            if node.op_type == "Identity" and node.input[0] in scope.aliases:
                scope.aliases[node.output[0]] = scope.aliases[node.input[0]]
            elif node.op_type == "BatchNormalization":
                self._visit_batch_norm(node, scope)
            elif node.op_type == "CopyVarUpdate":
                if node.input[0] not in scope.aliases:
                    raise popart_exception(
                        f"`copyvarupdate` needs an initializer of the main graph, and "
                        f"{node.input[0]!r} is not one."
                    )
                scope.latest[scope.aliases[node.input[0]]] = node.output[0]
            elif node.op_type in ("Call", "If"):
                self._visit_call_or_if(node, scope)
            elif node.op_type in ("Loop", "PackedDataBlock", "Scan"):
                self._visit_loop(node, scope)

    def _visit_batch_norm(self, node: NodeProto, scope: _GraphState) -> None:
        for position, id in list(enumerate(node.input))[3:]:
            is_updated = self._training and len(node.output) > position - 2
            if is_updated and id in self._constants and id not in scope.aliases:
                raise popart_exception(
                    f"The running statistic {id!r} is an initializer of a subgraph, and so a "
                    "constant that training cannot update. Add it to the main graph instead."
                )
            if variable := scope.aliases.get(id):
                self.statistics.add(variable)
                if is_updated:
                    new = node.output[position - 2] = node.output[position - 2] or self._new_id()
                    node.input[position], scope.latest[variable] = scope.read(variable), new

    def _visit_call_or_if(self, node: NodeProto, scope: _GraphState) -> None:
        graphs = [attribute.g for attribute in node.attribute if attribute.HasField("g")]
        scopes = [self._visit_subgraph(g, _arguments(node, g), scope, scope.read) for g in graphs]
        for variable in dict.fromkeys(id for inner in scopes for id in inner.latest):
            for graph, inner in zip(graphs, scopes, strict=True):
                graph.output.add(name=inner.read(variable))
            scope.latest[variable] = self._new_id()
            node.output.append(scope.latest[variable])

    def _visit_loop(self, node: NodeProto, scope: _GraphState) -> None:
        body = next(attribute.g for attribute in node.attribute if attribute.HasField("g"))
        inputs, is_loop = _end_of_state(node), node.op_type == "Loop"
        carried = inputs - 2 * is_loop
        first = functools.cache(lambda variable: self._new_id())
        arguments = dict(list(_arguments(node, body).items())[inputs - carried : inputs])
        inner = self._visit_subgraph(body, arguments, scope, first)
        for variable, last in inner.latest.items():
            node.input.extend([""] * (inputs - len(node.input)))
            node.input.insert(inputs, scope.read(variable))
            body.input.insert(inputs, ValueInfoProto(name=first(variable)))
            body.output.insert(carried + is_loop, ValueInfoProto(name=last))
            scope.latest[variable] = self._new_id()
            node.output.insert(carried, scope.latest[variable])

    def _visit_subgraph(
        self,
        graph: GraphProto,
        arguments: Mapping[str, str],
        outer: _GraphState,
        first: Callable[[str], str],
    ) -> _GraphState:
        constants = {tensor.name for tensor in graph.initializer}
        self._constants |= constants
        hidden = constants | {value.name for value in graph.input}
        aliases = {id: variable for id, variable in outer.aliases.items() if id not in hidden}
        aliases |= {id: outer.aliases[x] for id, x in arguments.items() if x in outer.aliases}
        scope = _GraphState(aliases, first)
        self._visit(graph, scope)
        for node in [node for node in graph.node if node.op_type == "Abort"]:
            graph.node.extend(self._flag_nodes(_condition(node), scope))
            graph.node.remove(node)
        return scope

    def _flag_nodes(self, condition: str, scope: _GraphState) -> list[NodeProto]:
        """Returns nodes that make a new abort flag nonzero if `condition` has a nonzero element."""
        flag, one, is_set, ones, count, total = (self._new_id() for _ in range(6))
        self._flags[flag] = condition
        before, scope.latest[flag] = scope.read(flag), total
        return [
            _constant(one, 1),
            make_node("Cast", [condition or one], [is_set], to=TensorProto.BOOL),
            make_node("Cast", [is_set], [ones], to=TensorProto.FLOAT),
            make_node("ReduceSum", [ones], [count], keepdims=0),
            make_node("Sum", [before, count], [total]),
        ]


def unshare_statistics(model: onnx.ModelProto) -> None:
    """Replaces each `Identity` copy of a batch-norm running statistic with its own initializer.

    Exporters store equal initializers only once, but training must update each one separately.
    """
    graph, nodes = model.graph, list(find_messages(model.graph, onnx.NodeProto))
    norms = [node for node in nodes if node.op_type == "BatchNormalization"]
    parameters = {id for node in norms for id in node.input[1:]}
    statistics = {id for node in norms for id in node.input[3:]}
    readers = Counter(id for node in nodes for id in node.input)
    shared = {tensor.name: tensor for tensor in graph.initializer if readers[tensor.name] > 1}
    for node in [node for node in graph.node if node.op_type == "Identity"]:
        source, id = node.input[0], node.output[0]
        if source in shared and id in parameters and {source, id} & statistics:
            tensor = onnx.TensorProto()
            tensor.CopyFrom(shared[source])
            tensor.name = id
            append_initializer(model, tensor)
            graph.node.remove(node)


def _end_of_state(loop: NodeProto) -> int:
    """Returns the position after a loop's last input of carried state."""
    match loop.op_type:
        case "Loop":  # The state follows the trip count and the condition.
            return max(len(loop.input), 2)
        case "Scan":  # The state precedes the sequences.
            return len(loop.input) - onnx.helper.get_node_attr_value(loop, "num_scan_inputs")
        case _:
            return 0


def _condition(abort: NodeProto) -> str:
    return next(iter(abort.input), "")


def _constant(id: str, value: float) -> NodeProto:
    return make_node("Constant", [], [id], value=make_tensor(np.float32(value)))


def _arguments(node: NodeProto, graph: GraphProto) -> dict[str, str]:
    defaults = {tensor.name for tensor in graph.initializer}
    parameters = (value.name for value in graph.input if value.name not in defaults)
    return dict(zip(parameters, node.input, strict=False))
