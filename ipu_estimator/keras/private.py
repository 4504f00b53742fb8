"""Every use of Keras' private interface: its iterator over epochs, and its adapters for input."""

from collections.abc import Iterator
from typing import Any

import keras
from keras.src.backend.jax import trainer
from keras.src.trainers.data_adapters import data_adapter, data_adapter_utils
from keras.src.trainers.epoch_iterator import EpochIterator

from ipu_estimator.keras.batches import Batches, Execution
from ipu_estimator.keras.calls import Call, current_call
from ipu_ops import Dataset


def replace_epoch_iterator() -> None:
    """Makes Keras' trainer iterate over `_Epochs` in a call that runs on a device."""

    class JAXEpochIterator(trainer.JAXEpochIterator):
        def __new__(cls, *args: Any, **kwargs: Any) -> Any:
            call = current_call.get()
            return _Epochs(call, *args, **kwargs) if call else super().__new__(cls)

    trainer.JAXEpochIterator = JAXEpochIterator


class _Epochs(EpochIterator):
    """Yields each execution of an epoch, after the numbers of its first and last steps.

    The base class still counts single steps. It therefore decides, as in plain Keras, when an epoch
    ends and when the input starts again.
    """

    def __init__(self, call: Call, x: Any, *, steps_per_execution: int, **options: Any) -> None:
        super().__init__(_DatasetAdapter(x, **options) if isinstance(x, Dataset) else x, **options)
        self._batches = Batches((), call.replicas)
        call.exits.callback(lambda: self._batches.close())

    def __next__(self) -> tuple[int, int, Execution | Iterator[Any]]:
        call = current_call.get()  # For validation, that of `evaluate` rather than of `fit`.
        assert call
        if not call.has_function:  # `predict` only wants a batch from which to build the model.
            return 0, 0, iter(self.data_adapter.get_jax_iterator())
        first, _, _ = next(self._epoch_iterator)
        ends = [self.num_batches - first] if self.num_batches else []
        ends += [self._num_batches - self._steps_seen + 1] if self._num_batches else []
        execution = call.next_execution(self._batches, left=min(ends, default=None))
        for _ in range(execution.steps - 1):
            next(self._epoch_iterator)
        return first, first + execution.steps - 1, execution

    def _get_iterator(self) -> Iterator[Any]:
        self._batches.close()
        self._batches = Batches(self.data_adapter.get_numpy_iterator(), self._batches.replicas)
        return iter(())  # The base class only hands this to `__next__`.


class _DatasetAdapter(data_adapter.DataAdapter):
    """Lets Keras read one of our `Dataset`s as it reads one of `tf.data`."""

    def __init__(self, dataset: Dataset, *, class_weight: Any = None, **options: Any) -> None:
        for name in "y", "sample_weight":
            if options.get(name) is not None:
                raise ValueError(
                    f"When `x` is a Dataset, leave `{name}` out. Make each of its batches "
                    "`(x, y)` or `(x, y, sample_weight)`."
                )
        self._dataset, self._class_weight = dataset, class_weight

    @property
    def num_batches(self) -> int | None:
        length = self._dataset.cardinality()
        return length if length >= 0 else None

    def get_numpy_iterator(self) -> Iterator[Any]:
        for batch in self._dataset.as_numpy_iterator():
            yield batch if self._class_weight is None else self._weighted(batch)

    def get_jax_iterator(self, super_batch: Any = None) -> Iterator[Any]:
        return self.get_numpy_iterator()  # Keras builds the model from its first batch.

    def _weighted(self, batch: Any) -> tuple[Any, ...]:
        x, y, weights = keras.utils.unpack_x_y_sample_weight(batch)
        if y is None or weights is not None or keras.tree.is_nested(y):
            raise ValueError("`class_weight` needs batches `(x, y)` in which `y` is one array.")
        return x, y, data_adapter_utils.class_weight_to_sample_weights(y, self._class_weight)
