"""Callbacks through which reports and exports watch programs without being imported by them."""

import functools
from typing import Any

from ipu_ops.devices.system import System
from ipu_ops.execution.executable import Executable


class Observer:
    """Receives the compilations, runs and transfers of every `Program`, once it is registered."""

    def is_enabled(self) -> bool:
        """Returns whether the current `IPUConfig` needs this observer. Asked once for each."""
        raise NotImplementedError

    def before_compile(self, program: Any, executable: Executable) -> None:
        """Called by `Program.compile`. A run that compiles on demand calls only `before_run`."""

    def before_load(self, program: Any, executable: Executable, sent: list[Any]) -> None:
        """Called by `Program.load`, with a (label, array) pair for each variable that it sends."""

    def before_run(self, program: Any, executable: Executable, sent: list[Any]) -> None:
        """Called before each run, with a (label, array) pair for each input from the host."""

    def after_run(self, program: Any, executable: Executable, results: list[Any]) -> None:
        """Called after each successful run, with the arrays that the program returned."""

    def copied_to_host(self, label: str, array: Any) -> None:
        """Called when the host reads a variable, or other state, from the device."""


_observers: list[Observer] = []


def register(observer: Observer) -> None:
    """Adds an observer for the life of the process. Observers are called in the order added."""
    _observers.append(observer)
    _enabled_in.cache_clear()


def enabled_observers() -> tuple[Observer, ...]:
    """Returns the observers whose `is_enabled` is true. Usually there are none."""
    return _enabled_in(System.current())


@functools.lru_cache(maxsize=16)
def _enabled_in(_system: System) -> tuple[Observer, ...]:
    return tuple(observer for observer in _observers if observer.is_enabled())
