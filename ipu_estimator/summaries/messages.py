"""Serializes the protocol buffers of an event file, as TensorFlow's `.proto` files define them.

tensorboardX has their classes, but importing it also imports PyTorch and the cloud stores' clients
where they are installed. That would cost a training process seconds, and over 200 MiB.

A message is its fields, one after another. Each starts with its number and its kind of encoding.
"""

import io
import struct
import time

import numpy as np

_VARINT, _FIXED_64, _SIZED, _FIXED_32 = 0, 1, 2, 5
_STATUS_START, _DT_STRING = 1, 7


def version_event() -> bytes:
    """Returns the `Event` that a file starts with."""
    return _event(0, _sized(3, b"brain.Event:2"))


def graph_event(graph_def: bytes) -> bytes:
    return _event(0, _sized(4, graph_def))


def summary_event(step: int, summary: bytes) -> bytes:
    return _event(step, _sized(5, summary))


def restart_event(step: int) -> bytes:
    """Returns an `Event` with a `SessionLog` that says that training starts at `step`."""
    return _event(step, _sized(7, _integer(1, _STATUS_START)))


def scalar(tag: str, value: float) -> bytes:
    """Returns a `Summary` of a float32, which is infinite if `value` is too large."""
    with np.errstate(over="ignore"):
        return _summary(tag, _key(2, _FIXED_32) + np.array(value, "<f4").tobytes())


def image(tag: str, pixels: np.ndarray) -> bytes:
    """Returns a `Summary` of RGB or RGBA bytes, of shape `[height, width, channels]`."""
    from PIL import Image

    Image.fromarray(pixels).save(png := io.BytesIO(), format="PNG")
    sizes = b"".join(map(_integer, (1, 2, 3), pixels.shape))
    return _summary(tag, _sized(4, sizes + _sized(4, png.getvalue())))


def histogram(tag: str, values: np.ndarray, limits: np.ndarray, counts: np.ndarray) -> bytes:
    """Returns a `Summary` of a vector, given each bucket's upper limit and count."""
    extremes = (values.min(), values.max()) if values.size else (0, 0)
    statistics = *extremes, values.size, values.sum(), values.dot(values)
    fields = b"".join(map(_double, (1, 2, 3, 4, 5), statistics))
    return _summary(tag, _sized(5, fields + _doubles(6, limits) + _doubles(7, counts)))


def text(tag: str, markdown: bytes) -> bytes:
    """Returns a `Summary` of a scalar string tensor, marked for TensorBoard's text plugin."""
    tensor = _integer(1, _DT_STRING) + _sized(2, b"") + _sized(8, markdown)
    metadata = _sized(1, _sized(1, b"text"))
    return _summary(tag, _sized(8, tensor) + _sized(9, metadata))


def _event(step: int, contents: bytes) -> bytes:
    return _double(1, time.time()) + _integer(2, step) + contents


def _summary(tag: str, value: bytes) -> bytes:
    return _sized(1, _sized(1, tag.encode()) + value)


def _integer(field: int, value: int) -> bytes:
    return _key(field, _VARINT) + _varint(int(value) % 2**64)


def _double(field: int, value: float) -> bytes:
    return _key(field, _FIXED_64) + struct.pack("<d", value)


def _doubles(field: int, values: np.ndarray) -> bytes:
    return _sized(field, values.astype("<f8").tobytes())


def _sized(field: int, data: bytes) -> bytes:
    return _key(field, _SIZED) + _varint(len(data)) + data


def _key(field: int, encoding: int) -> bytes:
    return _varint(field << 3 | encoding)


def _varint(number: int) -> bytes:
    """Returns a number in groups of seven bits, the lowest first."""
    rest, group = divmod(number, 0x80)
    return bytes([group | 0x80]) + _varint(rest) if rest else bytes([group])
