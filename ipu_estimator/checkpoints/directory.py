"""Writes a checkpoint to a directory, and finds and reads the directory's newest one."""

import contextlib
import warnings
from collections.abc import Callable, Collection, Iterator

from ipu_estimator.checkpoints import changes, locks, rotation
from ipu_estimator.checkpoints.bundles import EncodedBundle
from ipu_estimator.checkpoints.layout import find_index, is_bundle
from ipu_estimator.checkpoints.listing import LISTING, Listing, read_listing
from ipu_estimator.checkpoints.names import (
    ESTIMATOR_FAMILY,
    checkpoint_name,
    family_of,
    names_after,
    split_name,
)
from ipu_estimator.checkpoints.storage import (
    Checkpoint,
    DamagedCheckpointError,
    EncodedCheckpoint,
    encode,
    open_checkpoint,
    read_checkpoint,
)
from ipu_ops import errors
from ipu_ops.extend import hosts
from ipu_ops.files import AnyPath, PathLike, as_path, names_in


def write_checkpoint(
    directory: PathLike,
    checkpoint: Checkpoint,
    *,
    keep_max: int | None,
    keep_every_n_hours: float | None,
    name: str | None = None,
    spared: Collection[str] = (),
    is_new_run: bool = False,
) -> str:
    """Saves `checkpoint` in `directory`, deletes old ones, and returns its path without `.index`.

    Args:
        directory: Created if need be.
        checkpoint: Replaces any other of the same name. If it has a `bundle`, it is written in
            TensorFlow's format, and TensorFlow's own checkpoints are rotated like any others.
        keep_max: How many of the most recently written checkpoints to keep; 0 or `None` for all.
            Only checkpoints whose names equal `name`, ignoring the `-<step>`, are counted.
        keep_every_n_hours: Also keep one older checkpoint per this many hours. The file named
            `checkpoint`, which lists the recent checkpoints, omits these.
        name: By default `model.ckpt-<step>`.
        spared: Names of checkpoints that this write must keep, even beyond `keep_max`.
        is_new_run: Whether the existing checkpoints with this name are from another run. If so,
            they are removed from the `checkpoint` file, but not deleted.
    """
    if checkpoint.step < 0 or (keep_max or 0) < 0:
        raise ValueError(f"Neither {checkpoint.step=} nor {keep_max=} may be negative.")
    prefix = as_path(directory) / (name or checkpoint_name(checkpoint.step))
    write_encoded(prefix, encode(checkpoint), keep_max, keep_every_n_hours, spared, is_new_run)
    return str(prefix)


def write_encoded(
    prefix: AnyPath,
    encoded: EncodedCheckpoint | EncodedBundle,
    keep_max: int | None,
    keep_every_n_hours: float | None,
    spared: Collection[str] = (),
    is_new_run: bool = False,
) -> None:
    """Does the work of `write_checkpoint`, or what is left of it after `reserve`."""
    for_tensorflow = isinstance(encoded, EncodedBundle)
    with _writing(prefix, for_tensorflow):
        earlier = rotation.earlier_writes(prefix, is_new_run, for_tensorflow)
        changes.add(encoded, prefix)
        rotation.rotate(prefix, earlier, keep_max, keep_every_n_hours, spared)
        changes.finish(prefix.parent)


def reserve(prefix: AnyPath, encoded: EncodedCheckpoint) -> None:
    """Marks the data that the processes of a job are about to write, in case they are killed."""
    with _writing(prefix, for_tensorflow=False):
        changes.mark(prefix, encoded.data_id)
        encoded.make_folders(prefix)


@contextlib.contextmanager
def write_errors(prefix: AnyPath) -> Iterator[None]:
    """Adds the checkpoint's name, and advice, to an `OSError`."""
    try:
        yield
    except OSError as error:
        failure = type(error)(
            f"Could not write the checkpoint {prefix}: {error}. Earlier ones are unharmed. Check "
            "the space, the permissions and, for a URL, the connection."
        )
        failure.errno = error.errno
        raise failure from error


@contextlib.contextmanager
def _writing(prefix: AnyPath, for_tensorflow: bool) -> Iterator[None]:
    if not hosts.is_chief():
        raise RuntimeError(
            "Only process 0 of a jax.distributed job can write a checkpoint's index."
        )
    check_listing(prefix.parent)
    if not for_tensorflow:
        check_not_tensorflows(prefix)
    with write_errors(prefix):
        prefix.parent.mkdir(parents=True, exist_ok=True)
        with locks.write_lock(prefix.parent):
            yield


def latest_checkpoint(directory: PathLike) -> str | None:
    """Returns the prefix of the newest checkpoint in `directory`, or `None` if there is none."""
    folder = as_path(directory, "directory")
    return next((p for p in _newest_first(folder) if find_index(p).exists()), None)


