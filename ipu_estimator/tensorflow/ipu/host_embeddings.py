"""Host embeddings: tables that train by themselves, whatever optimizer the model has.

A table is a variable that is not trainable, so no optimizer makes slots for it. The gradient of a
lookup updates the table's rows as a side effect. For that gradient to be computed, the lookup also
takes a trainable scalar, the trigger, whose own gradient is zero and waits for the update.
"""

import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any, Self

import tensorflow as tf

from ipu_estimator.tensorflow.ipu.collectives import sum_of_gradients
from ipu_estimator.tensorflow.ipu.pipelining import shared_by_stages
from ipu_estimator.tensorflow.ipu.slices import dense
from ipu_estimator.tensorflow.ipu.updates import GradsAndVars, GraphUpdate
from ipu_ops import arguments
from ipu_ops.extend import StepContext
from ipu_ops.optimizers import GradientAccumulationOptimizerV2, GradientAccumulationReductionMethod

v1 = tf.compat.v1

_PARTITION_STRATEGIES = ("TOKEN", "ENCODING")


class HostEmbeddingOptimizerSpec:
    """Trains a host embedding by gradient descent, on the sum of all replicas' gradients."""

    def __init__(self, learning_rate: Any, optimizer_name: str | None = None) -> None:
        if optimizer_name not in (None, "SGD"):
            raise ValueError(
                f"`optimizer_name` must be 'SGD', got {optimizer_name!r}. To accumulate gradients, "
                "use HostEmbeddingSGDGAOptimizerSpec. For another rule, train an ordinary variable."
            )
        if not (isinstance(learning_rate, numbers.Real) or tf.is_tensor(learning_rate)):
            raise arguments.wrong_type("learning_rate", "a number or a tensor", learning_rate)
        self._learning_rate = learning_rate

    def get_learning_rate(self) -> Any:
        return self._learning_rate

    def apply_gradients(self, grads_and_vars: GradsAndVars) -> Any:
        """Returns the op that updates one table, given a pair of `IndexedSlices` and the table."""
        ((slices, table),) = grads_and_vars
        change = slices.values * tf.cast(self.get_learning_rate(), slices.dtype)
        return tf.raw_ops.ResourceScatterSub(
            resource=table.handle, indices=slices.indices, updates=change
        )


class HostEmbeddingSGDGAOptimizerSpec(HostEmbeddingOptimizerSpec):
    """Updates the table once for `accumulation_factor` steps, with the sum of their gradients."""

    def __init__(self, learning_rate: Any, accumulation_factor: int) -> None:
        super().__init__(learning_rate)
        self._accumulation_factor = arguments.count("accumulation_factor", accumulation_factor)

    def get_accumulation_factor(self) -> int:
        return self._accumulation_factor

    def apply_gradients(self, grads_and_vars: GradsAndVars) -> Any:
        steps = self.get_accumulation_factor()
        update = GraphUpdate(super().apply_gradients, grads_and_vars)
        accumulator = GradientAccumulationOptimizerV2(update, steps)

        def accumulate(pairs: GradsAndVars, *, captured: Sequence[Any]) -> None:
            batch = _current_micro_batch()
            if batch and isinstance(batch.options.window, int) and batch.options.window == steps:
                # No stage then assigns the table, so none waits for another or has to copy it.
                apply = functools.partial(update.apply_gradients, captured=captured)
                batch.accumulate(pairs, apply, None, method=GradientAccumulationReductionMethod.SUM)
                return
            if batch:
                batch.stage_windows.add(steps)
            accumulator.apply_gradients(pairs, captured=captured)

        return update.marker(accumulate, "accumulate")


def _current_micro_batch() -> Any:
    try:
        return StepContext.current().micro_batch
    except LookupError:  # A plain loop has no `StepContext`.
        return None


