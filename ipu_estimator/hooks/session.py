"""What a hook can see of the call of `train`, `evaluate` or `predict` that runs it."""

import collections
import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

from ipu_estimator.checkpoints.storage import Checkpoint
from ipu_estimator.outputs import LoopResults
from ipu_estimator.run_config import RunConfig
from ipu_ops.contexts import setting


@dataclasses.dataclass(kw_only=True, eq=False)
class HookSession:
    """The state of one call of `train`, `evaluate` or `predict`, as hooks get it.

    Attributes:
        mode: One of `ModeKeys`.
        config: The estimator's configuration.
        step: The global step now.
        first_step: The global step when the call began.
        steps_run: The number of steps that this call has run, in any mode.
        hooks: All the hooks of the call, in the order in which they run.
        loop: The results of the loop that is running, or else of the last loop.
        logging_hooks: The `IPULoggingTensorHook`s to which the model passes values.
        logs: The values that each of those hooks has not yet shown.
        summary_period: The steps between summaries that the device records, or 0 for none.
        loop_limit: The most steps in the coming loop. A hook may lower it in `before_run`.
        cleanup: Callbacks that run when the call ends, even after an exception.
        stop_requested: Whether the call ends after the current loop.
    """

    mode: str
    config: RunConfig
    step: int
    hooks: list[Any]
    logging_hooks: Collection[object]
    _fetch: Callable[[Any], Any]
    steps_run: int = 0
    summary_period: int = 0
    loop_limit: int = 0
    stop_requested: bool = False

    def __post_init__(self) -> None:
        self.first_step = self.step
        self.loop = LoopResults(self.step)
        self.logs: dict[object, list[Any]] = collections.defaultdict(list)
        self.cleanup = contextlib.ExitStack()

    @property
    def model_dir(self) -> str:
        """The estimator's folder for checkpoints and events."""
        assert self.config.model_dir is not None
        return self.config.model_dir

    def run(self, fetches: Any) -> Any:
        """Returns the NumPy values of a nest of variables and of arrays traced in `model_fn`.

        A traced array must have been given to a hook inside `model_fn`. Its value is that of the
        last step, on replica 0. An `ipu_event_trace()` gives the pending events, and any other
        object comes back unchanged.
        """
        return self._fetch(fetches)

    def request_stop(self) -> None:
        """Ends `train`, `evaluate` or `predict` normally, after the current device loop."""
        self.stop_requested = True


@dataclasses.dataclass(kw_only=True, eq=False)
class TrainingHookSession(HookSession):
    """The `HookSession` of `train`, with what hooks need to save and evaluate the model.

    Attributes:
        checkpoint: A function that returns the current variables and position in the data. With
            `copy=False`, its arrays are the devices' own, and the next loop may overwrite them.
        last_step: The global step at which training stops, if it has a limit.
        restored: The checkpoint that training started from, if any.
        scheduled_step: The step of the last regular checkpoint, as opposed to one saved on a
            signal.
        savers: Each `CheckpointSaverHook`, with the listeners that this call adds to it.
        eval_name: The evaluation that hooks such as `EarlyStoppingHook` watch by default.
        is_finished: Whether training has reached its end, as opposed to being interrupted.
    """

    checkpoint: Callable[..., Checkpoint]
    last_step: int | None = None
    restored: Checkpoint | None = None
    scheduled_step: int = 0
    savers: dict[Any, Sequence[Any]] = dataclasses.field(default_factory=dict)
    eval_name: str | None = None
    is_finished: bool = False


def require_training(hook: object, session: HookSession) -> TrainingHookSession:
    """Returns `session` if it belongs to `train`. Otherwise raises a `ValueError` naming `hook`."""
    if not isinstance(session, TrainingHookSession):
        raise ValueError(f"{type(hook).__name__} works only in `train`.")
    return session


_session = contextvars.ContextVar[HookSession]("session")


def running_session() -> HookSession:
    """Returns the current `HookSession`, for a hook's `begin`, which is not passed one."""
    return _session.get()


def running(session: HookSession) -> contextlib.AbstractContextManager[None]:
    return setting(_session, session)
