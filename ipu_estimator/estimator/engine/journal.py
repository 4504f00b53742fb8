"""Records what is needed to run the recent steps of `train` again, at almost no cost.

That is a state to start from, the programs that ran since, what hooks assigned between them, and
the batches. A small model is copied now and then, and a large one starts from its checkpoint. Steps
are counted from the start of the call, and such a count is called an index.
"""

import collections
import dataclasses
import functools
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import jax
import numpy as np

from ipu_estimator.checkpoints.directory import read_at
from ipu_estimator.checkpoints.names import checkpoint_name
from ipu_estimator.checkpoints.state import to_state
from ipu_estimator.estimator.engine.device_loop import DeviceLoop
from ipu_estimator.estimator.engine.eager import EagerModel
from ipu_estimator.estimator.engine.model import TracedModel
from ipu_estimator.estimator.engine.uneven import UnevenUpdate
from ipu_estimator.outputs import Outputs
from ipu_ops.extend import Prefetcher, Snapshot, Stored, regions
from ipu_ops.files import as_path

State: TypeAlias = dict[Any, Stored]
"""Values by cell, which is the runtime's storage for a variable or the random stream."""

STATE_BYTES = 16 << 20  # The largest state that is copied, and the most assigned values to keep.
BATCH_BYTES = 32 << 20
_MOST_ENTRIES = 4096
_MOST_EAGER_ENTRIES = 64  # Each of these holds traces of its own.
_COPY_SECONDS = 10.0  # The time between copies, unless batches or entries call for one sooner.
_COPY_SHARE = 0.01  # The most of the training time that copying takes.


@dataclasses.dataclass
class Start:
    """A state from which steps can run again. `load` puts it into the variables.

    Attributes:
        seconds: The time that the steps before it took.
    """

    index: int
    load: Callable[[], None]
    seconds: float


@dataclasses.dataclass
class Entry:
    """Consecutive steps that one program ran.

    Attributes:
        step, position: The global step, and the position in the data, before the first of them.
        assigned: What the host assigned just before the first of them.
    """

    work: DeviceLoop | UnevenUpdate
    index: int
    step: int
    position: int
    assigned: State
    steps: int = 0


