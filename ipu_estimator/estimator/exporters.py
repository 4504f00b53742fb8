"""The exporters that `train_and_evaluate` calls after each evaluation.

Each export holds the results of its evaluation, and so the two appear at one moment. Exporters
decide from the newest export's results, which makes a kill at any moment harmless.
"""

import abc
import contextlib
import glob
import inspect
import json
import math
import numbers
import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from ipu_estimator.estimator.estimators import IPUEstimator
from ipu_estimator.global_step import GLOBAL_STEP
from ipu_estimator.summaries.events import read_scalars
from ipu_ops import arguments
from ipu_ops.export import exports_in, remove_export
from ipu_ops.extend import hosts
from ipu_ops.files import ABSENT, AnyPath, PathLike, as_path, files_under

Results = Mapping[str, Any]

_RECORD = "eval_result.json"  # In an export's `assets.extra`.


class Exporter:
    """The base class of objects that export an evaluated checkpoint."""

    @property
    @abc.abstractmethod
    def name(self) -> str:
        """The name of this exporter's folder in `<model_dir>/export`."""

    @abc.abstractmethod
    def export(
        self,
        estimator: Any,
        export_path: str,
        checkpoint_path: str,
        eval_result: Results,
        is_the_final_export: bool,
    ) -> Any:
        """Returns the path of the new export under `export_path`, or `None` if it made none."""


class LatestExporter(Exporter):
    """Exports each evaluated checkpoint.

    Args:
        name: The exports go to `<model_dir>/export/<name>`.
        serving_input_receiver_fn: Goes to `export_saved_model`, with `assets_extra` and `as_text`.
        exports_to_keep: How many of the newest exports to keep, or `None` for all.
    """

    def __init__(
        self,
        name: str,
        serving_input_receiver_fn: Callable[[], Any] | None,
        assets_extra: Mapping[str, PathLike] | None = None,
        as_text: bool = False,
        exports_to_keep: int | None = 5,
    ) -> None:
        if exports_to_keep is not None:
            arguments.integer("exports_to_keep", exports_to_keep, minimum=1)
        if not callable(serving_input_receiver_fn):
            raise ValueError(
                f"`serving_input_receiver_fn` must be a function, got {serving_input_receiver_fn}."
            )
        if _RECORD in (assets_extra or {}):
            raise ValueError(f"An exporter writes the asset {_RECORD!r} itself. Rename yours.")
        self._name, self._exports_to_keep = name, exports_to_keep
        self._receiver_fn, self._as_text = serving_input_receiver_fn, as_text
        self._assets = dict(assets_extra or {})

    @property
    def name(self) -> str:
        return self._name

    def export(
        self,
        estimator: Any,
        export_path: str,
        checkpoint_path: str,
        eval_result: Results,
        is_the_final_export: bool,
    ) -> Any:
        record = _as_record(eval_result)
        if not (path := _written_before(estimator, export_path, record)):
            if not self._wants(estimator, export_path, eval_result, is_the_final_export):
                return None
            with tempfile.TemporaryDirectory() as folder:
                (file := Path(folder, _RECORD)).write_text(record, encoding="utf-8")
                options = self._assets | {_RECORD: file}, self._as_text, checkpoint_path
                path = estimator.export_saved_model(export_path, self._receiver_fn, *options)
        if self._exports_to_keep and hosts.is_chief():
            for old in _exports(export_path)[: -self._exports_to_keep]:
                remove_export(old)
        return path

    def _wants(self, estimator: Any, export_path: str, results: Results, is_final: bool) -> bool:
        return True


class FinalExporter(LatestExporter):
    """Exports the last checkpoint of training."""

    def __init__(
        self,
        name: str,
        serving_input_receiver_fn: Callable[[], Any],
        assets_extra: Mapping[str, PathLike] | None = None,
        as_text: bool = False,
    ) -> None:
        super().__init__(name, serving_input_receiver_fn, assets_extra, as_text, None)

    def _wants(self, estimator: Any, export_path: str, results: Results, is_final: bool) -> bool:
        return is_final


def _has_lower_loss(best_eval_result: Results, current_eval_result: Results) -> bool:
    return bool(current_eval_result["loss"] < best_eval_result["loss"])


