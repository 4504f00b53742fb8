"""The protocol between an estimator and its hooks."""

import contextlib
import contextvars
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple


class SessionRunArgs(NamedTuple):
    """What `before_run` asks for: any nest that `session.run` takes."""

    fetches: Any


class SessionRunValues(NamedTuple):
    """The values of a hook's fetches after the loop. The global step is that at its start."""

    results: Any


class SessionRunContext:
    """Lets a hook reach the session, and stop it."""

    def __init__(self, session: Any) -> None:
        self.session = session
        self.stop_requested = False

    def request_stop(self) -> None:
        """Ends the call normally, after this loop."""
        self.stop_requested = True


class SessionRunHook:
    """Host code that runs around each device loop. Override any of the methods.

    A `session` has one method, `run`, which maps nests of variables to NumPy values.
    """

    def begin(self) -> None:
        """Called first, once the model is traced and its variables exist."""

    def after_create_session(self, session: Any, coord: None) -> None:
        """Called once the variables are restored."""

    def before_run(self, run_context: SessionRunContext) -> SessionRunArgs | None:
        """Called before each loop. It may ask for values."""
        return None

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        """Called after each loop, when the global step has advanced."""

    def end(self, session: Any) -> None:
        """Called after a normal stop or the end of the data, but not after an exception."""

    def _after_failed_run(self, session: Any) -> None:
        """Called in place of `after_run` for a loop whose loss is not finite."""


class Timer:
    """Fires on first use, and then each time that some steps or seconds have passed.

    Args:
        intervals: The hook's two arguments, steps and then seconds, by name. One must be `None`.
    """

    def __init__(self, **intervals: float | None) -> None:
        self.steps, self._seconds = intervals.values()
        given = {name: value for name, value in intervals.items() if value is not None}
        if len(given) != 1:
            raise ValueError(f"Give exactly one of `{'` and `'.join(intervals)}`, got {intervals}.")
        if (self.steps is not None and self.steps < 1) or (self._seconds or 0) < 0:
            raise ValueError(f"The interval must be positive, got {given}.")
        self.reset()

    def reset(self) -> None:
        self._last: tuple[int, float] | None = None
        self.elapsed: tuple[int, float] | None = None
        """The steps and seconds between the last two firings."""

    def fires(self, step: int) -> bool:
        now = time.perf_counter()
        if self._last is not None:
            steps, seconds = step - self._last[0], now - self._last[1]
            if steps < (self.steps or 0) or seconds < (self._seconds or 0):
                return False
            self.elapsed = steps, seconds
        self._last = step, now
        return True


def checked_hooks(argument: str, hooks: Any, kind: type = SessionRunHook) -> list[Any]:
    if not isinstance(hooks, Iterable | None):
        raise TypeError(f"`{argument}` must be a list, got a {type(hooks).__name__}.")
    items = list(hooks or ())
    for item in items:
        if not isinstance(item, kind):
            raise TypeError(f"Each of `{argument}` must be a {kind.__name__}, got {item!r:.80}.")
    return items


def is_training(session: Any) -> bool:
    return hasattr(session, "checkpoint")


def require_training(hook: SessionRunHook, session: Any) -> None:
    if not is_training(session):
        raise ValueError(f"{type(hook).__name__} works only in `train`.")


_session = contextvars.ContextVar[Any]("session")
running_session = _session.get
"""The session whose hooks are being called, for `begin`, which is not given one."""


@contextlib.contextmanager
def running(session: Any) -> Iterator[None]:
    token = _session.set(session)
    try:
        yield
    finally:
        _session.reset(token)
