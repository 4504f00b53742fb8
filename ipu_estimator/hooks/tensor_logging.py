"""Hooks that log values, at level INFO on the logger `ipu_estimator`."""

import dataclasses
import itertools
import logging
import sys
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from ipu_estimator.hooks.base import SessionRunContext, SessionRunHook, SessionRunValues, Timer
from ipu_estimator.hooks.session import HookSession, running_session
from ipu_estimator.summaries.recording import DeviceRecorder, current_recorder
from ipu_ops import IPUOutfeedMode, Variable
from ipu_ops.extend import Keep, Op

Formatter = Callable[[dict[Any, Any]], str]

_logger = logging.getLogger("ipu_estimator")


class _LoggingHook(SessionRunHook):
    """The base class of hooks that log every n device loops, every n seconds, or at the end.

    The first loop is logged, and so is any loop that ends in a NaN, whatever the interval.
    """

    def __init__(
        self,
        every_n_iter: int | None,
        every_n_secs: float | None,
        at_end: bool,
        formatter: Formatter | None,
    ) -> None:
        only_at_end = at_end and every_n_iter is None and every_n_secs is None
        intervals = {"every_n_iter": every_n_iter, "every_n_secs": every_n_secs}
        self._timer = None if only_at_end else Timer(**intervals)
        self._at_end, self._formatter = at_end, formatter

    def begin(self) -> None:
        self._loops = itertools.count()
        self._shown_loop: object = None
        if self._timer:
            self._timer.reset()

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        if self._timer and self._timer.fires(next(self._loops)):
            self._show_once(run_context.session, self._timer.elapsed)

    def _after_failed_run(self, session: HookSession) -> None:
        self._show_once(session, None)

    def end(self, session: HookSession) -> None:
        if self._at_end and session.loop.outputs:
            self._show(session, None)

    def _values(self, session: HookSession) -> dict[Any, Any]:
        raise NotImplementedError

    def _show_once(self, session: HookSession, elapsed: tuple[int, float] | None) -> None:
        if self._shown_loop is not session.loop:
            self._shown_loop = session.loop
            self._show(session, elapsed)

    def _show(self, session: HookSession, elapsed: tuple[int, float] | None) -> None:
        if not (values := self._values(session)):
            return
        if self._formatter:
            with np.printoptions(suppress=True):
                _logger.info("%s", self._formatter(values))
            return
        line = ", ".join(f"{key} = {_format_value(value)}" for key, value in values.items())
        _logger.info("%s", f"{line} ({elapsed[1]:.3f} sec)" if elapsed else line)


class LoggingTensorHook(_LoggingHook):
    """Logs the values of variables, or of arrays that are passed to it inside `model_fn`.

    Args:
        tensors: A dict from labels to values, or a list. In a list, a variable is labelled with its
            name and any other value with its position.
        every_n_iter: The interval in device loops, not in steps.
        formatter: A function from the dict of values to the line to log.
    """

    def __init__(
        self,
        tensors: Any,
        every_n_iter: int | None = None,
        every_n_secs: float | None = None,
        at_end: bool = False,
        formatter: Formatter | None = None,
    ) -> None:
        super().__init__(every_n_iter, every_n_secs, at_end, formatter)
        self._tensors = _by_key(tensors)

    def _values(self, session: HookSession) -> dict[Any, Any]:
        return {key: session.run(tensor) for key, tensor in self._tensors.items()}


class IPULoggingTensorHook(_LoggingHook):
    """Logs the values that device code passes to this hook's `log`, from anywhere in the step.

    Args:
        every_n_iter: The interval in device loops, not in steps.
        logging_mode: `LAST` logs the newest value. `ALL` stacks every value since the last log
            line. With several replicas, values also have a replica axis.
        feed_name: Has no effect.
        replication_factor: Has no effect.
    """

    LoggingMode = IPUOutfeedMode

    def __init__(
        self,
        every_n_iter: int | None = None,
        every_n_secs: float | None = None,
        at_end: bool = False,
        formatter: Formatter | None = None,
        logging_mode: IPUOutfeedMode = IPUOutfeedMode.LAST,
        feed_name: str = "logging_hook",
        replication_factor: int = 1,
    ) -> None:
        super().__init__(every_n_iter, every_n_secs, at_end, formatter)
        if not isinstance(logging_mode, IPUOutfeedMode):
            raise ValueError(f"`logging_mode` must be a LoggingMode, got {logging_mode!r}.")
        self._keep = Keep[logging_mode.name]

    def log(self, tensors: Any) -> Op:
        """Sends a dict, a list or an array to the host. Call it only once in `model_fn`."""
        recorder = current_recorder()
        if not isinstance(recorder, DeviceRecorder):
            raise RuntimeError("Call an IPULoggingTensorHook's `log` inside `model_fn`.")
        values = _by_key(tensors)
        recorder.log(self, _LogEntry(tuple(values), tuple(values.values())), self._keep)
        return Op()

    def begin(self) -> None:
        super().begin()
        if self not in running_session().logging_hooks:
            raise RuntimeError(
                "`model_fn` never calls this IPULoggingTensorHook's `log`. Call it there, or leave "
                "the hook out."
            )

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        if self._keep is Keep.LAST:
            del run_context.session.logs[self][:-1]
        super().after_run(run_context, run_values)

    def _values(self, session: HookSession) -> dict[Any, Any]:
        entries = session.logs[self]
        if not entries:
            return {}
        if self._keep is Keep.LAST:
            values = [value[-1] for value in entries[-1].values]
        else:
            values = list(map(_stacked, zip(*(entry.values for entry in entries), strict=True)))
            session.logs[self] = []
        return dict(zip(entries[-1].keys, values, strict=True))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _LogEntry:
    """The keys and values of one `log` call, in order. JAX would sort the keys of a dict."""

    keys: tuple[Any, ...] = dataclasses.field(metadata={"static": True})
    values: tuple[Any, ...]


def _by_key(tensors: Any) -> dict[Any, Any]:
    if isinstance(tensors, Mapping):
        values = dict(tensors)
    else:
        items = enumerate(tensors if isinstance(tensors, list | tuple) else [tensors])
        values = {item.name if isinstance(item, Variable) else str(i): item for i, item in items}
    for key, value in values.items():
        is_number = isinstance(tensors, Mapping) and isinstance(value, int | float)
        if not (hasattr(value, "shape") or is_number):
            raise TypeError(f"Only arrays can be logged, but entry {key} is {value!r:.60}.")
    return values


def _stacked(blocks: tuple[np.ndarray, ...]) -> Any:
    if len({block.shape[1:] for block in blocks}) == 1:
        return np.concatenate(blocks)
    return [entry for block in blocks for entry in block]


def _format_value(value: Any) -> str:
    if isinstance(value, list):
        return f"[{' '.join(map(_format_value, value))}]"
    formatter: Any = {"float_kind": lambda x: np.format_float_positional(x, trim="0")}
    if (array := np.asarray(value)).dtype == jax.dtypes.bfloat16:  # NumPy sees no float in it.
        array = array.astype(np.float32)
    text = np.array2string(array, max_line_width=sys.maxsize, formatter=formatter)
    return " ".join(text.split())