class HostEmbedding(tf.Module):
    """A table whose rows device code looks up. `create_host_embedding` makes one.

    Args:
        embedding_tensor: The table. It must be a variable if it is trained.
        partition_strategy: `"TOKEN"` or `"ENCODING"`. Both give the same results.
        optimizer_spec: How the table is trained. With `None` it stays as it is.
    """

    def __init__(
        self,
        name: str,
        embedding_tensor: Any,
        partition_strategy: str = "TOKEN",
        optimizer_spec: HostEmbeddingOptimizerSpec | None = None,
    ) -> None:
        _check_options(partition_strategy, optimizer_spec)
        _check_table(name, embedding_tensor, is_trained=optimizer_spec is not None)
        super().__init__()
        self._label, self._table, self._spec = name, embedding_tensor, optimizer_spec
        if optimizer_spec and v1.executing_eagerly_outside_functions():
            self._eager_trigger = tf.Variable(0.0, name=f"{name}/trigger")

    def get_embedding_tensor(self) -> Any:
        """Returns the table, which a session can fetch, assign and save."""
        return self._table

    def register(self, session: Any = None) -> "HostEmbeddingScope":
        """Returns the context in which Graphcore's programs run. Lookups work outside it too."""
        return HostEmbeddingScope(self, session)

    def lookup(self, indices: Any, clip_indices: bool = True) -> tf.Tensor:
        """Returns the table's row for each of `indices`, which may have any shape.

        Args:
            clip_indices: Whether an index outside the table means the nearest row. Otherwise it
                raises `InvalidArgumentError`.
        """
        with tf.name_scope("host_embedding_lookup"), shared_by_stages():
            ids = tf.convert_to_tensor(indices)
            if not ids.dtype.is_integer:
                raise TypeError(f"`indices` must be integers, got {ids.dtype.name}. Cast them.")
            ids = ids if ids.dtype == tf.int32 else tf.cast(ids, tf.int64)
            if clip_indices:
                ids = tf.clip_by_value(ids, 0, self._table.shape.as_list()[0] - 1)
            rows = tf.stop_gradient(tf.gather(self._table, ids))
            return self._training(rows, ids) if self._spec else rows

    def _training(self, rows: tf.Tensor, ids: tf.Tensor) -> tf.Tensor:
        """Returns `rows`, through an op whose gradient updates the table."""

        @tf.custom_gradient
        def identity(rows: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
            return tf.identity(rows), functools.partial(self._update, ids)

        return identity(rows, tf.cast(self._trigger(), tf.float32))

    def _update(self, ids: tf.Tensor, gradient: Any) -> tuple[None, tf.Tensor]:
        assert self._spec is not None
        shape = self._table.shape.as_list()
        values = tf.reshape(dense(gradient), [-1, *shape[1:]])
        slices = tf.IndexedSlices(values, tf.reshape(ids, [-1]), tf.constant(shape))
        (total,) = sum_of_gradients([slices])
        with tf.control_dependencies([self._spec.apply_gradients([(total, self._table)])]):
            return None, tf.identity(0.0)

    def _trigger(self) -> tf.Variable:
        """In a graph it is made in the lookup's scope, so it is among that scope's variables."""
        if v1.executing_eagerly_outside_functions():
            return self._eager_trigger
        with v1.variable_scope(self._label, reuse=v1.AUTO_REUSE):
            return v1.get_variable("trigger", [], tf.float32, v1.zeros_initializer())


class HostEmbeddingScope:
    """What `HostEmbedding.register` returns. The table is current both inside it and after it."""

    def __init__(self, host_embedding: HostEmbedding, session: Any = None) -> None:
        self._embedding = host_embedding

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        """Does nothing, since the host gets the table whenever it next uses it."""

    def lookup(self, indices: Any, clip_indices: bool = True) -> tf.Tensor:
        """Does what `HostEmbedding.lookup` does."""
        return self._embedding.lookup(indices, clip_indices)


def create_host_embedding(
    name: str,
    shape: Any,
    dtype: Any,
    partition_strategy: str = "TOKEN",
    optimizer_spec: HostEmbeddingOptimizerSpec | None = None,
    initializer: Any = None,
) -> HostEmbedding:
    """Makes a variable called `name`, and returns it as a `HostEmbedding`.

    Args:
        shape: The number of rows, and then the shape of a row.
        initializer: An initializer or the first values. The default is that of `get_variable`.
    """
    _check_options(partition_strategy, optimizer_spec)
    has_values = not (initializer is None or callable(initializer))
    if has_values:
        initializer = tf.convert_to_tensor(initializer, dtype)
        initializer.shape.assert_is_compatible_with(shape)
    table = v1.get_variable(
        name, None if has_values else shape, dtype, initializer, trainable=False, use_resource=True
    )
    return HostEmbedding(name, table, partition_strategy, optimizer_spec)


def _check_options(partition_strategy: str, optimizer_spec: Any) -> None:
    if partition_strategy not in _PARTITION_STRATEGIES:
        raise ValueError(
            f"`partition_strategy` must be 'TOKEN' or 'ENCODING', got {partition_strategy!r}."
        )
    if not isinstance(optimizer_spec, HostEmbeddingOptimizerSpec | None):
        raise TypeError(
            f"`optimizer_spec` must be a HostEmbeddingOptimizerSpec, got {optimizer_spec!r:.80}."
        )


def _check_table(name: str, table: Any, *, is_trained: bool) -> None:
    if not (tf.is_tensor(table) and table.shape.is_fully_defined() and table.shape.rank):
        raise ValueError(
            f"The host embedding {name!r} needs a table with rows and a fixed shape, got "
            f"{table!r:.80}."
        )
    if is_trained and not (hasattr(table, "handle") and table.dtype.is_floating):
        raise TypeError(
            f"The host embedding {name!r} has an `optimizer_spec`, so its table must be a resource "
            f"variable of floats, got {table!r:.80}. Make it with `create_host_embedding`."
        )
