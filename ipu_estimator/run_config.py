"""How an estimator runs: its layout on the IPUs, and when it saves and logs."""

import copy
import difflib
import math
import numbers
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple, Self

from ipu_ops import IPUConfig, arguments
from ipu_ops.extend import System
from ipu_ops.files import absolute_path

__all__ = ["IPURunConfig", "RunConfig"]


class _IPURunFields(NamedTuple):
    iterations_per_loop: int
    ipu_options: IPUConfig | None
    num_replicas: int
    num_shards: int
    ordinal: int
    prefetch_depth: int | None
    compile_summary: bool
    autosharding: bool


class IPURunConfig(_IPURunFields):
    """The IPU part of a `RunConfig`, as a named tuple that is checked when it is made.

    >>> options = IPUConfig()
    >>> options.auto_select_ipus = 8
    >>> IPURunConfig(100, options, num_replicas=4, num_shards=2).iterations_per_loop
    100

    Attributes:
        iterations_per_loop: Steps in each run of the device loop. Hooks run between those runs.
        ipu_options: An `IPUConfig` to apply in each `train`, `evaluate` and `predict`. `None` keeps
            the current IPU configuration.
        num_replicas: Copies of the model, each with its own batch at every step.
        num_shards: IPUs in each copy. `num_replicas * num_shards` must be the device's IPU count.
        ordinal: Selects `/device:IPU:<ordinal>`.
        prefetch_depth: Must be from 0 to 255, and has no effect.
        compile_summary: Whether `train` writes the compile report for TensorBoard. `True` raises
            `ValueError` unless `ipu_options` turns profiling on.
        autosharding: Lets a model without `ipu_shard` scopes occupy `num_shards` IPUs.
    """

    __slots__ = ()

    def __new__(
        cls,
        iterations_per_loop: int = 1,
        ipu_options: IPUConfig | None = None,
        num_replicas: int = 1,
        num_shards: int = 1,
        ordinal: int = 0,
        prefetch_depth: int | None = None,
        compile_summary: bool = False,
        autosharding: bool = False,
    ) -> Self:
        if not isinstance(ipu_options, IPUConfig | None):
            expected = "None or come from `IPUConfig()` or `create_ipu_config()`"
            raise arguments.wrong_type("ipu_options", expected, ipu_options)
        config = super().__new__(
            cls,
            arguments.count("iterations_per_loop", iterations_per_loop),
            ipu_options,
            arguments.count("num_replicas", num_replicas),
            arguments.count("num_shards", num_shards),
            arguments.size("ordinal", ordinal),
            prefetch_depth,
            arguments.flag("compile_summary", compile_summary),
            arguments.flag("autosharding", autosharding),
        )
        check_ipu_count(config)
        if compile_summary and not (ipu_options and ipu_options.reports.profiling):
            raise ValueError("`compile_summary` needs `ipu_options` with profiling turned on.")
        return config

    @classmethod
    def _make(cls, iterable: Iterable[Any]) -> Self:  # type: ignore[override]
        return cls(*iterable)  # `_replace` comes through here, and would skip the checks.


def check_ipu_count(run_config: IPURunConfig) -> None:
    """Raises `ValueError` unless the selected device has `num_replicas * num_shards` IPUs."""
    needed = run_config.num_replicas * run_config.num_shards
    demand = (
        f"IPURunConfig needs {needed} IPU(s) "
        f"(num_replicas={run_config.num_replicas} times num_shards={run_config.num_shards})"
    )
    if run_config.ipu_options is None:
        if needed > 1:
            raise ValueError(
                f"{demand}, but `ipu_options` is missing. To use several devices, pass an "
                f"IPUConfig with `auto_select_ipus = {needed}`."
            )
        return
    counts = System.ipu_counts(run_config.ipu_options)
    if run_config.ordinal >= len(counts):
        raise ValueError(
            f"ordinal={run_config.ordinal}, but `ipu_options` has only {len(counts)} device(s), "
            "numbered from 0. Lower it, or give `auto_select_ipus` one count per device."
        )
    if counts[run_config.ordinal] != needed:
        raise ValueError(
            f"{demand}, but `ipu_options` gives /device:IPU:{run_config.ordinal} "
            f"{counts[run_config.ordinal]}. Change one of them so that they agree."
        )


