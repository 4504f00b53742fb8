"""Delays SIGTERM and Ctrl-C until training has saved a checkpoint."""

import signal
import threading
from collections.abc import Callable
from typing import Any, Self


class HeldSignals:
    """A `with` block that delays SIGTERM and Ctrl-C (SIGINT) until the block ends.

    A second Ctrl-C acts at once. A second SIGTERM does not, since supervisors often send several.

    Args:
        on_arrival: Called in the signal's handler.

    Attributes:
        held: The number of the signal that has arrived, or 0.
    """

    def __init__(self, on_arrival: Callable[[], None]) -> None:
        self._on_arrival = on_arrival
        self._earlier: dict[int, Any] = {}
        self.held = 0

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                # `None` is a handler from outside Python, which could not be put back.
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._earlier[number] = signal.signal(number, self._hold)
        return self

    def __exit__(self, *_: object) -> None:
        while self._earlier:
            number, handler = self._earlier.popitem()
            if signal.getsignal(number) == self._hold:  # Or a hook has set one of its own.
                signal.signal(number, handler)
        number, self.held = self.held, 0
        if number:
            signal.raise_signal(number)

    def deliver(self, number: int) -> None:
        """Runs the original handler of signal `number`, and then resumes delaying signals."""
        self.held = number
        self.__exit__()
        self.__enter__()

    def _hold(self, number: int, _frame: Any) -> None:
        if self.held and number == signal.SIGINT:
            self.deliver(number)
        else:
            self.held = self.held or number
            self._on_arrival()
