"""Recorders, which collect the summaries and logged values of device code or of a `host_call`."""

import contextvars
import dataclasses
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from ipu_estimator.global_step import get_global_step
from ipu_estimator.outlets import Outlet
from ipu_estimator.summaries.events import event_writer
from ipu_ops import cond
from ipu_ops.contexts import setting
from ipu_ops.extend import Keep


class Summary(NamedTuple):
    """One value for TensorBoard. `kind` names the `EventWriter` method that writes it."""

    kind: str
    tag: str
    value: Any
    step: int

    def write(self, directory: str) -> None:
        getattr(event_writer(directory), self.kind)(self.tag, self.value, self.step)


@dataclasses.dataclass(frozen=True)
class HostRecorder:
    """Writes the summaries of a `host_call` straight to the event file in `directory`."""

    directory: str
    step: int

    def summarize(self, kind: str, tag: str, value: Any) -> None:
        Summary(kind, tag, value, self.step).write(self.directory)


class DeviceRecorder:
    """Sends a step's summaries and logged values from the device to the host, through outfeeds.

    Args:
        schedule: `(first, period)`, to record summaries on steps `first`, `first + period` and so
            on, or never if `period` is 0. With `None`, the program contains no summaries.
    """

    def __init__(self, schedule: Sequence[Any] | None) -> None:
        self._schedule = schedule
        self._summaries: list[tuple[str, str, Outlet]] = []
        self.logs: dict[object, Outlet] = {}

    def summarize(self, kind: str, tag: str, value: Any) -> None:
        if self._schedule is None:
            return
        first, period = self._schedule
        step = jnp.asarray(get_global_step())
        is_due = (period > 0) & ((step - first) % jnp.maximum(period, 1) == 0)
        # A replica that skips this code, under the user's own `cond`, sends zeros.
        entry = True, step, value
        cond(is_due, lambda: self._summaries.append((kind, tag, Outlet(entry))), lambda: None)

    def log(self, hook: object, values: Any, keep: Keep) -> None:
        if hook in self.logs:
            raise RuntimeError(
                "`log` is called twice on one IPULoggingTensorHook in one program. Log a dict of "
                "all the values once."
            )
        self.logs[hook] = Outlet(values, keep)

    def take_summaries(self) -> list[Summary]:
        """Removes and returns the summaries that reached the host, merged over replicas."""
        summaries = []
        for kind, tag, outlet in self._summaries:
            for present, steps, values in zip(*outlet.take() or (), strict=True):
                value = _across_replicas(kind, values[present])
                summaries.append(Summary(kind, tag, value, int(steps[present][0])))
        return sorted(summaries, key=lambda summary: summary.step)


_recorder = contextvars.ContextVar[HostRecorder | DeviceRecorder | None]("recorder", default=None)
current_recorder = _recorder.get


def recording(recorder: HostRecorder | DeviceRecorder) -> AbstractContextManager[None]:
    """Sends the `summary.*` calls made inside a `with` block to `recorder`."""
    return setting(_recorder, recorder)


def merged_summaries(summaries: Iterable[Summary]) -> list[Summary]:
    """Merges the summaries that separate replicas wrote for the same tag and step."""
    groups: dict[Summary, list[Any]] = {}
    for summary in summaries:
        groups.setdefault(summary._replace(value=None), []).append(summary.value)

    def merged(kind: str, values: list[Any]) -> Any:
        if kind not in ("scalar", "histogram"):
            return values[0]
        return _across_replicas(kind, np.concatenate(values, axis=None))

    return [key._replace(value=merged(key.kind, values)) for key, values in groups.items()]


def _across_replicas(kind: str, values: np.ndarray) -> Any:
    if kind == "scalar":
        return values.mean(dtype=np.float64)
    return values if kind == "histogram" else values[0]
