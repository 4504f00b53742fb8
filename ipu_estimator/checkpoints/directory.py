"""The checkpoints of a directory: which is the newest, and which are kept."""

import contextlib
import json
import re
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ipu_estimator.checkpoints import locks
from ipu_estimator.checkpoints.storage import (
    Checkpoint,
    DamagedCheckpointError,
    Encoded,
    delete_data,
    index_path,
    read_checkpoint,
)
from ipu_ops import errors
from ipu_ops.runtime import PathLike, hosts, replace_file

_ESTIMATOR_INDEX = re.compile(r"model\.ckpt-(\d+)\.index")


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
    prefix = Path(directory, name or f"model.ckpt-{checkpoint.step}")
    try:
        prefix.parent.mkdir(parents=True, exist_ok=True)
        with locks.writing_alone(prefix.parent):
            encoded.store(prefix)
            _list_and_rotate(prefix, keep_max, keep_every_n_hours)
            delete_data(prefix, keep=encoded.data_id)
            for other in prefix.parent.iterdir():  # Rotated just now, or left by a killed write.
                if _family(other.name) == _family(prefix.name) and not index_path(other).exists():
                    delete_data(other)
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


def read_at(path: PathLike, read: Callable[[str], Checkpoint] = read_checkpoint) -> Checkpoint:
    """Reads a prefix, or a directory's newest. All processes must call it, and get the same."""
    is_directory = Path(path).is_dir() and not index_path(path).exists()
    prefix, checkpoint = (read_newest(path, read) if is_directory else None) or (str(path), None)
    agreed = hosts.from_chief(prefix)
    return checkpoint if checkpoint and agreed == prefix else read(agreed)


def _newest_first(directory: PathLike) -> Iterator[str]:
    """The listed prefixes, and then any others, in case the list itself is damaged."""
    locks.await_write(directory)
    folder = Path(directory)
    listing = _read_listing(folder)
    listed = listing["model_checkpoint_path"] + listing["all_model_checkpoint_paths"][::-1]
    yield from (str(folder / name) for name in dict.fromkeys(listed))
    matches = (_ESTIMATOR_INDEX.fullmatch(path.name) for path in folder.glob("*.index"))
    steps = sorted({int(match[1]) for match in matches if match}, reverse=True)
    names = (f"model.ckpt-{step}" for step in steps)
    yield from (str(folder / name) for name in names if name not in listed)


def _family(name: str) -> str:
    return re.sub(r"-\d+$", "", name)


def _read_listing(directory: Path) -> defaultdict[str, list[str]]:
    """Parses the file `checkpoint`, skipping lines that give neither a checkpoint nor a time."""
    listing = defaultdict(list)
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        text = (directory / "checkpoint").read_text("utf-8", errors="replace")
        for key, quoted in re.findall(r'^(\w+_paths?): (".+")', text, re.M):
            with contextlib.suppress(ValueError):
                listing[key].append(Path(json.loads(quoted)).name)
        for key, seconds in re.findall(r"^(\w+_timestamps?): (\d+\.?\d*)", text, re.M):
            listing[key].append(seconds)
    return listing


def _list_and_rotate(latest: Path, keep_max: int | None, keep_every_n_hours: float | None) -> None:
    """Lists `latest` in the file `checkpoint`, and only then deletes the indexes it displaces."""
    directory, now = latest.parent, time.time()
    listing = _read_listing(directory)
    times = map(float, listing["all_model_checkpoint_timestamps"])
    written = {name: next(times, now) for name in listing["all_model_checkpoint_paths"]}
    written.pop(latest.name, None)
    written[latest.name] = now
    names = [name for name in written if index_path(directory / name).exists()]
    family = [name for name in names if _family(name) == _family(latest.name)]
    displaced = family[:-keep_max] if keep_max else []
    kept = [name for name in names if name not in displaced]
    last_preserved = float(next(iter(listing["last_preserved_timestamp"]), now))
    expired = []
    for name in displaced:
        if keep_every_n_hours and written[name] >= last_preserved + 3600 * keep_every_n_hours:
            last_preserved = written[name]
        else:
            expired.append(name)
    if expired:  # They stay listed until they are gone, or a kill would leave them there for ever.
        _write_listing(directory, {name: written[name] for name in expired + kept}, last_preserved)
        for name in expired:
            index_path(directory / name).unlink(missing_ok=True)
    _write_listing(directory, {name: written[name] for name in kept}, last_preserved)


def _write_listing(directory: Path, written: dict[str, float], last_preserved: float) -> None:
    """`written` has the time of each name, with the latest last."""
    lines = [
        f"model_checkpoint_path: {json.dumps([*written][-1])}",
        *(f"all_model_checkpoint_paths: {json.dumps(name)}" for name in written),
        *(f"all_model_checkpoint_timestamps: {seconds:.3f}" for seconds in written.values()),
        f"last_preserved_timestamp: {last_preserved:.3f}",
    ]
    replace_file(directory / "checkpoint", "\n".join(lines) + "\n")
