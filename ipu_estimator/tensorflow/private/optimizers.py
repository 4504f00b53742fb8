"""The protected interface that TensorFlow and Keras offer to the subclasses of their optimizers."""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf


class OptimizerWithSlots(tf.keras.optimizers.Optimizer):
    """An optimizer that keeps some variables, its slots, for each weight. They start at zero.

    Args:
        slots: The dtype of each slot by name, or `None` for the dtype of the weight.
    """

    def __init__(
        self, learning_rate: Any, slots: Mapping[str, Any], name: str, **keywords: Any
    ) -> None:
        learning_rate = keywords.pop("lr", learning_rate)
        super().__init__(name=name, **keywords)
        self._learning_rate = self._build_learning_rate(learning_rate)
        self._slot_dtypes = tuple(slots.items())
        self._slot_variables: list[Any] = []

    def build(self, var_list: Sequence[tf.Variable]) -> None:
        super().build(var_list)
        if not self._slot_variables:
            self._slot_variables = [self._new_slots(weight) for weight in var_list]
        self._built = True

    def slots_of(self, weight: tf.Variable) -> list[tf.Variable]:
        return self._slot_variables[self._index_dict[self._var_key(weight)]]

    def get_config(self) -> dict[str, Any]:
        rate = self._serialize_hyperparameter(self._learning_rate)
        return super().get_config() | {"learning_rate": rate}

    def _new_slots(self, weight: tf.Variable) -> list[tf.Variable]:
        return [
            self.add_variable(
                weight.shape, dtype or weight.dtype, name=f"{name}/{weight._shared_name}"
            )
            for name, dtype in self._slot_dtypes
        ]


class LazyAdamOptimizer(tf.compat.v1.train.AdamOptimizer):
    """Adam that leaves the rows outside a sparse gradient, and their moments, as they are."""

    def _resource_apply_sparse(self, grad: tf.Tensor, var: Any, indices: tf.Tensor) -> Any:
        settings = self._lr_t, self._beta1_t, self._beta2_t, self._epsilon_t
        rate, beta1, beta2, epsilon, power1, power2 = (
            tf.cast(x, grad.dtype) for x in (*settings, *self._get_beta_accumulators())
        )
        means, squares = self.get_slot(var, "m"), self.get_slot(var, "v")
        mean = beta1 * tf.gather(means, indices) + (1 - beta1) * grad
        square = beta2 * tf.gather(squares, indices) + (1 - beta2) * tf.square(grad)
        step = rate * tf.sqrt(1 - power2) / (1 - power1) * mean / (tf.sqrt(square) + epsilon)
        update, subtract = tf.raw_ops.ResourceScatterUpdate, tf.raw_ops.ResourceScatterSub
        changes = (update, means, mean), (update, squares, square), (subtract, var, step)
        return tf.group([op(resource=x.handle, indices=indices, updates=y) for op, x, y in changes])


def make_sparse_rules_optional() -> None:
    """Lets an optimizer that has only a dense rule take `IndexedSlices`, by making them dense.

    Graphcore's wrappers made every gradient dense, so an optimizer inside them needed no other.
    """

    def apply_densely(optimizer: Any, grad: tf.Tensor, var: Any, indices: tf.Tensor) -> Any:
        whole = tf.math.unsorted_segment_sum(grad, indices, tf.shape(var)[0])
        return optimizer._resource_apply_dense(whole, var)

    for base in (tf.compat.v1.train.Optimizer, tf.keras.optimizers.legacy.Optimizer):
        base._resource_apply_sparse = apply_densely
