"""An ONNX model as a layer whose weights live in variables."""

import copy
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray

import ipu_ops.onnx  # noqa: F401 (before `onnx`, to say how to install that if it is missing)

# isort: split
import onnx

from ipu_ops import errors
from ipu_ops.arrays import as_input
from ipu_ops.layers.base import Layer, Trainable
from ipu_ops.onnx.graph import Graph, GraphNode, Values, opsets_of
from ipu_ops.onnx.loading import ModelSource, load_model
from ipu_ops.onnx.node import device_dtype
from ipu_ops.onnx.rewrites import freeze_statistics, fuse_log_sum_exp
from ipu_ops.precision import NARROW
from ipu_ops.state.initializers import Start
from ipu_ops.state.variables import Variable
from ipu_ops.tracing.checks import checked
from ipu_ops.tracing.collectives import cross_replica_mean


class Onnx(Layer):
    """Runs an ONNX model, keeping its weights and batch statistics in variables.

    The variables are named after the model's initializers, and made on the first call.

    >>> model = onnx.parser.parse_model('''
    ...     <ir_version: 10, opset_import: ["": 21]>
    ...     scale (float[N] x) => (float[N] y) <float w = {3}> { y = Mul(x, w) }
    ... ''')
    >>> from ipu_ops import VariableStore
    >>> with VariableStore():
    ...     layer = Onnx(model, name="net")
    ...     print(layer([1, 2]), layer.variables)
    [3. 6.] [<Variable 'net/w' float32[]>]

    Args:
        model: A path, a serialised model or an `onnx.ModelProto`, which is never changed.
        name: The prefix of its variables. The default is `onnx`.
        variables: Initial values in place of the model's, by the names of its initializers.
        trainable: A bool, or a function of an initializer's name that returns one.
    """

    def __init__(
        self,
        model: ModelSource,
        name: str | None = None,
        *,
        variables: Mapping[Any, Any] | None = None,
        trainable: Trainable = True,
    ) -> None:
        proto = load_model(model)
        fuse_log_sum_exp(proto.graph)
        graph = self._graph = Graph(proto.graph, opsets_of(proto.opset_import))
        self._frozen_graph = graph
        if any(statistic.updated for statistic in graph.statistics()):
            freeze_statistics(frozen := copy.deepcopy(proto.graph))
            self._frozen_graph = Graph(frozen, opsets_of(proto.opset_import))
        self._inputs = {
            value.name: _DeclaredInput(value)
            for value in proto.graph.input
            if value.name not in graph.initializers
        }
        self._static = graph.static_values()
        self._is_trainable = _weights(graph, self._static)
        super().__init__("onnx", name, variables=variables, trainable=trainable)

    def __call__(self, /, *inputs: Any, training: bool = False, **inputs_by_name: Any) -> Any:
        """Returns the model's output, or a dict by name if the model has several outputs.

        Args:
            *inputs: The graph's inputs in order, other than those with an initializer.
            **inputs_by_name: The same inputs, given by name.
            training: Whether to store new batch statistics, and to apply dropout where the model
                has no `training_mode` input to decide that.
        """
        with jax.enable_x64(True):
            given = {
                name: self._inputs[name].convert(value, is_static=name in self._static)
                for name, value in self._bind(inputs, inputs_by_name).items()
            }
            variables = self._declare()
            weights = {name: jnp.asarray(variable) for name, variable in variables.items()}
            graph = self._graph if self._updates_statistics() else self._frozen_graph
            with jax.named_scope(self.name):
                values = graph(given | weights, training=bool(training))
            if training:
                _store_statistics(graph, values, variables)
            outputs = {name: jnp.asarray(values[name]) for name in self._graph.outputs}
        outputs = jax.tree.map(_keep_64_bit, outputs)
        return next(iter(outputs.values())) if len(outputs) == 1 else outputs

    def _bind(self, inputs: Sequence[Any], by_name: dict[str, Any]) -> dict[str, Any]:
        names = list(self._inputs)
        bound = dict(zip(names, inputs, strict=False))
        if len(inputs) > len(names):
            problem = f"got {len(inputs)} by position"
        elif unknown := [name for name in by_name if name not in names]:
            problem = f"got the unknown {unknown}"
        elif twice := [name for name in by_name if name in bound]:
            problem = f"got {twice} both by position and by name"
        elif missing := [name for name in names if name not in bound | by_name]:
            problem = f"did not get {missing}"
        else:
            return bound | by_name
        raise TypeError(f"Layer {self.name!r} takes the inputs {names}, but {problem}.")

    def _declare(self) -> dict[str, Variable]:
        own = {name: _start(self._graph.initializers[name]) for name in self._is_trainable}
        return {
            name: self._variable(f"{self.name}/{name}", start, is_weight=self._is_trainable[name])
            for name, start in self._pretrained_starts(own).items()
        }

    def _updates_statistics(self) -> bool:
        moving = [statistic.name for statistic in self._graph.statistics() if statistic.updated]
        if len(set(map(self._trains, moving))) > 1:
            raise errors.UnimplementedError(
                f"`trainable` freezes only some of the batch statistics of layer {self.name!r}. An "
                f"ONNX model updates all or none of them: {moving!s:.200}."
            )
        return all(map(self._trains, moving))


