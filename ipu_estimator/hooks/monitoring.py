"""Hooks that act on the results of evaluations.

These hooks recompute their decisions from the whole evaluation history on disk each time that the
history changes. Restarting training at any moment therefore changes no decision.
"""

import contextlib
import logging
import math
import re
import warnings
from collections.abc import Hashable, Iterator, Sequence

from ipu_estimator.checkpoints.claims import claim_folder
from ipu_estimator.checkpoints.locks import await_write
from ipu_estimator.checkpoints.names import checkpoint_name
from ipu_estimator.checkpoints.rotation import copy_checkpoint, rank_checkpoints
from ipu_estimator.checkpoints.storage import index_path
from ipu_estimator.hooks.base import SessionRunContext, SessionRunHook, SessionRunValues
from ipu_estimator.hooks.session import HookSession, require_training, running_session
from ipu_estimator.summaries.history import History, eval_directory
from ipu_ops import arguments
from ipu_ops.extend import hosts
from ipu_ops.files import PathLike, RemotePath, as_path

_logger = logging.getLogger("ipu_estimator")

_LOWER_IS_BETTER = re.compile(r"loss|error|entropy|perplexity|(?<![a-z])(r?mse|mae)(?![a-z])")
_HIGHER_IS_BETTER = re.compile(r"accuracy|precision|recall|(?<![a-z])(acc|auc|f1|iou)(?![a-z])")


class MonitorHook(SessionRunHook):
    """The base class of hooks that watch one evaluation metric during training.

    Training calls these hooks after the checkpoint saver, whose listeners may run an evaluation.
    """

    def __init__(self, monitor: str, mode: str, eval_name: str | None) -> None:
        if not isinstance(monitor, str):
            raise TypeError(f"`monitor` must be the name of a metric, got {monitor!r:.80}.")
        if mode not in ("auto", "min", "max"):
            raise ValueError(f"`mode` must be 'auto', 'min' or 'max', got {mode!r}.")
        self._monitor, self._mode, self._eval_name = monitor, mode, eval_name

    def begin(self) -> None:
        session = require_training(self, running_session())
        self._open(session.model_dir, session.eval_name, session.step)

    def after_create_session(self, session: HookSession, coord: None) -> None:
        session.stop_requested |= self._poll(session.step)

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        if self._poll(run_context.session.step, may_lag=True):
            run_context.request_stop()

    def end(self, session: HookSession) -> None:
        self._poll(session.step)
        if self._eval_name is not None and hosts.is_chief() and not self._history.read():
            warnings.warn(
                f"{type(self).__name__} saw no evaluation named {self._eval_name!r}, so it did "
                "nothing. Give that `name` to the EvalSpec or to `evaluate`.",
                stacklevel=2,
            )

    def _open(self, model_dir: str, default_eval_name: str | None, step: int) -> None:
        name = default_eval_name if self._eval_name is None else self._eval_name
        self._history = History(eval_directory(model_dir, name))
        self._earlier = hosts.from_chief(list(self._history.read()) if hosts.is_chief() else [])
        self._stamp: Hashable = None

    def _poll(self, step: int, *, may_lag: bool = False) -> bool:
        """Passes new evaluations up to `step` to `_act`. Returns whether to stop training."""
        changed = hosts.from_chief(
            self._changed_scores(step, may_lag) if hosts.is_chief() else None
        )
        if not changed:
            return False
        scores = dict(changed)
        newest = max(scores)
        # An earlier run's evaluations may date from before the model had this metric.
        if newest not in self._earlier and self._monitor not in scores[newest]:
            raise ValueError(
                f"{type(self).__name__} monitors {self._monitor!r}, but the evaluation at step "
                f"{newest} has no such scalar. Choose one of {sorted(scores[newest])}."
            )
        values = {s: each[self._monitor] for s, each in scores.items() if self._monitor in each}
        return bool(values) and self._act({s: self._sign * x for s, x in values.items()})

    def _changed_scores(
        self, step: int, may_lag: bool
    ) -> list[tuple[int, dict[str, float]]] | None:
        """Returns each evaluation's step and metrics, or `None` if unchanged since last read."""
        stamp, self._stamp = self._stamp, self._history.stamp(may_lag=may_lag)
        if stamp == self._stamp:
            return None
        return [item for item in self._history.read().items() if item[0] <= step]

    @property
    def _sign(self) -> int:
        """1 if a lower value of the metric is better, and -1 if a higher value is better."""
        name, is_auto = self._monitor.lower(), self._mode == "auto"
        if self._mode == "min" or (is_auto and _LOWER_IS_BETTER.search(name)):
            return 1
        if self._mode == "max" or _HIGHER_IS_BETTER.search(name):
            return -1
        raise ValueError(
            f"{type(self).__name__} cannot tell whether a higher {self._monitor!r} is better. "
            "Pass `mode='max'` or `mode='min'`."
        )

    def _act(self, costs: dict[int, float]) -> bool:
        """Returns whether to stop. `costs` has each step's metric, negated if higher is better."""
        raise NotImplementedError


@contextlib.contextmanager
def following(
    monitors: Sequence[MonitorHook], model_dir: str, eval_name: str | None, step: int
) -> Iterator[None]:
    """Makes `monitors` act on an evaluation of `step` that runs in the `with` block."""
    for monitor in monitors:
        monitor._open(model_dir, eval_name, step)
    yield
    for monitor in monitors:
        monitor._poll(step)


