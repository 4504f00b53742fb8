"""Helpers for device code: a no-op outlining decorator, and the current loop iteration's index."""

from collections.abc import Callable
from typing import Any, TypeVar, overload

import jax

from ipu_ops.tracing.frames import current_frame

F = TypeVar("F", bound=Callable[..., Any])


@overload
def outlined_function(func: F, *hints: Any, **named_hints: Any) -> F: ...
@overload
def outlined_function(func: None = None, *hints: Any, **named_hints: Any) -> Callable[[F], F]: ...
def outlined_function(  # type: ignore[misc]
    func: Any = None,
    unique_sharding: bool = False,
    keep_input_layouts: bool | None = None,
    name: str | None = None,
) -> Any:
    """A decorator, usable with or without arguments, that returns the function unchanged.

    On a real IPU, this decorator makes all calls share one copy of the compiled code. Here `func`
    is traced at each call, like any other function, and the other arguments have no effect.

    >>> @outlined_function(unique_sharding=True)
    ... def double(x):
    ...     return 2 * x
    >>> double(4)
    8
    """
    if func is None:
        return outlined_function
    if not callable(func):
        raise TypeError(
            f"`outlined_function` decorates a function, got {func!r}. Pass options by keyword."
        )
    return func


def get_current_iteration_counter(name: str | None = None) -> jax.Array:
    """Returns the innermost loop's iteration or micro-batch index, as an int32 counted from 0.

    The index restarts with each loop, and in a pipeline every `gradient_accumulation_count`
    micro-batches. In a `model_fn`, count steps with `get_global_step` instead.

    >>> from ipu_ops import compile, repeat
    >>> compile(lambda: repeat(4, lambda total: total + get_current_iteration_counter(), [0]))
    [array(6, dtype=int32)]
    """
    frame = current_frame()
    if frame is None or frame.index is None:
        raise RuntimeError(
            "`get_current_iteration_counter` was called outside any loop. Call it in the body of "
            "`ipu_ops.repeat` or `ipu_ops.while_loop`, or in a stage of a pipeline."
        )
    return frame.index
