"""Keras optimizers that wrap another one, to combine or change the gradients that it gets."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, Self

import tensorflow as tf

from ipu_estimator.tensorflow.ipu.collectives import mean_of_gradients
from ipu_estimator.tensorflow.ipu.optimizers import Applier
from ipu_estimator.tensorflow.ipu.updates import GradsAndVars
from ipu_estimator.tensorflow.keras.options import Accumulation
from ipu_estimator.tensorflow.keras.updates import Apply, accumulate, averaging
from ipu_estimator.tensorflow.private.optimizer_wrappers import OptimizerWrapper

_loadable = tf.keras.utils.register_keras_serializable("IPU")


@_loadable
class IpuOptimizer(OptimizerWrapper):
    """The base class of the wrappers. It leaves all the work to `opt`."""

    def __init__(self, opt: Any, name: str | None = None) -> None:
        if not isinstance(
            opt, tf.keras.optimizers.Optimizer | tf.keras.optimizers.legacy.Optimizer
        ):
            raise TypeError(f"{type(self).__name__} wraps a Keras optimizer, got {opt!r:.80}.")
        super().__init__(opt)

    def apply_gradients(self, grads_and_vars: Iterable[Any], *args: Any, **options: Any) -> Any:
        def apply(pairs: GradsAndVars) -> Any:
            return self._opt.apply_gradients(pairs, *args, **options)

        return self._process_gradients(list(grads_and_vars), apply)

    def get_config(self) -> dict[str, Any]:
        return {"opt": tf.keras.optimizers.serialize(self._opt)}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        load = functools.partial(tf.keras.optimizers.deserialize, custom_objects=custom_objects)
        return cls(**config | {"opt": load(config["opt"])})

    def _process_gradients(self, pairs: GradsAndVars, apply: Apply) -> Any:
        return apply(pairs)


@_loadable
class CrossReplicaOptimizer(IpuOptimizer):
    """Averages gradients over the replicas, where a Keras optimizer would sum them."""

    def aggregate_gradients(self, grads_and_vars: Iterable[Any]) -> GradsAndVars:
        gradients, variables = zip(*grads_and_vars, strict=True)
        return list(zip(mean_of_gradients(gradients), variables, strict=True))

    def _process_gradients(self, pairs: GradsAndVars, apply: Apply) -> Any:
        return averaging(apply)(pairs)


@_loadable
class GradientAccumulationOptimizer(IpuOptimizer):
    """Sums the gradients of `num_mini_batches` steps of a device loop, then updates the weights."""

    def __init__(self, opt: Any, num_mini_batches: int, name: str | None = None) -> None:
        super().__init__(opt, name)
        self._accumulation = Accumulation(num_mini_batches)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"num_mini_batches": self._accumulation.count}

    def _process_gradients(self, pairs: GradsAndVars, apply: Apply) -> Any:
        return accumulate(pairs, Applier(apply), self._accumulation)


class MapGradientOptimizer(IpuOptimizer):
    """Replaces each gradient that it gets with `gradient_mapping_function(gradient, variable)`.

    That happens on each replica, before the replicas' gradients are combined.
    """

    def __init__(
        self,
        opt: Any,
        gradient_mapping_function: Callable[[Any, Any], Any],
        name: str | None = None,
    ) -> None:
        if not callable(gradient_mapping_function):
            raise TypeError(
                "`gradient_mapping_function` must be a function of (gradient, variable), got "
                f"{gradient_mapping_function!r:.80}."
            )
        super().__init__(opt, name)
        self._map = gradient_mapping_function

    def get_config(self) -> dict[str, Any]:
        raise NotImplementedError(
            "A MapGradientOptimizer holds a function, so it cannot be saved in a model. Use "
            "`save_weights`, or `save` with `include_optimizer=False`."
        )

    def _process_gradients(self, pairs: GradsAndVars, apply: Apply) -> Any:
        return apply([(g if g is None else self._map(g, var), var) for g, var in pairs])
