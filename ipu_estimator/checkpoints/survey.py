"""Describes checkpoints from their indexes and file sizes, without loading any weights."""

import contextlib
import json
import operator
from collections.abc import Iterator
from typing import Any

from ipu_estimator.checkpoints import bundles, contents, layout, storage, trees
from ipu_estimator.checkpoints.claims import OWNER
from ipu_estimator.checkpoints.directory import latest_checkpoint
from ipu_estimator.checkpoints.listing import LISTING, read_listing
from ipu_estimator.checkpoints.tensors import TensorReader, open_tensors
from ipu_ops import errors
from ipu_ops.files import AnyPath, files_under, folders_in, names_in, relative_name

_CUT_SHORT = "damaged data: missing or cut short"


def survey_checkpoints(model_dir: AnyPath) -> list[dict[str, Any]]:
    """Returns a dict of facts for each checkpoint in `model_dir` and its best-model subfolders."""
    ranked = sorted(filter(_is_ranked, _folders_under(model_dir, depth=2)), key=str)
    return [entry for folder in (model_dir, *ranked) for entry in _survey(folder, model_dir)]


def _folders_under(folder: AnyPath, depth: int) -> Iterator[AnyPath]:
    """Yields subfolders. Unlike `Path.glob`, it tolerates their deletion by a running trainer."""
    with contextlib.suppress(OSError):
        for child in folders_in(folder):
            yield child
            if depth > 1:
                yield from _folders_under(child, depth - 1)


def _is_ranked(folder: AnyPath) -> bool:
    with contextlib.suppress(OSError):
        if (folder / LISTING).is_file() and not (listing := read_listing(folder)).times:
            # The listing of a `tf.estimator` run has no times either.
            is_tensorflows = listing.latest and layout.is_bundle(folder / listing.latest)
            return not is_tensorflows or (folder / OWNER).exists()
    return False


def _survey(folder: AnyPath, model_dir: AnyPath) -> list[dict[str, Any]]:
    first, times, entries = latest_checkpoint(folder), read_listing(folder).times, []
    for index in (folder / name for name in names_in(folder) if name.endswith(".index")):
        prefix = folder / index.name.removesuffix(".index")
        with contextlib.suppress(FileNotFoundError):  # A trainer deleted it during the read.
            entry = {
                "name": relative_name(prefix, model_dir),
                **_describe(prefix),
                "time": times.get(prefix.name, index.stat().st_mtime),
                "latest": str(prefix) == first and folder == model_dir,
                "best": str(prefix) == first and folder != model_dir,
            }
            entries.append(entry)
    return sorted(entries, key=lambda x: (x["step"] is None, x["step"], x["name"]))


def _describe(prefix: AnyPath) -> dict[str, Any]:
    path = layout.index_path(prefix)
    entry: dict[str, Any] = dict.fromkeys(("step", "loss", "bytes", "interrupted", "problem"))
    try:
        text = path.read_bytes()
        entry |= _bundle_facts(prefix) if layout.is_bundle(prefix) else _facts(prefix, text)
    except PermissionError:
        return entry | {"problem": "no permission to read it"}
    except (ValueError, LookupError, TypeError, AttributeError, IsADirectoryError):
        return entry | {"problem": "damaged index"}
    if entry["problem"] and path.read_bytes() != text:  # A trainer replaced it during the read.
        return _describe(prefix)
    return entry


def _facts(prefix: AnyPath, text: bytes) -> dict[str, Any]:
    index = json.loads(text)
    if (version := index["format_version"]) > storage.FORMAT_VERSION:
        return {"problem": f"format version {version}: upgrade ipu-estimator"}
    if not contents.matches_checksum(index):
        return {"problem": "damaged index: wrong checksum"}
    sizes = _sizes_under(prefix / index["data_id"])
    size, entries = sum(sizes.values()), index["variables"]
    if version == 1:
        is_whole = size >= sum(contents.variable_sizes(index))
    else:
        wanted = {file: trees.chunk_size(x) for x in entries for file, _ in trees.chunks_of(x)}
        is_whole = wanted.items() <= sizes.items()
    return _progress(index) | {"bytes": size, "problem": None if is_whole else _CUT_SHORT}


def _bundle_facts(prefix: AnyPath) -> dict[str, Any]:
    try:
        with bundles.local_bundle(prefix) as local, open_tensors(local) as reader:
            facts = _data_facts(prefix, reader)
        description = bundles.read_description(prefix)
    except ImportError:
        return {"problem": 'TensorFlow\'s format: pip install ".[tensorflow]"'}
    except errors.InvalidArgumentError:
        return {"problem": "newer format: upgrade ipu-estimator"}
    return facts | (_progress(description) if description else {})


def _data_facts(prefix: AnyPath, reader: TensorReader) -> dict[str, Any]:
    with contextlib.suppress(FileNotFoundError):
        size = sum(path.stat().st_size for path in layout.shard_paths(prefix))
        if size >= reader.least_bytes():
            return {"step": bundles.saved_step(prefix, reader), "bytes": size}
    return {"problem": _CUT_SHORT}


def _progress(index: dict[str, Any]) -> dict[str, Any]:
    return {
        "step": operator.index(index["step"]),
        "loss": index["extras"].get("loss"),
        "interrupted": index["extras"].get("input", {}).get("interrupted"),
    }


def _sizes_under(folder: AnyPath) -> dict[str, int]:
    with contextlib.suppress(FileNotFoundError):
        return files_under(folder)
    return {}
