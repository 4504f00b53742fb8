"""The checkpoints of a directory: which is the newest, and which are kept."""

import re
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ipu_estimator.checkpoints import locks
from ipu_estimator.checkpoints.listing import read_listing, write_listing
from ipu_estimator.checkpoints.storage import (
    Checkpoint,
    DamagedCheckpointError,
    Encoded,
    delete_data,
    index_path,
    read_checkpoint,
)
from ipu_ops import errors
from ipu_ops.runtime import PathLike, hosts

_ESTIMATOR_INDEX = re.compile(r"model\.ckpt-(\d+)\.index")


def checkpoint_name(step: int) -> str:
    """What an estimator calls its checkpoint of a step."""
    return f"model.ckpt-{step}"


def write_checkpoint(
    directory: PathLike,
    checkpoint: Checkpoint,
    *,
    keep_max: int | None,
    keep_every_n_hours: float | None,
    name: str | None = None,
) -> str:
    """Saves `checkpoint`, makes it the latest, and gives its prefix.

    Args:
        directory: Created if need be.
        checkpoint: Replaces any other of the same name.
        keep_max: How many of the most recently written checkpoints stay; 0 or `None` for all. Only
            those count whose names differ from this one's in a final `-<step>` alone.
        keep_every_n_hours: One older checkpoint per this many hours also stays, unlisted.
        name: By default `model.ckpt-<step>`.
    """
    if not hosts.is_chief():  # Elsewhere, Orbax would silently write no data.
        raise RuntimeError("Only process 0 of a jax.distributed job can write checkpoints.")
    if checkpoint.step < 0 or (keep_max or 0) < 0:
        raise ValueError(f"Neither {checkpoint.step=} nor {keep_max=} may be negative.")
    encoded = Encoded(checkpoint)
    prefix = Path(directory, name or checkpoint_name(checkpoint.step))
    try:
        prefix.parent.mkdir(parents=True, exist_ok=True)
        with locks.writing_alone(prefix.parent):
            _commit(encoded, prefix, keep_max, keep_every_n_hours)
    except (OSError, ValueError) as error:  # Orbax's storage reports the system's as ValueErrors.
        failure = (type(error) if isinstance(error, OSError) else OSError)(
            f"Could not write the checkpoint {prefix}: {error}. Earlier ones are unharmed. Check "
            "the disk's space and the folder's permissions."
        )
        failure.errno = getattr(error, "errno", None)
        raise failure from error
    return str(prefix)


def write_in_background(directory: PathLike, checkpoint: Checkpoint, **options: Any) -> Future[str]:
    """Starts `write_checkpoint` on a thread. Readers in this process wait for it."""
    locks.await_write(directory)
    thread = ThreadPoolExecutor(1, thread_name_prefix="ipu-checkpoint")
    write = thread.submit(write_checkpoint, Path(directory).absolute(), checkpoint, **options)
    thread.shutdown(wait=False)
    locks.announce_write(directory, write)
    return write


def latest_checkpoint(directory: PathLike) -> str | None:
    """Gives the prefix of the checkpoint last written to `directory`, or `None` if it has none."""
    return next((p for p in _newest_first(directory) if index_path(p).exists()), None)


def read_newest(
    directory: PathLike, read: Callable[[str], Checkpoint] = read_checkpoint
) -> tuple[str, Checkpoint] | None:
    """The prefix and the contents of the newest whole checkpoint, with a warning for any skipped.

    Raises:
        errors.InvalidArgumentError: There are some, and all are damaged.
    """
    tried, faults = list[str](), list[str]()
    for prefix in _newest_first(directory):
        tried.append(prefix)
        try:
            checkpoint = read(prefix)
        except (DamagedCheckpointError, errors.NotFoundError) as error:
            if list(_newest_first(directory))[: len(tried)] != tried:
                return read_newest(directory, read)  # A trainer rotated it away as we read.
            faults.append(f"{prefix} ({error.__cause__ or 'its index is missing'})")
            continue
        for fault in faults:
            warnings.warn(f"Skipping the damaged checkpoint {fault}, for {prefix}.", stacklevel=2)
        return prefix, checkpoint
    if faults:
        raise DamagedCheckpointError(
            None,
            None,
            f"Every checkpoint in {directory} is damaged: {'; '.join(faults)}. Restore one from a "
            "copy, or to start afresh, use an empty directory.",
        )
    return None


