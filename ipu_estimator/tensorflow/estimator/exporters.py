"""The exporters that `train_and_evaluate` calls after each evaluation."""

import abc
import glob
import os
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from ipu_estimator.global_step import GLOBAL_STEP
from ipu_estimator.summaries.events import read_scalars
from ipu_estimator.tensorflow.estimator.estimators import argument_names
from ipu_estimator.tensorflow.estimator.run_config import absolute_directory
from ipu_ops.export import exports_in, remove_export
from ipu_ops.extend import hosts
from ipu_ops.files import AnyPath, as_path, files_under

Results = Mapping[str, Any]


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
    """Exports each evaluated checkpoint, and keeps the newest `exports_to_keep` (`None`: all)."""

    def __init__(
        self,
        name: str,
        serving_input_receiver_fn: Callable[[], Any] | None,
        assets_extra: Mapping[str, Any] | None = None,
        as_text: bool = False,
        exports_to_keep: int | None = 5,
    ) -> None:
        if exports_to_keep is not None and exports_to_keep <= 0:
            raise ValueError(f"`exports_to_keep` must be positive or None, got {exports_to_keep}.")
        if not callable(serving_input_receiver_fn):
            raise ValueError(
                f"`serving_input_receiver_fn` must be a function, got {serving_input_receiver_fn}."
            )
        self._name, self._exports_to_keep = name, exports_to_keep
        self._arguments = serving_input_receiver_fn, assets_extra, as_text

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
        if not self._wants(estimator, export_path, eval_result, is_the_final_export):
            return None
        path = estimator.export_saved_model(export_path, *self._arguments, checkpoint_path)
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
        assets_extra: Mapping[str, Any] | None = None,
        as_text: bool = False,
    ) -> None:
        super().__init__(name, serving_input_receiver_fn, assets_extra, as_text, None)

    def _wants(self, estimator: Any, export_path: str, results: Results, is_final: bool) -> bool:
        return is_final


def _has_lower_loss(best_eval_result: Results, current_eval_result: Results) -> bool:
    return bool(current_eval_result["loss"] < best_eval_result["loss"])


class BestExporter(LatestExporter):
    """Exports each checkpoint that is better than all earlier ones.

    Args:
        event_file_pattern: Matches, in `model_dir`, the events with the results of earlier runs.
        compare_fn: Returns whether `current_eval_result` is better than `best_eval_result`.
    """

    def __init__(
        self,
        name: str = "best_exporter",
        serving_input_receiver_fn: Callable[[], Any] | None = None,
        event_file_pattern: str | None = "eval/*.tfevents.*",
        compare_fn: Callable[..., bool] = _has_lower_loss,
        assets_extra: Mapping[str, Any] | None = None,
        as_text: bool = False,
        exports_to_keep: int | None = 5,
    ) -> None:
        wanted = argument_names(_has_lower_loss)
        if not callable(compare_fn) or sorted(argument_names(compare_fn)) != wanted:
            raise ValueError(f"`compare_fn` must be a function with the arguments {wanted}.")
        super().__init__(name, serving_input_receiver_fn, assets_extra, as_text, exports_to_keep)
        self._event_file_pattern, self._compare_fn = event_file_pattern, compare_fn
        self._best: dict[str, Results | None] = {}  # By `export_path`.

    def _wants(self, estimator: Any, export_path: str, results: Results, is_final: bool) -> bool:
        if export_path not in self._best:
            self._best[export_path] = None
            for earlier in self._history(estimator, results) if _exports(export_path) else ():
                self._is_new_best(export_path, earlier)
        return bool(hosts.from_chief(self._is_new_best(export_path, results)))

    def _is_new_best(self, export_path: str, results: Results) -> bool:
        best = self._best[export_path]
        if best is None or self._compare_fn(best_eval_result=best, current_eval_result=results):
            self._best[export_path] = results
            return True
        return False

    def _history(self, estimator: Any, current: Results) -> list[Results]:
        if not self._event_file_pattern:
            return []
        folder = as_path(absolute_directory("model_dir", estimator.model_dir))
        scores = read_scalars(_matches(self._event_file_pattern, folder)).items()
        return [x | {GLOBAL_STEP: step} for step, x in scores if step != current.get(GLOBAL_STEP)]


def _matches(pattern: str, folder: AnyPath) -> list[AnyPath]:
    if isinstance(folder, Path):
        return [folder / x for x in glob.glob(pattern, root_dir=folder)]  # noqa: PTH207 (may be absolute)
    pattern = pattern.removeprefix(f"{folder}/")
    return [folder / x for x in files_under(folder) if PurePosixPath("/", x).match(f"/{pattern}")]


def _exports(export_path: str) -> list[AnyPath]:
    return exports_in(os.fsdecode(export_path))
