"""The variable that counts training steps."""

import numpy as np
from jax.core import ShapedArray

from ipu_ops import Variable
from ipu_ops.extend import current_store, declare

GLOBAL_STEP = "global_step"


def get_global_step() -> Variable:
    """Returns the int32 variable that counts training steps, which the estimator increments.

    In a `model_fn` it is the index of the current step, from 0. Each step adds 1, regardless of
    replicas and gradient accumulation. In evaluation and prediction it is the checkpoint's step.
    """
    if (existing := current_store().variables.get(GLOBAL_STEP)) is not None:
        return existing
    start = ShapedArray((), np.dtype(np.int32)), lambda: np.int32(0)
    return declare(GLOBAL_STEP, start, trainable=False)
