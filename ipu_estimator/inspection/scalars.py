"""The scalars in a directory's event files, less those that a restart has replaced."""

import functools
import math
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

_HEADER = struct.Struct("<8sI")
_FOOTER = struct.Struct("<I")
_SMALL_RECORD_BYTES = 256


class Point(NamedTuple):
    step: int
    value: float
    time: float


def read_scalars(directory: Path, problems: list[str]) -> dict[str, list[Point]]:
    """Gives each tag's points in order of step, and adds any faults in the files to `problems`.

    A restart marker drops what was written before it for its step and later ones. Of two values
    for one step, the later stands.
    """
    log: list[tuple[str | None, Point]] = []  # A marker has no tag.
    for path in sorted(directory.glob("*tfevents*")):
        try:
            for event in _events(path):
                if _is_restart(event):
                    log.append((None, Point(event.step, math.nan, event.wall_time)))
                for tag, value in _scalars_in(event):
                    log.append((tag, Point(event.step, value, event.wall_time)))
        except (OSError, ValueError) as error:
            problems.append(f"{path}: {error}. The events before that are shown.")

    # Going backwards takes one pass, however many restarts there are.
    kept: dict[str, dict[int, Point]] = {}
    horizon = math.inf
    for name, point in reversed(log):
        if name is None:
            horizon = min(horizon, point.step)
        elif point.step < horizon:
            kept.setdefault(name, {}).setdefault(point.step, point)
    return {tag: sorted(kept[tag].values()) for tag in sorted(kept)}


def _is_restart(event: Any) -> bool:
    return event.HasField("session_log") and event.session_log.status == event.session_log.START


def _scalars_in(event: Any) -> list[tuple[str, float]]:
    return [(x.tag, x.simple_value) for x in event.summary.value if x.HasField("simple_value")]


def _events(path: Path) -> Iterator[Any]:
    """Yields the events that the file held when it was opened, and raises at the first fault.

    Unlike `summary_iterator`, it tells of an incomplete record, and does not verify large images
    and histograms: the CRC is pure Python, and would take minutes over a gigabyte of them.
    """
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import masked_crc32c

    header_checksum = functools.cache(masked_crc32c)  # The same few lengths recur.
    with path.open("rb") as file:
        start, size = 0, os.fstat(file.fileno()).st_size
        while start < size:
            if len(header := file.read(_HEADER.size)) < _HEADER.size:
                raise _cut_short(start)
            length_bytes, checksum = _HEADER.unpack(header)
            if checksum != header_checksum(length_bytes):
                raise _corrupt(start)
            length = int.from_bytes(length_bytes, "little")
            end = start + _HEADER.size + length + _FOOTER.size
            if end > size:
                raise _cut_short(start)
            data, footer = file.read(length), file.read(_FOOTER.size)
            try:
                event = Event.FromString(data)
            except DecodeError:
                raise _corrupt(start) from None
            is_verified = length <= _SMALL_RECORD_BYTES or not _is_bulk(event)
            if is_verified and footer != _FOOTER.pack(masked_crc32c(data)):
                raise _corrupt(start)
            yield event
            start = end


def _is_bulk(event: Any) -> bool:
    return {x.WhichOneof("value") for x in event.summary.value} in ({"image"}, {"histo"})


def _cut_short(start: int) -> ValueError:
    return ValueError(f"the record at byte {start} was cut short, or is still being written")


def _corrupt(start: int) -> ValueError:
    return ValueError(f"the record at byte {start} is corrupt")
