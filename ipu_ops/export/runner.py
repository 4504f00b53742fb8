"""Loads and runs an exported model or a saved program."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ipu_ops import errors
from ipu_ops.arrays import as_input, is_table
from ipu_ops.export.axes import ArrayType, Axis
from ipu_ops.export.files import DEFAULT_SIGNATURE, Interface, read_export
from ipu_ops.export.portable import DRAWS, Portable
from ipu_ops.files import PathLike, as_path
from ipu_ops.lowering.cpu.compiler import convolution_options
from ipu_ops.strings import fingerprints, holds_strings

# Each call advances the random key counter by this stride, 2**32 divided by the golden ratio.
# Its multiples stay far apart modulo 2**32, so different calls use different keys.
_STRIDE = 0x9E3779B9
_MOST_SHAPES = 128  # A runner keeps the compiled code of this many, the most recently used.


def load_exported(path: PathLike) -> "Runner":
    """Loads what `export_saved_model` or `set_serialization_options` wrote, as a function.

    The model's source code is not needed, and no Python code is loaded from the export.

    Args:
        path: A folder that holds one export, or an export's `.ipu_bin` or `.json` file. It may
            be a URL.
    """
    return Runner(*read_export(as_path(path).absolute()))


class Runner:
    """A loaded export: a function that returns NumPy arrays, compiled once for each shape.

    Pass the inputs by position, by keyword, or as one dict or table. Each call draws new random
    numbers.

    Attributes:
        inputs, outputs: The `shape` and `dtype` of each input and output, by name.
        independent: Whether an example's results are known not to depend on the rest of its batch.
        signatures: For each signature, the position in `outputs` of each of its outputs, by name.
    """

    def __init__(self, portable: Portable, interface: Interface, x64: bool) -> None:
        self._module, self._interface, self._x64 = portable.module, interface, x64
        self._arguments, self._checks = portable.arguments, portable.checks
        self.inputs = self._types(interface.inputs, portable.arguments)
        for name in interface.strings:
            self.inputs[name] = self.inputs[name]._replace(dtype=np.dtype(object))
        self.outputs = self._types(interface.outputs, portable.results)
        self.independent, self.signatures = interface.independent, _signatures(interface)
        self._is_batched = any(None in kind.shape for kind in self.inputs.values())
        platform = _choose_platform(self._module.platforms)
        self._device = jax.local_devices(backend=platform)[0]
        with jax.enable_x64(x64):
            self._weights = jax.device_put([array for _, array in portable.weights], self._device)
        self._draws = {i: int(x) for i, (label, x) in enumerate(portable.weights) if label == DRAWS}
        self._calls = itertools.count()
        convolves = platform == "cpu" and "stablehlo.convolution" in self._module.mlir_module()
        options = convolution_options() if convolves else {}
        new_function = functools.partial(_jitted, self._module, options or None)
        self._compiled = functools.lru_cache(_MOST_SHAPES)(new_function)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        results = self.run(self.convert(self._by_name(args, kwargs)))
        if self._interface.returns == "dict":
            return dict(zip(self.outputs, results, strict=True))
        return results[0] if self._interface.returns == "array" else results

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{name}: {kind}" for name, kind in side.items())
            for side in (self.inputs, self.outputs)
        )
        return f"<export ({inputs}) -> ({outputs})>"

    def convert(self, inputs: Mapping[str, Any]) -> list[np.ndarray]:
        """Checks the inputs, which are by name, and returns them as `run` takes them."""
        with jax.enable_x64(self._x64), jax.default_device(self._device):
            arrays = {name: _converted(name, inputs[name], x) for name, x in self.inputs.items()}
        _free_sizes(self.inputs, arrays)
        return list(arrays.values())

    def run(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Returns the results for converted inputs, in the order of `outputs`."""
        with jax.enable_x64(self._x64), jax.default_device(self._device):
            return self._run_batch(arrays) if self._is_batched else self._run(arrays)

    def _types(self, names: Sequence[Any], avals: Sequence[Any]) -> dict[Any, ArrayType]:
        axes = {axis.expression: axis for axis in self._interface.axes}

        def shape(aval: Any) -> tuple[int | Axis | None, ...]:
            sizes = [axes.get(str(n)) if jax.export.is_symbolic_dim(n) else n for n in aval.shape]
            return (None, *sizes[1:]) if self._interface.tiles else tuple(sizes)

        return {name: ArrayType(shape(x), x.dtype) for name, x in zip(names, avals, strict=True)}

    def _by_name(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        names = list(self.inputs)
        if len(args) == 1 and isinstance(args[0], Mapping) and not kwargs:
            return self._by_name((), args[0])
        if len(args) == 1 and not kwargs and self._is_table_of_inputs(args[0]):
            present = getattr(args[0], "column_names", args[0].columns)
            return self._by_name((), {name: args[0][name] for name in names if name in present})
        named = flat_dict(dict(kwargs))
        if len(args) > len(names) or set(named) != set(names[len(args) :]):
            raise ValueError(
                f"The export takes the inputs {names}, but got {len(args)} by position and "
                f"{list(named)} by name."
            )
        return dict(zip(names, args, strict=False)) | named

    def _is_table_of_inputs(self, value: Any) -> bool:
        """A table may also be a matrix, which is the value of an export's only input."""
        return is_table(value) and [len(x.shape) for x in self.inputs.values()] != [2]

    def _run(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        weights = list(self._weights)
        for position, first in self._draws.items():
            weights[position] = np.uint32((first + _STRIDE * next(self._calls)) % 2**32)
        compiled = self._compiled(tuple(array.shape for array in arrays))
        results = list(map(np.array, compiled(*weights, *arrays)))
        if self._checks and (error := self._checks.error_in(results.pop())):
            raise error
        return results

    def _run_batch(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        count = len(arrays[0])
        if count == 0:
            sizes = _free_sizes(self.inputs, dict(zip(self.inputs, arrays, strict=True)))
            return [_empty(name, kind, sizes) for name, kind in self.outputs.items()]
        if not self._interface.tiles:
            return self._run(arrays)
        size = self._arguments[0].shape[0]
        # Pads by repeating the last example, since zeros may not be a valid input.
        rows = np.arange(count + -count % size).clip(max=count - 1).reshape(-1, size)
        tiles = [self._run([array[tile] for array in arrays]) for tile in rows]
        return [np.concatenate(parts)[:count] for parts in zip(*tiles, strict=True)]


def flat_dict(nest: Mapping[Any, Any]) -> dict[str, Any]:
    """Flattens nested dicts into one dict keyed by path. Other values, even lists, are leaves.

    >>> flat_dict({"x": [1, 2], "text": {"ids": 3}})
    {'text/ids': 3, 'x': [1, 2]}
    """
    leaves = jax.tree.leaves_with_path(nest, is_leaf=lambda x: not isinstance(x, dict))
    return {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in leaves}


def _signatures(interface: Interface) -> dict[str, dict[str, int]]:
    """Groups the outputs by the first part of their names, if they came from several signatures."""
    everything = {str(name): position for position, name in enumerate(interface.outputs)}
    found = {DEFAULT_SIGNATURE: everything, interface.signature: everything}
    groups: dict[str, dict[str, int]] = {}
    for name, position in everything.items():
        group, _, rest = name.partition("/")
        if rest or DEFAULT_SIGNATURE in everything:
            groups.setdefault(group, {})[rest or name] = position
    return found | groups


def _jitted(module: jax.export.Exported, options: Any, shapes: object) -> Callable[..., Any]:
    """Returns a new function for `shapes`. JAX frees a function's compiled code along with it."""
    return jax.jit(lambda *arrays: module.call(*arrays), compiler_options=options)


def _choose_platform(platforms: Sequence[str]) -> str:
    if (default := jax.export.default_export_platform()) in platforms:
        return default
    if "cpu" in platforms:
        return "cpu"
    message = f"The export is for {', '.join(platforms)}, but JAX runs on {default}."
    raise errors.FailedPreconditionError(message)


def _converted(name: str, value: Any, kind: ArrayType) -> np.ndarray:
    problem = f"The input {name!r} must be {kind}"
    try:
        array = fingerprints(value) if holds_strings(kind.dtype) else as_input(value, kind.dtype)
    except (TypeError, ValueError) as error:
        plain = TypeError if isinstance(error, TypeError) else ValueError
        raise plain(f"{problem}. {error}") from error
    pairs = list(zip(kind.shape, array.shape, strict=False))
    problem = f"{problem}, but has shape {list(array.shape)}."
    if array.ndim != len(kind.shape) or any(isinstance(x, int) and x != n for x, n in pairs):
        raise ValueError(problem)
    for axis, size in pairs:
        if isinstance(axis, Axis) and size not in axis:
            raise ValueError(f"{problem} The size of `{axis.name}` must be {axis.rule}.")
    return array


def _free_sizes(types: Mapping[str, ArrayType], arrays: Mapping[str, Any]) -> dict[Any, int]:
    """Returns the size of each `Axis`, and of `None`, the batch. Raises if inputs disagree."""
    found: dict[Any, list[tuple[str, int]]] = {}
    for name, kind in types.items():
        for axis, size in zip(kind.shape, arrays[name].shape, strict=True):
            found.setdefault(axis, []).append((name, size))
    for axis, uses in found.items():
        if len({size for _, size in uses}) > 1:
            what = "batch size" if axis is None else f"size along `{axis.name}`"
            sizes = ", ".join(f"{name!r} has {size}" for name, size in uses)
            raise ValueError(f"The inputs must have the same {what}, but {sizes}.")
    return {axis: uses[0][1] for axis, uses in found.items()}


def _empty(name: Any, kind: ArrayType, sizes: Mapping[Any, int]) -> np.ndarray:
    if None not in kind.shape:
        raise ValueError(f"The batch is empty, so the output {name!r} has no value.")
    return np.zeros([n if isinstance(n, int) else sizes[n] for n in kind.shape], kind.dtype)
