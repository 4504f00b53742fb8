"""A directory of copies, listed by merit, so that its "latest" checkpoint is the best."""

import json
from collections.abc import Sequence
from pathlib import Path

from ipu_estimator.checkpoints import locks
from ipu_estimator.checkpoints.storage import Encoded, delete_data, index_path, read_checkpoint
from ipu_ops.runtime import replace_file


def copy_checkpoint(prefix: Path, directory: Path) -> None:
    """Stores a verified copy under the same name, without listing it."""
    encoded, copy = Encoded(read_checkpoint(prefix)), directory / prefix.name
    directory.mkdir(parents=True, exist_ok=True)
    with locks.writing_alone(directory):
        encoded.store(copy)
        delete_data(copy, keep=encoded.data_id)


def rank_checkpoints(directory: Path, kept: Sequence[str], dropped: Sequence[str]) -> None:
    """Lists the names in `kept`, which has the best first, and only then deletes the others."""
    lines = [
        f"model_checkpoint_path: {json.dumps(kept[0])}",
        *(f"all_model_checkpoint_paths: {json.dumps(name)}" for name in reversed(kept)),
    ]
    with locks.writing_alone(directory):
        replace_file(directory / "checkpoint", "\n".join(lines) + "\n")
        for name in dropped:
            index_path(directory / name).unlink(missing_ok=True)
            delete_data(directory / name)
