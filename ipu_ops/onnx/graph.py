"""Runs a graph's nodes as JAX operations, folding constants on the host."""

import functools
import graphlib
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import onnx
from onnx import defs

from ipu_ops import errors
from ipu_ops.onnx import functions, operators  # noqa: F401 (`operators` fills the registry)
from ipu_ops.onnx.node import Node, attribute_value
from ipu_ops.onnx.registry import Operator, find_operator
from ipu_ops.precision import array_type
from ipu_ops.tracing.bodies import dry_run
from ipu_ops.tracing.host import on_host

Values = MutableMapping[str, Any]
Opsets = Mapping[str, int]


def opsets_of(imports: Sequence[onnx.OperatorSetIdProto]) -> dict[str, int]:
    """Maps each domain in a model's `opset_import` to its version. The default domain is `""`."""
    return {_domain(entry.domain): entry.version for entry in imports}


class Statistic(NamedTuple):
    """The running mean or variance of a `BatchNormalization` node.

    Attributes:
        updated: The name of the output with the statistic's new value, or "" if there is none.
        is_direct: Whether the node is in the main graph and has this tensor as a direct input.
    """

    name: str
    updated: str
    is_direct: bool


class Graph:
    """A callable ONNX graph, subgraph or function body, with its nodes in execution order.

    NumPy arrays count as constants, and nodes whose inputs are all constants run on the host. The
    shape arithmetic that exporters emit is therefore done while tracing.

    Attributes:
        inputs, outputs: The tensor names, in order.
        initializers: Constants by name. An initializer that is also an input is its default value.
        parameters: The inputs that have no default.
        captured: The names of the tensors that the graph reads from an enclosing graph.
    """

    def __init__(self, proto: onnx.GraphProto, opsets: Opsets) -> None:
        if proto.sparse_initializer:
            raise errors.UnimplementedError("Sparse initializers are not supported.")
        self.inputs = [value.name for value in proto.input]
        self.outputs = [value.name for value in proto.output]
        self.initializers = {t.name: onnx.numpy_helper.to_array(t) for t in proto.initializer}
        self.parameters = [name for name in self.inputs if name not in self.initializers]
        self.steps = _topological_order([GraphNode(node, opsets) for node in proto.node])
        made = {*self.inputs, *self.initializers, *(n for s in self.steps for n in s.proto.output)}
        self.captured = {*self.outputs, *(name for s in self.steps for name in s.needs)} - made

    def __call__(self, given: Mapping[str, Any], **options: Any) -> Values:
        """Runs the graph and returns all its tensors by name.

        `given` holds the inputs, and may override initializers. `options` are fields of `Node`.
        """
        values = {**self.initializers, **given}
        for step in self.steps:
            step(values, **options)
        return values

    def static_values(self, wanted: Iterable[str] = ()) -> set[str]:
        """Returns the names of the tensors that must be constants while the graph is traced.

        They are the tensors in `wanted`, those that determine a shape, and the tensors whose values
        these are computed from.
        """
        found = set(wanted)
        for step in reversed(self.steps):
            found |= step.static_inputs(must_fold=not found.isdisjoint(step.proto.output))
        return found

    def statistics(self) -> Iterator[Statistic]:
        """Yields the running mean and variance of each batch normalization, in subgraphs too."""
        copies: dict[str, str] = {}  # Exporters store equal initializers once, and copy them.
        for step in self.steps:
            node = step.proto
            if node.op_type == "Identity":
                copies[node.output[0]] = copies.get(node.input[0], node.input[0])
            elif node.op_type == "BatchNormalization":
                for old, new in zip(node.input[3:], [*node.output[1:], "", ""], strict=False):
                    yield Statistic(copies.get(old, old), new, is_direct=old not in copies)
            for inner in step.graphs.values():
                passed = dict(zip(inner.parameters, node.input, strict=False))
                for statistic in inner.statistics():
                    name: str = passed.get(statistic.name, statistic.name)
                    yield Statistic(copies.get(name, name), statistic.updated, is_direct=False)


