"""The checkpoints of a directory: which is the newest, and which are kept."""

import os
import re
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from ipu_estimator.checkpoints import changes, locks
from ipu_estimator.checkpoints.listing import LISTING, Listing, read_listing, write_listing
from ipu_estimator.checkpoints.storage import (
    Checkpoint,
    DamagedCheckpointError,
    Encoded,
    find_index,
    index_path,
    names_in,
    read_checkpoint,
)
from ipu_ops import errors
from ipu_ops.runtime import PathLike, hosts, local_path

_ESTIMATOR_FAMILY = "model.ckpt"
_NUMBERED = re.compile(r"(.*)-(\d+)")


def checkpoint_name(step: int) -> str:
    """What an estimator calls its checkpoint of a step."""
    return f"{_ESTIMATOR_FAMILY}-{step}"


def write_checkpoint(
    directory: PathLike,
    checkpoint: Checkpoint,
    *,
    keep_max: int | None,
    keep_every_n_hours: float | None,
    name: str | None = None,
    is_new_run: bool = False,
) -> str:
    """Saves `checkpoint`, makes it the latest, and gives its prefix.

    Args:
        directory: Created if need be.
        checkpoint: Replaces any other of the same name.
        keep_max: How many of the most recently written checkpoints stay; 0 or `None` for all. Only
            those count whose names differ from this one's in a final `-<step>` alone.
        keep_every_n_hours: One older checkpoint per this many hours also stays, unlisted.
        name: By default `model.ckpt-<step>`.
        is_new_run: Those that would count for `keep_max` are another run's. They stay, unlisted.
    """
    if not hosts.is_chief():
        raise RuntimeError("Only process 0 of a jax.distributed job can write checkpoints.")
    if checkpoint.step < 0 or (keep_max or 0) < 0:
        raise ValueError(f"Neither {checkpoint.step=} nor {keep_max=} may be negative.")
    encoded = Encoded(checkpoint)
    prefix = Path(directory, name or checkpoint_name(checkpoint.step))
    check_listing(prefix.parent)
    try:
        prefix.parent.mkdir(parents=True, exist_ok=True)
        with locks.writing_alone(prefix.parent):
            earlier = _rotating(prefix, is_new_run)
            changes.add(encoded, prefix)
            _list_and_rotate(prefix, earlier, keep_max, keep_every_n_hours)
            changes.finish(prefix.parent)
    except OSError as error:
        failure = type(error)(
            f"Could not write the checkpoint {prefix}: {error}. Earlier ones are unharmed. Check "
            "the disk's space and the folder's permissions."
        )
        failure.errno = error.errno
        raise failure from error
    return str(prefix)


def write_in_background(directory: PathLike, checkpoint: Checkpoint, **options: Any) -> Future[str]:
    """Starts `write_checkpoint` on a thread. Readers in this process wait for it."""
    write = Future[str]()

    def run() -> None:
        try:
            write.set_result(write_checkpoint(directory, checkpoint, **options))
        except BaseException as error:
            write.set_exception(error)

    locks.await_write(directory)
    # An executor would refuse the work once the main thread has ended.
    threading.Thread(target=run, name="ipu-checkpoint", daemon=False).start()
    locks.announce_write(directory, write)
    return write


def latest_checkpoint(directory: PathLike) -> str | None:
    """Gives the prefix of the checkpoint last written to `directory`, or `None` if it has none."""
    local_path("directory", directory)
    return next((p for p in _newest_first(directory) if find_index(p).exists()), None)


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
    return Path(path).is_dir() and not find_index(path).exists()


def check_listing(directory: Path) -> None:
    """Refuses to replace a file that only happens to have the list's name."""
    names = names_in(directory)
    is_in_use = any(name.endswith(".index") for name in names)  # Then it is a damaged list.
    if LISTING in names and not is_in_use and read_listing(directory).latest is None:
        raise FileExistsError(
            f"{directory / LISTING} is not a list of checkpoints, and saving there would replace "
            "it. Rename it, or use another folder."
        )


def family_of(name: str) -> str:
    """A checkpoint's name without its step."""
    return _split(name)[0]


def _split(name: str) -> tuple[str, int]:
    match = _NUMBERED.fullmatch(name)
    return (match[1], int(match[2])) if match else (name, -1)


def _newest_first(directory: PathLike) -> Iterator[str]:
    """The listed prefixes, after any that a stale list has missed, and before all others."""
    locks.await_write(directory)
    folder = Path(directory)
    listing = read_listing(folder)
    listed = [name for name in (listing.latest, *reversed(listing.kept)) if name is not None]
    for name in dict.fromkeys([*_missed(folder, listing), *listed]):
        yield str(folder / name)
    for name in _present(folder, _ESTIMATOR_FAMILY, after=-1):
        if name not in listed:
            yield str(folder / name)


def _missed(folder: Path, listing: Listing) -> list[str]:
    """Those past every step that a list by age knows of, the highest first."""
    if not (listing.latest and listing.times):
        return []
    family = family_of(listing.latest)
    last = max(step for f, step in map(_split, [listing.latest, *listing.kept]) if f == family)
    return [name for name in _present(folder, family, last) if name not in listing.superseded]


def _present(folder: Path, family: str, after: int) -> list[str]:
    """The checkpoints past a step, the highest first. Data that has lost its index counts."""
    parts = {name: _split(name) for name in (x.removesuffix(".index") for x in names_in(folder))}
    names = [name for name, (f, step) in parts.items() if f == family and step > after]
    return [name for name in sorted(names, key=_split, reverse=True) if _is_there(folder / name)]


def _is_there(prefix: Path) -> bool:
    index = index_path(prefix)  # A broken link counts, since its disk may not be mounted yet.
    return os.path.lexists(index) or prefix.is_symlink() or changes.has_unmarked_data(prefix)


def _rotating(latest: Path, is_new_run: bool) -> dict[str, float]:
    """When each earlier checkpoint was written, of those that writers here have added.

    Those are the ones listed with a time, and the ones that a kill kept off the list.
    """
    directory, now = latest.parent, time.time()
    times = dict(read_listing(directory).times)
    for name, _ in changes.marks(directory):
        times.setdefault(name, now)
    return {
        name: written
        for name, written in times.items()
        if name != latest.name
        and index_path(directory / name).exists()
        and not (is_new_run and family_of(name) == family_of(latest.name))
    }


def _list_and_rotate(
    latest: Path, earlier: dict[str, float], keep_max: int | None, keep_every_n_hours: float | None
) -> None:
    """Lists `earlier` and then `latest`, and only then drops the ones that they displace."""
    directory, now = latest.parent, time.time()
    written, (family, step) = earlier | {latest.name: now}, _split(latest.name)
    relatives = [name for name in written if family_of(name) == family]
    displaced = relatives[:-keep_max] if keep_max else []
    kept = [name for name in written if name not in displaced]
    last_preserved = read_listing(directory).last_preserved
    last_preserved = now if last_preserved is None else last_preserved
    expired = []
    for name in displaced:
        if keep_every_n_hours and written[name] >= last_preserved + 3600 * keep_every_n_hours:
            last_preserved = written[name]
        else:
            expired.append(name)

    def write(names: list[str]) -> None:
        superseded = [name for name in _present(directory, family, step) if name not in names]
        write_listing(directory, names, written, last_preserved, superseded)

    if expired:  # They stay listed until they are gone, or a kill would leave them there for ever.
        write(expired + kept)
        for name in expired:
            changes.drop(directory / name)
    write(kept)
