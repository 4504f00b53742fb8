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
_FILE_BYTES = 2**20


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
    """Collects records and stores them in batches, since a store cannot append.

    An object store gets the growing file again, up to a megabyte, so that listings stay short. On
    any other store a failed write could harm the earlier events, so each batch is a new file.
    """

    directory: RemotePath
    header: Callable[[], bytes]
    _waiting: bytearray = dataclasses.field(default_factory=bytearray)
    _stored: bytes = b""
    _name: str = ""
    _process: int | None = None
    _flushed_at: float = -math.inf

    def append(self, record: bytes) -> None:
        if self._process != os.getpid():  # A forked process leaves its parent's events alone.
            self._process = os.getpid()
            self.discard()
        self._waiting += record
        is_due = time.monotonic() - self._flushed_at >= _BATCH_SECONDS
        if is_due or len(self._waiting) >= _FILE_BYTES:
            self.flush()

    def flush(self) -> None:
        if not self._waiting or self._process != os.getpid():
            return
        if self._stored and not (self.directory / self._name).exists():
            self._stored, self._name = b"", ""
        self._name = self._name or _new_name()  # A second attempt overwrites the first.
        contents = (self._stored or self.header()) + self._waiting
        self.directory.mkdir(parents=True, exist_ok=True)
        (self.directory / self._name).write_bytes(contents)
        self._flushed_at = time.monotonic()
        if self.directory.is_object_store and len(contents) < _FILE_BYTES:
            self._stored, self._waiting = contents, bytearray()
        else:
            self.discard()

    def discard(self) -> None:
        """Drops the waiting records. Later ones go to a new file."""
        self._stored, self._waiting, self._name = b"", bytearray(), ""


def _new_name() -> str:
    # TensorBoard reads files in the order of their names, so the time comes first.
    return f"events.out.tfevents.{time.time():.6f}.{secrets.token_hex(4)}"
