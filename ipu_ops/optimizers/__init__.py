"""Optimizers, and wrappers for replicas and accumulation.

A bare optax transformation is accepted wherever an optimizer is passed.
"""

from ipu_ops.optimizers.accumulation import (
    CrossReplicaGradientAccumulationOptimizer,
    CrossReplicaGradientAccumulationOptimizerV2,
    GradientAccumulationOptimizer,
    GradientAccumulationOptimizerV2,
    GradientAccumulationReductionMethod,
)
from ipu_ops.optimizers.base import Optimizer, clip_by_global_norm
from ipu_ops.optimizers.from_optax import OptaxOptimizer
from ipu_ops.optimizers.rules import (
    SGD,
    AdamOptimizer,
    GradientDescentOptimizer,
    MomentumOptimizer,
    RMSPropOptimizer,
)
from ipu_ops.optimizers.wrappers import CrossReplicaOptimizer, MapGradientOptimizer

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
    "MapGradientOptimizer",
    "MomentumOptimizer",
    "OptaxOptimizer",
    "Optimizer",
    "RMSPropOptimizer",
    "clip_by_global_norm",
]
