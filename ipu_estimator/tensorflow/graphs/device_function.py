"""Runs part of a TensorFlow graph as device code.

TensorFlow's compiler lowers the ops to StableHLO, and `ipu_ops.stablehlo` traces that in JAX.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
import tensorflow as tf

from ipu_estimator.tensorflow.graphs.compile_errors import check_padding, compiler_failure
from ipu_estimator.tensorflow.graphs.markers import Marker
from ipu_estimator.tensorflow.graphs.origins import Origins
from ipu_estimator.tensorflow.graphs.replay import Replay
from ipu_estimator.tensorflow.graphs.rewrites import device_inputs
from ipu_estimator.tensorflow.graphs.variables import VariableValues, variable_spec
from ipu_estimator.tensorflow.graphs.walking import (
    Element,
    ancestors,
    used_variables,
    variable_of,
)
from ipu_estimator.tensorflow.private.compiler import blank_variable, to_stablehlo, with_size
from ipu_ops import stablehlo
from ipu_ops.extend import most_replicas
from ipu_ops.stablehlo.values import array_of, sizes_of


class _Compiled(NamedTuple):
    function: stablehlo.Function
    markers: list[Marker]
    origins: Origins
    replicas: set[int | None]  # Empty, unless a shape depends on the number of replicas.


class DeviceFunction:
    """Some ops of a graph, as a function that can be called in any trace of the runtime.

    It reads and assigns the variables of the current `VariableStore` that have the names of the
    graph's variables. It is compiled once for each shape of its arguments.

    Args:
        ops: The ops to run, each after those that it depends on.
        feeds: The tensors that the function takes.
        fetches: The tensors that it returns.
        bound: The variable behind each handle that is a function's argument, by the tensor's name.

    Attributes:
        variables: The `VarHandleOp` of each variable that the ops use.
    """

    def __init__(
        self,
        ops: Sequence[tf.Operation],
        feeds: Sequence[tf.Tensor],
        fetches: Sequence[tf.Tensor],
        bound: Mapping[str, tf.Operation] | None = None,
    ) -> None:
        # A handle comes from a `VarHandleOp`, or from the placeholder that captures one.
        sources = (x for op in ops if not op.inputs for x in op.outputs)
        self._handles = {x.name: variable for x in sources if (variable := variable_of(x))}
        self._handles |= bound or {}
        self._ops = [op for op in ops if f"{op.name}:0" not in self._handles]
        self._feeds, self._fetches = feeds, fetches
        self.variables = list(dict.fromkeys([*used_variables(ops), *(bound or {}).values()]))
        self._compiled: dict[Hashable, list[_Compiled]] = {}

    @classmethod
    def between(cls, feeds: Sequence[tf.Tensor], results: Sequence[Element]) -> Self:
        """Returns the function that runs all that `results` depend on, as far back as `feeds`.

        It returns the value of each tensor among `results`.
        """
        fed = {tensor.name for tensor in feeds}

        def unfed(elements: Sequence[Element]) -> list[Element]:
            return [element for element in elements if element.name not in fed]

        ops = ancestors(unfed(results), lambda op: unfed([*device_inputs(op), *op.control_inputs]))
        return cls(ops, feeds, [result for result in results if isinstance(result, tf.Tensor)])

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        """Traces the ops.

        A NumPy argument is compiled in as a constant, so it can be a shape. An argument or a
        result whose size depends on the data is a `stablehlo.Padded`.
        """
        function, markers, origins, _ = self._compiled_for(arguments)
        values = VariableValues()

        def run_marker(operands: list[Any]) -> list[Any]:
            index, token, *rest = operands
            marker = markers[int(index)]
            given = rest[: marker.arguments]
            values.write(marker.variables, rest[len(rest) - len(marker.variables) :])
            return [index, token, *given, *marker.fn(*given), *values.read(marker.variables)]

        traced = [np.int32(0), *jax.tree.leaves([x for x in arguments if not _is_constant(x)])]
        try:
            results = function([*traced, *values.read(self.variables)], run_marker, origins.scope)
        except stablehlo.UnsupportedOpError as error:
            raise compiler_failure(error, origins) from None
        count = len(self._fetches)
        values.write(self.variables, results[count : count + len(self.variables)])
        return results[:count]

    def _compiled_for(self, arguments: Sequence[Any]) -> _Compiled:
        versions = self._compiled.setdefault(tuple(map(_signature, arguments)), [])
        for compiled in versions:
            if not compiled.replicas or most_replicas() in compiled.replicas:
                return compiled
        versions.append(self._compile(arguments))
        return versions[-1]

    def _compile(self, arguments: Sequence[Any]) -> _Compiled:
        """Compiles a pure function from the arguments and variables to the results and variables.

        TensorFlow's ops need handles, so the values pass through stand-in variables. Those become
        further parameters and results of the module, which nothing uses.
        """
        specs = list(map(variable_spec, self.variables))
        handles = [blank_variable(spec.shape, spec.dtype) for spec in specs]
        pairs = list(zip(self._feeds, arguments, strict=True))
        markers, replicas, origins = list[Marker](), set[int | None](), Origins()

        def function(token: tf.Tensor, *parameters: tf.Tensor) -> list[tf.Tensor]:
            remaining, replay = iter(parameters), Replay(markers, replicas, origins, token)
            values = {feed.name: _fed_value(feed, x, remaining) for feed, x in pairs}
            stand_ins = dict(zip(self.variables, handles, strict=True))
            values |= {name: stand_ins.get(variable) for name, variable in self._handles.items()}
            for handle in handles:
                tf.raw_ops.AssignVariableOp(resource=handle, value=next(remaining))
            replay.add(self._ops, values)
            finals = [
                tf.raw_ops.ReadVariableOp(resource=handle, dtype=spec.dtype)
                for handle, spec in zip(handles, specs, strict=True)
            ]
            return [*(replay.tensor(values[x.name]) for x in self._fetches), *finals, replay.token]

        token_spec = tf.TensorSpec([], tf.int32)  # As a constant, XLA would try to fold markers.
        inputs = [spec for pair in pairs for spec in _parameter_specs(*pair)]
        try:
            module = stablehlo.read(to_stablehlo(function, [token_spec, *inputs, *specs]))
        except (ValueError, tf.errors.OpError, stablehlo.UnsupportedOpError) as error:
            raise compiler_failure(error, origins) from None
        self._check_variables(markers)
        check_padding(module.padded_axes, origins)
        return _Compiled(module, markers, origins, replicas)

    def _check_variables(self, markers: Sequence[Marker]) -> None:
        """A trace is reused for other variables as arguments, but a marker keeps the first."""
        if {x for marker in markers for x in marker.variables} - set(self.variables):
            raise TypeError(
                "A `tf.function` that has a loop over an infeed, or accumulates gradients, cannot "
                "be called again with other variables as its arguments. Pass the model or layer "
                "that holds them, or make a `tf.function` for each."
            )


def _is_constant(argument: Any) -> bool:
    return not isinstance(argument, jax.Array | stablehlo.Padded)


def _signature(argument: Any) -> Hashable:
    if _is_constant(argument):
        return np.shape(argument), np.asarray(argument).tobytes()
    return array_of(argument).shape, tuple(size is None for size in sizes_of(argument))


def _parameter_specs(feed: tf.Tensor, argument: Any) -> list[tf.TensorSpec]:
    """Returns the parameters that carry an argument: its array, and then any true sizes."""
    if _is_constant(argument):
        return []
    sizes = [tf.TensorSpec([], tf.int32) for size in sizes_of(argument) if size is not None]
    return [tf.TensorSpec(array_of(argument).shape, feed.dtype), *sizes]


def _fed_value(feed: tf.Tensor, argument: Any, parameters: Iterator[tf.Tensor]) -> Any:
    if _is_constant(argument):
        return np.asarray(argument, feed.dtype.as_numpy_dtype)
    tensor = next(parameters)
    for axis, size in enumerate(sizes_of(argument)):
        tensor = tensor if size is None else with_size(tensor, axis, next(parameters))
    return tensor
