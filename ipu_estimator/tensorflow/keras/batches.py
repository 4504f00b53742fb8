"""The iterator from which a model's executions take their batches."""

import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np
import tensorflow as tf

from ipu_estimator.tensorflow.graphs.datasets import BLOCK_BYTES, BLOCK_ELEMENTS, DatasetSource
from ipu_estimator.tensorflow.graphs.eager_variables import buffer_of
from ipu_estimator.tensorflow.private.keras_training import Slices
from ipu_ops import exact_dtypes
from ipu_ops.extend import BlockSource, ElementSpec, Prefetcher


class Batches:
    """One pass over a dataset, which a background thread reads ahead.

    Attributes:
        layout: Is equal for datasets whose elements have the same structure and dtypes.
    """

    def __init__(self, dataset: tf.data.Dataset, slices: Slices | None) -> None:
        source = DatasetSource(dataset)
        with exact_dtypes():
            self.reader = Prefetcher(_ArraySource(slices, source) if slices else source)
        self._structure, self._end = dataset.element_spec, sys.maxsize
        self.layout = repr(tf.nest.map_structure(lambda spec: spec.dtype, self._structure))

    def __next__(self) -> NoReturn:
        raise TypeError(
            "Only an IPU reads these batches, so the model cannot have its own "
            "`make_train_function`. Override `train_step`, `test_step` or `predict_step` instead."
        )

    @property
    def position(self) -> int:
        return self.reader.position

    @property
    def allowed(self) -> int:
        """The most batches that may still be taken in this epoch."""
        return self._end - self.position

    def allow(self, count: int | None) -> None:
        self._end = sys.maxsize if count is None else self.position + count
        self.reader.limit_read_ahead(count)

    def upcoming(self, count: int) -> list[ElementSpec]:
        """Returns the types of the next `count` batches, or of all that the epoch has left."""
        count, first = min(count, self.allowed), self.reader.spec_at(0)
        if first and self.reader.spec_at(count - 1) and self.reader.arrived(count, first) == count:
            return [first] * count
        specs: Any = map(self.reader.spec_at, range(count))
        return list(itertools.takewhile(bool, specs))

    def take(self, spec: ElementSpec) -> list[Any]:
        """Consumes the next batch, and returns its arrays."""
        _, leaves = self.reader.peek(1, spec)
        self.reader.advance(1)
        return [leaf[0, ...] for leaf in leaves]

    def signature(self, spec: ElementSpec) -> Any:
        """Returns a batch's `TensorSpec`s, in the structure in which the model takes it."""
        pairs = zip(spec.leaves, tf.nest.flatten(self._structure), strict=True)
        specs = [tf.TensorSpec(leaf.shape, declared.dtype) for leaf, declared in pairs]
        return tf.nest.pack_sequence_as(self._structure, specs)


class _ArraySource(BlockSource):
    """Yields the batches of `whole`, but gathers the rows of many at once from their arrays."""

    is_live = False

    def __init__(self, slices: Slices, whole: DatasetSource) -> None:
        self._arrays = [buffer_of(tf.convert_to_tensor(x)) for x in tf.nest.flatten(slices.arrays)]
        padded = slices.indices.padded_batch(BLOCK_ELEMENTS, padding_values=np.int64(-1))
        self._indices, self._whole = DatasetSource(padded), whole

    def blocks(self, consumed: Callable[[], int]) -> Iterator[Any]:
        row_bytes = 1 + sum(array[:1].nbytes for array in self._arrays)
        for (padded,) in self._indices:
            sizes = (padded >= 0).sum(axis=1)
            most = max(1, BLOCK_BYTES // (row_bytes * sizes.max()))
            cuts = {*range(most, len(sizes), most), *np.flatnonzero(np.diff(sizes)) + 1}
            for start, stop in itertools.pairwise([0, *sorted(cuts), len(sizes)]):
                rows = padded[start:stop, : sizes[start]]
                yield tuple(array.take(rows, axis=0) for array in self._arrays)

    def stand_in(self) -> Any:
        return self._whole.stand_in()
