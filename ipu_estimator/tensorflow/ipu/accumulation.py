"""`tf.train` optimizers that make one weight update from the gradients of several steps."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from ipu_estimator.tensorflow.graphs.markers import has_runtime
from ipu_estimator.tensorflow.ipu import slices
from ipu_estimator.tensorflow.ipu.optimizers import (
    CrossReplicaOptimizer,
    IpuOptimizer,
    reduces_first,
)
from ipu_estimator.tensorflow.ipu.updates import GradsAndVars, GraphUpdate
from ipu_ops import optimizers
from ipu_ops.optimizers import GradientAccumulationReductionMethod


class AccumulatingOptimizer(IpuOptimizer):
    """The base class of the optimizers that leave accumulation to one of `ipu_ops.optimizers`.

    Args:
        wrap: Takes the runtime's form of `opt`, and returns the runtime's accumulating optimizer.
    """

    _dtype: Any = None

    def __init__(self, opt: Any, wrap: Callable[..., optimizers.Optimizer], name: str) -> None:
        wrap(optimizers.Optimizer())  # Checks the arguments.
        super().__init__(self._inner(opt), name)
        self._wrap = wrap

    @staticmethod
    def _inner(opt: Any) -> Any:
        return opt

    def _process_gradients(self, pairs: GradsAndVars, apply: Callable[[GradsAndVars], Any]) -> Any:
        if tf.executing_eagerly():
            raise tf.errors.FailedPreconditionError(
                None,
                None,
                f"{type(self).__name__} accumulates over the steps of a device loop, but was "
                "applied eagerly. Use it in the `model_fn` of an IPUEstimator.",
            )
        if not has_runtime():  # An exported model never trains.
            return apply(pairs)
        is_reducing = reduces_first(self._opt)
        update = GraphUpdate(apply, merged_gradients(pairs), self._dtype, reduces_first=is_reducing)
        options = {} if self._dtype is None else {"dtype": update.gradient_dtype}
        return update.marker(self._wrap(update, **options).apply_gradients, self.get_name())


class GradientAccumulationOptimizerV2(AccumulatingOptimizer):
    """Accumulates gradients for `num_mini_batches` steps, then updates the weights once.

    It does not combine the gradients of different replicas.

    Args:
        offload_weight_update_variables: Has no effect.
        replicated_optimizer_state_sharding: Divides the program's optimizer state among the
            replicas' JAX devices.
        dtype: The dtype in which gradients are accumulated and passed on, or a function from a
            variable to that dtype. By default they are accumulated in at least float32, and passed
            on in the variable's dtype.
        reduction_method: A `GradientAccumulationReductionMethod`. The default is the sum.
    """

    def __init__(
        self,
        opt: Any,
        num_mini_batches: int,
        offload_weight_update_variables: bool | None = None,
        replicated_optimizer_state_sharding: bool = False,
        dtype: Any = None,
        reduction_method: Any = GradientAccumulationReductionMethod.SUM,
        name: str = "GradientAccumulationOptimizerV2",
    ) -> None:
        wrap = functools.partial(
            optimizers.GradientAccumulationOptimizerV2,
            num_mini_batches=num_mini_batches,
            offload_weight_update_variables=offload_weight_update_variables,
            replicated_optimizer_state_sharding=replicated_optimizer_state_sharding,
            reduction_method=reduction_method,
        )
        super().__init__(opt, wrap, name)
        self._dtype = dtype


class CrossReplicaGradientAccumulationOptimizerV2(GradientAccumulationOptimizerV2):
    """Accumulates gradients on each replica, then updates with their mean over replicas."""

    _inner = staticmethod(CrossReplicaOptimizer)


class GradientAccumulationOptimizer(AccumulatingOptimizer):
    """Like `GradientAccumulationOptimizerV2`, but always sums the gradients.

    Args:
        verify_usage: If false, a loop's length need not be a multiple of `num_mini_batches`, and
            accumulation continues in the next loop or call.
    """

    def __init__(
        self,
        opt: Any,
        num_mini_batches: int,
        verify_usage: bool = True,
        name: str = "GradientAccumulationOptimizer",
    ) -> None:
        wrap = functools.partial(
            optimizers.GradientAccumulationOptimizer,
            num_mini_batches=num_mini_batches,
            verify_usage=verify_usage,
        )
        super().__init__(opt, wrap, name)


class CrossReplicaGradientAccumulationOptimizer(GradientAccumulationOptimizer):
    """Sums mini-batch gradients on each replica, then updates with their mean over replicas."""

    _inner = staticmethod(CrossReplicaOptimizer)


def merged_gradients(pairs: GradsAndVars) -> GradsAndVars:
    """Returns one pair for each variable, with the sum of its gradients or with `None`."""
    gradients: dict[Any, list[Any]] = {var.ref(): [] for _, var in pairs}
    for grad, var in pairs:
        gradients[var.ref()] += [] if grad is None else [slices.shaped(grad, var)]
    if not any(gradients.values()):
        raise ValueError(f"No gradients provided for any variable: {[v.name for _, v in pairs]}.")
    return [(slices.added(each) if each else None, key.deref()) for key, each in gradients.items()]
