"""Hooks that only the chief process runs."""

from typing import Any

from ipu_estimator.hooks.base import (
    SessionRunArgs,
    SessionRunContext,
    SessionRunHook,
    SessionRunValues,
)
from ipu_ops.devices import hosts
from ipu_ops.state.store import current_store


def on_chief(hook: SessionRunHook) -> SessionRunHook:
    """The form of `hook` for every process's list.

    A standard hook stays as it is. It writes and logs only on the chief, and may need the others.
    """
    bases = (base for base in type(hook).__mro__ if base is not SessionRunHook)
    is_standard = any(base.__module__.startswith(f"{__package__}.") for base in bases)
    return hook if is_standard or hosts.count() == 1 else _ChiefOnly(hook)


class _ChiefOnly(SessionRunHook):
    """Holds the hook in every process, so that all trace the same outputs for it."""

    def __init__(self, hook: SessionRunHook) -> None:
        self._hook = hook

    def begin(self) -> None:
        self._call("begin")

    def after_create_session(self, session: Any, coord: None) -> None:
        self._call("after_create_session", session, coord)

    def before_run(self, run_context: SessionRunContext) -> SessionRunArgs | None:
        return self._call("before_run", run_context)

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        self._call("after_run", run_context, run_values)

    def end(self, session: Any) -> None:
        self._call("end", session)

    def _call(self, method: str, *args: Any) -> Any:
        if not hosts.is_chief():
            return None
        before = {name: v._cell.stored for name, v in current_store().variables.items()}
        result = getattr(self._hook, method)(*args)
        for name, stored in before.items():
            if current_store().variables[name]._cell.stored is not stored:
                raise ValueError(
                    f"{type(self._hook).__name__} assigns {name!r} on the chief alone, so the "
                    "other processes would keep the old value. List it in `training_hooks`."
                )
        return result
