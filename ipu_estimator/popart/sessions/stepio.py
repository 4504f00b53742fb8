"""The classes that supply a run's inputs and receive its anchors, the tensors that it returns."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import numpy as np

from ipu_estimator.popart.errors import popart_exception, popart_runtime_error
from ipu_estimator.popart.narrowing import unmasked
from ipu_estimator.popart.settings.checked import converted
from ipu_estimator.popart.settings.dataflow import AnchorReturnTypeId, DataFlow
from ipu_estimator.popart.settings.option_types import SyntheticDataMode
from ipu_ops.arrays import as_array
from ipu_ops.extend import Program

Type = jax.ShapeDtypeStruct


@dataclasses.dataclass(frozen=True)
class Batching:
    """The numbers of batches in a run, of micro-batches accumulated per batch, and of replicas."""

    batches: int
    accumulation: int
    replicas: int

    @property
    def steps(self) -> int:
        """The number of micro-batches that each replica processes in one run."""
        return self.batches * self.accumulation

    def __str__(self) -> str:
        return (
            f"{self.batches} batches per step, an accumulation factor of {self.accumulation} and "
            f"{self.replicas} replicas"
        )


@dataclasses.dataclass(frozen=True)
class Streams:
    """Describes a run's inputs and outputs. A row is one replica's value for one micro-batch.

    Attributes:
        inputs, anchors: The type of a row, by id.
        accepted: The ids of all the model's inputs, including the unused ones, which are optional.
        broadcast: The ids of the inputs of which all replicas get the same row.
    """

    inputs: Mapping[str, Type]
    anchors: Mapping[str, Type]
    accepted: Collection[str]
    broadcast: Collection[str]
    flow: DataFlow
    batching: Batching

    def readers(self, name: str) -> int:
        """Returns how many replicas read each row of an input."""
        return self.batching.replicas if name in self.broadcast else 1

    def anchor_shape(self, name: str) -> tuple[int, ...]:
        """Returns an output's shape, without any batch, accumulation or replica axis of size 1."""
        art, batching = self.flow.art(name), self.batching
        if art.id() in (AnchorReturnTypeId.Final, AnchorReturnTypeId.Sum):
            sizes = [batching.replicas]
        else:
            sizes = [batching.batches // (art.rp() or 1), batching.accumulation, batching.replicas]
        return *(size for size in sizes if size > 1), *self.anchors[name].shape

    @functools.cached_property
    def input_sizes(self) -> list[tuple[str, np.dtype, int]]:
        """The id, the dtype and the number of elements of each input of a whole run."""
        rows = self.batching.steps * self.batching.replicas
        return [
            (name, row.dtype, rows // self.readers(name) * row.size)
            for name, row in self.inputs.items()
        ]

    @functools.cached_property
    def anchor_sizes(self) -> list[tuple[str, np.dtype, int]]:
        """The id, the dtype and the number of elements of each output of a whole run."""
        rows = self.anchors.items()
        return [(name, row.dtype, math.prod(self.anchor_shape(name))) for name, row in rows]


class IStepIO(abc.ABC):
    """The base class of the objects that supply `session.run` with inputs and receive outputs."""

    _asserts = True

    def enableRuntimeAsserts(self, enable: bool) -> None:
        """Turns array size checks on or off. If off, reads and writes wrap at an array's end."""
        self._asserts = enable

    def _start(self, streams: Streams) -> None:
        """Prepares for a run, and raises if the inputs or outputs do not suit `streams`."""
        self._streams = streams

    def _step(self, streams: Streams, program: Program[None]) -> None:
        """Runs a program that maps the inputs of one micro-batch to its outputs."""
        self._start(streams)
        results = program(*[rows[0, ...] for rows in self._read(1)])
        for name, result in zip(streams.anchors, results, strict=True):
            self._write(name, np.asarray(result.array)[None])

    @abc.abstractmethod
    def _read(self, count: int) -> list[np.ndarray]:
        """Returns each input's next `count` values, one for each micro-batch and replica."""

    @abc.abstractmethod
    def _write(self, name: str, rows: np.ndarray) -> None:
        """Receives the next values of the output `name`, one for each micro-batch and replica."""


@dataclasses.dataclass(slots=True)
class _Rows:
    """A `PyStepIO`'s arrays in the shapes of the tensors, for runs of a single micro-batch."""

    streams: Streams
    inputs: list[np.ndarray]
    outputs: list[np.ndarray]


class PyStepIO(IStepIO):
    """Reads a run's inputs from arrays and writes its outputs into arrays, without copying them.

    An input is laid out as `[batches, accumulation, replicas, *shape]`, but only its number of
    elements is checked. A broadcast input has no axis for the replicas.
    """

    def __init__(self, inputs: Mapping[str, Any], outputs: Mapping[str, np.ndarray]) -> None:
        self._inputs = converted("inputs", dict, inputs)
        self._outputs = converted("outputs", dict, outputs)
        for name, array in outputs.items():
            check_output(name, array)
        self._read_to, self._written_to = dict[str, int](), dict[str, int]()
        self._rows: _Rows | None = None

    def _start(self, streams: Streams) -> None:
        super()._start(streams)
        _check_names("input", self._inputs, streams.inputs, streams.accepted)
        _check_names("anchor", self._outputs, streams.anchors, self._outputs)
        self._flat = {}
        for name, dtype, size in streams.input_sizes:
            self._flat[name] = flat = as_input(name, self._inputs[name], dtype).reshape(-1)
            if flat.size != size:
                kind = "broadcast input" if name in streams.broadcast else "input"
                self._refuse_size(f"The {kind} {name!r}", flat.size, size)
        for name, dtype, size in streams.anchor_sizes:
            check_output(name, array := self._outputs[name], dtype)
            if array.size != size:
                kind = streams.flow.art(name).id().name
                self._refuse_size(f"The anchor {name!r}, of kind {kind},", array.size, size)
        if self._asserts:
            self._read_to, self._written_to = {}, {}

    def _step(self, streams: Streams, program: Program[None]) -> None:
        if not self._asserts:
            super()._step(streams, program)
            return
        rows = self._rows
        if rows is None or rows.streams is not streams:
            rows = self._as_rows(streams)
        for output, result in zip(rows.outputs, program(*rows.inputs), strict=False):
            output[...] = result.array

    def _as_rows(self, streams: Streams) -> _Rows:
        """Checks the arrays and reshapes them. Views are kept, since they show later contents."""
        self._start(streams)
        inputs = [self._flat[name].reshape(row.shape) for name, row in streams.inputs.items()]
        outputs = [self._outputs[name].reshape(row.shape) for name, row in streams.anchors.items()]
        rows = _Rows(streams, inputs, outputs)
        are_views = all(_is_viewed(self._inputs[name], x) for name, x, _ in streams.input_sizes)
        self._rows = rows if are_views else None
        return rows

    def _refuse_size(self, what: str, size: int, expected: int) -> None:
        if self._asserts or not size:
            raise popart_runtime_error(
                f"{what} needs {expected} elements for {self._streams.batching}, but got {size}. "
                "A factor counts only with `enableGradientAccumulation`, and replicas with "
                "`enableReplicatedGraphs`."
            )

    def _read(self, count: int) -> list[np.ndarray]:
        stacks = []
        for name, row in self._streams.inputs.items():
            flat, readers = self._flat[name], self._streams.readers(name)
            indices = _advance(self._read_to, name, count // readers * row.size, flat.size)
            rows = flat[indices].reshape(count // readers, *row.shape)
            stacks.append(rows.repeat(readers, 0) if readers > 1 else rows)
        return stacks

    def _write(self, name: str, rows: np.ndarray) -> None:
        flat = self._outputs[name].reshape(-1)
        flat[_advance(self._written_to, name, rows.size, flat.size)] = rows.reshape(-1)


class PyStepIOCallback(IStepIO):
    """Gets inputs and delivers outputs by callbacks, for each tensor, micro-batch and replica.

    A micro-batch's inputs are requested after the earlier micro-batches' outputs are delivered, so
    inputs may depend on outputs. A training pipeline requests a whole batch's inputs at once.

    Args:
        input_callback: Takes an input's id and `prefetch` (always false). Returns one micro-batch.
        input_complete_callback: Takes the id, once that array has been copied.
        output_callback: Takes an output's id, and returns the array to fill.
        output_complete_callback: Takes the id, once that array is filled.
    """

    def __init__(
        self,
        input_callback: Callable[[str, bool], Any],
        input_complete_callback: Callable[[str], Any],
        output_callback: Callable[[str], np.ndarray],
        output_complete_callback: Callable[[str], Any],
    ) -> None:
        self._input, self._input_complete = input_callback, input_complete_callback
        self._output, self._output_complete = output_callback, output_complete_callback

    def _read(self, count: int) -> list[np.ndarray]:
        inputs = self._streams.inputs
        stacks = {name: np.empty((count, *row.shape), row.dtype) for name, row in inputs.items()}
        for index in range(count):
            for name, row in inputs.items():
                if index % self._streams.readers(name):
                    stacks[name][index] = stacks[name][index - 1]
                    continue
                if (given := self._input(name, False)) is None:
                    raise popart_runtime_error(
                        f"The input callback returned None for {name!r}. It may do so only when "
                        "`prefetch` is true."
                    )
                stacks[name][index] = _one_row(name, as_input(name, given, row.dtype), row)
                self._input_complete(name)
        return list(stacks.values())

    def _write(self, name: str, rows: np.ndarray) -> None:
        row = self._streams.anchors[name]
        for values in rows:
            check_output(name, array := self._output(name), row.dtype)
            _one_row(name, array, row)[...] = values
            self._output_complete(name)


class SyntheticIO(IStepIO):
    """Gives every micro-batch the same generated inputs, and discards the outputs."""

    def __init__(self, mode: SyntheticDataMode, inputs: Mapping[str, Type]) -> None:
        rng = np.random.default_rng(0)
        make: dict[SyntheticDataMode, Callable[..., Any]] = {
            SyntheticDataMode.Zeros: np.zeros,
            SyntheticDataMode.RandomNormal: rng.standard_normal,
            SyntheticDataMode.RandomUniform: lambda shape: rng.uniform(-1, 1, shape),
        }
        # Integers are often ids or labels, of which only 0 is sure to be in range.
        self._rows = [
            (np.zeros if row.dtype.kind in "iu" else make[mode])(row.shape).astype(row.dtype)
            for row in inputs.values()
        ]

    def _read(self, count: int) -> list[np.ndarray]:
        return [np.broadcast_to(row, (count, *row.shape)) for row in self._rows]

    def _write(self, name: str, rows: np.ndarray) -> None:
        pass


def as_input(name: str, value: Any, dtype: np.dtype) -> np.ndarray:
    """Returns a value as an array of `dtype`. Converts int64 to int32; other mismatches raise."""
    array = unmasked(f"The array for {name!r}", value)
    if (array.dtype, dtype) == (np.int64, np.int32):
        try:
            return as_array(array, dtype)
        except ValueError as error:
            raise popart_runtime_error(f"The tensor {name!r} is int32. {error}") from error
    _check_dtype(name, array, dtype)
    return array


def check_output(name: str, array: Any, dtype: np.dtype | None = None) -> None:
    if not (isinstance(array, np.ndarray) and array.flags.c_contiguous and array.flags.writeable):
        raise popart_runtime_error(
            f"The array for {name!r} is filled in place, so it must be a writeable, C-contiguous "
            "NumPy array."
        )
    _check_dtype(name, array, dtype or array.dtype)


def _check_dtype(name: str, array: np.ndarray, dtype: np.dtype) -> None:
    if array.dtype != dtype:
        raise popart_runtime_error(
            f"The tensor {name!r} is {dtype} in the model, but its array is {array.dtype}. Convert "
            "it with `astype`."
        )


def _is_viewed(value: Any, dtype: np.dtype) -> bool:
    """Returns whether an input needs no copy, either to convert it or to reshape it."""
    return type(value) is np.ndarray and value.dtype == dtype and value.flags.c_contiguous


def _one_row(name: str, array: np.ndarray, row: Type) -> np.ndarray:
    if array.size != row.size:
        raise popart_runtime_error(
            f"The callback's array for {name!r} must hold one micro-batch of one replica, which is "
            f"{row.size} elements, but has {array.size}."
        )
    return array.reshape(row.shape)


def _check_names(
    kind: str, given: Collection[str], needed: Collection[str], optional: Collection[str]
) -> None:
    for name in given:
        if name not in needed and name not in optional:
            raise popart_exception(
                f"{name!r} is not an {kind} of the model. Its {kind}s are {list(needed)}."
            )
    for name in needed:
        if name not in given:
            raise popart_exception(f"The step IO has no array for the {kind} {name!r}.")


def _advance(positions: dict[str, int], name: str, count: int, size: int) -> slice | np.ndarray:
    start = positions.get(name, 0)
    stop = start + count
    positions[name] = stop % max(size, 1)
    return slice(start, stop) if stop <= size else np.arange(start, stop) % size
