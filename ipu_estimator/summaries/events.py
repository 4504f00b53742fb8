"""Writes and reads TensorBoard's event files.

A file is a sequence of records: a length, its checksum, an `Event` protocol buffer, and its
checksum. `messages.py` serializes events. tensorboardX parses them, and is slow to import, so it is
imported only for reading.
"""

import contextlib
import functools
import io
import os
import struct
import textwrap
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from ipu_estimator.checksums import masked_crc32c
from ipu_estimator.summaries import messages
from ipu_estimator.summaries.logs import LocalLog, RemoteLog
from ipu_ops.extend import hosts
from ipu_ops.files import AnyPath, PathLike, RemotePath, as_path, names_in

_LENGTH = struct.Struct("<Q")
_CHECKSUM_BYTES = 4
_HEADER_BYTES = _LENGTH.size + _CHECKSUM_BYTES
_SMALL_RECORD_BYTES = 256
_HISTOGRAM_BUCKETS = 30
_IMAGES_IN_A_ROW = 8
_CUT_SHORT = "the record at byte {} was cut short, or is still being written"
_CORRUPT = "the record at byte {} is corrupt"


class EventWriter:
    """Appends summaries to a folder's event files. At a URL, they may wait for `flush`."""

    def __init__(self, directory: AnyPath) -> None:
        self._log = (
            RemoteLog(directory, _header)
            if isinstance(directory, RemotePath)
            else LocalLog(directory, _header)
        )
        self._lock = threading.Lock()
        self._resumed_at: int | None = None
        self._paused_at: int | None = None

    def resume_at(self, step: int) -> None:
        """Makes the next write mark a restart: TensorBoard drops older events from `step` on."""
        self._resumed_at = None if step == self._paused_at else step
        self._paused_at = None

    def pause_at(self, step: int) -> None:
        """Records that training ended normally at `step`, so resuming there drops no events."""
        self._paused_at = step if self._resumed_at is None else None
        self._resumed_at = None

    def scalar(self, tag: str, value: Any, step: int) -> None:
        """Writes one number as a scalar summary."""
        array = np.asarray(value, np.float64)
        if array.size != 1:
            raise ValueError(
                f"The scalar summary {tag!r} needs one number, but got shape {array.shape}. "
                "Reduce it, or write a histogram."
            )
        self.encoded(messages.scalar(tag, array.item()), step)

    def histogram(self, tag: str, values: Any, step: int) -> None:
        """Writes the distribution of the finite elements of `values`."""
        array = np.asarray(values, np.float64)
        limit = float(np.finfo(np.float32).max)  # Keeps the sum of squares finite.
        finite = array[np.isfinite(array)].clip(-limit, limit)
        self.encoded(messages.histogram(tag, finite, *_buckets(finite)), step)

    def image(self, tag: str, images: Any, step: int) -> None:
        """Writes an `[H, W]` or `[H, W, C]` image, or an `[N, H, W, C]` batch as one grid.

        Floats are clipped to [0, 1] and integers to [0, 255].
        """
        pixels = _as_grid(_as_uint8_batch(tag, np.asarray(images)))
        self.encoded(messages.image(tag, pixels), step)

    def text(self, tag: str, text: str, step: int) -> None:
        """Writes a text summary as a Markdown code block, so that TensorBoard shows it verbatim."""
        block = textwrap.indent(text, "    ").encode(errors="replace")
        self.encoded(messages.text(tag, block), step)

    def encoded(self, summary: bytes, step: int) -> None:
        """Writes a serialized `Summary` protocol buffer, such as TensorFlow's summary ops give."""
        self._append(messages.summary_event(step, summary))

    def graph(self, graph_def: bytes) -> None:
        """Writes a serialized TensorFlow `GraphDef`, for TensorBoard's view of the graph."""
        self._append(messages.graph_event(graph_def))

    def flush(self) -> None:
        """Stores the events that are waiting."""
        with self._lock:
            self._log.flush()

    def abandon(self) -> None:
        """Tries to `flush`, and drops the events if that fails, so that no later call fails too."""
        with self._lock:
            try:
                self._log.flush()
            except OSError:
                self._log.discard()

    def _append(self, event: bytes) -> None:
        if not hosts.is_chief():
            return
        record = _record(event)
        with self._lock:
            if self._resumed_at is not None:
                record = _record(messages.restart_event(self._resumed_at)) + record
            self._log.append(record)
            self._resumed_at = None


_writers: dict[AnyPath, EventWriter] = {}


def event_writer(directory: PathLike) -> EventWriter:
    """Returns this process's shared `EventWriter` for `directory`. Creates a local folder."""
    path = as_path(directory, "directory").resolve()
    if not isinstance(path, RemotePath):
        path.mkdir(parents=True, exist_ok=True)
    return _writers.setdefault(path, EventWriter(path))


def flush_events() -> None:
    """Stores every waiting event. Call it before a save: a resumed run does not repeat them."""
    for writer in _writers.copy().values():
        writer.flush()


@contextlib.contextmanager
def flushing_events() -> Iterator[None]:
    """Calls `flush_events` after the block. If the block raised, that error is the one to see."""
    try:
        yield
        flush_events()
    except BaseException:
        for writer in _writers.copy().values():
            writer.abandon()
        raise


