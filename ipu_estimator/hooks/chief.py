"""Restricts a hook to the chief, which is the first process of a multi-process job."""

import functools
from typing import Any

from ipu_estimator.hooks.base import SessionRunHook
from ipu_ops.extend import Snapshot, current_store, hosts


def on_chief(hook: SessionRunHook) -> SessionRunHook:
    """Wraps a hook so that only the chief, which is the job's first process, calls it.

    Built-in hooks are not wrapped. They already write only on the chief, and some of them need
    every process to take part.
    """
    bases = (base for base in type(hook).__mro__ if base is not SessionRunHook)
    is_standard = any(base.__module__.startswith(f"{__package__}.") for base in bases)
    return hook if is_standard or hosts.count() == 1 else _ChiefOnly(hook)


class _ChiefOnly(SessionRunHook):
    """Calls a hook only in process 0. Every process keeps the hook, so all trace one program."""

    def __init__(self, hook: SessionRunHook) -> None:
        self._hook = hook

    def _call(self, method: str, *args: Any) -> Any:
        if not hosts.is_chief():
            return None
        before = Snapshot.view(current_store())
        with hosts.alone(f"The chief's hook {type(self._hook).__name__}"):
            result = getattr(self._hook, method)(*args)
        for name in before.changed_in(current_store()):
            raise ValueError(
                f"{type(self._hook).__name__} assigns {name!r} on the chief alone, so the other "
                "processes would keep the old value. List it in `training_hooks`."
            )
        return result

    begin = functools.partialmethod(_call, "begin")
    after_create_session = functools.partialmethod(_call, "after_create_session")
    before_run = functools.partialmethod(_call, "before_run")
    after_run = functools.partialmethod(_call, "after_run")
    end = functools.partialmethod(_call, "end")
