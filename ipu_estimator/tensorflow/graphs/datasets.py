"""Reads a `tf.data` dataset in blocks of stacked elements, for the runtime's infeeds."""

import copy
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self, TypeAlias, TypeVar

import numpy as np
import tensorflow as tf

from ipu_estimator.tensorflow.graphs.placement import is_numeric
from ipu_estimator.tensorflow.graphs.reading import PYTHON_CALLS
from ipu_estimator.tensorflow.graphs.walking import nested_ops
from ipu_estimator.tensorflow.private.graphs import eager_mode
from ipu_estimator.tensorflow.private.loops import dataset_stages
from ipu_ops.extend import BlockSource

K = TypeVar("K")
T = TypeVar("T")
Read: TypeAlias = Callable[[], Sequence[np.ndarray]]
"""Returns the arrays of a dataset's next element, or raises `tf.errors.OutOfRangeError`."""

BLOCK_ELEMENTS, BLOCK_BYTES, _BLOCK_SECONDS = 64, 2 << 20, 0.05
_INFALLIBLE_STAGES = {
    f"{name}Dataset"
    for names in (
        ("Range", "Tensor", "TensorSlice", "Batch", "ParallelBatch", "Map", "ParallelMap", "Zip"),
        ("Cache", "Options", "Prefetch", "Repeat", "Shard", "Shuffle", "Skip", "Take"),
    )
    for name in names
}
_INFALLIBLE_OPS = {
    *("Cast", "Const", "ExpandDims", "Identity", "NoOp", "OneHot", "Placeholder", "Reshape"),
    *("Add", "AddV2", "ClipByValue", "Exp", "Log", "Maximum", "Minimum", "Mul", "Neg", "RealDiv"),
    *("Sqrt", "Square", "Sub", "Equal", "Greater", "Less", "Select", "SelectV2", "Mean", "Sum"),
    *("ConcatV2", "Pack", "Pad", "ReverseV2", "Squeeze", "Transpose", "Unpack"),
    *("RandomStandardNormal", "RandomUniform"),
}


class DatasetSource(BlockSource):
    """A dataset as the source of an infeed. An element is the flat tuple of its arrays.

    Elements may differ in shape. `tf.nest.pack_sequence_as(structure, arrays)` packs one.

    Attributes:
        dataset: The dataset that is read. It yields whole blocks if no element can fail or wait,
            since TensorFlow drops the elements of a batch that come before an error.
    """

    _read: Read | None = None

    def __init__(self, dataset: tf.data.Dataset) -> None:
        self.structure, self.specs = dataset.element_spec, tf.nest.flatten(dataset.element_spec)
        if not all(isinstance(x, tf.TensorSpec) and is_numeric(x) for x in self.specs):
            raise TypeError(
                "Only dense tensors of numbers and booleans can be fed to a device, but an element "
                f"is {self.structure}. Encode or remove the others with `Dataset.map`."
            )
        stages = list(dataset_stages(dataset))
        ops = [op for _, graphs in stages for graph in graphs for op in graph.get_operations()]
        kinds = {inner.type for op in ops for inner in (op, *nested_ops(op))}
        self.is_live = not kinds.isdisjoint(PYTHON_CALLS)
        is_safe = kinds <= _INFALLIBLE_OPS and all(x in _INFALLIBLE_STAGES for x, _ in stages)
        length = _block_length(self.specs) if is_safe else 1
        self._is_stacked = length > 1
        self.dataset = dataset.batch(length) if self._is_stacked else dataset

    def read_by(self, read: Read) -> Self:
        """Returns the source for a dataset of a graph, whose iterator `read` advances."""
        source = copy.copy(self)
        source._read = read
        return source

    def _start_eagerly(self) -> Read:
        with eager_mode():
            iterator = iter(with_own_threads(self.dataset) if self.is_live else self.dataset)

        def read() -> list[np.ndarray]:
            with eager_mode():
                return list(map(np.asarray, tf.nest.flatten(iterator.get_next())))

        return read

    def blocks(self, consumed: Callable[[], int]) -> Iterator[Any]:
        elements = _until_end(self._read or self._start_eagerly())
        if self._is_stacked:
            yield from map(tuple, elements)
            return
        shaped = (([np.shape(array) for array in arrays], arrays) for arrays in elements)
        for _, run in grouped(shaped, _bytes, is_live=self.is_live):
            columns = zip(*run, strict=True)
            yield tuple(np.array(x) if len(x) > 1 else np.asarray(x[0])[None] for x in columns)

    def stand_in(self) -> Any:
        shapes = [x.shape.as_list() if x.shape else () for x in self.specs]
        return tuple(
            np.zeros([1 if size is None else size for size in shape], spec.dtype.as_numpy_dtype)
            for shape, spec in zip(shapes, self.specs, strict=True)
        )


def grouped(
    source: Iterator[tuple[K, T]], size_of: Callable[[T], int], *, is_live: bool
) -> Iterator[tuple[K, list[T]]]:
    """Yields runs of items with one key. They start short, so that the first step is soon.

    Args:
        size_of: Returns the positive number of bytes in an item.
        is_live: If true, no item waits for the next.
    """
    run: list[T] = []
    current: Any = None
    longest, most, deadline = 1, 1, 0.0
    try:
        for key, item in source:
            if run and key != current:
                yield current, run
                run = []
            if not run:
                current, deadline = key, time.monotonic() + _BLOCK_SECONDS
                most = min(longest, BLOCK_BYTES // size_of(item))
                longest = 1 if is_live else min(2 * longest, BLOCK_ELEMENTS)
            run.append(item)
            if len(run) >= most or time.monotonic() > deadline:
                yield current, run
                run = []
    except Exception:  # The items before an error are used.
        yield from [(current, run)] if run else ()
        raise
    yield from [(current, run)] if run else ()


def with_own_threads(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Runs a dataset's functions in parallel, on threads that no session's run needs."""
    options = tf.data.Options()
    options.threading.private_threadpool_size = 0  # As many as there are cores.
    return dataset.with_options(options)


def _until_end(read: Read) -> Iterator[Sequence[np.ndarray]]:
    while True:
        try:
            arrays = read()
        except tf.errors.OutOfRangeError:
            return
        yield arrays


def _block_length(specs: Sequence[tf.TensorSpec]) -> int:
    if not all(spec.shape.is_fully_defined() for spec in specs):
        return 1
    size = 1 + sum(spec.shape.num_elements() * spec.dtype.size for spec in specs)
    return min(BLOCK_ELEMENTS, BLOCK_BYTES // size)


def _bytes(arrays: Sequence[np.ndarray]) -> int:
    return 1 + sum(array.nbytes for array in arrays)