def _start(value: np.ndarray) -> Start:
    return ShapedArray(value.shape, value.dtype), lambda: np.array(value)


class _DeclaredInput:
    """The dtype and shape that an ONNX graph declares for an input."""

    def __init__(self, value: onnx.ValueInfoProto) -> None:
        tensor = value.type.tensor_type
        if not tensor.elem_type:
            raise errors.UnimplementedError(
                f"The input {value.name!r} is not a tensor with an element type."
            )
        self._name, self._dtype = value.name, device_dtype(tensor.elem_type)
        # Some exporters write -1 for a size that is free.
        dims = [
            dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param
            for dim in tensor.shape.dim
        ]
        self._dims = dims if tensor.HasField("shape") else None

    def convert(self, value: Any, *, is_static: bool) -> Any:
        """Casts `value` to the declared dtype and checks its shape.

        The result is a NumPy array if `is_static` and `value` is not traced, and else a JAX array.
        """
        try:
            array = as_input(self._checked_cast(value), self._dtype)
        except (TypeError, ValueError) as error:
            raise type(error)(f"The input {self._name!r} must be {self._dtype}. {error}") from error
        self._check_shape(array.shape)
        is_constant = is_static and not isinstance(array, jax.core.Tracer)
        return np.asarray(array) if is_constant else jnp.asarray(array)

    def _checked_cast(self, value: Any) -> Any:
        is_integer = isinstance(value, jax.Array) and value.dtype.kind in "iu"
        if not (is_integer and self._dtype.kind in "iu") or np.can_cast(value.dtype, self._dtype):
            return value
        problem = f"The input {self._name!r} must be {self._dtype}, which cannot hold {{value}}."
        cast = value.astype(self._dtype)
        fits = (cast.astype(value.dtype) == value) & ((cast < 0) == (value < 0))
        return checked(cast, fits, problem, value=value)

    def _check_shape(self, shape: tuple[int, ...]) -> None:
        if self._dims is None:
            return
        pairs = zip(self._dims, shape, strict=False)
        if len(shape) != len(self._dims) or any(isinstance(d, int) and d != n for d, n in pairs):
            wanted = ", ".join(str(dim) or "?" for dim in self._dims)
            raise ValueError(
                f"The input {self._name!r} must have shape [{wanted}], but has {list(shape)}."
            )


def _store_statistics(graph: Graph, values: Values, variables: dict[str, Variable]) -> None:
    """Stores batch normalization's new running statistics, averaged over the replicas."""
    moving = [s for s in graph.statistics() if s.updated and s.name in variables]
    uses = Counter(statistic.name for statistic in moving)
    for name, updated, is_direct in moving:
        if not is_direct or uses[name] > 1:
            raise errors.UnimplementedError(
                f"Training cannot update the running statistic {name!r}, since it is shared, "
                "copied or used in a subgraph. Give each BatchNormalization of the main graph its "
                "own initializers, export the model for inference, or use a PopART session."
            )
        variables[name].assign(cross_replica_mean(values[updated]))


def _keep_64_bit(output: jax.Array) -> Any:
    """Converts an untraced 64-bit array to NumPy, since JAX operations would make it 32-bit."""
    is_narrowed = output.dtype in NARROW and not jax.enable_x64.value
    return np.array(output) if is_narrowed and not isinstance(output, jax.core.Tracer) else output


def _weights(graph: Graph, static: set[str]) -> dict[str, bool]:
    """Returns `{name: is_trainable}` for the initializers that are weights or batch statistics."""
    statistics = {statistic.name for statistic in graph.statistics()}
    differentiable = _differentiable(graph)
    return {
        name: name not in statistics and name in differentiable
        for name, value in graph.initializers.items()
        if jnp.issubdtype(value.dtype, jnp.floating)
        and name not in static
        and (name in differentiable or name in statistics)
    }


def _differentiable(graph: Graph) -> set[str]:
    """Returns the tensors that are graph outputs or feed a differentiable input of a node."""
    found = set(graph.outputs)
    for step in reversed(graph.steps):
        if step.proto.op_type != "Identity" or step.proto.output[0] in found:
            fixed = _non_differentiable_inputs(step)
            found.update(name for i, name in enumerate(step.proto.input) if i not in fixed)
        for inner in step.graphs.values():
            found |= _differentiable(inner) & inner.captured
    return found


def _non_differentiable_inputs(step: GraphNode) -> set[int]:
    if step.schema is None:
        return set()
    # Schemas before opset 13 have no marks, so those of the newest schema apply too.
    newest = onnx.defs.get_schema(step.schema.name, domain=step.schema.domain)
    mark = onnx.defs.OpSchema.DifferentiationCategory.NonDifferentiable
    formals = (*step.schema.inputs, *newest.inputs)
    fixed = {formal.name for formal in formals if formal.differentiation_category == mark}
    return {i for i, formal in enumerate(step.schema.inputs) if formal.name in fixed}