class BestExporter(LatestExporter):
    """Exports each checkpoint that is better than all earlier ones. The newest export is the best.

    Args:
        event_file_pattern: With `None`, the exports of earlier runs are not compared with. If the
            newest export does not hold its results, as when it was not written by an exporter, they
            are sought in the event files that match this pattern in `model_dir`.
        compare_fn: Returns whether `current_eval_result` is better than `best_eval_result`. The
            default prefers the lower loss.
    """

    def __init__(
        self,
        name: str = "best_exporter",
        serving_input_receiver_fn: Callable[[], Any] | None = None,
        event_file_pattern: str | None = "eval/*.tfevents.*",
        compare_fn: Callable[..., bool] = _has_lower_loss,
        assets_extra: Mapping[str, PathLike] | None = None,
        as_text: bool = False,
        exports_to_keep: int | None = 5,
    ) -> None:
        wanted = list(inspect.signature(_has_lower_loss).parameters)
        try:
            inspect.signature(compare_fn).bind(**dict.fromkeys(wanted))
        except TypeError:
            message = f"`compare_fn` must be a function with the arguments {wanted}."
            raise ValueError(message) from None
        super().__init__(name, serving_input_receiver_fn, assets_extra, as_text, exports_to_keep)
        self._event_file_pattern, self._compare_fn = event_file_pattern, compare_fn
        self._best: dict[str, Results] = {}  # What this object last wanted, by `export_path`.

    def _wants(self, estimator: Any, export_path: str, results: Results, is_final: bool) -> bool:
        with hosts.failing_together():
            is_best = hosts.is_chief() and self._is_best(estimator, export_path, results)
        if is_best := hosts.from_chief(is_best):
            self._best[export_path] = results
        return is_best

    def _is_best(self, estimator: Any, export_path: str, results: Results) -> bool:
        newest, record = _newest(export_path)
        known = self._best.get(export_path)
        if newest is None or not (known or self._event_file_pattern):
            return True
        if known and _as_record(known) == record:
            return self._beats(known, results)  # It also has the results that are not scalars.
        earlier = [json.loads(record)] if record else self._history(estimator, results)
        best = None
        for each in (*earlier, results):
            best = each if best is None or self._beats(best, each) else best
        return best is results

    def _beats(self, best: Results, results: Results) -> bool:
        if math.isnan(best.get("loss", 0)):  # No comparison would ever replace it.
            return not math.isnan(results.get("loss", 0))
        return bool(self._compare_fn(best_eval_result=best, current_eval_result=results))

    def _history(self, estimator: Any, current: Results) -> list[Results]:
        if not self._event_file_pattern:
            return []
        folder = as_path(os.fsdecode(estimator.model_dir)).absolute()
        scores = read_scalars(_matches(self._event_file_pattern, folder)).items()
        return [x | {GLOBAL_STEP: step} for step, x in scores if step != current.get(GLOBAL_STEP)]


def _as_record(results: Results | None) -> str:
    """Returns the scalar results as JSON. Equal results give equal text, whatever their types."""
    scalars = {
        str(name): round(float(value)) if name == GLOBAL_STEP else float(value)
        for name, value in (results or {}).items()
        if isinstance(value, numbers.Real | np.bool_)
    }
    return json.dumps(scalars, sort_keys=True)


def _newest(export_path: str) -> tuple[str | None, str | None]:
    """Returns the newest export and its record. Either is `None` if there is none."""
    if not (exports := _exports(export_path)):
        return None, None
    with contextlib.suppress(*ABSENT, ValueError):  # A damaged record is as good as none.
        results = json.loads((exports[-1] / "assets.extra" / _RECORD).read_bytes())
        return str(exports[-1]), _as_record(results)
    return str(exports[-1]), None


def _written_before(estimator: Any, export_path: str, record: str) -> str | None:
    """Returns the export of this same evaluation, which a JAX run offers again when it restarts."""
    if not isinstance(estimator, IPUEstimator) or GLOBAL_STEP not in json.loads(record):
        return None
    newest, its_record = hosts.from_chief(
        _newest(export_path) if hosts.is_chief() else (None, None)
    )
    return newest if its_record == record else None


def _matches(pattern: str, folder: AnyPath) -> list[AnyPath]:
    if isinstance(folder, Path):
        return [folder / x for x in glob.glob(pattern, root_dir=folder)]  # noqa: PTH207 (may be absolute)
    pattern = pattern.removeprefix(f"{folder}/")
    return [folder / x for x in files_under(folder) if PurePosixPath("/", x).match(f"/{pattern}")]


def _exports(export_path: str) -> list[AnyPath]:
    return exports_in(as_path(os.fsdecode(export_path)).absolute())
