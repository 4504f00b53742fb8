"""Optimizers, and wrappers for replicas, accumulation and loss scaling.

A bare optax transformation is accepted wherever an optimizer is passed.
"""

from typing import TYPE_CHECKING, NoReturn

from ipu_ops.training.accumulation import (
    CrossReplicaGradientAccumulationOptimizer,
    CrossReplicaGradientAccumulationOptimizerV2,
    GradientAccumulationOptimizer,
    GradientAccumulationOptimizerV2,
)
from ipu_ops.training.averaging import MovingAverageOptimizer
from ipu_ops.training.buffers import GradientAccumulationReductionMethod
from ipu_ops.training.from_optax import OptaxOptimizer
from ipu_ops.training.loss_scaling import LossScaleOptimizer
from ipu_ops.training.optimizer import Optimizer, clip_by_global_norm
from ipu_ops.training.rules import (
    SGD,
    AdadeltaOptimizer,
    AdagradOptimizer,
    AdamOptimizer,
    FtrlOptimizer,
    GradientDescentOptimizer,
    LazyAdamOptimizer,
    MomentumOptimizer,
    RMSPropOptimizer,
)
from ipu_ops.training.wrappers import (
    CrossReplicaOptimizer,
    MapGradientOptimizer,
    ShardedOptimizer,
)

__all__ = [
    "SGD",
    "AdadeltaOptimizer",
    "AdagradOptimizer",
    "AdamOptimizer",
    "CrossReplicaGradientAccumulationOptimizer",
    "CrossReplicaGradientAccumulationOptimizerV2",
    "CrossReplicaOptimizer",
    "FtrlOptimizer",
    "GradientAccumulationOptimizer",
    "GradientAccumulationOptimizerV2",
    "GradientAccumulationReductionMethod",
    "GradientDescentOptimizer",
    "LazyAdamOptimizer",
    "LossScaleOptimizer",
    "MapGradientOptimizer",
    "MomentumOptimizer",
    "MovingAverageOptimizer",
    "OptaxOptimizer",
    "Optimizer",
    "RMSPropOptimizer",
    "ShardedOptimizer",
    "clip_by_global_norm",
]

if not TYPE_CHECKING:  # A type checker that saw this would accept any name.

    def __getattr__(name: str) -> NoReturn:
        raise AttributeError(
            f"module {__name__!r} has no attribute {name!r}. It has SGD, and `tf.train`'s "
            "GradientDescentOptimizer, MomentumOptimizer, AdamOptimizer, RMSPropOptimizer, "
            "AdagradOptimizer, AdadeltaOptimizer and FtrlOptimizer. Take others from optax, as "
            "in `OptaxOptimizer(optax.adamw(1e-3))`."
        )
