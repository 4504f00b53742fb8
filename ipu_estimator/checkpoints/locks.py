"""Locks that serialise a directory's writers, and let readers wait for background writes.

A URL has no locks, and a killed process could not release one. There, only the threads of a process
take turns. Of two trainers, the later takes over: it replaces the token in the file `.trainer`, and
the earlier one raises when it finds that, before it writes or deletes anything more.
"""

import contextlib
import errno
import os
import secrets
import shutil
import sys
import threading
from collections.abc import Iterator
from concurrent import futures
from pathlib import Path

from ipu_ops import errors
from ipu_ops.files import ABSENT, AnyPath, PathLike, RemotePath, as_path, opened, replace_file

_TEMPORARY = ".locked.tmp"
_TRAINER = ".trainer"
_training_dirs: dict[AnyPath, bytes] = {}
_url_locks: dict[RemotePath, threading.Lock] = {}
_pending: dict[futures.Future[str], AnyPath] = {}


@contextlib.contextmanager
def write_lock(directory: AnyPath) -> Iterator[None]:
    """Locks `directory`, so that no writer deletes a checkpoint that another is writing."""
    with contextlib.ExitStack() as stack:
        if isinstance(directory, RemotePath):
            stack.enter_context(_url_locks.setdefault(directory.resolve(), threading.Lock()))
            check_trainer(directory)
        elif sys.platform != "win32":
            import fcntl

            descriptor = stack.enter_context(opened(directory, os.O_RDONLY))
            with contextlib.suppress(OSError):  # Some network file systems have no locks.
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                # Closing would not release it if a data loader has forked in the meantime.
                stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
                for stale in directory.glob(f".*{_TEMPORARY}"):  # Left by a crashed writer.
                    _delete(stale)
        yield


def replace_locked(path: AnyPath, contents: str | bytes) -> None:
    """Atomically replaces a file. The caller must hold the `write_lock` of its directory."""
    check_trainer(path.parent)
    replace_file(path, contents, _TEMPORARY)


@contextlib.contextmanager
def temporary_locked(directory: Path, name: str) -> Iterator[Path]:
    """Yields a temporary path in `directory`, then deletes it. The caller holds `write_lock`."""
    path = directory / f".{name}{_TEMPORARY}"
    try:
        yield path
    finally:
        _delete(path)


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def training_lock(model_dir: PathLike) -> Iterator[None]:
    """Locks `model_dir` for one `train`. Raises `FailedPreconditionError` if it is locked."""
    directory, claim = as_path(model_dir).resolve(), secrets.token_hex().encode()
    refusal = errors.FailedPreconditionError(
        f"Another `train` is using {model_dir}, and the two would overwrite each other's "
        "checkpoints. Stop it, or train into another `model_dir`."
    )
    if _training_dirs.setdefault(directory, claim) is not claim:
        raise refusal
    with contextlib.ExitStack() as stack:
        stack.callback(_training_dirs.pop, directory)
        directory.mkdir(parents=True, exist_ok=True)
        if isinstance(directory, RemotePath):
            stack.enter_context(_taking_over(directory, claim))
        elif sys.platform != "win32":
            import fcntl

            lock = directory / ".trainer.lock"
            descriptor = stack.enter_context(opened(lock, os.O_WRONLY | os.O_CREAT))
            try:
                # Unlike `flock`, this lock is not inherited by forked data loaders.
                fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    raise refusal from None
            if not os.fstat(descriptor).st_nlink:  # Another trainer has just deleted the file.
                raise refusal
            stack.callback(lock.unlink, missing_ok=True)
        yield


@contextlib.contextmanager
def _taking_over(model_dir: RemotePath, token: bytes) -> Iterator[None]:
    (model_dir / _TRAINER).write_bytes(token)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):  # It would hide the error that ended the training.
            if _token_in(model_dir) == token:
                (model_dir / _TRAINER).unlink()


def check_trainer(directory: AnyPath) -> None:
    """Raises if `directory` is in a URL that another process's `train` has taken over."""
    for model_dir, token in _training_dirs.copy().items():
        if not isinstance(model_dir, RemotePath) or not isinstance(directory, RemotePath):
            continue
        if directory.resolve().is_relative_to(model_dir) and _token_in(model_dir) != token:
            raise errors.FailedPreconditionError(
                f"Another `train` has started in {model_dir}, or {_TRAINER} was deleted there. "
                "This one stops, so that the two do not overwrite each other's checkpoints."
            )


def _token_in(model_dir: RemotePath) -> bytes | None:
    with contextlib.suppress(*ABSENT):
        return (model_dir / _TRAINER).read_range()
    return None


def announce_write(directory: PathLike, write: futures.Future[str]) -> None:
    """Registers a background write, so that `await_write` waits for it."""
    _pending[write] = as_path(directory).resolve()
    write.add_done_callback(_pending.pop)


def await_write(directory: PathLike) -> None:
    """Waits for this process's background writes to `directory`, ignoring their errors."""
    if writes := _pending.copy():  # Resolving a path is slow.
        folder = as_path(directory).resolve()
        futures.wait([write for write in writes if writes[write] == folder])


if sys.platform != "win32":  # A forked child lacks the threads that finish the pending writes.
    os.register_at_fork(after_in_child=_pending.clear)
    os.register_at_fork(after_in_child=_url_locks.clear)
