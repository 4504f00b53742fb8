"""The listing: the text file `checkpoint`, which names checkpoints in TensorFlow's format."""

import contextlib
import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ipu_estimator.checkpoints.locks import replace_locked
from ipu_ops.files import AnyPath

LISTING = "checkpoint"


class Listing(NamedTuple):
    """The contents of a directory's `checkpoint` file.

    Attributes:
        kept: The names of the checkpoints, with the newest or the best last.
        times: When each checkpoint was written. Empty if they are ranked by a metric, or if
            `tf.estimator` wrote the file.
        last_preserved: When the last checkpoint that `keep_every_n_hours` kept was written.
        superseded: Checkpoints not in `kept` that have a higher step than `latest` but are older.
    """

    latest: str | None
    kept: list[str]
    times: Mapping[str, float]
    last_preserved: float | None
    superseded: list[str]


def read_listing(directory: AnyPath) -> Listing:
    """Parses the `checkpoint` file, skipping malformed lines. A missing file lists nothing."""
    names, times = defaultdict(list), defaultdict(list)
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        text = (directory / LISTING).read_text("utf-8", errors="replace")
        for key, quoted in re.findall(r'^(?:# (?=superseded))?(\w+_paths?): *(".+")', text, re.M):
            with contextlib.suppress(ValueError):
                names[key].append(Path(_unquote(quoted)).name)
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
    directory: AnyPath,
    kept: list[str],
    times: Mapping[str, float] | None = None,
    last_preserved: float | None = None,
    superseded: Sequence[str] = (),
) -> None:
    """Replaces the `checkpoint` file. The last name in `kept` becomes the latest checkpoint."""
    lines = [f"model_checkpoint_path: {_quote(kept[-1])}"]
    lines += [f"all_model_checkpoint_paths: {_quote(name)}" for name in kept]
    if times:
        lines += [f"all_model_checkpoint_timestamps: {times[name]:.3f}" for name in kept]
        lines += [f"last_preserved_timestamp: {last_preserved:.3f}"]
    # These are comments, because TensorFlow rejects a file with a field that it does not know.
    lines += [f"# superseded_checkpoint_paths: {_quote(name)}" for name in superseded]
    replace_locked(directory / LISTING, "\n".join(lines) + "\n")


def _quote(name: str) -> str:
    """Returns a string literal of the protobuf text format, with octal escapes for odd bytes."""
    data = name.encode(errors="surrogateescape")
    escaped = re.sub(rb'[^ -~]|["\\]', lambda match: b"\\%03o" % ord(match[0]), data)
    return f'"{escaped.decode()}"'


def _unquote(quoted: str) -> str:
    """Parses a string literal that has the escapes of the protobuf text format, or of JSON."""

    def as_json(escape: re.Match[str]) -> str:
        if len(escape[1]) == 1:
            return "'" if escape[1] == "'" else escape[0]
        byte = bytes([int(escape[1], 8)])
        return json.dumps(byte.decode(errors="surrogateescape"))[1:-1]

    text = json.loads(re.sub(r"\\([0-3][0-7]{2}|.)", as_json, quoted))
    return text.encode(errors="surrogateescape").decode(errors="surrogateescape")