def _setting(name: str) -> Any:
    return property(lambda self: self._settings[name])


class RunConfig:
    """Where an estimator keeps its files, and how often it saves and logs.

    Every argument is also a read-only property, and `replace` makes a changed copy.

    >>> config = RunConfig(IPURunConfig(iterations_per_loop=100), model_dir="runs/mnist")
    >>> config.save_checkpoints_steps, config.save_checkpoints_secs
    (None, 600)
    >>> config = config.replace(save_checkpoints_steps=1000)
    >>> config.save_checkpoints_steps, config.save_checkpoints_secs
    (1000, None)

    Args:
        ipu_run_config: `None` means `IPURunConfig()`.
        master: Remote servers are not supported, so it must be `None`, `""` or `"local"`.

    Keyword Args:
        model_dir: The directory or URL for checkpoints and summaries. It is made absolute.
        tf_random_seed: Seeds initial values and random operations.
        save_summary_steps: Steps between summaries, by default 100. 0 or `None` writes none.
        save_checkpoints_steps: Steps between checkpoints.
        save_checkpoints_secs: Seconds between checkpoints. Set at most one of the two intervals.
            Omitting both means 600 seconds. Passing only `None` or 0 turns checkpoints off.
        keep_checkpoint_max: How many recent checkpoints stay, by default 5. 0 or `None` keeps all.
        keep_checkpoint_every_n_hours: Also keeps one older checkpoint for each such period.
        log_step_count_steps: Steps between logs of the loss, by default 100, or `None`. If
            summaries are on, `global_step/sec` is logged and written at the same interval.
        session_config: Accepted for ported programs, and has no effect.
        resume_input: Whether training continues the data from the checkpoint's position. `None`
            does so only if the call that wrote the checkpoint was interrupted.
        progress_bar: Whether to show a progress bar. `None` shows it on a terminal, and otherwise
            writes plain lines to standard error, unless logging is set up to show the loss.
        run_eagerly: Calls `model_fn` for every step and replica with real values, so that `print`,
            `if` and a debugger see numbers. It is much slower.
    """

    ipu_run_config: IPURunConfig = _setting("ipu_run_config")
    master: str | None = _setting("master")
    model_dir: str | None = _setting("model_dir")
    tf_random_seed: int | None = _setting("tf_random_seed")
    save_summary_steps: int | None = _setting("save_summary_steps")
    save_checkpoints_steps: int | None = _setting("save_checkpoints_steps")
    save_checkpoints_secs: float | None = _setting("save_checkpoints_secs")
    keep_checkpoint_max: int | None = _setting("keep_checkpoint_max")
    keep_checkpoint_every_n_hours: float | None = _setting("keep_checkpoint_every_n_hours")
    log_step_count_steps: int | None = _setting("log_step_count_steps")
    session_config: object = _setting("session_config")
    resume_input: bool | None = _setting("resume_input")
    progress_bar: bool | None = _setting("progress_bar")
    run_eagerly: bool | None = _setting("run_eagerly")

    def __init__(
        self, ipu_run_config: IPURunConfig | None = None, master: str | None = None, **settings: Any
    ) -> None:
        defaults = {name: default for name, (default, _) in _SETTINGS.items()}
        if settings.keys().isdisjoint(_INTERVALS):
            defaults["save_checkpoints_secs"] = 600
        settings.update(ipu_run_config=ipu_run_config, master=master)
        self._settings = _updated(defaults, settings)

    def replace(self, **settings: Any) -> Self:
        """Returns a changed copy. Setting `save_checkpoints_steps` or `_secs` clears the other."""
        changed = copy.copy(self)
        changed._settings = _updated(self._settings, settings)
        return changed

    def __repr__(self) -> str:
        return f"RunConfig({', '.join(f'{k}={v!r}' for k, v in self._settings.items())})"


