"""What checkpoints are called, and which of them a folder holds."""

import os
import re
from pathlib import Path

from ipu_estimator.checkpoints import changes
from ipu_estimator.checkpoints.storage import index_path, names_in

ESTIMATOR_FAMILY = "model.ckpt"
_NUMBERED = re.compile(r"(.*)-(\d+)")


def checkpoint_name(step: int) -> str:
    """What an estimator calls its checkpoint of a step."""
    return f"{ESTIMATOR_FAMILY}-{step}"


def family_of(name: str) -> str:
    """A checkpoint's name without its step."""
    return split_name(name)[0]


def split_name(name: str) -> tuple[str, int]:
    """A name's family and its step, which is -1 if it has none."""
    match = _NUMBERED.fullmatch(name)
    return (match[1], int(match[2])) if match else (name, -1)


def present(folder: Path, family: str, after: int) -> list[str]:
    """The checkpoints past a step, the highest first. Data that has lost its index counts."""
    names = {name.removesuffix(".index") for name in names_in(folder)}
    later = [name for name in names if family_of(name) == family and split_name(name)[1] > after]
    later.sort(key=split_name, reverse=True)
    return [name for name in later if _is_there(folder / name)]


def _is_there(prefix: Path) -> bool:
    index = index_path(prefix)  # A broken link counts, since its disk may not be mounted yet.
    return os.path.lexists(index) or prefix.is_symlink() or changes.has_unmarked_data(prefix)