class GraphNode:
    """A callable ONNX node. `needs` names the tensors that it or its subgraphs read."""

    needs: set[str]

    def __init__(self, proto: onnx.NodeProto, opsets: Opsets) -> None:
        self.proto, self._opsets = proto, opsets
        domain = _domain(proto.domain)
        opset = opsets.get(domain, 0)
        self.schema = _schema(proto.op_type, opset, domain)
        self._operator = find_operator(domain, proto.op_type, opset)
        if self._operator is None and functions.function_version(self.schema, opset) is None:
            raise errors.UnimplementedError(
                f"The operator {domain or 'ai.onnx'}.{proto.op_type}, version {opset}, is not "
                f"supported (node {proto.name!r})."
            )
        declared = self.schema.attributes.values() if self.schema else ()
        defaults = (a.default_value for a in declared if a.default_value.type)
        self._attributes = {a.name: a for a in (*defaults, *proto.attribute)}
        values = {name: attribute_value(a) for name, a in self._attributes.items()}
        self.graphs = {
            k: Graph(v, opsets) for k, v in values.items() if isinstance(v, onnx.GraphProto)
        }
        name = proto.name or next(iter(proto.output), "")
        self._node = functools.partial(
            Node, proto.op_type, name, opset, values | self.graphs, len(proto.output)
        )
        # Reports name tensors by their scope. Angle brackets would read as a placement tag.
        self._scope = next(filter(None, proto.output), proto.op_type).replace("<", "(")
        self.needs = {*proto.input, *(n for g in self.graphs.values() for n in g.captured)} - {""}

    def __call__(self, values: Values, training: bool = False, **options: Any) -> None:
        """Runs the node on tensors from the dict `values`, and stores its outputs there by name."""
        node = self._node(values, training, **options)
        inputs = [values[name] if name else None for name in self.proto.input]
        while inputs and inputs[-1] is None:
            inputs.pop()
        if self._operator is None:
            body = self._function_body(node, inputs)
            results = node.run(body, inputs + [None] * len(body.inputs))
        else:
            with jax.named_scope(self._scope), jax.enable_x64(True):
                results = self._apply(self._operator, node, inputs)
        for position, name in enumerate(self.proto.output):
            if name:
                if position >= len(results):
                    raise node.unsupported(f"output {position}")
                values[name] = results[position]

    def abstract_eval(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Infers the node's outputs by tracing it, with no side effects.

        Each input and output is a `jax.ShapeDtypeStruct`, or an array if it is a constant.
        """
        outputs = {}

        def trace(tracers: Mapping[str, Any]) -> None:
            self(values := {**inputs, **tracers})
            for name in filter(None, self.proto.output):
                x = values[name]
                outputs[name] = x if isinstance(x, np.ndarray) else array_type(x.shape, x.dtype)

        abstract = {name: x for name, x in inputs.items() if isinstance(x, jax.ShapeDtypeStruct)}
        with jax.enable_x64(True):  # As device code, where an operator may draw keys or print.
            dry_run(lambda: ([], jax.eval_shape(trace, abstract)))
        return outputs

    def static_inputs(self, *, must_fold: bool = False) -> set[str]:
        """Returns the names of the inputs that must be constants while the node is traced.

        `must_fold` means that the node's outputs must be constants, so the inputs that they are
        computed from are included.
        """
        op, names = self._operator, self.proto.input
        positions = op.static if op else functions.STATIC_INPUTS.get(self.proto.op_type, ())
        if must_fold and self.proto.op_type not in ("Shape", "Size"):  # They read no values.
            positions = range(len(names))
        found = {name for i, name in enumerate(names) if i in positions}
        for graph in self.graphs.values():
            inner = graph.static_values(graph.outputs if must_fold else ())
            arguments = zip(names, graph.parameters, strict=False)
            found |= (inner & graph.captured) | {name for name, to in arguments if to in inner}
        return found - {""}

    def _apply(self, op: Operator, node: Node, inputs: list[Any]) -> list[Any]:
        for position in op.static:
            if position < len(inputs) and not _is_constant(inputs[position]):
                raise node.unsupported(
                    f"the input {self.proto.input[position]!r} computed at run time. It decides a "
                    "shape, so it must follow from initializers and from the shapes of other values"
                )
        if op.folds and all(map(_is_constant, inputs)):
            with on_host():
                return jax.tree.map(np.asarray, self._call(op, node, inputs))
        return self._call(op, node, inputs)

    def _call(self, op: Operator, node: Node, inputs: Sequence[Any]) -> list[Any]:
        # ONNX means float32 by float, whereas a GPU by default rounds factors to three digits.
        precision = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
        try:
            with jax.default_matmul_precision(precision or "highest"):
                results = op.fn(node, *inputs)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise node.invalid(self._diagnosis(inputs, error)) from error
        return list(results) if isinstance(results, tuple) else [results]

    def _diagnosis(self, inputs: Sequence[Any], error: Exception) -> str:
        declared = self.schema.attributes.values() if self.schema else ()
        if missing := [a.name for a in declared if a.required and a.name not in self._attributes]:
            return f"it lacks the required attributes {missing}"
        given = ", ".join(
            "none" if x is None else f"{name!r} {x.dtype}{list(x.shape)}"
            for name, x in zip(self.proto.input, inputs, strict=False)
        )
        return f"it failed on the inputs {given} ({error})"

    def _function_body(self, node: Node, inputs: Sequence[Any]) -> Graph:
        body, imports = functions.expand(
            self.schema, node.opset, self.proto, self._attributes, inputs
        )
        if not body.node:
            raise node.unsupported("these attributes and inputs")
        return Graph(body, {**self._opsets, **opsets_of(imports)})


def _schema(op_type: str, opset: int, domain: str) -> defs.OpSchema | None:
    """Returns an operator's schema, or its earliest schema if the operator is newer than `opset`.

    onnxruntime's optimizer writes `LayerNormalization` into models with an older opset.
    """
    for version in (opset, *range(opset + 1, defs.onnx_opset_version() + 1)):
        if defs.has(op_type, version, domain):
            return defs.get_schema(op_type, version, domain)
    return None


def _is_constant(value: Any) -> bool:
    return value is None or isinstance(value, np.ndarray | np.generic)


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _topological_order(steps: list[GraphNode]) -> list[GraphNode]:
    producers = {name: i for i, step in enumerate(steps) for name in step.proto.output if name}
    sources = {
        i: {producers[n] for n in step.needs if n in producers} for i, step in enumerate(steps)
    }
    if all(source < i for i, earlier in sources.items() for source in earlier):
        return steps
    try:
        return [steps[i] for i in graphlib.TopologicalSorter(sources).static_order()]
    except graphlib.CycleError as error:
        cycle = " -> ".join(repr(steps[i].proto.output[0]) for i in error.args[1])
        raise errors.InvalidArgumentError(f"The graph has a cycle: {cycle}.") from None
