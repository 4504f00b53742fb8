"""`tf.estimator.RunConfig`."""

import copy
import json
import math
import numbers
import os
from collections.abc import Mapping
from typing import Any, Self

import tensorflow as tf

from ipu_estimator import run_config
from ipu_ops.files import absolute_path, hide_secrets

_UNSET: Any = object()
_INTERVALS = ("save_checkpoints_steps", "save_checkpoints_secs")
_COUNTS = ("save_summary_steps", "save_checkpoints_steps", "keep_checkpoint_max")
_NOT_NEGATIVE = (*_COUNTS, "save_checkpoints_secs", "experimental_max_worker_delay_secs")
_POSITIVE = (
    "keep_checkpoint_every_n_hours",
    "log_step_count_steps",
    "session_creation_timeout_secs",
)
_USE_LAUNCH = "To train in several processes, start the program with `ipu-estimator launch`."
_REFUSED = {
    "device_fn": "The estimator places each op itself, on the device or on the host.",
    "experimental_distribute": f"Pass `train_distribute` and `eval_distribute`. {_USE_LAUNCH}",
}


class TaskType:
    """The values of `RunConfig.task_type`."""

    CHIEF, EVALUATOR, MASTER, PS, WORKER = "chief", "evaluator", "master", "ps", "worker"


def _setting(name: str) -> Any:
    return property(lambda self: getattr(self, f"_{name}"))


class RunConfig:
    """`tf.estimator.RunConfig`: where an estimator keeps its files, and when it saves and logs.

    Each argument is a read-only property, backed by the attribute `_<name>`. A subclass lets
    `replace` change a setting of its own by adding the name to `_replaceable`.

    The properties that describe a cluster are those of one machine, which is its chief.
    `TF_CONFIG` may name that one task, and a `model_dir`.
    """

    _replaceable: tuple[str, ...] = (
        "model_dir",
        "tf_random_seed",
        "session_config",
        "train_distribute",
        "eval_distribute",
        "protocol",
        "checkpoint_save_graph_def",
        *_NOT_NEGATIVE,
        *_POSITIVE,
        *_REFUSED,
    )

    model_dir: str | None = _setting("model_dir")
    tf_random_seed: int | None = _setting("tf_random_seed")
    save_summary_steps: int | None = _setting("save_summary_steps")
    save_checkpoints_steps: int | None = _setting("save_checkpoints_steps")
    save_checkpoints_secs: float | None = _setting("save_checkpoints_secs")
    session_config: Any = _setting("session_config")
    keep_checkpoint_max: int | None = _setting("keep_checkpoint_max")
    keep_checkpoint_every_n_hours: float | None = _setting("keep_checkpoint_every_n_hours")
    log_step_count_steps: int | None = _setting("log_step_count_steps")
    train_distribute: Any = _setting("train_distribute")
    eval_distribute: Any = _setting("eval_distribute")
    device_fn: None = _setting("device_fn")
    protocol: str | None = _setting("protocol")
    experimental_max_worker_delay_secs: Any = _setting("experimental_max_worker_delay_secs")
    session_creation_timeout_secs: float = _setting("session_creation_timeout_secs")
    checkpoint_save_graph_def: bool = _setting("checkpoint_save_graph_def")
    cluster_spec: Any = _setting("cluster_spec")
    task_type: str = _setting("task_type")
    service: Any = _setting("service")
    master: str = _setting("master")
    evaluation_master: str = _setting("evaluation_master")
    is_chief: bool = _setting("is_chief")
    task_id: int = _setting("task_id")
    global_id_in_cluster: int = _setting("global_id_in_cluster")
    num_ps_replicas: int = _setting("num_ps_replicas")
    num_worker_replicas: int = _setting("num_worker_replicas")

    def __init__(
        self,
        model_dir: Any = None,
        tf_random_seed: int | None = None,
        save_summary_steps: int | None = 100,
        save_checkpoints_steps: int | None = _UNSET,
        save_checkpoints_secs: float | None = _UNSET,
        session_config: Any = None,
        keep_checkpoint_max: int | None = 5,
        keep_checkpoint_every_n_hours: float | None = 10000,
        log_step_count_steps: int | None = 100,
        train_distribute: Any = None,
        device_fn: Any = None,
        protocol: str | None = None,
        eval_distribute: Any = None,
        experimental_distribute: Any = None,
        experimental_max_worker_delay_secs: float | None = None,
        session_creation_timeout_secs: float = 7200,
        checkpoint_save_graph_def: bool = True,
    ) -> None:
        given = {name: value for name, value in locals().items() if name in RunConfig._replaceable}
        if save_checkpoints_steps is save_checkpoints_secs is _UNSET:
            given["save_checkpoints_secs"] = 600
        environment = _tf_config()
        given["model_dir"] = agreed_directory(model_dir, environment.get("model_dir"), "TF_CONFIG")
        _update(self, {name: None if value is _UNSET else value for name, value in given.items()})
        self._cluster_spec, self._task_type = _only_task(environment)
        self._service = environment.get("service")
        self._master = self._evaluation_master = ""
        self._task_id = self._global_id_in_cluster = self._num_ps_replicas = 0
        self._is_chief, self._num_worker_replicas = True, 1

    def replace(self, **kwargs: Any) -> Self:
        """Returns a changed copy. Setting `save_checkpoints_steps` or `_secs` clears the other."""
        if unknown := sorted(kwargs.keys() - set(self._replaceable)):
            raise ValueError(
                f"Replacing {', '.join(unknown)} is not supported. `replace` takes "
                f"{', '.join(sorted(self._replaceable))}."
            )
        changed = copy.copy(self)
        _update(changed, kwargs)
        return changed


