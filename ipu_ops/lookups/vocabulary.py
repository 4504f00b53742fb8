"""`VocabularyLookup`, which searches the sorted fingerprints of a list of strings."""

import hashlib
import os
from collections.abc import Collection, Mapping
from types import ModuleType
from typing import Any, Self

import numpy as np
from jax.core import ShapedArray

from ipu_ops import arguments, errors
from ipu_ops.files import PathLike, RemotePath, as_path
from ipu_ops.lookups.base import MOST_IDS, Lookup, checked_size
from ipu_ops.lookups.tokens import count_tokens, read_tokens, write_tokens
from ipu_ops.state.variables import Variable, cell_of, declare
from ipu_ops.strings import as_values, encode, fingerprints
from ipu_ops.tracing.frames import current_frame

_MARK = "vocabulary_lookup/"


class VocabularyLookup(Lookup):
    """Gives each string its position in `tokens`, and other strings the ids after those.

    >>> colours = VocabularyLookup(["red", "green"])
    >>> colours(["green", "mauve", "red"]).tolist(), colours.size
    ([1, 2, 0], 3)

    Args:
        tokens: Distinct strings or integers, in order.
        num_oov_buckets: The number of ids over which unknown strings are hashed. The default is 1.
        default_id: The one id of all unknown strings, in place of buckets. It may be negative.

    Attributes:
        tokens: The known strings, as a tuple of `str`.
        size: The number of ids from 0 up, and so of rows that an embedding table needs.
        unknown_ids: The range of ids that other strings get.
    """

    def __init__(
        self, tokens: Any, *, num_oov_buckets: int | None = None, default_id: int | None = None
    ) -> None:
        self._buckets, self._default = _checked_unknown(num_oov_buckets, default_id)
        values = _checked_tokens(tokens)
        self.tokens = tuple(encode(x).decode(errors="surrogateescape") for x in values.tolist())
        highest = len(values) - 1 if self._default is None else max(self._default, len(values) - 1)
        self.size = checked_size(highest + 1 + self._buckets)

        first = len(values) if self._default is None else self._default
        self.unknown_ids = range(first, first + max(self._buckets, 1))

        hashes = fingerprints(values)
        self._positions = np.argsort(hashes, kind="stable").astype(np.int32)
        self._hashes = hashes[self._positions]
        self._check_distinct()
        content = hashes.astype("<u8").tobytes() + f"{self._buckets} {self._default}".encode()
        self._digest = hashlib.blake2b(content, digest_size=8).hexdigest()

    @classmethod
    def from_file(
        cls, path: PathLike, *, num_oov_buckets: int | None = None, default_id: int | None = None
    ) -> Self:
        """Reads a vocabulary from a UTF-8 file or URL that has one token on each line.

        The line `""` is the empty string. Blank lines are allowed only at the end.
        """
        _checked_unknown(num_oov_buckets, default_id)
        file = as_path(path)
        tokens = read_tokens(file)
        try:
            return cls(tokens, num_oov_buckets=num_oov_buckets, default_id=default_id)
        except ValueError as error:
            raise ValueError(f"{file} is no vocabulary. {error}") from error

    @classmethod
    def from_data(
        cls,
        data: Any,
        column: str | None = None,
        *,
        max_size: int | None = None,
        min_count: int = 1,
        num_oov_buckets: int | None = None,
        default_id: int | None = None,
    ) -> Self:
        """Makes a vocabulary of the strings in `data`, with the most frequent first.

        Equally frequent strings are sorted, so the order of the data does not matter.

        >>> VocabularyLookup.from_data(["b", "c", "a", "c"], max_size=2).tokens
        ('c', 'a')

        Args:
            data: A finite `Dataset` or an iterator, batched or not. Or a list, array or table.
            column: The key of the strings, if the data or its features are dicts or tables.
            max_size: The largest number of tokens to keep.
            min_count: Leave out strings that occur fewer times than this.
        """
        _checked_unknown(num_oov_buckets, default_id)
        max_size = arguments.optional(arguments.count)("max_size", max_size)
        min_count = arguments.count("min_count", min_count)
        counts = count_tokens(data, column)
        tokens = sorted(token for token, count in counts.items() if count >= min_count)
        if not tokens:
            raise ValueError(
                f"None of the data's {len(counts)} distinct strings occurs `min_count`={min_count} "
                "times, so the vocabulary would be empty."
            )
        tokens.sort(key=counts.__getitem__, reverse=True)
        return cls(tokens[:max_size], num_oov_buckets=num_oov_buckets, default_id=default_id)

    def save(self, path: PathLike) -> None:
        """Writes the tokens to a file or URL, from which `from_file` reads them."""
        write_tokens(as_path(path), self.tokens)

    def ids_in(self, old: "VocabularyLookup") -> np.ndarray:
        """Returns, for each id of this vocabulary, the id that its strings had in an `old` one.

        >>> VocabularyLookup(["b", "new", "a"]).ids_in(VocabularyLookup(["a", "b"])).tolist()
        [1, 2, 0, 2]

        An id for unknown strings gets one of `old`'s. The result is negative if `old` has none.
        """
        unknown = np.resize(old.unknown_ids, self.size - len(self.tokens))
        return np.concatenate([old(list(self.tokens)), unknown])

    def __repr__(self) -> str:
        return f"<VocabularyLookup of {len(self.tokens)} tokens and {self.size} ids>"

    def _ids(self, hashes: Any, xp: ModuleType) -> Any:
        known, count = xp.asarray(self._hashes), len(self._hashes)
        nearest = xp.minimum(xp.searchsorted(known, hashes), count - 1)
        unknown = self._default
        if unknown is None:
            unknown = count + (hashes % np.uint64(self._buckets)).astype(np.int32)
        return xp.where(known[nearest] == hashes, xp.asarray(self._positions)[nearest], unknown)

    def _on_trace(self) -> None:
        """Declares a variable named after the vocabulary, for `check_vocabularies` to find."""
        if current_frame():
            start = ShapedArray((), np.dtype(np.int32)), lambda: np.int32(self.size)
            mark = declare(_MARK + self._digest, start, trainable=False, maker=VocabularyLookup)
            cell_of(mark).is_optional = True

    def _check_distinct(self) -> None:
        for place in np.flatnonzero(self._hashes[1:] == self._hashes[:-1])[:1]:
            first, second = self._positions[place : place + 2]
            a, b = self.tokens[first], self.tokens[second]
            what = f"both {a!r:.80}" if a == b else f"{a!r:.80} and {b!r:.80}, which hash alike"
            raise ValueError(f"The tokens with ids {first} and {second} are {what}. Remove one.")


