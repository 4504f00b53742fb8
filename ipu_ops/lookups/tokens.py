"""Where a vocabulary's tokens come from: a file of lines, or counts over the data."""

import collections
import contextlib
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ipu_ops import errors
from ipu_ops.data.blocks import gather
from ipu_ops.data.dataset import Dataset, plan_of
from ipu_ops.files import AnyPath, RemotePath, replace_file
from ipu_ops.strings import as_values, encode

_EMPTY_TOKEN = '""'


def read_tokens(file: AnyPath) -> list[str]:
    """Returns the lines of a vocabulary file. A blank line is refused: it would shift the ids."""
    try:
        text = file.read_bytes().decode("utf-8-sig")
    except FileNotFoundError as error:
        raise errors.NotFoundError(f"There is no vocabulary file at {file}.") from error
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8 text ({error}). Save it as UTF-8.") from error
    lines = text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\n").split("\n")
    if "" in lines:
        raise ValueError(
            f"Line {lines.index('') + 1} of {file} is blank. Remove it, or write "
            f"{_EMPTY_TOKEN} there if the token is the empty string."
        )
    return ["" if line == _EMPTY_TOKEN else line for line in lines]


def write_tokens(file: AnyPath, tokens: Sequence[str]) -> None:
    """Writes a file from which `read_tokens` returns `tokens`."""
    for token in tokens:
        if "\n" in token or "\r" in token or token == _EMPTY_TOKEN:
            raise ValueError(
                f"The token {token!r:.80} cannot be a line of a vocabulary file. Store "
                "`tokens` in another format, such as JSON."
            )
    text = "".join(f"{token or _EMPTY_TOKEN}\n" for token in tokens)
    # A first token's own byte-order mark would be taken for the file's.
    replace_file(file, text.encode("utf-8-sig" if text[0] == "\ufeff" else "utf-8"))


def count_tokens(data: Any, column: str | None) -> Mapping[bytes, int]:
    """Returns how often each string occurs. See `VocabularyLookup.from_data` for the arguments."""
    counts = collections.Counter[bytes]()
    for part in _parts_of(data):
        values = as_values(_column_of(part, column)).ravel().tolist()
        if not {list, tuple, np.ndarray}.isdisjoint(map(type, values)):  # Bags of several sizes.
            values = [token for bag in values for token in np.asarray(bag, object).flat]
        for value, count in collections.Counter(values).items():
            counts[encode(value)] += count
    return counts


def _parts_of(data: Any) -> Iterator[Any]:
    """Yields `data` in parts that each fit in memory."""
    if isinstance(data, str | bytes | os.PathLike | RemotePath):
        raise TypeError("`data` must hold strings, not name a file. Pass `Dataset.from_csv(path)`.")
    if not isinstance(data, Dataset):
        is_whole = hasattr(data, "__array__") or isinstance(data, Mapping) or _is_flat_list(data)
        yield from [data] if is_whole else data
        return
    plan = plan_of(data)
    if plan.length == math.inf:
        raise ValueError("`data` never ends. Pass the dataset before `repeat`, or `take` a part.")
    with contextlib.closing(plan.open(plan.new_pass())) as blocks:
        for block in blocks:
            yield block.tree.unflatten(map(gather, block.columns))


def _is_flat_list(data: Any) -> bool:
    return isinstance(data, list | tuple) and all(map(np.isscalar, data))


def _column_of(part: Any, column: str | None) -> Any:
    is_pair = isinstance(part, tuple) and len(part) == 2 and not np.isscalar(part[0])
    features = part[0] if is_pair or (column is not None and isinstance(part, tuple)) else part
    names = getattr(features, "column_names", getattr(features, "columns", None))
    names = features if isinstance(features, Mapping) else names
    if names is None and column is None:
        return features
    if names is None:
        raise ValueError(f"`column` is {column!r}, but the data has no named columns.")
    if column not in names:
        raise ValueError(f"`column` must be one of {list(names)}, but got {column!r}.")
    return features[column]
