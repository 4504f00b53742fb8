"""The specs that a `model_fn` returns, and their validation."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Final

from ipu_estimator.hooks.base import SessionRunHook, checked_hooks
from ipu_estimator.hooks.chief import on_chief
from ipu_estimator.metrics import Metric
from ipu_ops.arrays import as_array
from ipu_ops.optimizers import Optimizer


class ModeKeys:
    """The values of a `model_fn`'s and an `input_fn`'s `mode`."""

    TRAIN: Final = "train"
    EVAL: Final = "eval"
    PREDICT: Final = "infer"


LOSS_METRIC_KEY: Final = "loss"

_HOOK_FIELDS = {
    ModeKeys.TRAIN: "training_hooks",
    ModeKeys.EVAL: "evaluation_hooks",
    ModeKeys.PREDICT: "prediction_hooks",
}


class Spec:
    """The base class of what a `model_fn` returns. Fields that `mode` does not use are ignored."""

    mode: str

    def __post_init__(self) -> None:
        if self.mode not in _HOOK_FIELDS:
            raise ValueError(f"`mode` must be one of ModeKeys {list(_HOOK_FIELDS)}: {self.mode!r}.")
        self._hooks()

    def _hooks(self) -> list[SessionRunHook]:
        field = _HOOK_FIELDS[self.mode]
        return checked_hooks(field, getattr(self, field))

    def _require(self, *fields: str) -> None:
        for field in fields:
            if getattr(self, field) is None:
                raise ValueError(f"{type(self).__name__} needs `{field}` in mode {self.mode!r}.")

    def _replace(self, **changes: Any) -> Any:
        """Returns a copy with some fields changed, as TensorFlow's named tuple does."""
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]


class StepSpec(Spec):
    """The base class of `EstimatorSpec` and `IPUEstimatorSpec`, which validates their fields."""

    predictions: Any
    loss: Any
    train_op: Any
    eval_metric_ops: Mapping[str, Metric] | None
    eval_metrics: Any = None
    host_call: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_call("host_call", self.host_call, (list,))
        check_call("eval_metrics", self.eval_metrics, (list, dict))
        if self.mode == ModeKeys.PREDICT:
            self._require("predictions")
            return
        self._require("loss")
        if (loss := as_array(self.loss)).size != 1:
            raise ValueError(f"`loss` must have one element, got shape {loss.shape}. Reduce it.")
        if self.mode == ModeKeys.TRAIN:
            self._require("train_op")
            parts = self.train_op if isinstance(self.train_op, list | tuple) else [self.train_op]
            if any(callable(part) or isinstance(part, Optimizer) for part in parts):
                raise TypeError(
                    "`train_op` must be the result of an update, such as "
                    f"`optimizer.minimize(loss)`, got {self.train_op!r:.80}."
                )
        elif self.eval_metric_ops is not None:
            if self.eval_metrics is not None:
                raise ValueError(
                    "Give `eval_metric_ops` (on the device) or `eval_metrics` (on the host), but "
                    "not both."
                )
            check_metrics("`eval_metric_ops`", self.eval_metric_ops)


@dataclasses.dataclass(frozen=True, eq=False)
class EstimatorSpec(StepSpec):
    """What a `model_fn` returns for one step, with the fields of `tf.estimator.EstimatorSpec`.

    The fields that are not listed here mean the same as in `IPUEstimatorSpec`.

    Attributes:
        export_outputs: What an export returns in place of `predictions`: an array, a dict of
            arrays, or TensorFlow's dict of signatures.
        training_chief_hooks: Hooks that run before `training_hooks`. In a job of several processes,
            only the first process runs them.
        scaffold: Must be `None`.
    """

    mode: str
    predictions: Any = None
    loss: Any = None
    train_op: Any = None
    eval_metric_ops: Mapping[str, Metric] | None = None
    export_outputs: Any = None
    training_chief_hooks: Any = None
    training_hooks: Any = None
    scaffold: Any = None
    evaluation_hooks: Any = None
    prediction_hooks: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.scaffold is not None:
            raise ValueError(
                "A `scaffold` sets up a TensorFlow session, and there is none here. Leave it out. "
                "For first values use initializers or `warm_start_from`, for other set-up a hook's "
                "`after_create_session`, and for saving `RunConfig` or a `CheckpointSaverHook`."
            )

    def _hooks(self) -> list[SessionRunHook]:
        given = self.training_chief_hooks if self.mode == ModeKeys.TRAIN else None
        return [*map(on_chief, checked_hooks("training_chief_hooks", given)), *super()._hooks()]


@dataclasses.dataclass(frozen=True, eq=False)
class IPUEstimatorSpec(StepSpec):
    """What a `model_fn` returns for one step: its results, and functions to run on the host.

    Attributes:
        predictions: For PREDICT: an array or a dict of arrays.
        loss: For TRAIN and EVAL: an array with one element.
        train_op: For TRAIN: the result of an update, or any array.
        eval_metric_ops: Metrics by name, which are summed on the device.
        eval_metrics: `(fn, list or dict of arrays)`. After each loop, `fn` gets the arrays of all
            its steps on the host, and returns metrics by name.
        host_call: For TRAIN: `(fn, list of arrays)`. After each loop, `fn` is called on the host
            once for each step, with replica 0's values.
    """

    mode: str
    predictions: Any = None
    loss: Any = None
    train_op: Any = None
    eval_metric_ops: Mapping[str, Metric] | None = None
    eval_metrics: Any = None
    host_call: Any = None
    training_hooks: Any = None
    evaluation_hooks: Any = None
    prediction_hooks: Any = None


def check_metrics(what: str, metrics: Any) -> None:
    if not isinstance(metrics, Mapping):
        raise TypeError(f"{what} must be a dict of metrics, got {type(metrics).__name__}.")
    for name, metric in metrics.items():
        if name in (LOSS_METRIC_KEY, "global_step"):
            raise ValueError(f"A metric cannot be named {name!r}, which `evaluate` reports itself.")
        if not isinstance(metric, Metric):
            raise TypeError(
                f"Entry {name!r} of {what} must be a Metric, got {type(metric).__name__}. To "
                "average a value, use `metrics.mean(value)`."
            )


def check_call(field: str, call: Any, containers: tuple[type, ...]) -> None:
    if call is None:
        return
    if not isinstance(call, tuple):
        raise TypeError(f"`{field}` must be a tuple (function, arrays), got {type(call).__name__}.")
    if len(call) != 2:
        raise ValueError(f"`{field}` must have 2 items, (function, arrays), got {len(call)}.")
    fn, arrays = call
    if not callable(fn):
        raise TypeError(f"The first item of `{field}` must be callable, got {type(fn).__name__}.")
    if not isinstance(arrays, containers):
        kinds = " or ".join(container.__name__ for container in containers)
        raise TypeError(
            f"The second item of `{field}` must be a {kinds}, got {type(arrays).__name__}."
        )
