"""Prevents the hooks of two training runs from saving checkpoints to the same folder.

Each checkpoint folder other than `model_dir` gets a file `.owner`, which holds the relative path
or the URL of the `model_dir` of the run that writes there.
"""

import os
from pathlib import Path

from ipu_estimator.checkpoints import locks
from ipu_estimator.checkpoints.directory import check_listing, latest_checkpoint
from ipu_estimator.checkpoints.names import checkpoint_name
from ipu_ops import errors
from ipu_ops.extend import hosts
from ipu_ops.files import AnyPath, PathLike, as_path, names_in

OWNER = ".owner"


def claim_folder(directory: PathLike, model_dir: PathLike) -> None:
    """Reserves `directory` for the run in `model_dir`, or raises if another run owns it.

    Call this before the run saves anything. A run counts as new only while its `model_dir` has no
    checkpoint.
    """
    folder, home = as_path(directory).resolve(), as_path(model_dir).resolve()
    if folder == home or not hosts.is_chief():
        return
    check_listing(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with locks.write_lock(folder):
        if problem := _conflict(folder, home):
            message = f"{as_path(directory)} {problem}. Give each run a folder of its own."
            raise errors.FailedPreconditionError(message)
        if _owner(folder) is None:
            locks.replace_locked(folder / OWNER, os.fsencode(_reference(folder, home)))


def _conflict(folder: AnyPath, home: AnyPath) -> str | None:
    owner = _owner(folder)
    remedy = f"If it is this run's, write {_reference(folder, home)!r} in {folder / OWNER}"
    if owner is not None and str(owner) != str(home):
        return f"belongs to the run in {owner}. {remedy}"
    indexes = {name for name in names_in(folder) if name.endswith(".index")}
    if indexes <= {f"{checkpoint_name(0)}.index"}:  # A run that crashed early saved only step 0.
        return None
    if latest_checkpoint(home) is None:
        return (
            f"holds the checkpoints of an earlier run, which this one would replace: {home} has "
            "none to resume from. Move them away, or delete them"
        )
    if owner is None and home not in folder.parents:
        return f"holds checkpoints that may be another run's. {remedy}"
    return None


def _owner(folder: AnyPath) -> AnyPath | None:
    if OWNER not in names_in(folder):
        return None
    owner = as_path(os.fsdecode((folder / OWNER).read_bytes().rstrip(b"\r\n")))
    is_relative = isinstance(owner, Path) and not owner.is_absolute()
    return (folder / str(owner) if is_relative else owner).resolve()


def _reference(folder: AnyPath, home: AnyPath) -> str:
    """Returns the text of `.owner`. It is relative if it can be, so that a run can be moved."""
    if isinstance(folder, Path) and isinstance(home, Path):
        return os.path.relpath(home, folder)
    if home in (parents := [*folder.parents]):
        return "/".join([".."] * (parents.index(home) + 1))
    return str(home)
