"""Chooses which old checkpoints to keep when a new one is written."""

import time
from collections.abc import Collection
from pathlib import Path

from ipu_estimator.checkpoints import changes
from ipu_estimator.checkpoints.listing import read_listing, write_listing
from ipu_estimator.checkpoints.names import family_of, names_after, split_name
from ipu_estimator.checkpoints.storage import index_path


def earlier_writes(latest: Path, is_new_run: bool) -> dict[str, float]:
    """Returns the write time of each earlier checkpoint that rotation may delete, by name.

    These have a time in the listing, or were being written when a writer crashed.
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


def displaced_names(names: list[str], keep_max: int | None, spared: Collection[str]) -> list[str]:
    """Returns the names beyond the newest `keep_max` in the family of the last of `names`."""
    family = [name for name in names if family_of(name) == family_of(names[-1])]
    return [name for name in family[:-keep_max] if name not in spared] if keep_max else []


def list_and_drop(
    latest: Path, earlier: dict[str, float], displaced: list[str], keep_every_n_hours: float | None
) -> None:
    """Updates the listing with `latest`, and then deletes the `displaced` checkpoints."""
    directory, now = latest.parent, time.time()
    written, (family, step) = earlier | {latest.name: now}, split_name(latest.name)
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
            changes.drop(directory / name)
    write(kept)
