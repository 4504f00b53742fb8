"""Writes the log lines and the evaluation's events that TensorFlow's estimator wrote."""

import contextlib
import logging
import os
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from ipu_estimator.global_step import GLOBAL_STEP
from ipu_estimator.summaries.events import event_writer, flushing_events
from ipu_estimator.tensorflow.graphs.errors import tensorflow_errors

_Summary = tf.compat.v1.Summary
_logger = logging.getLogger("ipu_estimator")
_parents: list[logging.Logger | None] = []  # One for each open block, on any thread.
_lock = threading.Lock()


@contextlib.contextmanager
def as_tensorflow() -> Iterator[None]:
    """Sends the engine's log to TensorFlow's logger, and gives its errors TensorFlow's types."""
    with _lock:
        _parents.append(_logger.parent)
        _set_parent(tf.get_logger())
    try:
        with tensorflow_errors():
            yield
    finally:
        with _lock:
            _set_parent(_parents.pop())


def _set_parent(parent: logging.Logger | None) -> None:
    _logger.parent = parent
    _logger.setLevel(_logger.level)  # Clears the cache of enabled levels.


def report_evaluation(results: Mapping[str, Any], directory: str, path: Any) -> dict[str, Any]:
    """Logs the results of the checkpoint at `path`, and returns them in TensorFlow's order.

    The engine has written the scalars for TensorBoard. This adds arrays, summaries and the path.
    """
    step, ordered = results[GLOBAL_STEP], sorted(results.items(), key=lambda item: str(item[0]))
    shown = ", ".join(f"{name} = {x}" for name, x in ordered if not isinstance(x, bytes))
    tf.get_logger().info("Saving dict for global step %d: %s", step, shown)
    values = [value for name, x in ordered for value in _summary_values(str(name), x)]
    if path:
        text = {"plugin_data": {"plugin_name": "text"}}
        tensor = tf.make_tensor_proto(os.fsencode(path))
        values.append(_Summary.Value(tag="checkpoint_path", tensor=tensor, metadata=text))
    if values:
        with flushing_events():
            event_writer(directory).encoded(_Summary(value=values).SerializeToString(), step)
    return {name: x for name, x in ordered if name != GLOBAL_STEP} | {GLOBAL_STEP: step}


def _summary_values(name: str, result: Any) -> list[Any]:
    if isinstance(result, np.ndarray):
        return [_Summary.Value(tag=name, tensor=tf.make_tensor_proto(result))]
    with contextlib.suppress(DecodeError):  # A string need not be a summary.
        values = list(_Summary.FromString(result).value) if isinstance(result, bytes) else []
        for index, value in enumerate(values):
            value.tag = f"{name}/{index}"
        return values
    return []
