"""The listing: the text file `checkpoint`, which names checkpoints in TensorFlow's format."""

import contextlib
import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ipu_estimator.checkpoints.locks import replace_locked

LISTING = "checkpoint"


class Listing(NamedTuple):
    """The contents of a directory's `checkpoint` file.

    Attributes:
        kept: The names of the checkpoints, with the newest or the best last.
        times: When each checkpoint was written. Empty if they are ranked by a metric.
        last_preserved: When the last checkpoint that `keep_every_n_hours` kept was written.
        superseded: Checkpoints not in `kept` that have a higher step than `latest` but are older.
    """

    latest: str | None
    kept: list[str]
    times: Mapping[str, float]
    last_preserved: float | None
    superseded: list[str]


def read_listing(directory: Path) -> Listing:
    """Parses the `checkpoint` file, skipping malformed lines. A missing file lists nothing."""
    names, times = defaultdict(list), defaultdict(list)
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        text = (directory / LISTING).read_text("utf-8", errors="replace")
        for key, quoted in re.findall(r'^(\w+_paths?): (".+")', text, re.M):
            with contextlib.suppress(ValueError):
                names[key].append(Path(json.loads(quoted)).name)
        for key, seconds in re.findall(r"^(\w+_timestamps?): (\d+\.?\d*)", text, re.M):
            times[key].append(float(seconds))
    kept = names["all_model_checkpoint_paths"]
    return Listing(
        next(iter(names["model_checkpoint_path"]), None),
        kept,
        dict(zip(kept, times["all_model_checkpoint_timestamps"], strict=False)),
        next(iter(times["last_preserved_timestamp"]), None),
        names["superseded_checkpoint_paths"],
    )


def write_listing(
    directory: Path,
    kept: list[str],
    times: Mapping[str, float] | None = None,
    last_preserved: float | None = None,
    superseded: Sequence[str] = (),
) -> None:
    """Replaces the `checkpoint` file. The last name in `kept` becomes the latest checkpoint."""
    lines = [f"model_checkpoint_path: {json.dumps(kept[-1])}"]
    lines += [f"all_model_checkpoint_paths: {json.dumps(name)}" for name in kept]
    if times:
        lines += [f"all_model_checkpoint_timestamps: {times[name]:.3f}" for name in kept]
        lines += [f"last_preserved_timestamp: {last_preserved:.3f}"]
    lines += [f"superseded_checkpoint_paths: {json.dumps(name)}" for name in superseded]
    replace_locked(directory / LISTING, "\n".join(lines) + "\n")
