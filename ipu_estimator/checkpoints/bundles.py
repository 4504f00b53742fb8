"""Reads and writes one checkpoint in TensorFlow's format.

```
model.ckpt-7.index                  TensorFlow's table of the tensors
model.ckpt-7.data-00000-of-00001    their bytes
model.ckpt-7.meta                   the graph, if there is one
model.ckpt-7.<index hash>.extras    what TensorFlow has no place for: a line of JSON, then bytes
```
"""

import contextlib
import io
import json
import re
import tempfile
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ipu_estimator.checkpoints import contents, layout
from ipu_estimator.checkpoints.contents import Bundle, Checkpoint
from ipu_estimator.checkpoints.locks import replace_locked, temporary_locked
from ipu_estimator.checkpoints.tensors import TensorReader, open_tensors, write_tensors
from ipu_estimator.global_step import GLOBAL_STEP
from ipu_ops.errors import check_format
from ipu_ops.extend import Distribution, Stored
from ipu_ops.files import AnyPath, RemotePath, copy_file, names_in, sync

EXTRAS_VERSION = 1
DATA_ID = "bundle"  # In `.pending` markers, it stands for all files of a checkpoint but the index.
_FILLER = "_IPU_ESTIMATOR_FILLER"


class EncodedBundle:
    """A checkpoint that has been validated and is ready for `store` to write it for TensorFlow."""

    data_id = DATA_ID

    def __init__(self, checkpoint: Checkpoint, bundle: Bundle) -> None:
        if not bundle.keys or "" in bundle.keys:
            raise ValueError("A TensorFlow checkpoint needs a variable, and a name for each one.")
        if missing := sorted(bundle.keys - checkpoint.variables.keys()):
            raise ValueError(f"The checkpoint has no value for its keys {missing}.")
        self._tensors = {key: _tensor(checkpoint, key) for key in bundle.keys}
        self._others = {
            name: contents.storable(name, value)
            for name, value in checkpoint.variables.items()
            if name not in bundle.keys or name in checkpoint.per_replica
        }
        self._description = json.dumps(contents.describe(checkpoint, self._others, EXTRAS_VERSION))
        self._meta_graph, self._slices = bundle.meta_graph, bundle.slices

    def store(self, prefix: AnyPath) -> None:
        """Writes the checkpoint. At every moment, `prefix` has the old one or the new one intact.

        The new data file cannot replace one that the old index still refers to. In that case, the
        checkpoint is first written with two data files, which have other names.
        """
        with _staging_folder(prefix) as folder:
            write_tensors(final := folder / "final", self._tensors, slices=self._slices)
            is_in_use = len(layout.shard_paths(prefix)) == 1
            is_atomic = isinstance(prefix, Path)
            if is_in_use and not (
                is_atomic and layout.index_digest(prefix) == layout.index_digest(final)
            ):
                shards = self._tensors, {_FILLER: np.zeros(1)}
                write_tensors(interim := folder / "interim", *shards, slices=self._slices)
                self._install(interim, prefix)
            self._install(final, prefix)
        if self._meta_graph is None:
            layout.meta_path(prefix).unlink(missing_ok=True)

    def _install(self, staged: Path, prefix: AnyPath) -> None:
        """Adds the other files to the tensors at `staged`, and moves all of them to `prefix`."""
        with staged.with_name(layout.extras_path(staged).name).open("wb") as file:
            file.write(f"{self._description}\n".encode())
            file.writelines(contents.bytes_of(array).data for array in self._others.values())
        if self._meta_graph is not None:
            layout.meta_path(staged).write_bytes(self._meta_graph)
        for paths in (layout.bundle_files(staged), [layout.index_path(staged)]):
            for path in paths:
                _move(path, layout.with_ending(prefix, path.name.removeprefix(staged.name)))
            sync(prefix.parent)


@contextlib.contextmanager
def _staging_folder(prefix: AnyPath) -> Iterator[Path]:
    """Yields an empty local folder, in which TensorFlow writes the files for `prefix`."""
    if isinstance(prefix, RemotePath):
        with tempfile.TemporaryDirectory() as name:
            yield Path(name)
    else:
        with temporary_locked(prefix.parent, DATA_ID) as folder:
            folder.mkdir()
            yield folder


def _move(source: AnyPath, target: AnyPath) -> None:
    if isinstance(source, Path) and isinstance(target, Path):
        sync(source)
        source.replace(target)
    elif target.suffix.startswith(".data-"):  # No index refers to it yet.
        copy_file(source, target)
    else:
        replace_locked(target, source.read_bytes())


