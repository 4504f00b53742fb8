"""Puts records in event files: by appending in a local folder, and in batches at a URL."""

import dataclasses
import math
import os
import secrets
import time
from collections.abc import Callable
from pathlib import Path

from ipu_ops.files import RemotePath

_BATCH_SECONDS = 60
_BATCH_BYTES = 16 * 2**20


@dataclasses.dataclass
class LocalLog:
    """Appends each record to one file, unbuffered, so that readers see it at once."""

    directory: Path
    header: Callable[[], bytes]
    _file: Path | None = None
    _process: int | None = None

    def append(self, record: bytes) -> None:
        # If the write fails, the file may end in half a record, so the next starts another.
        path, self._file = self._file, None
        if path is None or self._process != os.getpid() or not path.exists():
            self.directory.mkdir(parents=True, exist_ok=True)
            path, self._process = self.directory / _new_name(), os.getpid()
            path.write_bytes(self.header())
        with path.open("ab") as file:
            file.write(record)
        self._file = path

    def flush(self) -> None:
        """Does nothing, since no record waits."""

    def discard(self) -> None:
        """Does nothing, since no record waits."""


@dataclasses.dataclass
class RemoteLog:
    """Collects records, and writes each batch as a new file, since a store cannot append.

    No file is written twice, so a failure cannot harm the events that are already stored.
    """

    directory: RemotePath
    header: Callable[[], bytes]
    _waiting: bytearray = dataclasses.field(default_factory=bytearray)
    _name: str = ""
    _process: int | None = None
    _flushed_at: float = -math.inf

    def append(self, record: bytes) -> None:
        if not self._has_batch():
            self._waiting, self._name = bytearray(self.header()), _new_name()
            self._process = os.getpid()
        self._waiting += record
        is_due = time.monotonic() - self._flushed_at >= _BATCH_SECONDS
        if is_due or len(self._waiting) >= _BATCH_BYTES:
            self.flush()

    def flush(self) -> None:
        if self._has_batch():
            self.directory.mkdir(parents=True, exist_ok=True)
            (self.directory / self._name).write_bytes(bytes(self._waiting))
            self._flushed_at = time.monotonic()
            self.discard()

    def discard(self) -> None:
        self._waiting.clear()

    def _has_batch(self) -> bool:
        return bool(self._waiting) and self._process == os.getpid()  # Not a forked parent's.


def _new_name() -> str:
    # TensorBoard reads files in the order of their names, so the time comes first.
    return f"events.out.tfevents.{time.time():.6f}.{secrets.token_hex(4)}"
