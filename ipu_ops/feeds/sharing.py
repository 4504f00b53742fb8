"""Lets each process of a job decode only the input elements of its own replicas.

All processes put the raw elements in the same order, so the order does not depend on how many
processes there are. Each decodes its own, and leaves a gap in its buffer for the others. The
processes then tell each other the shapes in those gaps, so that all choose the same program to run.
"""

import base64
import contextlib
import functools
import logging
import random
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from ipu_ops import errors, precision
from ipu_ops.data import threads
from ipu_ops.data.blocks import Block, BlockReader
from ipu_ops.data.plans import Deferred, pipe
from ipu_ops.data.shuffling import PassKey
from ipu_ops.data.streams import Stream
from ipu_ops.devices import hosts
from ipu_ops.feeds.readahead import Buffer, DeferredError
from ipu_ops.feeds.staging import Chunk, ElementSpec, Stager

_logger = logging.getLogger("ipu_ops")

_GAP = jax.tree.structure(None)
# An error in another process is raised here as the first of these that it is.
_ERRORS = (errors.InvalidArgumentError, errors.NotFoundError, ValueError, TypeError, OSError)


class Turns(NamedTuple):
    """From the position `origin` on, the processes take turns to own `length` elements.

    >>> list(Turns(origin=1, length=2, processes=2).between(2, 6))
    [(0, 2, 3), (1, 3, 5), (0, 5, 6)]
    """

    origin: int
    length: int
    processes: int

    def between(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """Yields the process, start and stop of each turn from `start` to `stop`."""
        while start < stop:
            turn, done = divmod(start - self.origin, self.length)
            end = min(start + self.length - done, stop)
            yield turn % self.processes, start, end
            start = end


class Share:
    """One process's part in filling a `Buffer`. It decodes every element until `begin` is called.

    The reading thread runs `read`, which never communicates. All processes must call the other
    methods together, without holding the buffer's lock.
    """

    def __init__(self, buffer: Buffer, stager: Stager) -> None:
        self._buffer, self._stager, self._process = buffer, stager, jax.process_index()
        self.turns: Turns | None = None
        self._is_random = False
        self._agreed = self._fetched = 0  # Up to here, all have the shapes, and the values too.
        self._is_final = False

    def read(self, deferred: Deferred, key: PassKey, start: int) -> Stream:
        """Yields the elements from `start` on, with empty ones in place of other processes'."""

        def decode_own(raw: Stream) -> Stream:
            in_order, to_decode = threads.fork(self._marked(raw, start), 2)
            own = (block for is_own, block in to_decode if is_own)
            with contextlib.closing(pipe(own, deferred.decode)) as decoded:
                reader, before = BlockReader(decoded), _random_states()
                reader.peek()
                self._is_random = before != _random_states()
                for is_own, block in in_order:
                    yield from reader.take(block.size) if is_own else [Block(_GAP, [], block.size)]

        return pipe(deferred.raw.read_from(key, start), decode_own)

    def begin(self, replicas: int) -> bool:
        """Divides the elements, once the first has been read. Returns whether that is possible."""
        first = self._buffer.first
        is_random, is_empty = hosts.highest(self._is_random, not isinstance(first, ElementSpec))
        if is_random:
            _warn_of_random_input()
        if is_random or is_empty:
            return False
        assert isinstance(first, ElementSpec)
        with self._buffer.changed:
            self._first, self._agreed = first, self._buffer.position
        self.turns = Turns(self._agreed, replicas // hosts.count(), hosts.count())
        return True

    def known(self, count: int) -> int:
        """Returns how many of the next `count` elements all know the shapes, or the absence, of."""
        with self._buffer.changed:
            return count if self._is_final else min(count, self._agreed - self._buffer.position)

    def agree(self) -> None:
        """Exchanges the shapes of the elements that have been read, and any error or end."""
        buffer = self._buffer
        with buffer.changed:
            own = self._own(self._agreed, buffer.end)
            end, has_ended, failure = buffer.end, buffer.ended, buffer.failure
        if odd := next((chunk for chunk in own if chunk.spec.tree != self._first.tree), None):
            end, has_ended, failure = odd.start, True, _other_structure(self._first, odd.spec)
        state = end, has_ended, failure and _describe(failure.error)
        states, chunks = self._trade([x for x in own if x.start < end], state, with_values=False)
        ends = [end for end, _, _ in states]
        self._agreed = stop = min(ends)
        with buffer.changed:
            buffer.replace([x.slice(0, stop - x.start) for x in chunks if x.start < stop])
        # The earliest error counts. An end counts once every process has reached it.
        stopped = {i: error for i, (at, ended, error) in enumerate(states) if ended and at == stop}
        if failed := [process for process, error in stopped.items() if error]:
            is_ours = failure and self._process in failed
            self._finish(failure if is_ours else _rebuild(failed[0], *stopped[failed[0]]))
        elif stopped and max(ends) > stop:
            self._finish(_other_lengths(min(stopped), stop))
        elif len(stopped) == len(states):
            self._finish(None)

    def fetch(self, count: int, replicas: int) -> None:
        """Gets the values that this process needs of the next `count` agreed elements.

        If they are dealt out to as many `replicas` as they were divided among, it has those.
        Otherwise, as for the last few batches of the data, every process gets them all.
        """
        assert self.turns is not None
        buffer, (origin, length, processes) = self._buffer, self.turns
        with buffer.changed:
            start, stop = max(buffer.position, self._fetched), buffer.position + count
            is_dealt = replicas == length * processes and not (buffer.position - origin) % replicas
            if is_dealt or start >= min(stop, self._agreed):
                return
            self._fetched = min(stop, self._agreed)
            own = self._own(start, self._fetched)
        _, chunks = self._trade(own, None, with_values=True)
        with buffer.changed:
            buffer.replace(chunks)

    def _marked(self, raw: Stream, start: int) -> Iterator[tuple[bool, Block]]:
        """Cuts the raw elements into turns, and says of each whether to decode it."""
        reader, position = BlockReader(raw), start
        while block := reader.peek():
            # Short at first, since `begin` may be called at any time.
            owner, stop = self._process, position + max(position - start, 1)
            if self.turns:
                owner, _, stop = next(self.turns.between(position, position + block.size))
            part = reader.read(stop - position)
            position += part.size
            yield owner == self._process, part

    def _own(self, start: int, stop: int) -> list[Chunk]:
        assert self.turns is not None
        return [
            chunk.slice(first - chunk.start, last - chunk.start)
            for chunk in self._buffer.between(start, stop)
            for owner, first, last in self.turns.between(chunk.start, chunk.start + chunk.size)
            if owner == self._process
        ]

    def _trade(
        self, own: Sequence[Chunk], note: Any, *, with_values: bool
    ) -> tuple[list[Any], list[Chunk]]:
        """Returns each process's `note`, and all their chunks in order: whole, or as zeros."""
        numbers: dict[ElementSpec, int] = {}
        entries = [
            (x.start, x.size, numbers.setdefault(x.spec, len(numbers)), with_values and _pack(x))
            for x in own
        ]
        layouts = [[(x.shape, x.dtype.name) for x in spec.leaves] for spec in numbers]
        messages = hosts.exchange((note, layouts, entries))
        chunks = list(own)
        for process, (_, layouts, entries) in enumerate(messages):
            if process != self._process:
                specs = [_spec(self._first.tree, layout) for layout in layouts]
                chunks += (_unpack(specs[i], at, size, data) for at, size, i, data in entries)
                for spec in specs:  # Or else the processes' batches might never be alike again.
                    self._stager.widen_like(spec)
        return [note for note, _, _ in messages], sorted(chunks, key=lambda chunk: chunk.start)

    def _finish(self, failure: DeferredError | None) -> None:
        self._is_final = True
        self._buffer.cut(self._agreed, failure)


def _spec(tree: PyTreeDef, layout: Sequence[Any]) -> ElementSpec:
    leaves = (precision.array_type(tuple(shape), np.dtype(dtype)) for shape, dtype in layout)
    return ElementSpec(tree, tuple(leaves))


def _pack(chunk: Chunk) -> list[str]:
    return [base64.b64encode(array.tobytes()).decode() for array in chunk.arrays]


def _unpack(spec: ElementSpec, start: int, size: int, values: Any) -> Chunk:
    if not values:
        return Chunk(spec, [_zeros((size, *x.shape), x.dtype) for x in spec.leaves], start, size)
    pairs = zip(map(base64.b64decode, values), spec.leaves, strict=True)
    arrays = [np.frombuffer(data, x.dtype).reshape(size, *x.shape) for data, x in pairs]
    return Chunk(spec, arrays, start, size)


@functools.lru_cache(maxsize=256)
def _zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return np.broadcast_to(np.zeros((), dtype), shape)


def _describe(error: BaseException) -> tuple[int | None, str]:
    kind = next((i for i, kind in enumerate(_ERRORS) if isinstance(error, kind)), None)
    return kind, f"{type(error).__name__}: {error}"


def _rebuild(process: int, kind: int | None, text: str) -> DeferredError:
    error = RuntimeError if kind is None else _ERRORS[kind]
    return DeferredError(error(f"The input failed in process {process} with {text}"), None)


def _other_structure(first: ElementSpec, found: ElementSpec) -> DeferredError:
    message = (
        f"The data's elements must all have one structure, but {first} is followed by {found}."
    )
    return DeferredError(ValueError(message), None)


def _other_lengths(process: int, end: int) -> DeferredError:
    message = (
        f"The input ends after {end} elements in process {process}, but goes on in another. Give "
        "every process the same data: it is divided among them for you."
    )
    return DeferredError(errors.InvalidArgumentError(message), None)


def _random_states() -> list[Any]:
    """Returns the states of the global random generators of Python, NumPy and PyTorch."""
    states = [random.getstate(), str(np.random.get_state(legacy=False))]
    if torch := sys.modules.get("torch"):
        states.append(torch.get_rng_state().tolist())
    return states


@functools.cache
def _warn_of_random_input() -> None:
    _logger.warning(
        "Every process decodes the whole input, because it draws from a global random generator, "
        "whose numbers would otherwise depend on the number of processes. To divide the work, seed "
        "each element's own generator with its number from `Dataset.enumerate`."
    )