@contextlib.contextmanager
def local_bundle(prefix: AnyPath) -> Iterator[Path]:
    """Yields a local prefix with the index and data files of `prefix`, for TensorFlow to read."""
    if isinstance(prefix, Path):
        yield prefix
        return
    with _staging_folder(prefix) as folder:
        layout.index_path(copy := folder / prefix.name).write_bytes(
            layout.index_path(prefix).read_bytes()
        )
        for shard in layout.shard_paths(copy):
            copy_file(prefix.with_name(shard.name), shard)
        yield copy


def load_bundle(prefix: AnyPath) -> Checkpoint:
    """Loads a TensorFlow checkpoint, together with its `.extras` file if it has one."""
    with local_bundle(prefix) as local, open_tensors(local) as reader:
        tensors = {key: reader.read(key) for key in reader.keys if key != _FILLER}
        step = saved_step(prefix, reader)
    bundle = Bundle(frozenset(tensors), _contents_of(layout.meta_path(prefix)), reader.slices)
    if (data := _contents_of(layout.extras_path(prefix))) is None:
        return Checkpoint(step, tensors, bundle=bundle)
    end = data.index(b"\n") + 1
    rest = contents.decode(_parse(prefix, data[:end]), np.frombuffer(data, np.uint8)[end:])
    return Checkpoint(rest.step, tensors | rest.variables, rest.per_replica, rest.extras, bundle)


def saved_step(prefix: AnyPath, reader: TensorReader) -> int:
    """Returns the tensor `global_step`, or else the number that ends the name, or else 0."""
    if GLOBAL_STEP in reader.keys:
        step = reader.read(GLOBAL_STEP)
        if step.size == 1 and np.issubdtype(step.dtype, np.number):
            return int(step.item())
    return int(match[1]) if (match := re.search(r"-(\d+)$", prefix.name)) else 0


def read_description(prefix: AnyPath) -> dict[str, Any] | None:
    """Returns the JSON in a checkpoint's `.extras` file, or `None` if it has no such file."""
    with contextlib.suppress(FileNotFoundError):
        extras = layout.extras_path(prefix)
        with (
            extras.open("rb")
            if isinstance(extras, Path)
            else io.BytesIO(extras.read_bytes()) as file
        ):
            return _parse(prefix, file.readline())
    return None


def bundle_stamp(prefix: AnyPath) -> Hashable:
    """Returns a value that changes when a checkpoint's tensors or its extras are rewritten."""
    extras = layout.extras_path(prefix)
    with contextlib.suppress(FileNotFoundError):
        return extras.name, layout.head(extras)
    return extras.name


def stale_files(prefix: AnyPath) -> list[AnyPath]:
    """Returns the files of `prefix` in TensorFlow's format that its index does not refer to."""
    used = layout.shard_paths(prefix)
    used += [layout.meta_path(prefix), layout.extras_path(prefix)] if used else []
    return [path for path in layout.bundle_files(prefix) if path not in used]


def orphaned_extras(directory: AnyPath) -> list[AnyPath]:
    """Returns the `.extras` files that TensorFlow left behind when it deleted their checkpoints."""
    names = names_in(directory)
    files = [match for match in map(layout.BUNDLE_FILE.fullmatch, names) if match]
    present = {match[1] for match in files if match[2].startswith("data-")}
    present |= {name.removesuffix(".index") for name in names if name.endswith(".index")}
    return [directory / x[0] for x in files if x[2].endswith(".extras") and x[1] not in present]


def _tensor(checkpoint: Checkpoint, key: str) -> np.ndarray:
    value = np.asarray(checkpoint.variables[key])
    if value.dtype.kind in "OSU":
        return value.astype(object, copy=False)
    distribution = Distribution.of(varies=key in checkpoint.per_replica)
    return np.asarray(Stored(contents.storable(key, value), distribution).merged)


def _parse(prefix: AnyPath, line: bytes) -> dict[str, Any]:
    description = json.loads(line)
    check_format(f"The checkpoint {prefix}", description["format_version"], EXTRAS_VERSION)
    if "crc32" not in description or not contents.matches_checksum(description):
        raise ValueError("the .extras file does not match its checksum")
    return description


def _contents_of(path: AnyPath) -> bytes | None:
    with contextlib.suppress(FileNotFoundError):
        return path.read_bytes()
    return None