def engine_config(config: RunConfig) -> run_config.RunConfig:
    """Returns the settings of `config` that the estimator engine takes, on one replica."""
    counts = {name: getattr(config, name) for name in (*_COUNTS, "log_step_count_steps")}
    return run_config.RunConfig(
        model_dir=config.model_dir and absolute_directory("model_dir", config.model_dir),
        tf_random_seed=config.tf_random_seed,
        session_config=config.session_config,
        save_checkpoints_secs=_if_finite(config.save_checkpoints_secs),
        keep_checkpoint_every_n_hours=_if_finite(config.keep_checkpoint_every_n_hours),
        **{name: whole_steps(count) for name, count in counts.items()},
    )


def whole_steps(count: Any) -> Any:
    """Rounds up a number of steps, which programs compute by division. Infinity gives `None`."""
    if not isinstance(count, numbers.Real):
        return count
    return None if count == math.inf else math.ceil(count)


def absolute_directory(argument: str, path: Any) -> str:
    """Returns the absolute form of a path or URL as TensorFlow takes it, which is as bytes too."""
    return absolute_path(argument, os.fsdecode(path))


def agreed_directory(argument: Any, other: Any, source: str) -> str | None:
    """Returns the `model_dir` that was given as an argument or in `source`, as it was written."""
    given = [_checked("model_dir", path) for path in (argument, other) if path is not None]
    if len({absolute_directory("model_dir", path) for path in given}) > 1:
        raise ValueError(f"`model_dir` is {given[0]}, but {source} has {given[1]}. Give only one.")
    return given[0] if given else None


def _update(config: RunConfig, settings: Mapping[str, Any]) -> None:
    intervals = [name for name in _INTERVALS if settings.get(name) is not None]
    if len(intervals) > 1:
        raise ValueError(f"`{'` and `'.join(intervals)}` cannot be both set. Give only one.")
    for name, value in {**dict.fromkeys(_INTERVALS if intervals else ()), **settings}.items():
        setattr(config, f"_{name}", None if value is None else _checked(name, value))


def _if_finite(number: float | None) -> float | None:
    return None if number == math.inf else number


def _checked(name: str, value: Any) -> Any:
    if name in _REFUSED:
        raise ValueError(f"`{name}` is not supported. Remove it. {_REFUSED[name]}")
    if expected := _unmet_demand(name, value):
        raise ValueError(f"`{name}` must be {expected}, but got {value!r:.80}.")
    if name == "model_dir":
        absolute_directory(name, value)
        return hide_secrets(os.fsdecode(value))
    return value


def _unmet_demand(name: str, value: Any) -> str | None:
    is_number = isinstance(value, numbers.Real)
    if name in _NOT_NEGATIVE and not (is_number and value >= 0):
        return "a number >= 0"
    if name in _POSITIVE and not (is_number and value > 0):
        return "a number > 0"
    if name == "tf_random_seed" and not isinstance(value, numbers.Integral):
        return "an integer"
    if name == "model_dir" and not (isinstance(value, str | bytes | os.PathLike) and value):
        return "a non-empty path, or None for a temporary folder"
    if name == "session_config" and not isinstance(value, tf.compat.v1.ConfigProto):
        return "a `tf.ConfigProto`"
    if name == "protocol" and value not in ("grpc", "grpc+verbs"):
        return "'grpc' or 'grpc+verbs'"
    return None


def _tf_config() -> dict[str, Any]:
    text = os.environ.get("TF_CONFIG") or "{}"
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError) as error:
        raise ValueError(f"TF_CONFIG must hold a JSON object, but it is {text!r:.200}.") from error


def _only_task(environment: Mapping[str, Any]) -> tuple[Any, str]:
    """Returns the cluster of `TF_CONFIG` and this process's role, if it has no other task."""
    cluster = tf.train.ClusterSpec(environment.get("cluster") or {})
    tasks = [job for job in cluster.jobs for _ in cluster.task_indices(job)] or [TaskType.WORKER]
    task = environment.get("task") or {}
    role = task.get("type", tasks[0])
    if tasks != [role] or int(task.get("index", 0)) or role in (TaskType.PS, TaskType.EVALUATOR):
        raise ValueError(
            f"TF_CONFIG makes this process the task {task} in a cluster of {tasks}, but "
            f"TensorFlow's servers are not used. Unset it. {_USE_LAUNCH}"
        )
    return cluster, role
