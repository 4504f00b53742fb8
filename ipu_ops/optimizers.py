"""Optimizers, and wrappers for replicas, accumulation and loss scaling.

A bare optax transformation is accepted wherever an optimizer is passed.
"""

from typing import TYPE_CHECKING, NoReturn

from ipu_ops.training.accumulation import (
    CrossReplicaGradientAccumulationOptimizer,
    CrossReplicaGradientAccumulationOptimizerV2,
    GradientAccumulationOptimizer,
    GradientAccumulationOptimizerV2,
    GradientAccumulationReductionMethod,
)
from ipu_ops.training.from_optax import OptaxOptimizer
from ipu_ops.training.loss_scaling import LossScaleOptimizer
from ipu_ops.training.optimizer import Optimizer, clip_by_global_norm
from ipu_ops.training.rules import (
    SGD,
    AdamOptimizer,
    GradientDescentOptimizer,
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
    "AdamOptimizer",
    "CrossReplicaGradientAccumulationOptimizer",
    "CrossReplicaGradientAccumulationOptimizerV2",
    "CrossReplicaOptimizer",
    "GradientAccumulationOptimizer",
    "GradientAccumulationOptimizerV2",
    "GradientAccumulationReductionMethod",
    "GradientDescentOptimizer",
    "LossScaleOptimizer",
    "MapGradientOptimizer",
    "MomentumOptimizer",
    "OptaxOptimizer",
    "Optimizer",
    "RMSPropOptimizer",
    "ShardedOptimizer",
    "clip_by_global_norm",
]

if not TYPE_CHECKING:  # A type checker that saw this would accept any name.

    def __getattr__(name: str) -> NoReturn:
        raise AttributeError(
            f"module {__name__!r} has no attribute {name!r}. It has SGD, and under their "
            "`tf.train` names GradientDescentOptimizer, MomentumOptimizer, AdamOptimizer and "
            "RMSPropOptimizer. Take others from optax, as in `OptaxOptimizer(optax.adamw(1e-3))`."
        )