def read_agreed(
    directory: PathLike, read: Callable[[str], Checkpoint] = read_checkpoint
) -> Checkpoint | None:
    """The newest that the chief finds. All processes must call it, and get the same."""
    prefix, checkpoint = read_newest(directory, read) or (None, None)
    if (agreed := hosts.from_chief(prefix)) == prefix:
        return checkpoint
    return read(agreed) if agreed else None


def read_at(path: PathLike, read: Callable[[str], Checkpoint] = read_checkpoint) -> Checkpoint:
    """Reads a prefix, or a directory's newest. All processes must call it, and get the same."""
    chosen, wants_newest = hosts.from_chief((str(path), is_directory(path)))
    return (read_agreed(chosen, read) if wants_newest else None) or read(chosen)


def is_directory(path: PathLike) -> bool:
    """Tells a directory of checkpoints from a prefix, which is a folder too."""
    return Path(path).is_dir() and not index_path(path).exists()


def _newest_first(directory: PathLike) -> Iterator[str]:
    """The listed prefixes, and then any others, in case the list itself is damaged."""
    locks.await_write(directory)
    folder = Path(directory)
    listing = read_listing(folder)
    listed = [name for name in (listing.latest, *reversed(listing.kept)) if name is not None]
    yield from (str(folder / name) for name in dict.fromkeys(listed))
    matches = (_ESTIMATOR_INDEX.fullmatch(path.name) for path in folder.glob("*.index"))
    steps = sorted({int(match[1]) for match in matches if match}, reverse=True)
    names = map(checkpoint_name, steps)
    yield from (str(folder / name) for name in names if name not in listed)


def _family(name: str) -> str:
    return re.sub(r"-\d+$", "", name)


def _commit(
    encoded: Encoded, prefix: Path, keep_max: int | None, keep_every_n_hours: float | None
) -> None:
    """Stores, lists and rotates, and finishes what killed writes have left undone."""
    directory = prefix.parent
    # Only this mark tells one that a kill kept off the list from one that is unlisted on purpose.
    (directory / f".{prefix.name}.unlisted").touch()
    encoded.store(prefix)
    marks = {mark.stem[1:]: mark for mark in sorted(directory.glob(".*.unlisted"))}
    _list_and_rotate(prefix, [*marks], keep_max, keep_every_n_hours)
    delete_data(prefix, keep=encoded.data_id)
    for other in directory.iterdir():  # Rotated just now, or left by a killed write.
        is_ours = other.name in marks or _family(other.name) == _family(prefix.name)
        if is_ours and not index_path(other).exists():
            delete_data(other)
    for mark in marks.values():
        mark.unlink(missing_ok=True)


def _list_and_rotate(
    latest: Path, unlisted: list[str], keep_max: int | None, keep_every_n_hours: float | None
) -> None:
    """Lists `unlisted` and then `latest`, and only then deletes the indexes that they displace."""
    directory, now = latest.parent, time.time()
    listing = read_listing(directory)
    earlier = (name for name in listing.kept + unlisted if name != latest.name)
    written = {name: listing.times.get(name, now) for name in earlier} | {latest.name: now}
    names = [name for name in written if index_path(directory / name).exists()]
    family = [name for name in names if _family(name) == _family(latest.name)]
    displaced = family[:-keep_max] if keep_max else []
    kept = [name for name in names if name not in displaced]
    last_preserved = now if listing.last_preserved is None else listing.last_preserved
    expired = []
    for name in displaced:
        if keep_every_n_hours and written[name] >= last_preserved + 3600 * keep_every_n_hours:
            last_preserved = written[name]
        else:
            expired.append(name)
    if expired:  # They stay listed until they are gone, or a kill would leave them there for ever.
        write_listing(directory, expired + kept, written, last_preserved)
        for name in expired:
            index_path(directory / name).unlink(missing_ok=True)
    write_listing(directory, kept, written, last_preserved)