def summary_iterator(path: PathLike) -> Iterator[Any]:
    """Yields the `Event` protocol buffers in an event file.

    Each has a `step` and a list `summary.value`, whose items have a `tag` and a `simple_value`,
    `histo` or `image`. The list is empty in events that state the file's version or a restart.
    Iteration stops at an incomplete last record, which a running or killed job may leave.

    Raises:
        ValueError: A checksum is wrong.
    """
    file = as_path(path)
    try:
        with contextlib.suppress(EOFError):
            yield from read_events(file, verify_large=True)
    except ValueError as error:
        raise ValueError(f"{file} is damaged, or is not an event file: {error}.") from None


def event_files(directory: AnyPath) -> list[AnyPath]:
    """Returns the event files in a folder, in the order in which TensorBoard reads them."""
    return [directory / name for name in sorted(names_in(directory)) if "tfevents" in name]


def read_scalars(paths: Iterable[AnyPath]) -> dict[int, dict[str, float]]:
    """Returns the scalar summaries in some event files, by step and then by tag, in step order."""
    found: dict[int, dict[str, float]] = {}
    for path in sorted(paths, key=str):
        with contextlib.suppress(EOFError):
            for event in read_events(path, verify_large=False):
                values = (x for x in event.summary.value if x.HasField("simple_value"))
                if scalars := {x.tag: x.simple_value for x in values}:
                    found.setdefault(event.step, {}).update(scalars)
    return dict(sorted(found.items()))


def read_events(path: AnyPath, *, verify_large: bool) -> Iterator[Any]:
    """Yields a file's events. Raises `EOFError` at a truncated record, `ValueError` at a bad one.

    Args:
        verify_large: Whether to verify the checksums of large images and histograms too. The CRC
            is pure Python, and takes minutes for a gigabyte.
    """
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
    from tensorboardX.proto.event_pb2 import Event

    for start, data, checksum in _records(path):
        try:
            event = Event.FromString(data)
        except DecodeError:
            raise ValueError(_CORRUPT.format(start)) from None
        is_large = len(data) > _SMALL_RECORD_BYTES and (
            {x.WhichOneof("value") for x in event.summary.value} in ({"image"}, {"histo"})
        )
        if (verify_large or not is_large) and checksum != masked_crc32c(data):
            raise ValueError(_CORRUPT.format(start))
        yield event


def _records(path: AnyPath) -> Iterator[tuple[int, bytes, bytes]]:
    """Yields the byte offset, data and stored checksum of each record in an event file."""
    length_checksum = functools.cache(masked_crc32c)  # The same few lengths recur.
    with io.BytesIO(path.read_range()) if isinstance(path, RemotePath) else path.open("rb") as file:
        start = size = 0
        while header := file.read(_HEADER_BYTES):
            if len(header) < _HEADER_BYTES:
                raise EOFError(_CUT_SHORT.format(start))
            if header[_LENGTH.size :] != length_checksum(header[: _LENGTH.size]):
                raise ValueError(_CORRUPT.format(start))
            (length,) = _LENGTH.unpack_from(header)
            end = start + _HEADER_BYTES + length + _CHECKSUM_BYTES
            if end > size:  # The file may have grown.
                size = file.seek(0, os.SEEK_END)
                file.seek(start + _HEADER_BYTES)
            if end > size:
                raise EOFError(_CUT_SHORT.format(start))
            yield start, file.read(length), file.read(_CHECKSUM_BYTES)
            start = end


def _record(event: bytes) -> bytes:
    length = _LENGTH.pack(len(event))
    return length + masked_crc32c(length) + event + masked_crc32c(event)


def _header() -> bytes:
    return _record(messages.version_event())


def _buckets(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the upper limits and counts of a histogram. An empty bucket marks its lower end."""
    if not values.size:
        return np.zeros(1), np.zeros(1)
    # Explicit edges, because NumPy rejects a bin count if the values are too close together.
    edges = np.sort(np.linspace(values.min(), values.max(), _HISTOGRAM_BUCKETS + 1))
    counts = np.trim_zeros(np.histogram(values, edges)[0], "f")  # The first edges may be equal.
    return edges[-len(counts) - 1 :], np.insert(counts, 0, 0)


def _as_grid(batch: np.ndarray) -> np.ndarray:
    """Joins images into one with at least three channels. Unused places are zeros."""
    count, height, width, channels = batch.shape
    columns = min(count, _IMAGES_IN_A_ROW)
    padded = np.pad(batch, [(0, -count % columns), (0, 0), (0, 0), (0, 0)])
    rows = padded.reshape(-1, columns, height, width, channels).swapaxes(1, 2)
    grid = rows.reshape(-1, columns * width, channels)
    return grid.repeat(3, axis=-1) if channels == 1 else grid


def _as_uint8_batch(tag: str, images: np.ndarray) -> np.ndarray:
    batch = np.atleast_3d(images)[None] if images.ndim in (2, 3) else images
    if batch.ndim != 4 or batch.shape[-1] not in (1, 3, 4) or not batch.size:
        raise ValueError(
            f"The image summary {tag!r} needs a non-empty array of shape [H, W], [H, W, C] or "
            f"[N, H, W, C], with C = 1, 3 or 4, but got {images.shape}. Give a batch of grey "
            "images a last axis of size 1."
        )
    scale = 1 if np.issubdtype(batch.dtype, np.integer) else 255
    levels = np.nan_to_num(batch.astype(np.float64)).clip(0, 255 / scale) * scale
    return levels.round().astype(np.uint8)
