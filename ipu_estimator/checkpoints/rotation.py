"""Decides which checkpoints a directory keeps: the newest ones, or the best by a metric."""

import time
from collections.abc import Collection, Sequence

from ipu_estimator.checkpoints import changes, locks
from ipu_estimator.checkpoints.layout import index_path, is_bundle
from ipu_estimator.checkpoints.listing import read_listing, write_listing
from ipu_estimator.checkpoints.names import family_of, names_after, split_name
from ipu_estimator.checkpoints.storage import encode, open_checkpoint
from ipu_ops.files import AnyPath, RemotePath, names_in


def earlier_writes(latest: AnyPath, is_new_run: bool, for_tensorflow: bool) -> dict[str, float]:
    """Returns, by name, the write time of each checkpoint that saving `latest` may delete.

    The times come from the `checkpoint` file. A checkpoint that a crashed writer left out of that
    file gets the current time. If `latest` is `for_tensorflow`, the checkpoints that `tf.estimator`
    listed without times are included, with the times of their files.
    """
    directory, now = latest.parent, time.time()
    listing = read_listing(directory)
    times = dict(listing.times)
    for name in listing.kept if for_tensorflow else ():
        if name not in times and is_bundle(directory / name):
            times[name] = index_path(directory / name).stat().st_mtime
    for name, _ in changes.marks(directory):
        times.setdefault(name, now)
    names, has_links = set(names_in(directory)), not isinstance(directory, RemotePath)
    return {
        name: written
        for name, written in times.items()
        if name != latest.name
        and f"{name}.index" in names
        and (not has_links or index_path(directory / name).exists())
        and not (is_new_run and family_of(name) == family_of(latest.name))
    }


def rotate(
    latest: AnyPath,
    earlier: dict[str, float],
    keep_max: int | None,
    keep_every_n_hours: float | None,
    spared: Collection[str],
) -> None:
    """Lists `latest` in the `checkpoint` file, and deletes old ones: see `write_checkpoint`."""
    directory, now = latest.parent, time.time()
    written, (family, step) = earlier | {latest.name: now}, split_name(latest.name)
    alike = [name for name in written if family_of(name) == family]
    displaced = [name for name in alike[:-keep_max] if name not in spared] if keep_max else []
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
        superseded = [name for name in names_after(directory, family, step) if name not in names]
        write_listing(directory, names, written, last_preserved, superseded)

    if expired:  # They stay listed until deleted, so that a crash cannot leave them behind.
        write(expired + kept)
        for name in expired:
            changes.drop(directory / name, even_bundle=is_bundle(latest))
    write(kept)


def copy_checkpoint(prefix: AnyPath, directory: AnyPath) -> None:
    """Verifies a checkpoint and copies it to `directory`, leaving the `checkpoint` file as is."""
    encoded = encode(open_checkpoint(prefix))
    directory.mkdir(parents=True, exist_ok=True)
    with locks.write_lock(directory):
        changes.add(encoded, directory / prefix.name)
        changes.finish(directory)


def rank_checkpoints(directory: AnyPath, kept: Sequence[str], dropped: Sequence[str]) -> None:
    """Lists `kept`, given best first, in the `checkpoint` file, and then deletes `dropped`.

    `latest_checkpoint(directory)` then returns the best checkpoint.
    """
    with locks.write_lock(directory):
        write_listing(directory, [*reversed(kept)])
        for name in dropped:
            changes.drop(directory / name, even_bundle=is_bundle(directory / kept[0]))
        changes.finish(directory)
