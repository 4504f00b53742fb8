"""What a strategy or a wrapper asks of the innermost optimizer.

These travel beside the call and not as arguments, so they also pass through a user's own subclass.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from ipu_ops.program.autodiff import gradients


@dataclasses.dataclass(frozen=True)
class Instructions:
    """How the optimizer that is called next must work.

    Attributes:
        differentiate: Takes a loss and variables, and returns their gradients.
        guard: Takes the final pairs and a function that applies them, which it need not call.
        sum_replicas: Whether gradients must be summed over replicas before the update.
    """

    differentiate: Callable[[Any, Any], list[Any]] = gradients
    guard: Callable[[Any, Callable[[Any], Any]], Any] | None = None
    sum_replicas: bool = False


_instructions = contextvars.ContextVar("instructions", default=Instructions())  # noqa: B039 (frozen)
current_instructions = _instructions.get


@contextlib.contextmanager
def instructing(**changes: Any) -> Iterator[None]:
    """Changes some of the instructions, for the optimizers that are called inside."""
    token = _instructions.set(dataclasses.replace(current_instructions(), **changes))
    try:
        yield
    finally:
        _instructions.reset(token)
