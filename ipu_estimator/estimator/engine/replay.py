"""Runs the steps in a `Journal` again, to find where a NaN or an infinity came from.

The compiled programs bring the variables to the start of one weight update, and an `Inspection`
then runs that update an operation at a time. If the trail leads to a variable that was already
spoilt, bisection finds the update that spoilt it, and that update is inspected in turn.
"""

import bisect
import logging
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ipu_estimator.estimator.engine.device_loop import DeviceLoop
from ipu_estimator.estimator.engine.journal import BATCH_BYTES, Entry, Journal, Start, assign
from ipu_estimator.estimator.engine.past_batches import (
    LONG_REPLAY,
    MOST_SECONDS,
    OTHER_BATCHES,
    QUIET_SECONDS,
    PastBatches,
)
from ipu_ops import Variable
from ipu_ops.extend import Element, Held, Inspection, is_alike, regions

_logger = logging.getLogger("ipu_estimator")

_Losses: TypeAlias = dict[tuple[int, int], Element]  # By step of the update, and replica.


class Inexact(Exception):
    """Raised if the steps cannot be run again exactly as they ran."""


class Link(NamedTuple):
    """A non-finite element, with the steps and the global step of the update that it is in."""

    element: Element
    entry: Entry
    step: int


class Trail(NamedTuple):
    """The elements through which a NaN or an infinity spread, from the last back to the first.

    Attributes:
        held: If it starts in a variable, the global step at which the variable already held it.
        is_assigned: Whether the host assigned the variable just before that step.
    """

    links: list[Link]
    held: tuple[Held, int] | None = None
    is_assigned: bool = False