class EarlyStoppingHook(MonitorHook):
    """Stops training when an evaluation metric has stopped improving.

    Args:
        monitor: The metric to watch: `"loss"`, or another scalar that `evaluate` returns.
        min_delta: A score counts as an improvement only if it beats the best by more than this.
        patience: Training stops after this many evaluations in a row with no improvement.
        mode: `"min"` if a lower score is better, `"max"` if a higher score is, or `"auto"` to infer
            that from the metric's name.
        baseline: An improvement resets the patience count only if it also beats this score.
        start_from_step: Evaluations of earlier global steps are ignored.
        eval_name: The `name` of the evaluations to watch. In `train_and_evaluate`, the default is
            the `EvalSpec`'s name.
    """

    def __init__(
        self,
        monitor: str = "loss",
        *,
        min_delta: float = 0,
        patience: int = 0,
        mode: str = "auto",
        baseline: float | None = None,
        start_from_step: int = 0,
        eval_name: str | None = None,
    ) -> None:
        super().__init__(monitor, mode, eval_name)
        self._patience = arguments.integer("patience", patience, minimum=0)
        if math.isnan(min_delta) or math.isnan(baseline or 0):
            raise ValueError(f"Neither {min_delta=} nor {baseline=} may be NaN.")
        self._min_delta, self._baseline = abs(min_delta), baseline
        self._start = arguments.integer("start_from_step", start_from_step)

    def _act(self, costs: dict[int, float]) -> bool:
        baseline = math.inf if self._baseline is None else self._sign * self._baseline
        best, waited = math.inf, 0
        for index, step in enumerate(step for step in costs if step >= self._start):
            cost, waited = costs[step], waited + 1
            if cost + self._min_delta < best:
                best = cost
                if cost + self._min_delta < baseline:
                    waited = 0
            elif waited >= self._patience and index:
                _logger.info("Stopping early: no better %s at step %d.", self._monitor, step)
                return True
        return False


class BestCheckpointHook(MonitorHook):
    """Copies the best-scoring checkpoints to a directory that is safe from checkpoint rotation.

    `latest_checkpoint` of that directory returns the best checkpoint. The earlier checkpoint wins a
    tie. `monitor`, `mode` and `eval_name` mean the same as in `EarlyStoppingHook`.

    Args:
        keep: How many of the best checkpoints to keep.
        directory: Where the copies go, relative to `model_dir` unless it is absolute or a URL.
            Training raises `FailedPreconditionError` if it holds another run's checkpoints.
    """

    def __init__(
        self,
        monitor: str = "loss",
        mode: str = "auto",
        keep: int = 1,
        *,
        directory: PathLike = "best",
        eval_name: str | None = None,
    ) -> None:
        super().__init__(monitor, mode, eval_name)
        self._keep = arguments.integer("keep", keep, minimum=1)
        self._directory = as_path(directory, "directory")

    def begin(self) -> None:
        peers = (hook for hook in running_session().hooks if isinstance(hook, BestCheckpointHook))
        if any(peer is not self and peer._directory == self._directory for peer in peers):
            raise ValueError(
                f"Two BestCheckpointHooks use {self._directory}. Give each its own `directory`."
            )
        super().begin()

    def _open(self, model_dir: str, default_eval_name: str | None, step: int) -> None:
        super()._open(model_dir, default_eval_name, step)
        self._source, given = as_path(model_dir), self._directory
        is_absolute = isinstance(given, RemotePath) or given.is_absolute()
        self._target = given if is_absolute else self._source / str(given)
        if self._source.resolve() == self._target.resolve():
            raise ValueError("The best checkpoints need a `directory` other than `model_dir`.")
        self._first_step, self._handled = step, set[int]()
        self._ranked = set[int]()
        claim_folder(self._target, model_dir)

    def _awaited(self) -> set[str]:
        """Names the checkpoints that must not be deleted yet, since this hook may copy them."""
        steps = self._history.announced()  # Read first, so that no new score is missed.
        steps |= {step for step, each in self._history.read().items() if self._monitor in each}
        return set(map(checkpoint_name, steps - self._ranked))

    def _act(self, costs: dict[int, float]) -> bool:
        self._ranked = set(costs)
        if hosts.is_chief():
            await_write(self._source)  # A write in progress may delete old checkpoints.
            kept: list[int] = []
            for _, step in sorted((x, step) for step, x in costs.items() if not math.isnan(x)):
                if len(kept) < self._keep and self._ensure_copy(step):
                    kept.append(step)
            if kept:
                dropped = [checkpoint_name(step) for step in costs if step not in kept]
                rank_checkpoints(self._target, [*map(checkpoint_name, kept)], dropped)
        hosts.barrier()  # Other processes wait here until the copies can be read.
        return False

    def _ensure_copy(self, step: int) -> bool:
        name = checkpoint_name(step)
        original, copy = self._source / name, index_path(self._target / name)
        # A copy that is there before its step has been trained comes from an abandoned run.
        is_new = step >= self._first_step and step not in self._handled
        self._handled.add(step)
        if index_path(original).exists():
            if is_new or not copy.exists():
                copy_checkpoint(original, self._target)
        elif is_new and not copy.exists():
            warnings.warn(
                f"{original} is among the best, but was rotated away as its evaluation "
                "began. Raise `keep_checkpoint_max`.",
                stacklevel=2,
            )
        return copy.exists()
