"""One call of `train`, `evaluate` or `predict`: its variables, its data and its hooks."""

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from ipu_estimator.estimator.engine.device_step import Outputs
from ipu_estimator.estimator.engine.inputs import Input
from ipu_estimator.estimator.engine.model import TracedModel
from ipu_estimator.estimator.run_config import RunConfig
from ipu_estimator.global_step import GLOBAL_STEP
from ipu_estimator.hooks.base import (
    SessionRunArgs,
    SessionRunContext,
    SessionRunHook,
    SessionRunValues,
    running,
)
from ipu_estimator.outlets import squeeze_replica_axis
from ipu_ops import Variable
from ipu_ops.profiling.trace import EventTrace
from ipu_ops.state.snapshots import StoreState


@dataclasses.dataclass
class LoopResults:
    """One trip to the device. Batches of several shapes make it several runs of a program."""

    start: int
    outputs: list[Outputs] = dataclasses.field(default_factory=list)

    @property
    def steps(self) -> int:
        return sum(part.steps for part in self.outputs)

    @property
    def examples(self) -> int:
        return sum(part.examples for part in self.outputs)

    @property
    def losses(self) -> np.ndarray:
        """Each step's mean over the replicas."""
        with np.errstate(invalid="ignore"):
            means = [part.values["loss"].mean(1, dtype=np.float64) for part in self.outputs]
        return np.concatenate(means)

    @property
    def loss(self) -> float:
        """The mean over the examples."""
        with np.errstate(invalid="ignore"):
            means = [part.values["loss"].mean(dtype=np.float64) for part in self.outputs]
            return float(np.average(means, weights=[part.examples for part in self.outputs]))


class EstimatorSession:
    """What hooks are given. For users it has one method, `run`.

    Attributes:
        first_step, step: The global step when the call began, and now.
        loop: The loop that is running, or else the last one.
        logs: What each logging hook has yet to show.
        summary_period: Steps between the summaries that the device records, or 0 for none.
        steps_run: By this call, in any mode.
        cleanup: What to undo when the call ends, however it does.
    """

    def __init__(
        self,
        model: TracedModel,
        data: Input,
        config: RunConfig,
        hooks: Sequence[SessionRunHook],
        state: StoreState,
    ) -> None:
        self.model, self.data, self.config = model, data, config
        self.hooks = list({id(hook): hook for hook in (*hooks, *model.main.hooks)}.values())
        step = state.variables.get(GLOBAL_STEP)
        self.first_step = self.step = 0 if step is None else int(step.array)
        self.loop = LoopResults(self.step)
        self.logs: dict[object, list[Any]] = defaultdict(list)
        self.summary_period = 0
        self.steps_run = 0
        self.cleanup = contextlib.ExitStack()
        self.stop_requested = False
        self._watched: Sequence[Any] = ()

    def run(self, fetches: Any) -> Any:
        """Maps a nest of variables, and of device values given to a hook, to NumPy values.

        A device value is the last step's, on replica 0. An `ipu_event_trace()` gives the pending
        events. Anything else comes back as it is.
        """
        with self.active():
            return self._fetch(fetches, self.step)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Makes this call's variables and configuration the current ones."""
        with self.model.entered(), running(self):
            yield

    def begin(self) -> None:
        with self.active():
            for hook in self.hooks:
                hook.begin()
            for hook in self.hooks:
                hook.after_create_session(self, None)

    def run_loop(self, work: Callable[[], None]) -> LoopResults:
        """Calls `work`, which runs steps, between the hooks' `before_run` and `after_run`."""
        context = SessionRunContext(self)
        with self.active():
            requests = [_fetches(hook, hook.before_run(context)) for hook in self.hooks]
            self.loop = LoopResults(self.step)
            work()
            results = [self._fetch(request, self.loop.start) for request in requests]
            for hook, result in zip(self.hooks, results, strict=True):
                hook.after_run(context, SessionRunValues(result))
        self.stop_requested |= context.stop_requested
        return self.loop

    def record(self, outputs: Outputs) -> None:
        """Adds what some steps sent to the loop that is running."""
        self.loop.outputs.append(outputs)
        self.steps_run += outputs.steps
        self._watched = outputs.watched
        # Another shape of batch is another trace, whose logging hooks match by position.
        main = self.model.main
        for hook, blocks in zip(main.recorder.logs, outputs.logs, strict=False):
            if hook in self.hooks:
                self.logs[hook] += (squeeze_replica_axis(block, main.replicas) for block in blocks)

    def end(self) -> None:
        with self.active():
            for hook in self.hooks:
                hook.end(self)

    def close(self) -> None:
        self.cleanup.close()

    def _fetch(self, fetches: Any, step: int) -> Any:
        def fetch(item: Any) -> Any:
            if isinstance(item, Variable):
                is_step = item.name == GLOBAL_STEP
                return np.int64(step) if is_step else self.model.counterpart(item).numpy()
            if isinstance(item, EventTrace):
                return item.fetch()
            if not isinstance(item, jax.core.Tracer):
                return item
            position = self.model.watched.get(id(item))
            if position is None or position >= len(self._watched):
                raise ValueError(
                    "This device value has no result. Give it to a hook inside `model_fn`, outside "
                    "any inner loop or branch, list that hook in the spec, and fetch it once a "
                    "loop has run."
                )
            return self._watched[position]

        return jax.tree.map(fetch, fetches, is_leaf=lambda item: isinstance(item, Variable))


def _fetches(hook: SessionRunHook, request: Any) -> Any:
    if not isinstance(request, SessionRunArgs | None):
        raise TypeError(
            f"{type(hook).__name__}.before_run must return SessionRunArgs(fetches) or None, got "
            f"{type(request).__name__}."
        )
    return None if request is None else request.fetches
