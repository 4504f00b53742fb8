"""Writes the files of a checkpoint in format 2, or one process's share of them."""

import json
import secrets
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ipu_estimator.checkpoints import chunks, contents, trees
from ipu_estimator.checkpoints.contents import Checkpoint
from ipu_estimator.checkpoints.layout import index_path
from ipu_estimator.checkpoints.locks import replace_locked
from ipu_estimator.checkpoints.shares import share_out
from ipu_ops.extend import LazyArray, hosts, regions
from ipu_ops.files import AnyPath, sync

FORMAT_VERSION = 2


class EncodedCheckpoint:
    """A checkpoint that has been validated and is ready for `store` to write it in format 2.

    Args:
        is_shared: Whether all processes of a job write it. Each must then make this object.
            Process 0 calls `make_folders`, and every process `store_share`. Process 0 then sets
            `shares` to their results, and calls `store`.
    """

    def __init__(self, checkpoint: Checkpoint, *, is_shared: bool = False) -> None:
        arrays = {name: _storable(name, x) for name, x in checkpoint.variables.items()}
        shares = share_out(arrays, hosts.count() if is_shared else 1)
        self.data_id, keys = secrets.token_hex(16), trees.keys_for(list(arrays))
        self._process = 0
        if is_shared:
            self.data_id, keys = hosts.from_chief((self.data_id, keys))
            self._process = jax.process_index()
        self._entries: list[dict[str, Any]] = [
            contents.entry(name, array, checkpoint)
            | {"key": keys[name], "chunk_shape": shares[name].chunk_shape}
            for name, array in arrays.items()
            if name in keys
        ]
        self._index = contents.index_of(checkpoint, self._entries, FORMAT_VERSION, self.data_id)
        self.shares: Sequence[Mapping[str, int]] = ()
        self._unwritten = {
            file: (arrays[entry["name"]], region, entry)
            for entry in self._entries
            for (file, region), writer in zip(
                trees.chunks_of(entry), shares[entry["name"]].writers, strict=True
            )
            if writer == self._process
        }

    def detach(self) -> None:
        """Copies this process's chunks from the devices, so that programs may run on."""
        for file, (array, region, entry) in self._unwritten.items():
            if isinstance(array, jax.Array):
                copy = regions.copy(array, region)
                self._unwritten[file] = copy, regions.whole(copy.shape), entry

    def make_folders(self, prefix: AnyPath) -> None:
        """Prepares for `store_share`. Some stores fail if two writers make one folder at once."""
        folder = self.folder(prefix)
        for path in (folder, *(folder / entry["key"] for entry in self._entries)):
            path.mkdir(parents=True, exist_ok=True)

    def store_share(self, prefix: AnyPath) -> dict[str, int]:
        """Writes this process's chunks to the disk, and returns their checksums by file."""
        folder, files = self.folder(prefix), list(self._unwritten)
        metadata = {} if self._process else trees.metadata_files(self._entries)

        def write(file: str) -> int:
            if file in metadata:
                return chunks.write_file(folder / file, [metadata[file]], len(metadata[file]))
            array, region, entry = self._unwritten.pop(file)
            pieces = chunks.chunk_bytes(array, region, entry["chunk_shape"])
            return chunks.write_file(folder / file, pieces, trees.chunk_size(entry))

        try:
            checksums = chunks.in_parallel(write, everything := [*metadata, *files])
        finally:
            self._unwritten.clear()
        _sync_all(folder, everything)
        return dict(zip(files, checksums[len(metadata) :], strict=True))

    def store(self, prefix: AnyPath) -> None:
        """Writes the checkpoint, index last. A failure leaves any earlier one at `prefix` whole."""
        if not self.shares:
            self.make_folders(prefix)
        checksums = self._gathered(prefix) if self.shares else self.store_share(prefix)
        for entry in self._index["variables"]:
            entry["crc32"] = [checksums[file] for file, _ in trees.chunks_of(entry)]
        if isinstance(prefix, Path) and prefix.is_symlink():
            staged = Path(str(self.folder(prefix)))
            prefix.unlink()
            prefix.mkdir()
            staged.rename(prefix / self.data_id)
        sync(prefix)
        text = json.dumps(contents.sealed(self._index), indent=1)
        replace_locked(index_path(prefix), text + "\n")

    def folder(self, prefix: AnyPath) -> AnyPath:
        """Returns where the data is written."""
        return staged_data(prefix, self.data_id) if prefix.is_symlink() else prefix / self.data_id

    def _gathered(self, prefix: AnyPath) -> dict[str, int]:
        """Returns all checksums, after making sure that every process wrote to the same place."""
        for process, share in enumerate(self.shares):
            if share and not (path := self.folder(prefix) / next(iter(share))).exists():
                raise FileNotFoundError(
                    f"process 0 cannot find {path}, which process {process} wrote. All processes "
                    "must share the folder"
                )
        return {file: checksum for share in self.shares for file, checksum in share.items()}


def staged_data(prefix: AnyPath, data_id: str) -> AnyPath:
    """Returns where data waits to replace a link, which may point to another run's folder."""
    return prefix.with_name(f".{data_id}.staged")


def _storable(name: str, value: Any) -> Any:
    array = value if isinstance(value, jax.Array | LazyArray) else np.asarray(value)
    contents.check_numeric(name, array)
    return array


def _sync_all(folder: AnyPath, files: Iterable[str]) -> None:
    """Syncs files and their folders. A file system can serve concurrent requests with one write."""
    if isinstance(folder, Path):
        paths = {folder / x for file in map(Path, files) for x in (file, *file.parents)}
        chunks.in_parallel(_sync, list(paths))


def _sync(path: Path) -> None:
    with chunks.naming(path):
        sync(path)
