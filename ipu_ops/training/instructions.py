"""Settings that an estimator, a session or a wrapping optimizer passes to an inner optimizer.

They are a context variable, because they must pass through `model_fn` and through a user's own
`compute_gradients` or `apply_gradients`, which accept no extra arguments.
"""

import contextvars
import dataclasses
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

from ipu_ops.contexts import setting
from ipu_ops.program.autodiff import gradients
from ipu_ops.training.objective import Objective

Differentiate: TypeAlias = Callable[[Any, Any], list[Any]]


@dataclasses.dataclass(frozen=True)
class Instructions:
    """The settings that are in effect. `instructing` describes each of them."""

    differentiate: Differentiate = gradients
    guard: Callable[[Any, Callable[[Any], Any]], Any] | None = None
    after_update: Callable[[Any], None] | None = None
    objective: Objective | None = None
    sum_replicas: bool = False


_instructions = contextvars.ContextVar("instructions", default=Instructions())  # noqa: B039 (frozen)
current_instructions = _instructions.get


def instructing(**changes: Any) -> AbstractContextManager[None]:
    """Changes how every optimizer that is called in the `with` block works.

    Args:
        **changes: Any of these. The others keep their values from the enclosing block.

            - `differentiate(loss, variables)` replaces `ipu_ops.gradients`. Under loss scaling it
              receives the scaled loss.
            - `guard(pairs, apply)` receives the final (gradient, variable) pairs from the innermost
              wrapper. The weights are updated only if it calls `apply(pairs)`.
            - `after_update(variable)` is called by the innermost wrapper for each variable that
              the update has changed.
            - `objective` is the loss that belongs to the gradients, once a wrapper has found it.
            - `sum_replicas=True` sums the gradients over all replicas before the update.
    """
    return setting(_instructions, dataclasses.replace(current_instructions(), **changes))
