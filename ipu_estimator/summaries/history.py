"""Stores each checkpoint's evaluation results, for early stopping and `BestCheckpointHook`."""

import contextlib
import json
import math
import time
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ipu_estimator.checkpoints import locks
from ipu_estimator.checkpoints.listing import LISTING
from ipu_ops import errors
from ipu_ops.files import AnyPath, PathLike, RemotePath, as_path, folders_in

_FORMAT_VERSION = 1
_FILE = "history.json"
_ANNOUNCED = ".scoring"
_POLL_SECONDS = 2
# When this process last fetched each history at a URL, and the contents. A write drops its entry.
_fetched: dict[AnyPath, tuple[float, bytes]] = {}

Scores = dict[int, dict[str, float]]
"""The scalar results of evaluations, in order of step."""


def eval_directory(model_dir: str, name: str | None) -> AnyPath:
    folder = f"eval_{name}" if name else "eval"
    if Path(folder).name != folder or "\\" in folder:
        raise ValueError(f"An evaluation's `name` cannot hold a path separator, got {name!r}.")
    return as_path(model_dir) / folder


def eval_directories(model_dir: AnyPath) -> list[AnyPath]:
    """Returns the folder of each evaluation in `model_dir`."""
    return [folder for folder in folders_in(model_dir) if folder.name.partition("_")[0] == "eval"]


def scalars_of(results: Mapping[Any, Any]) -> dict[str, float]:
    """Returns the real-valued scalars among an evaluation's results, without "global_step"."""
    return {
        str(name): float(value)
        for name, value in results.items()
        if name != "global_step" and isinstance(value, np.integer | np.floating | np.bool_)
    }


class History:
    """The `history.json` file in an evaluation's directory, which holds the results by step."""

    def __init__(self, directory: PathLike) -> None:
        self._path = as_path(directory) / _FILE

    def read(self) -> Scores:
        try:
            document = json.loads(self._path.read_text("utf-8"))
            errors.check_format(self._path, document["format_version"], _FORMAT_VERSION)
            return {
                int(step): {name: float(value) for name, value in metrics.items()}
                for step, metrics in document["steps"].items()
            }
        except FileNotFoundError:
            return {}
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            problem = f"is damaged ({error!r}). Restore it, or delete it to forget those results"
            raise errors.InvalidArgumentError(f"{self._path} {problem}.") from error

    def stamp(self, *, may_lag: bool = False) -> Hashable:
        """Returns a token that changes whenever the file does, or `None` if there is no file.

        Args:
            may_lag: At a URL, allow another process's write to go unnoticed for two seconds, so
                that a training loop does not wait for the store each time.
        """
        if isinstance(self._path, RemotePath):
            when, contents = _fetched.get(self._path, (-math.inf, b""))
            if not may_lag or time.monotonic() - when >= _POLL_SECONDS:
                contents = self._path.read_bytes() if self._path.exists() else b""
                _fetched[self._path] = time.monotonic(), contents
            return contents or None
        try:
            status = self._path.stat()
        except FileNotFoundError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns

    def announce(self, step: int) -> None:
        """Records that `step` is being evaluated, so that training keeps that checkpoint."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with locks.write_lock(self._path.parent):
            locks.replace_locked(self._path.with_name(_ANNOUNCED), str(step))

    def announced(self) -> set[int]:
        """Returns the step of the most recently started evaluation, as a set that may be empty."""
        with contextlib.suppress(FileNotFoundError, ValueError):
            return {int(self._path.with_name(_ANNOUNCED).read_text("utf-8"))}
        return set()

    def record(self, step: int, results: Mapping[Any, Any]) -> None:
        """Adds an evaluation's scalar results. A metric already recorded at `step` is unchanged."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with locks.write_lock(self._path.parent):
            scores = self.read()
            self._write(scores | {step: scalars_of(results) | scores.get(step, {})})

    def forget_after(self, last_step: int) -> None:
        with locks.write_lock(self._path.parent):
            scores = self.read()
            if any(step > last_step for step in scores):
                self._write({step: scores[step] for step in scores if step <= last_step})

    def _write(self, scores: Scores) -> None:
        steps = {
            step: {name: x if math.isfinite(x) else str(x) for name, x in scores[step].items()}
            for step in sorted(scores)
        }
        document = {"format_version": _FORMAT_VERSION, "steps": steps}
        locks.replace_locked(self._path, json.dumps(document, indent=1) + "\n")
        _fetched.pop(self._path, None)


def rewind_histories(model_dir: str, restored_step: int | None) -> None:
    """Deletes the evaluation results after `restored_step`, since those steps are trained again."""
    home = as_path(model_dir).resolve()
    for path in (folder / _FILE for folder in eval_directories(home)):
        if not path.exists():
            continue
        if (other := path.parent.resolve().parent) != home and (other / LISTING).exists():
            raise errors.FailedPreconditionError(
                f"{path.parent} is a link into the run in {other}, whose scores training would "
                "change. Remove the link, or replace it with a copy."
            )
        History(path.parent).forget_after(-1 if restored_step is None else restored_step)
