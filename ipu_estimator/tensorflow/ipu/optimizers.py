"""`tf.train` optimizers that wrap another one, to combine or change the gradients that it gets."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import tensorflow as tf

from ipu_estimator.tensorflow.ipu.collectives import mean_of_gradients, reduced_gradients
from ipu_estimator.tensorflow.ipu.slices import shaped
from ipu_estimator.tensorflow.ipu.updates import GradsAndVars

_Optimizer: Any = tf.compat.v1.train.Optimizer


class Applier(NamedTuple):
    """A function, as the optimizer that the wrappers take.

    Attributes:
        reduces_first: Whether it sums or averages the replicas' gradients before any other use.
    """

    apply_gradients: Callable[[GradsAndVars], Any]
    reduces_first: bool = False
    compute_gradients: None = None


class IpuOptimizer(_Optimizer):
    """The base class of the wrappers. It leaves all the work to `opt`."""

    def __init__(self, opt: Any, name: str | None = None) -> None:
        computes = hasattr(opt, "compute_gradients") or hasattr(opt, "get_gradients")  # Or Keras.
        if not (computes and hasattr(opt, "apply_gradients")):
            raise TypeError(
                f"{type(self).__name__} wraps a `tf.compat.v1.train.Optimizer`, got {opt!r:.80}."
            )
        if _only_preprocesses(type(self)):
            raise NotImplementedError(
                f"{type(self).__name__} defines `preprocess_gradients`, which is never called. "
                "Change the gradients in `compute_gradients` or `apply_gradients`."
            )
        super().__init__(False, name or type(self).__name__)
        self._opt = opt

    def compute_gradients(self, loss: Any, var_list: Any = None, **kwargs: Any) -> GradsAndVars:
        return self._opt.compute_gradients(loss, **_given(var_list=var_list, **kwargs))

    def apply_gradients(
        self, grads_and_vars: Iterable[Any], global_step: Any = None, name: str | None = None
    ) -> Any:
        options = _given(global_step=global_step, name=name)
        return self._process_gradients(list(grads_and_vars), functools.partial(self._pass, options))

    def get_slot(self, *args: Any, **kwargs: Any) -> Any:
        return self._opt.get_slot(*args, **kwargs)

    def get_slot_names(self, *args: Any, **kwargs: Any) -> Any:
        return self._opt.get_slot_names(*args, **kwargs)

    def variables(self) -> Any:
        return self._opt.variables()

    def _process_gradients(self, pairs: GradsAndVars, apply: Callable[[GradsAndVars], Any]) -> Any:
        """Returns the op of the update. `apply` passes gradients to the wrapped optimizer."""
        return apply(pairs)

    def _pass(self, options: dict[str, Any], pairs: GradsAndVars) -> Any:
        return apply_with(self._opt, pairs, **options)


class CrossReplicaOptimizer(IpuOptimizer):
    """Averages gradients over replicas before the update, so all keep the same weights."""

    def __init__(self, opt: Any, name: str = "CrossReplicaOptimizer") -> None:
        super().__init__(opt, name)

    def _process_gradients(self, pairs: GradsAndVars, apply: Callable[[GradsAndVars], Any]) -> Any:
        means = mean_of_gradients([shaped(grad, var) for grad, var in pairs], self.get_name())
        with reduced_gradients():
            return apply([(mean, var) for mean, (_, var) in zip(means, pairs, strict=True)])


class ShardedOptimizer(IpuOptimizer):
    """Acts exactly as `optimizer` does, since gradients always run on their forward pass's IPU."""

    def __init__(self, optimizer: Any) -> None:
        super().__init__(optimizer, "ShardedOptimizer")


class MapGradientOptimizer(IpuOptimizer):
    """Replaces each gradient with `gradient_mapping_function(gradient, variable)`.

    The function is called in `compute_gradients`, so it receives the gradient of one mini-batch on
    one replica, before any accumulation or averaging, however the wrappers are nested.
    """

    def __init__(
        self,
        wrapped_optimizer: Any,
        gradient_mapping_function: Callable[[Any, Any], Any],
        name: str = "MapGradientOptimizer",
    ) -> None:
        if not callable(gradient_mapping_function):
            raise TypeError(
                "`gradient_mapping_function` must be a function of (gradient, variable), got "
                f"{gradient_mapping_function!r:.80}."
            )
        super().__init__(wrapped_optimizer, name)
        self._map = gradient_mapping_function

    def compute_gradients(self, loss: Any, var_list: Any = None, **kwargs: Any) -> GradsAndVars:
        pairs = super().compute_gradients(loss, var_list, **kwargs)
        return [(grad if grad is None else self._map(grad, var), var) for grad, var in pairs]


def has_optimizer(optimizer: Any, kind: type) -> bool:
    """Returns whether `optimizer`, or any optimizer that it wraps, is an instance of `kind`."""
    while isinstance(optimizer, IpuOptimizer) and not isinstance(optimizer, kind):
        optimizer = optimizer._opt
    return isinstance(optimizer, kind)


def reduces_first(optimizer: Any) -> bool:
    """Returns whether `optimizer` combines the replicas' gradients before any other use."""
    if isinstance(optimizer, Applier):
        return optimizer.reduces_first
    return type(optimizer) is CrossReplicaOptimizer


def apply_with(optimizer: Any, pairs: GradsAndVars, /, *args: Any, **options: Any) -> Any:
    """Calls `apply_gradients`, first narrowing the gradients if the optimizer is TensorFlow's."""
    if type(optimizer).__module__.startswith(("tensorflow.", "tf_keras.")):
        pairs = [(g if g is None else tf.cast(g, var.dtype.base_dtype), var) for g, var in pairs]
    return optimizer.apply_gradients(pairs, *args, **options)


def _only_preprocesses(kind: type) -> bool:
    names = ("compute_gradients", "apply_gradients")
    is_plain = all(getattr(kind, name).__module__.startswith("ipu_estimator.") for name in names)
    return is_plain and hasattr(kind, "preprocess_gradients")


def _given(**options: Any) -> dict[str, Any]:
    """Leaves out the options that have their defaults, as a user's override may lack them."""
    defaults = {"gate_gradients": _Optimizer.GATE_OP, "colocate_gradients_with_ops": False}
    return {name: value for name, value in options.items() if value is not defaults.get(name)}