def read_newest(
    directory: PathLike, read: Callable[[str], Checkpoint] = read_checkpoint
) -> tuple[str, Checkpoint] | None:
    """Returns the prefix and contents of the newest intact checkpoint, or `None` if there is none.

    It warns about each damaged checkpoint that it skips.

    Raises:
        errors.InvalidArgumentError: If the directory has checkpoints, and all are damaged.
    """
    tried, faults = list[str](), list[str]()
    for prefix in _newest_first(directory):
        tried.append(prefix)
        try:
            checkpoint = read(prefix)
        except (DamagedCheckpointError, errors.NotFoundError) as error:
            if list(_newest_first(directory))[: len(tried)] != tried:
                return read_newest(directory, read)  # A trainer deleted it during the read.
            faults.append(f"{prefix} ({error.__cause__ or 'its index is missing'})")
            continue
        for fault in faults:
            warnings.warn(f"Skipping the damaged checkpoint {fault}, for {prefix}.", stacklevel=2)
        return prefix, checkpoint
    if faults:
        raise DamagedCheckpointError(
            f"Every checkpoint in {as_path(directory)} is damaged: {'; '.join(faults)}. Restore "
            "one from a copy, or to start afresh, use an empty directory.",
        )
    return None


def read_newest_together(
    directory: PathLike, read: Callable[[str], Checkpoint] = open_checkpoint
) -> Checkpoint | None:
    """Returns the newest checkpoint that process 0 finds, or `None`. Every process must call it."""
    with hosts.failing_together():
        prefix, checkpoint = read_newest(directory, read) or (None, None)
    agreed = hosts.from_chief(prefix)
    with hosts.failing_together():
        return checkpoint if agreed == prefix else read(agreed) if agreed else None


def read_at(path: PathLike, read: Callable[[str], Checkpoint] = open_checkpoint) -> Checkpoint:
    """Reads the checkpoint at `path`, or the newest one in it if `path` is a directory.

    In a job of several processes, every process must call this.
    """
    with hosts.failing_together():
        choice = str(as_path(path)), is_directory(path)
    chosen, wants_newest = hosts.from_chief(choice)
    newest = read_newest_together(chosen, read) if wants_newest else None
    with hosts.failing_together():
        return newest or read(chosen)


def is_directory(path: PathLike) -> bool:
    """Returns whether `path` is a directory of checkpoints, and not one checkpoint's folder."""
    return as_path(path).is_dir() and not find_index(path).exists()


def check_listing(directory: AnyPath) -> None:
    """Raises `FileExistsError` if saving would overwrite an unrelated file named `checkpoint`."""
    names = names_in(directory)
    is_in_use = any(name.endswith(".index") for name in names)  # The listing is just damaged.
    if LISTING in names and not is_in_use and read_listing(directory).latest is None:
        raise FileExistsError(
            f"{directory / LISTING} is not a list of checkpoints, and saving there would replace "
            "it. Rename it, or use another folder."
        )


def check_not_tensorflows(prefix: AnyPath) -> None:
    """Raises if saving `prefix` in our format would replace or continue a TensorFlow run."""
    present = (path for path in map(as_path, _prefixes(prefix.parent)) if find_index(path).exists())
    for other in (prefix, next(present, prefix)):
        if family_of(other.name) == family_of(prefix.name) and is_bundle(other):
            raise errors.FailedPreconditionError(
                f"{other} is a TensorFlow checkpoint, and TensorFlow could not resume its run "
                f"after a JAX model has saved {prefix.name} there. Use another folder. To start "
                f"from these weights, pass `warm_start_from={str(prefix.parent)!r}`."
            )


def _newest_first(directory: PathLike) -> Iterator[str]:
    """Waits for this process's writes to `directory`, and then yields its `_prefixes`."""
    locks.await_write(directory)
    yield from _prefixes(as_path(directory))


def _prefixes(folder: AnyPath) -> Iterator[str]:
    """Yields each checkpoint, newest first, even those that the `checkpoint` file omits."""
    listing = read_listing(folder)
    listed = [name for name in (listing.latest, *reversed(listing.kept)) if name is not None]
    for name in dict.fromkeys([*_missed(folder, listing), *listed]):
        yield str(folder / name)
    for name in names_after(folder, ESTIMATOR_FAMILY, after=-1):
        if name not in listed:
            yield str(folder / name)


def _missed(folder: AnyPath, listing: Listing) -> list[str]:
    """Returns the checkpoints with a higher step than any that the `checkpoint` file lists."""
    if not (listing.latest and listing.times):
        return []
    family = family_of(listing.latest)
    last = max(step for f, step in map(split_name, [listing.latest, *listing.kept]) if f == family)
    return [name for name in names_after(folder, family, last) if name not in listing.superseded]
