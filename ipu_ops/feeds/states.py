"""Saves and restores the position of iterators that have `get_state` and `set_state` methods."""

import base64
import collections
import json
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

State = dict[str, Any]
"""An iterator's state as JSON: `{"json": text}`, `{"bytes": base64}` or `{"problem": error}`."""


class StateLog:
    """Iterates over a source, and records its iterator's state before each unconsumed element.

    The iterator runs ahead of training, so a checkpoint needs one of its earlier states.

    Attributes:
        iterator: The source's iterator, once it is known to have `get_state` and `set_state`.
        initial: Its state before the first element.
    """

    def __init__(self, source: Iterable[Any]) -> None:
        self.source = source
        self.iterator: Any = None
        self.initial: State | None = None
        self._states: collections.deque[tuple[int, State]] = collections.deque()

    def read(self, position: int, consumed: Callable[[], int]) -> Iterator[Any]:
        """Returns an iterator over the source, whose next element has the index `position`.

        States are recorded as it advances, and dropped once they are before the index `consumed()`.
        """
        iterator = iter(self.source) if self.iterator is None else self.iterator
        if not (hasattr(iterator, "get_state") and hasattr(iterator, "set_state")):
            return iterator
        self.iterator = iterator
        self.initial = self.initial or _state_of(iterator)
        return self._recording(position, consumed)

    def at(self, position: int) -> State | None:
        """Returns the state recorded just before the element at `position`, or `None`."""
        return dict(self._states.copy()).get(position)

    def restore(self, state: State, position: int) -> None:
        if "bytes" in state:
            self.iterator.set_state(base64.b64decode(state["bytes"]))
        else:
            self.iterator.set_state(json.loads(state["json"]))
        self._states = collections.deque([(position, state)])

    def _recording(self, position: int, consumed: Callable[[], int]) -> Iterator[Any]:
        states, end = self._states, object()
        while (element := next(self.iterator, end)) is not end:
            position += 1
            states.append((position, _state_of(self.iterator)))
            oldest = min(consumed(), position)
            while states[0][0] < oldest:
                states.popleft()
            yield element


def _state_of(iterator: Any) -> State:
    try:
        state = iterator.get_state()
        if isinstance(state, bytes | bytearray):
            return {"bytes": base64.b64encode(state).decode()}
        text = json.dumps(state, default=operator.index)
        if json.loads(text) != state:
            raise TypeError("JSON would change its tuples or its keys")
    except Exception as error:  # Only a checkpoint needs the state, so reading continues.
        return {"problem": f"{type(error).__name__}: {error}"}
    return {"json": text}
