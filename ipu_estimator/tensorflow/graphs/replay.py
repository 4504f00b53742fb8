"""Builds a graph's ops again in a function, for known shapes and in a form that XLA compiles."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self

import jax
import numpy as np
import tensorflow as tf

from ipu_estimator.tensorflow.graphs.branches import BRANCHING, branch
from ipu_estimator.tensorflow.graphs.compile_errors import cannot_compile
from ipu_estimator.tensorflow.graphs.constants import folded, is_constant, known
from ipu_estimator.tensorflow.graphs.loops import LOOPING, loop
from ipu_estimator.tensorflow.graphs.markers import Marker, marker_of
from ipu_estimator.tensorflow.graphs.origins import Origins
from ipu_estimator.tensorflow.graphs.rewrites import device_body, device_inputs, guard_for, rule_for
from ipu_estimator.tensorflow.graphs.rewrites.sampling import is_seeded
from ipu_estimator.tensorflow.graphs.variables import variable_spec
from ipu_estimator.tensorflow.graphs.walking import bodies, called_functions, is_call, nested_ops
from ipu_estimator.tensorflow.private.compiler import barrier, opaque
from ipu_estimator.tensorflow.private.graphs import add_op_like, import_function
from ipu_ops.extend import draw_key, most_replicas

_NOT_COPIED = ("_class", "_output_shapes")  # They name other ops, and the old shapes.
_IDENTITIES = (
    "Identity",
    "IdentityN",
    "Snapshot",
    "StopGradient",
    "PreventGradient",
    "PlaceholderWithDefault",
)


def copy_op(op: tf.Operation, inputs: Sequence[tf.Tensor]) -> tf.Operation:
    """Adds an op like `op` to the default graph, with other inputs and no control dependencies."""
    attrs = {key: value for key, value in op.node_def.attr.items() if key not in _NOT_COPIED}
    return add_op_like(op, inputs, attrs)


@dataclasses.dataclass
class Replay:
    """Adds ops to the function that is being traced. It is a `Builder`, and the `Call` of rules.

    It folds constants, inlines calls, applies `rewrites` and lowers markers. A marker becomes a
    barrier whose operands are its index in `markers`, the token that keeps markers in order, its
    arguments, its results' templates and the values of its variables.

    Attributes:
        markers: The list to which each marker is appended.
        assumed: The set to which `replicas` adds its result.
        checks: If false, it leaves out guards and assertions.
    """

    markers: list[Marker]
    assumed: set[int | None]
    origins: Origins
    token: tf.Tensor
    checks: bool = True
    _key: tf.Tensor | None = None

    def __post_init__(self) -> None:
        self._calls: tuple[tf.Operation, ...] = ()
        self._tensors: dict[Hashable, tf.Tensor] = {}

    def nested(self, *, shares_key: bool) -> Self:
        return dataclasses.replace(self, _key=self._key if shares_key else None)

    def add(self, ops: Sequence[tf.Operation], values: dict[str, Any]) -> None:
        for op in ops:
            try:
                outputs = self._outputs(op, [values[x.name] for x in device_inputs(op)])
            except ValueError as error:
                raise cannot_compile(op, self.origins.with_names(str(error))) from None
            for old, new in zip(op.outputs, outputs, strict=True):
                values.setdefault(old.name, new)  # A tensor that is fed keeps its value.

    def run(self, function: tf.Graph, arguments: Sequence[Any]) -> list[Any]:
        values = {old.name: new for old, new in zip(function.inputs, arguments, strict=True)}
        self.add(device_body(function), values)
        return [values[output.name] for output in function.outputs]

    def inline(self, op: tf.Operation, function: tf.Graph, arguments: Sequence[Any]) -> list[Any]:
        self._calls = (*self._calls, op)
        results = self.run(function, arguments)
        self._calls = self._calls[:-1]
        return results[: len(op.outputs)]  # A gradient may have added results for another call.

    def run_unchecked(self, function: tf.Graph, arguments: Sequence[Any]) -> list[Any]:
        return dataclasses.replace(self, checks=False).run(function, arguments)

    def tensor(self, value: Any) -> Any:
        """Returns a constant as a tensor of the default graph, and any other value as it is."""
        if not is_constant(value):
            return value
        key = value.dtype, value.shape, value.tobytes()
        if key not in self._tensors:
            self._tensors[key] = tf.constant(value)
        return self._tensors[key]

    def __call__(
        self, fn: Callable[..., Any], arguments: Sequence[tf.Tensor], like: Sequence[tf.Tensor]
    ) -> list[tf.Tensor]:
        if not (like or self.checks):
            return []
        return self._lower_marker(Marker(fn, len(arguments), ()), [*arguments, *like])

    def key(self) -> tf.Tensor:
        if self._key is None:
            (self._key,) = self(_draw_unseeded_key, [], [tf.zeros([2], tf.uint32)])
        return self._key

    def replicas(self) -> int | None:
        self.assumed.add(replicas := most_replicas())
        return replicas

    def prepare_key(self, op: tf.Operation) -> None:
        if any(map(is_seeded, nested_ops(op))):
            self.key()

    def forget_key(self) -> None:
        self._key = None

    def _outputs(self, op: tf.Operation, inputs: Sequence[Any]) -> Sequence[Any]:
        if op.type in _IDENTITIES or op.type == "NoOp":
            return inputs[: len(op.outputs)]
        if is_call(op) and not rule_for(op):
            return self.inline(op, called_functions(op)[0], inputs)
        has_own_inputs = device_inputs(op) is op.inputs
        if has_own_inputs and (constants := folded(op, inputs)) is not None:
            return constants
        with tf.name_scope(f"{self.origins.label(op, self._calls)}/"):
            return self._added(op, inputs)

    def _added(self, op: tf.Operation, inputs: Sequence[Any]) -> Sequence[Any]:
        rule = rule_for(op)
        if not rule and op.type in BRANCHING:
            return branch(op, inputs, self)
        if not rule and op.type in LOOPING:
            return loop(op, inputs, self)
        tensors = list(map(self.tensor, inputs))
        if not rule and (marker := marker_of(op)):
            return self._lower_marker(marker, tensors)
        if self.checks and (guard := guard_for(op)):
            guard(op, tensors[: len(op.inputs)], self)
        if rule:
            return list(map(known, rule(op, tensors, self)))
        for name in bodies(op):  # XLA itself compiles these, such as a sort's comparison.
            import_function(op, name)
        return copy_op(op, tensors).outputs

    def _lower_marker(self, marker: Marker, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        count = len(inputs) - len(marker.variables)
        operands, handles = list(inputs[:count]), inputs[count:]
        for handle, variable in zip(handles, marker.variables, strict=True):
            dtype = variable_spec(variable).dtype
            operands.append(tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype))
        self.markers.append(marker)
        _, self.token, *results = barrier(
            [tf.constant(len(self.markers) - 1), self.token, *operands]
        )
        for handle, value in zip(handles, results[count:], strict=True):
            tf.raw_ops.AssignVariableOp(resource=handle, value=value)
        return list(map(_opaque_if_index, results[marker.arguments : count]))


def _opaque_if_index(x: tf.Tensor) -> tf.Tensor:
    """XLA looks for bounds on a slice's start and end, and fails if it meets a barrier."""
    return opaque(x) if x.dtype.is_integer and x.shape.is_fully_defined() else x


def _draw_unseeded_key() -> list[Any]:
    return [jax.random.key_data(draw_key(np.zeros(2, np.uint32)))]
