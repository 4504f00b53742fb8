"""Describes checkpoints from their indexes and file sizes, without loading any weights."""

import contextlib
import json
import operator
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ipu_estimator.checkpoints import storage
from ipu_estimator.checkpoints.directory import latest_checkpoint
from ipu_estimator.checkpoints.listing import LISTING, read_listing


def survey_checkpoints(model_dir: Path) -> list[dict[str, Any]]:
    """Returns a dict of facts for each checkpoint in `model_dir` and its best-model subfolders."""
    ranked = sorted(filter(_is_ranked, _folders_under(model_dir, depth=2)))
    return [entry for folder in (model_dir, *ranked) for entry in _survey(folder, model_dir)]


def _folders_under(folder: Path, depth: int) -> Iterator[Path]:
    """Yields subfolders. Unlike `Path.glob`, it tolerates their deletion by a running trainer."""
    with contextlib.suppress(OSError):
        for child in filter(Path.is_dir, folder.iterdir()):
            yield child
            if depth > 1:
                yield from _folders_under(child, depth - 1)


def _is_ranked(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        return (folder / LISTING).is_file() and not read_listing(folder).times
    return False


def _survey(folder: Path, model_dir: Path) -> list[dict[str, Any]]:
    first, times, entries = latest_checkpoint(folder), read_listing(folder).times, []
    for index in folder.glob("*.index"):
        prefix = index.with_suffix("")
        with contextlib.suppress(FileNotFoundError):  # A trainer deleted it during the read.
            entry = {
                "name": prefix.relative_to(model_dir).as_posix(),
                **_describe(prefix),
                "time": times.get(prefix.name, index.stat().st_mtime),
                "latest": str(prefix) == first and folder == model_dir,
                "best": str(prefix) == first and folder != model_dir,
            }
            entries.append(entry)
    return sorted(entries, key=lambda x: (x["step"] is None, x["step"], x["name"]))


def _describe(prefix: Path) -> dict[str, Any]:
    path = storage.index_path(prefix)
    entry: dict[str, Any] = dict.fromkeys(("step", "loss", "bytes", "interrupted", "problem"))
    text = b""
    try:
        index = json.loads(text := path.read_bytes())
        if (version := index["format_version"]) > storage.FORMAT_VERSION:
            return entry | {"problem": f"format version {version}: upgrade ipu-estimator"}
        if not storage.matches_checksum(index):
            return entry | {"problem": "damaged index: wrong checksum"}
        needed = sum(storage.variable_sizes(index))
        entry |= {
            "step": operator.index(index["step"]),
            "loss": index["extras"].get("loss"),
            "bytes": _bytes_under(prefix / index["data_id"]),
            "interrupted": index["extras"].get("input", {}).get("interrupted"),
        }
    except PermissionError:
        return entry | {"problem": "no permission to read it"}
    except (ValueError, LookupError, TypeError, AttributeError, IsADirectoryError):
        return entry | {"problem": "damaged index"}
    if entry["bytes"] >= needed:
        return entry
    if path.read_bytes() != text:  # A trainer replaced it during the read.
        return _describe(prefix)
    return entry | {"problem": "damaged data: missing or cut short"}


def _bytes_under(folder: Path) -> int:
    with contextlib.suppress(FileNotFoundError):
        return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    return 0
