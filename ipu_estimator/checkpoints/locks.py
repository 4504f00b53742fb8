"""Keeps the writers of a directory apart, and lets its readers wait for them."""

import contextlib
import errno
import os
import shutil
import sys
from collections.abc import Iterator
from concurrent import futures
from pathlib import Path

from ipu_ops import errors
from ipu_ops.files import PathLike, opened, replace_file

_TEMPORARY = ".locked.tmp"
_trained: dict[Path, object] = {}
_pending: dict[futures.Future[str], Path] = {}


@contextlib.contextmanager
def writing_alone(directory: Path) -> Iterator[None]:
    """Makes writers take turns, or one would delete the checkpoint that another is writing."""
    with contextlib.ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            descriptor = stack.enter_context(opened(directory, os.O_RDONLY))
            with contextlib.suppress(OSError):  # Some network file systems have no locks.
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                # Closing would not release it if a data loader has forked in the meantime.
                stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
                for litter in directory.glob(f".*{_TEMPORARY}"):  # Its writer was killed.
                    _delete(litter)
        yield


def replace_locked(path: Path, contents: str | bytes) -> None:
    """`replace_file` inside `writing_alone`, whose next use clears what a kill leaves."""
    replace_file(path, contents, _TEMPORARY)


@contextlib.contextmanager
def temporary_locked(directory: Path, name: str) -> Iterator[Path]:
    """A hidden path for use inside `writing_alone`. It is cleared afterwards, or after a kill."""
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
def training_alone(model_dir: PathLike) -> Iterator[None]:
    """Refuses a second trainer, in this process or another."""
    directory, claim = Path(model_dir).resolve(), object()
    refusal = errors.FailedPreconditionError(
        f"Another `train` is using {model_dir}, and the two would overwrite each other's "
        "checkpoints. Stop it, or train into another `model_dir`."
    )
    if _trained.setdefault(directory, claim) is not claim:
        raise refusal
    with contextlib.ExitStack() as stack:
        stack.callback(_trained.pop, directory)
        directory.mkdir(parents=True, exist_ok=True)
        if sys.platform != "win32":
            import fcntl

            lock = directory / ".trainer.lock"
            descriptor = stack.enter_context(opened(lock, os.O_WRONLY | os.O_CREAT))
            try:
                # Unlike `flock`, it ends with this process even if forked data loaders live on.
                fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    raise refusal from None
            if not os.fstat(descriptor).st_nlink:  # A rival held it until just now, and deleted it.
                raise refusal
            stack.callback(lock.unlink, missing_ok=True)
        yield


def announce_write(directory: PathLike, write: futures.Future[str]) -> None:
    _pending[write] = Path(directory).resolve()
    write.add_done_callback(_pending.pop)


def await_write(directory: PathLike) -> None:
    """Lets a background write of this process end. Its error is for whoever started it."""
    if writes := _pending.copy():  # Resolving a path is slow.
        folder = Path(directory).resolve()
        futures.wait([write for write in writes if writes[write] == folder])


if sys.platform != "win32":  # A forked child has no thread that would finish them.
    os.register_at_fork(after_in_child=_pending.clear)