def _updated(settings: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    for name in changes.keys() - _SETTINGS.keys():
        _check_unknown_keyword(name, changes[name])
    changes = {
        name: None if changes[name] is None else check(name, changes[name])
        for name, (_, check) in _SETTINGS.items()
        if name in changes
    }
    intervals = [f"{name}={changes[name]}" for name in _INTERVALS if changes.get(name)]
    if len(intervals) > 1:
        raise ValueError(f"Set only one checkpoint interval, but got {' and '.join(intervals)}.")
    updated = {**settings, **dict.fromkeys(_INTERVALS if intervals else ()), **changes}
    return updated | {"ipu_run_config": updated["ipu_run_config"] or IPURunConfig()}


def _check_unknown_keyword(name: str, value: object) -> None:
    if name not in _DISTRIBUTION_KEYWORDS:
        (nearest,) = difflib.get_close_matches(name, _SETTINGS, n=1, cutoff=0)
        owner = "Pass it to IPURunConfig." if name in IPURunConfig._fields else None
        raise TypeError(f"RunConfig has no `{name}`. {owner or f'Did you mean `{nearest}`?'}")
    if value is not None:
        raise ValueError(
            f"`{name}` configures TensorFlow's distributed runtime, which is not used. Remove it. "
            "Replicas come from `IPURunConfig(num_replicas=...)`, and workers from "
            "`jax.distributed`."
        )


def _ipu_run_config(name: str, value: object) -> IPURunConfig:
    if not isinstance(value, IPURunConfig):
        raise arguments.wrong_type(name, "of type IPURunConfig", value)
    return value


def _step_interval(name: str, value: object) -> int | None:
    return arguments.size(name, value) or None


def _time_interval(name: str, value: Any) -> float | None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise arguments.wrong_type(name, "a number", value)
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"`{name}` must be finite and at least 0, or None, but got {value}.")
    return (int(value) if isinstance(value, numbers.Integral) else float(value)) or None


def _directory(name: str, value: object) -> str:
    if not (path := arguments.path(name, value)):
        raise ValueError(f"`{name}` is empty. Name a directory, or pass None for a temporary one.")
    return absolute_path(name, path)


def _master(name: str, value: object) -> object:
    if arguments.text(name, value) not in ("", "local"):
        raise ValueError(
            f"`{name}` names the TensorFlow server {value!r}, but an estimator runs in this "
            "process. Remove it. Workers come from `jax.distributed`."
        )
    return value


# Each keyword's default, and the check for a value other than None.
_SETTINGS: Mapping[str, tuple[Any, arguments.Check]] = {
    "ipu_run_config": (None, _ipu_run_config),
    "master": (None, _master),
    "model_dir": (None, _directory),
    "tf_random_seed": (None, partial(arguments.size, minimum=-math.inf)),
    "save_summary_steps": (100, arguments.size),
    "save_checkpoints_steps": (None, _step_interval),
    "save_checkpoints_secs": (None, _time_interval),
    "keep_checkpoint_max": (5, arguments.size),
    "keep_checkpoint_every_n_hours": (10000, _time_interval),
    "log_step_count_steps": (100, _step_interval),
    "session_config": (None, lambda name, value: value),
    "resume_input": (None, arguments.flag),
    "progress_bar": (None, arguments.flag),
    "run_eagerly": (False, arguments.flag),
}
_INTERVALS = ("save_checkpoints_steps", "save_checkpoints_secs")
_DISTRIBUTION_KEYWORDS = {
    "cluster",
    "device_fn",
    "eval_distribute",
    "evaluation_master",
    "experimental_distribute",
    "experimental_max_worker_delay_secs",
    "protocol",
    "session_creation_timeout_secs",
    "train_distribute",
}
