"""Tells a model's own variables from those that only its training needs."""

import re
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from ipu_estimator.checkpoints.contents import Checkpoint
from ipu_estimator.global_step import GLOBAL_STEP
from ipu_ops.extend import Category, Snapshot

TRAINING_STATE = (Category.OPTIMIZER_STATE, Category.ACCUMULATORS)

_KEY = "bookkeeping"
_OPTIMIZERS = (
    "Adadelta|Adafactor|Adagrad|Adam|AdamW|Adamax|ExponentialMovingAverage|Ftrl|"
    "GradientAccumulation|GradientDescent|LazyAdam|LossScale|Momentum|Nadam|Optax|RMSProp|RMSprop|"
    r"SGD|beta[12]_power|current_loss_scale|\.OPTIMIZER_SLOT"
)
_OF_AN_OPTIMIZER = re.compile(rf"(^|/)({_OPTIMIZERS})(_\d+)?(/|$)|^optimizer/")
# An optimizer with a name of the user's choice still has the usual names for its slots.
_OUR_SLOTS = "m|v|mg|rms|momentum|accum|accum_update|accumulator|linear|remainder"
_SLOTS_OF_A_WEIGHT = (
    re.compile(rf"(.+)/[^/]+/(?:{_OUR_SLOTS})"),
    re.compile(r"(.+)/adam_[mv]"),
    re.compile(r".+?/(?:mu|nu|trace|ema|sum_of_squares|acc_grads)/(.+)"),
)


def record(snapshot: Snapshot) -> dict[str, Any]:
    """Returns the entry for a checkpoint's `extras` that `weights_in` reads."""
    values, known = snapshot.variables, snapshot.categories
    names = [
        name
        for name, x in values.items()
        if (
            known[name] in TRAINING_STATE
            if name in known
            else _seems_bookkeeping(name, x.array.dtype, x.shape, values)
        )
    ]
    return {_KEY: names}


def weights_in(checkpoint: Checkpoint) -> list[str]:
    """Returns the names of a checkpoint's weights and statistics.

    Early checkpoints and TensorFlow's do not say which those are, so their names decide.
    """
    values = checkpoint.variables
    if checkpoint.bundle is None and _KEY in checkpoint.extras:
        others = {GLOBAL_STEP, *checkpoint.extras[_KEY]}
        return [name for name in values if name not in others]
    return [
        name
        for name, x in values.items()
        if (checkpoint.bundle is None or name in checkpoint.bundle.keys)
        and not _seems_bookkeeping(name, x.dtype, x.shape[name in checkpoint.per_replica :], values)
    ]


def _seems_bookkeeping(
    name: str, dtype: Any, shape: tuple[int, ...], others: Mapping[str, Any]
) -> bool:
    if dtype.kind in "OSU" or not (shape or jnp.issubdtype(dtype, jnp.inexact)):
        return True
    slots = (pattern.fullmatch(name) for pattern in _SLOTS_OF_A_WEIGHT)
    is_slot = any(slot and slot[1] in others for slot in slots)
    return is_slot or name == GLOBAL_STEP or bool(_OF_AN_OPTIMIZER.search(name))