class Journal:
    """The record of one call of `train`. Make it before anything reads the variables.

    Attributes:
        index, seconds: The number of steps that have run, and the time that they took.
        chunks: The newest batches, unless the data is in memory anyway.
        losses: The index and the `[steps, replicas]` losses of each of the last few runs.
    """

    def __init__(self, model: TracedModel, reader: Prefetcher) -> None:
        self._model, self._reader, self.index, self.seconds = model, reader, 0, 0.0
        self.entries = collections.deque[Entry]()
        self.chunks = collections.deque[Any]()
        self.losses = collections.deque[tuple[int, np.ndarray]](maxlen=16)
        self._copies, self._saves = (collections.deque[Start](maxlen=2) for _ in range(2))
        self._most = _MOST_EAGER_ENTRIES if isinstance(model, EagerModel) else _MOST_ENTRIES
        self._program: Any = None
        self._seen: dict[Any, Stored | None] = {}  # The values that the last run left.
        self._batch_bytes = self._assigned_bytes = 0
        self._wear = 1.0  # The fraction of a budget that has been used since the last copy.
        self._copied_at, self._copy_seconds = time.monotonic(), 0.0
        foreign = self.foreign_state()
        if all(cell.is_unset or cell in foreign for cell in model.main.program.cells_read):
            self._add_save(Snapshot)

    def __enter__(self) -> None:
        self._reader.on_consumed = None if self._reader.is_in_memory else self._keep_batches
        self._see()

    def __exit__(self, *_: object) -> None:
        self._reader.on_consumed = None

    @property
    def starts(self) -> list[Start]:
        """The states that all later steps can be run from, oldest first."""
        first = self.entries[0].index if self.entries else self.index
        usable = (start for start in (*self._saves, *self._copies) if start.index >= first)
        return sorted(usable, key=lambda start: start.index)

    def saved(self, directory: str, step: int) -> None:
        """Notes that the variables, as they are now, are the checkpoint of `step`."""
        path = as_path(directory) / checkpoint_name(step)
        self._add_save(lambda: self._model.state_from(to_state(read_at(path))))

    def before(self, work: DeviceLoop | UnevenUpdate, step: int) -> None:
        """Notes that `work` is about to run, from the global step `step`."""
        if self._program is not self._model.main.program:
            self._program = self._model.main.program
            self._seen = dict.fromkeys(self._program.cells_read) | self._seen
        changed = [cell for cell, old in self._seen.items() if cell.stored is not old]
        if changed or not self.entries or self.entries[-1].work is not work:
            self._add_entry(work, step, changed)
        elapsed = time.monotonic() - self._copied_at
        is_due = self._wear >= 1 or elapsed >= _COPY_SECONDS
        if is_due and elapsed * _COPY_SHARE >= self._copy_seconds:
            self._copy()
        self._began = time.monotonic()

    def after(self, outputs: Outputs) -> None:
        """Notes that some steps have run."""
        self.losses.append((self.index, outputs.values["loss"]))
        self.entries[-1].steps += outputs.steps
        self.index += outputs.steps
        began, self._began = self._began, time.monotonic()
        self.seconds += self._began - began
        self._see()

    def start_here(self, index: int) -> Start:
        """Copies the variables as they are now."""
        return Start(index, functools.partial(assign, _copied(self._seen)), self.seconds)

    def clear(self) -> None:
        """Frees the record now. The call is in reference cycles, which would keep it longer."""
        for part in (self.entries, self.chunks, self._copies, self._saves, self._seen):
            part.clear()

    def foreign_state(self) -> State:
        """Returns the values of the variables that the model reads, but did not make."""
        model = self._model
        return {cell: cell.stored for cell, _ in model.main.program.foreign_cells(model.store)}

    def _see(self) -> None:
        self._seen = {
            cell: cell.stored for cell in self._seen or self._model.main.program.cells_read
        }

    def _add_save(self, read: Callable[[], Snapshot]) -> None:
        foreign = self.foreign_state()

        def load() -> None:
            read().restore(self._model.store)
            assign(foreign)

        self._saves.append(Start(self.index, load, self.seconds))

    def _add_entry(self, work: DeviceLoop | UnevenUpdate, step: int, changed: list[Any]) -> None:
        if (size := _bytes_of(changed)) > STATE_BYTES:  # No earlier state leads here.
            self._saves.clear()
            changed, size = [], 0
        self.entries.append(Entry(work, self.index, step, self._reader.position, _copied(changed)))
        self._assigned_bytes += size
        self._wear += 4 * max(size / STATE_BYTES, 1 / self._most)
        starts = self.starts
        while len(self.entries) > 1 and (
            self.entries[1].index <= (starts[0].index if starts else self.index)
            or len(self.entries) > self._most
            or self._assigned_bytes > STATE_BYTES
        ):
            self._assigned_bytes -= _bytes_of(self.entries.popleft().assigned)

    def _copy(self) -> None:
        began = time.monotonic()
        if _bytes_of(self._seen) <= STATE_BYTES:
            self._copies.append(self.start_here(self.index))
        self._wear, self._copied_at = 0.0, time.monotonic()
        self._copy_seconds = self._copied_at - began

    def _keep_batches(self, chunks: Iterable[Any]) -> None:
        for chunk in chunks:
            self.chunks.append(chunk)
            self._batch_bytes += (size := _chunk_bytes(chunk))
            self._wear += 4 * size / BATCH_BYTES
        while self._batch_bytes > BATCH_BYTES and len(self.chunks) > 1:
            self._batch_bytes -= _chunk_bytes(self.chunks.popleft())


def assign(state: State) -> None:
    for cell, stored in state.items():
        cell.stored = stored


def _copied(cells: Iterable[Any]) -> State:
    """Returns the cells' values in a form that no later run overwrites."""

    def copy(array: Any) -> Any:
        if not isinstance(array, jax.Array):
            return array
        return regions.copy(array) if array.shape else np.array(array)

    return {cell: Stored(copy(cell.stored.array), cell.stored.distribution) for cell in cells}


def _bytes_of(cells: Iterable[Any]) -> int:
    return sum(regions.nbytes(cell.aval) * (cell.stored.copies or 1) for cell in cells)


def _chunk_bytes(chunk: Any) -> int:
    return 512 + sum(array.nbytes for array in chunk.arrays)  # Python's objects take room too.