def check_vocabularies(
    saved: Collection[str], current: Mapping[str, Variable], taken: Collection[str] | None = None
) -> None:
    """Raises if a model has another vocabulary in place of one that its weights were trained with.

    Args:
        saved: The names of the checkpoint's variables.
        current: The model's variables.
        taken: The variables that a warm start copies as they are. The vocabulary then matters only
            if one of them has a row for each of its ids.
    """
    old, new = ({name for name in names if name.startswith(_MARK)} for names in (saved, current))
    changed = new - old if old - new else set()
    if taken is not None:
        lengths = {current[name].shape[:1] for name in taken}
        changed = {mark for mark in changed if (int(current[mark]),) in lengths}
    if changed:
        raise errors.FailedPreconditionError(
            "The checkpoint was trained with another vocabulary than the model's "
            "`VocabularyLookup`, so its weights belong to other strings. Keep a vocabulary from "
            "`from_data` with `save`, and load it with `from_file`. To change it on purpose, train "
            "into another `model_dir`, with a warm start that moves the rows: "
            "`WarmStartSettings(path, var_name_to_vocab_info={table_name: (old, new)})`."
        )


def _checked_unknown(buckets: int | None, default: int | None) -> tuple[int, int | None]:
    """Returns the number of buckets for unknown strings, and their id if there are no buckets."""
    if default is not None and not buckets:
        return 0, arguments.size("default_id", default, -MOST_IDS)
    if default is None and buckets != 0:
        return arguments.count("num_oov_buckets", 1 if buckets is None else buckets), None
    raise ValueError(
        "Unknown strings need either `num_oov_buckets` of 1 or more, or a `default_id`, but got "
        f"num_oov_buckets={buckets} and default_id={default}."
    )


def _checked_tokens(tokens: Any) -> np.ndarray:
    if isinstance(tokens, str | bytes | os.PathLike | RemotePath):
        raise TypeError("`tokens` must be a list. For a file, use `VocabularyLookup.from_file`.")
    if isinstance(tokens, set | frozenset | Mapping):
        raise TypeError(
            f"`tokens` is a {type(tokens).__name__}, but it must be a list in the order of the "
            "ids, such as `sorted(tokens)`."
        )
    values = as_values(tokens if hasattr(tokens, "__array__") else list(tokens))
    if values.ndim != 1 or not values.size:
        raise ValueError(f"`tokens` must be a non-empty, flat list, but has shape {values.shape}.")
    return values
