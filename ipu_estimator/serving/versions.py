"""Loads the newest export in a folder, and replaces it when a newer one appears."""

import contextlib
import gc
import logging
import threading
import weakref
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

from ipu_ops import errors
from ipu_ops.export import ArrayType, Axis, Runner, exports_in, load_exported
from ipu_ops.files import AnyPath, files_under, names_in

Shapes: TypeAlias = tuple[tuple[int, ...], ...]

_logger = logging.getLogger("ipu_estimator")
_MOST_WARMED = 64


class Version:
    """One loaded export, which runs on few batch sizes if its examples are independent."""

    def __init__(self, number: int, model: Runner, max_batch_size: int) -> None:
        self.number, self.model, self.max_batch_size = number, model, max_batch_size
        self._recent: dict[Shapes, None] = {}
        self._lock = threading.Lock()

    def run(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Returns the model's results. Any thread may call this."""
        if not self.model.independent:
            return self._run(arrays)
        count, parts = len(arrays[0]), []
        for start in range(0, count, self.max_batch_size):
            # Pads by repeating the last example, since zeros may not be a valid input.
            rows = np.arange(start, start + self._padded(count - start)).clip(max=count - 1)
            parts.append(self._run([array[rows] for array in arrays]))
        return [np.concatenate(results)[:count] for results in zip(*parts, strict=True)]

    def recent_shapes(self) -> list[Shapes]:
        with self._lock:
            return list(self._recent)

    def usual_shapes(self) -> Iterable[Shapes]:
        """Yields each batch size if the other axes are fixed, and else only the smallest input."""
        kinds = self.model.inputs.values()
        is_fixed = not any(isinstance(n, Axis) for kind in kinds for n in kind.shape)
        most = self.max_batch_size if self.model.independent and is_fixed else 1
        for size in sorted(set(map(self._padded, range(1, most + 1)))):
            yield tuple(_smallest(kind, size) for kind in kinds)

    def warm(self, shapes: Shapes) -> None:
        """Compiles the model for inputs of these shapes, unless it takes no such inputs."""
        try:
            pairs = zip(self.model.inputs.items(), shapes, strict=True)
            arrays = self.model.convert({k: np.ones(shape, x.dtype) for (k, x), shape in pairs})
        except ValueError:
            return
        with contextlib.suppress(errors.InvalidArgumentError):  # It has compiled all the same.
            self.run(arrays)

    def _padded(self, count: int) -> int:
        return min(1 << (count - 1).bit_length(), self.max_batch_size)

    def _run(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        shapes = tuple(array.shape for array in arrays)
        with self._lock:
            self._recent.pop(shapes, None)
            self._recent[shapes] = None
            if len(self._recent) > _MOST_WARMED:
                del self._recent[next(iter(self._recent))]
        return self.model.run(arrays)


class Failure(NamedTuple):
    """Why a version did not load. It is tried again when `files` change, or are `None`."""

    message: str
    files: object


class Versions:
    """Follows the exports under `base`, which may also be one export's own folder.

    Attributes:
        current: The highest version that loads, or `None` until there is one.
        failures: The higher versions that did not load.
    """

    def __init__(self, base: AnyPath, max_batch_size: int) -> None:
        if not base.is_dir():
            raise errors.NotFoundError(f"There is no folder {base}. Name a folder of exports.")
        self.base, self._max_batch_size = base, max_batch_size
        self.current: Version | None = None
        self.failures: dict[int, Failure] = {}
        self._retired = weakref.WeakSet[Version]()
        self._stopped = threading.Event()

    def refresh(self) -> None:
        """Switches to the highest version that loads, once that is warm."""
        if self._retired:
            gc.collect()  # Tracebacks can hold an earlier version in a cycle.
        failures = {}
        for number, folder in sorted(self._folders().items(), reverse=True):
            if self.current and self.current.number == number:
                break
            if not (failure := self._try(number, folder)):
                break
            failures[number] = failure
        self.failures = failures

    def watch(self, seconds: float) -> None:
        """Calls `refresh` at this interval until `stop`. With 0, it returns at once."""
        problem = ""
        while seconds and not self._stopped.wait(seconds):
            try:
                self.refresh()
                problem = ""
            except Exception as error:  # A store's driver can raise anything.
                if problem != (problem := str(error)):
                    _logger.warning("Could not look for new versions in %s: %s", self.base, error)

    def stop(self) -> None:
        self._stopped.set()

    def _folders(self) -> dict[int, AnyPath]:
        if _is_export(self.base):
            return {int(self.base.name) if self.base.name.isdecimal() else 1: self.base}
        return {int(folder.name): folder for folder in exports_in(self.base)}

    def _try(self, number: int, folder: AnyPath) -> Failure | None:
        files, earlier = _files(folder), self.failures.get(number)
        if earlier and earlier.files == files:
            return earlier
        try:
            version = self._load(number, folder)
        except Exception as error:  # Whatever is wrong with it, the current version must go on.
            if not earlier or earlier.message != str(error):
                _logger.warning("Skipping version %d: %s", number, str(error))
            return Failure(str(error), None if isinstance(error, OSError) else files)
        if self.current:
            self._retired.add(self.current)
        self.current = version
        # A handler may keep the record, so it gets text and not the model with its weights.
        _logger.info("Serving version %d: %s", number, repr(version.model))
        if not version.model.independent:
            _logger.info("Requests run one by one, since its examples may affect each other.")
        return None

    def _load(self, number: int, folder: AnyPath) -> Version:
        if any(name.startswith("saved_model.pb") for name in names_in(folder)):
            raise ValueError(
                f"{folder} is a TensorFlow SavedModel, but `serve` runs only the exports of JAX "
                "estimators. Serve it with TensorFlow Serving, which has the same REST API."
            )
        version = Version(number, load_exported(folder), self._max_batch_size)
        recent = self.current.recent_shapes() if self.current else []
        for shapes in dict.fromkeys([*version.usual_shapes(), *recent]):
            if not self._stopped.is_set():
                version.warm(shapes)
        return version


def _is_export(folder: AnyPath) -> bool:
    return any(x.endswith(".ipu_bin") or x.startswith("saved_model.pb") for x in names_in(folder))


def _files(folder: AnyPath) -> object:
    """Returns a value that changes while a version is being copied, or when it is mended."""
    sizes = dict(files_under(folder))
    if not isinstance(folder, Path):
        return sizes
    return sizes, [(folder / name).stat().st_mtime_ns for name in sizes]


def _smallest(kind: ArrayType, batch: int) -> tuple[int, ...]:
    return tuple(
        n.nearest(1) if isinstance(n, Axis) else n if isinstance(n, int) else batch
        for n in kind.shape
    )
