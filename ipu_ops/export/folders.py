"""Gives each export a folder of its own, named by the time, that appears whole or not at all.

A local folder is written under a hidden name and then renamed. A URL has no atomic rename, so there
the file that describes the export is written last, and a folder without one is no export.
"""

import contextlib
import errno
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path

from ipu_ops import errors
from ipu_ops.devices import hosts
from ipu_ops.files import (
    AnyPath,
    PathLike,
    RemotePath,
    as_path,
    copy_file,
    files_under,
    names_in,
    remove_tree,
    replace_file,
)

_DESCRIPTIONS = ("model.json", "saved_model.pb", "saved_model.pbtxt")  # Ours, and TensorFlow's.


class ExportFolder:
    """The folder of one future export under `base`. The arguments are checked at once.

    Args:
        assets: The files to copy into the export's `assets.extra` folder, by their names there.
    """

    def __init__(self, base: PathLike, assets: Mapping[str, PathLike]) -> None:
        self._base = as_path(base, "export_dir_base").absolute()
        self._assets = _checked_assets(assets)

    def write(self, fill: Callable[[Path], object]) -> str:
        """Calls `fill` on the chief, with a local path that does not exist. Returns the export."""
        with hosts.failing_together():
            name = self._write(fill).name if hosts.is_chief() else ""
        return str(self._base / hosts.from_chief(name))

    def _write(self, fill: Callable[[Path], object]) -> AnyPath:
        if isinstance(self._base, RemotePath):
            with tempfile.TemporaryDirectory() as folder:
                return _upload(self._filled(Path(folder, "export"), fill), self._base)
        partial = _hidden_in(self._base)
        try:
            return _publish(self._filled(partial, fill))
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def _filled(self, folder: Path, fill: Callable[[Path], object]) -> Path:
        fill(folder)
        for name, source in self._assets.items():
            copy_file(source, folder / "assets.extra" / name)
        return folder


def exports_in(base: PathLike) -> list[AnyPath]:
    """Returns the folders of the whole exports under `base`, oldest first."""
    folders = _numbered(as_path(base))
    return [x for x in folders if isinstance(x, Path) or set(names_in(x)) & set(_DESCRIPTIONS)]


def remove_export(folder: AnyPath) -> None:
    """Deletes an export, in such an order that what a failure leaves is not taken for one."""
    if isinstance(folder, Path):
        shutil.rmtree(folder.rename(_hidden_in(folder.parent)))
        return
    for name in set(names_in(folder)) & set(_DESCRIPTIONS):
        (folder / name).unlink()
    remove_tree(folder)


def _checked_assets(assets: Mapping[str, PathLike]) -> dict[Path, AnyPath]:
    if not isinstance(assets, Mapping):
        raise TypeError(f"`assets_extra` must map names to files, got {type(assets).__name__}.")
    copies = {Path(name): as_path(x, "assets_extra").absolute() for name, x in assets.items()}
    if len(copies) < len(assets):
        raise ValueError(f"Two of the assets {list(assets)} would be one file. Rename one.")
    for name, source in copies.items():
        if name.anchor or not name.parts or ".." in name.parts:
            raise ValueError(f"An asset's name must be a path inside the export, got '{name}'.")
        if not source.is_file():
            raise errors.NotFoundError(f"The asset '{name}' has no file at {source}.")
    return copies


def _hidden_in(base: Path) -> Path:
    return base / f".{uuid.uuid4().hex}.partial"


def _numbered(base: AnyPath) -> list[AnyPath]:
    return [base / name for name in sorted(filter(str.isdecimal, names_in(base)), key=int)]


def _next_number(base: AnyPath) -> int:
    """Returns the Unix time, or a higher number if that is needed to sort last."""
    return max([int(time.time()), *(int(folder.name) + 1 for folder in _numbered(base))])


def _publish(partial: Path) -> Path:
    number = _next_number(partial.parent)
    while True:
        try:
            return partial.rename(partial.with_name(str(number)))
        except OSError as error:
            if error.errno not in (errno.EEXIST, errno.ENOTEMPTY):
                raise
            number += 1  # Another process has just taken it.


def _upload(local: Path, base: RemotePath) -> RemotePath:
    claim = _claim(base)
    folder, names = claim.parent, sorted(files_under(local))
    try:
        for name in (name for name in names if name not in _DESCRIPTIONS):
            copy_file(local / name, folder / name)
        claim.unlink()  # The files now keep other writers out.
        for name in (name for name in names if name in _DESCRIPTIONS):
            replace_file(folder / name, (local / name).read_bytes())
    except Exception:
        with contextlib.suppress(OSError):  # The store may still be failing.
            remove_export(folder)
        raise
    return folder


def _claim(base: RemotePath) -> RemotePath:
    """Returns a marker file in a new folder, to which no other process will write an export.

    Each writer leaves a marker and then looks for others. Of two, at least one sees the other.
    """
    number = _next_number(base)
    while True:
        marker = base / str(number) / f".{uuid.uuid4().hex}.claim"
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()
        if set(names_in(marker.parent)) <= {marker.name}:
            return marker
        marker.unlink()
        number += 1 + uuid.uuid4().int % 2  # Two that both gave way must not meet for ever.