class Replay:
    """Finds the `Trail` of a loss or a weight. It leaves the variables at some earlier step."""

    def __init__(self, journal: Journal, batches: PastBatches) -> None:
        self._journal, self._batches, self._entries = journal, batches, list(journal.entries)
        self._starts = [x for x in journal.starts if journal.seconds - x.seconds < MOST_SECONDS]
        self._waypoint: Start | None = None  # A copy made during the replay.
        self._index: int | None = None  # The index that the variables are at.
        self._is_verified = self._has_warned = False
        if not self._starts:
            raise Inexact(
                "The model is too large to keep a copy of, and has no checkpoint from the last "
                f"{MOST_SECONDS // 60} minutes of unbroken training. Save checkpoints more often."
            )

    def of_loss(self, index: int, number: Any) -> Trail:
        """Explains the loss of the step at `index`, which was `number` on some replica."""
        update = self._update_at(index)
        self._approach(update)

        def find(_: Inspection, losses: _Losses) -> Element | None:
            own = (losses[key] for key in sorted(losses) if key[0] == index - update)
            return next((loss for loss in own if is_alike(loss.number, number)), None)

        if not (links := self._explain(update, find)):
            raise Inexact(_ROUNDING)
        return self._follow(links, update)

    def of_weight(self, variable: Variable) -> Trail:
        """Explains an element of a variable that the last steps have made NaN or infinite."""
        end, copies = self._journal.index, {held: held.now() for held in Held.each_copy(variable)}
        self._load_any(self._starts)

        def rank(held: Held) -> np.ndarray:  # A weight may hold infinities on purpose.
            return ~np.isfinite(copies[held]) * (1 + ~is_alike(copies[held], held.now()))

        held = max(copies, key=lambda held: rank(held).max())
        position = int(rank(held).argmax())
        self._approach(end)
        return self._follow_variable(held, position, copies[held][position], end)

    def _explain(
        self, update: int, find: Callable[[Inspection, _Losses], Element | None]
    ) -> list[Link]:
        """Inspects an update, and returns the ancestry of the element that `find` picks, if any."""
        for selects in (True, False):  # What a mask hides is blamed only if nothing else is.
            self._go_to(update)
            inspection = Inspection(selects=selects)
            if element := find(inspection, self._inspect(update, inspection)):
                entry, step = self._entry_at(update), self._step_at(update)
                return [Link(each, entry, step) for each in inspection.explain(element)]
        return []

    def _follow(self, links: list[Link], update: int) -> Trail:
        """Continues an ancestry that ends in a variable into the updates before `update`."""
        if not self._is_verified and not self._batches.are_verified():
            raise Inexact(OTHER_BATCHES)
        last = links[-1].element
        if not isinstance(held := last.value.origin, Held):
            return Trail(links)
        earlier = self._follow_variable(held, last.position, last.number, update)
        return earlier._replace(links=links + earlier.links)

    def _follow_variable(self, held: Held, position: int, number: Any, high: int) -> Trail:
        """Explains an element that a variable has at the index `high`."""

        def is_spoilt() -> bool:
            return bool(is_alike(held.now()[position], number))

        low = high
        while low == high:
            if not (earlier := [start for start in self._all_starts() if start.index < high]):
                return Trail([], (held, self._step_at(high)), self._is_assigned(held, high))
            low = self._load_any(earlier[::-1])
            high = low if is_spoilt() else high
        while (after := self._end_of(low)) < high:
            self._go_to(middle := max(after, self._update_at((low + high) // 2)))
            if is_spoilt():
                high = middle
            else:
                low, self._waypoint = middle, self._journal.start_here(middle)
        if links := self._explain(low, lambda found, _: found.written(held, position, number)):
            return self._follow(links, low)
        if not self._is_assigned(held, high):
            raise Inexact(_ROUNDING)
        return Trail([], (held, self._step_at(high)), is_assigned=True)

    def _is_assigned(self, held: Held, index: int) -> bool:
        entry = self._entry_at(index)
        return entry.index == index and held.cell in entry.assigned

    def _inspect(self, update: int, inspection: Inspection) -> _Losses:
        self._index, self._batches.position = None, self._position_at(update)
        return self._entry_at(update).work.inspect(inspection, self._batches)

    def _approach(self, index: int) -> None:
        """Goes to `index`, and keeps the state before the last update, the likeliest culprit."""
        if index > self._starts[0].index:
            self._go_to(before := self._update_at(index - 1))
            self._waypoint = self._journal.start_here(before)
        self._go_to(index)

    def _go_to(self, target: int) -> None:
        starts = [start for start in self._all_starts() if start.index <= target]
        index = self._index
        if index is None or not (starts and starts[-1].index <= index <= target):
            index = self._load_any(starts[::-1])
        while index < target:
            entry = self._entry_at(index)
            if isinstance(work := entry.work, DeviceLoop):
                steps = min(target, entry.index + entry.steps, index + _most_steps(work)) - index
                self._batches.position = self._position_at(index)
                self._verify(index, work.rerun(self._batches, steps))
                index += steps
            else:
                self._inspect(index, Inspection(selects=True))
                index = self._end_of(index)
            self._arrive(index)

    def _load_any(self, starts: list[Start]) -> int:
        """Loads the first of `starts` that can still be read, and returns its index."""
        problem = ""
        for start in starts:
            try:
                start.load()
            except Exception as error:  # A checkpoint may have been rotated away.
                problem = f" {error}"
                continue
            seconds = self._journal.seconds - start.seconds
            if seconds > QUIET_SECONDS and not self._has_warned:
                self._has_warned = True
                _logger.warning(LONG_REPLAY, f"{seconds:.0f} seconds of steps are running again")
            self._arrive(start.index)
            return start.index
        raise Inexact(f"No earlier state of the variables can be read.{problem}")

    def _arrive(self, index: int) -> None:
        self._index, entry = index, self._entry_at(index)
        if entry.index == index:
            assign(entry.assigned)

    def _verify(self, index: int, losses: np.ndarray) -> None:
        for first, recorded in self._journal.losses:
            start, stop = max(first, index), min(first + len(recorded), index + len(losses))
            if start >= stop:
                continue
            then, now = recorded[start - first : stop - first], losses[start - index : stop - index]
            if not np.allclose(now, then, rtol=1e-4, atol=0, equal_nan=True):
                raise Inexact(
                    "The steps before it gave other losses when they ran again, as they do if "
                    "`input_fn` gives other batches each time."
                )
            self._is_verified = True

    def _all_starts(self) -> list[Start]:
        starts = [*self._starts, *filter(None, [self._waypoint])]
        return sorted(starts, key=lambda start: start.index)

    def _entry_at(self, index: int) -> Entry:
        return self._entries[bisect.bisect_right(self._entries, index, key=lambda x: x.index) - 1]

    def _update_at(self, index: int) -> int:
        """Returns the index of the first step of the weight update that includes `index`."""
        entry = self._entry_at(index)
        return index - (index - entry.index) % entry.work.window

    def _end_of(self, update: int) -> int:
        return update + self._entry_at(update).work.window

    def _step_at(self, index: int) -> int:
        entry = self._entry_at(index)
        return entry.step + index - entry.index

    def _position_at(self, index: int) -> int:
        entry = self._entry_at(index)
        return entry.position + (index - entry.index) * entry.work.replicas


def _most_steps(loop: DeviceLoop) -> int:
    """Returns how many steps to run at once, so that their batches take little memory."""
    size = loop.window * loop.replicas * sum(map(regions.nbytes, loop.element.leaves))
    return min(loop.bound, loop.window * max(1, BATCH_BYTES // max(1, size)))


_ROUNDING = (
    "One operation at a time, the step gives another result, so the cause depends on how the "
    "compiled step rounds."
)
