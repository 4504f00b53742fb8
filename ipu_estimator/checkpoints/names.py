"""Checkpoint names. A name is a family, such as `model.ckpt`, and an optional `-<step>`."""

import re

from ipu_estimator.checkpoints import changes
from ipu_estimator.checkpoints.layout import index_path
from ipu_ops.files import AnyPath, names_in

ESTIMATOR_FAMILY = "model.ckpt"
_SUFFIX = re.compile(r"\.(index|data-\d+-of-\d+)$")
_NUMBERED = re.compile(r"(.*)-(\d+)")


def checkpoint_name(step: int) -> str:
    """Returns the name of an estimator's checkpoint at `step`."""
    return f"{ESTIMATOR_FAMILY}-{step}"


def family_of(name: str) -> str:
    """Returns a checkpoint's name without its `-<step>` suffix."""
    return split_name(name)[0]


def split_name(name: str) -> tuple[str, int]:
    """Splits `model.ckpt-7` into `("model.ckpt", 7)`. The step is -1 if the name has none."""
    match = _NUMBERED.fullmatch(name)
    return (match[1], int(match[2])) if match else (name, -1)


def names_after(folder: AnyPath, family: str, after: int) -> list[str]:
    """Returns the checkpoints in `folder` named `<family>-<step>` with a step above `after`.

    The highest step comes first. Checkpoints that have lost their `.index` file are included.
    """
    names = {_SUFFIX.sub("", name) for name in names_in(folder)}
    later = [name for name in names if family_of(name) == family and split_name(name)[1] > after]
    later.sort(key=split_name, reverse=True)
    return [name for name in later if _exists(folder / name)]


def _exists(prefix: AnyPath) -> bool:
    index = index_path(prefix)  # A broken link counts, since its disk may not be mounted yet.
    return (
        index.exists()
        or index.is_symlink()
        or prefix.is_symlink()
        or changes.has_unmarked_data(prefix)
    )
