"""Detects whether the input has changed since a checkpoint was written.

An array of a batch that differs between two readings from the start is taken to be random, as with
augmentation, and is ignored. The other arrays must show that the order of examples is the same.
"""

import logging
import re
from collections.abc import Callable
from typing import Any

from ipu_ops.extend import Prefetcher

_logger = logging.getLogger("ipu_estimator")

_PREVIEW_LENGTH = 32
_FINGERPRINT_CHANGES = {
    "element": "its elements were {old} and are now {new}",
    "length": "its length was {old} and is now {new}",
    "content": "its arrays, or the arguments of a stage such as `shuffle`, are different",
}
_SEED_IT = "give its shuffle a seed, or make its `tf.data` dataset inside `input_fn`"


def fingerprint_change(saved: dict[str, Any], found: dict[str, Any]) -> str | None:
    """Describes a change in a dataset's shapes, length or content hash, or else returns `None`."""
    for name, message in _FINGERPRINT_CHANGES.items():
        old, new = saved.get(name), found[name]
        if None not in (old, new) and _without_widths(old) != _without_widths(new):
            old, new = ("infinite" if value == -1 else value for value in (old, new))
            return message.format(old=old, new=new)
    return None


def _without_widths(value: Any) -> Any:
    """Rewrites 64-bit dtype names in a string as 32-bit, so that the two compare as equal."""
    return re.sub(r"(int|float)64\[", r"\g<1>32[", value) if isinstance(value, str) else value


class BatchCheck:
    """Compares the batches of an input source with their checksums in a checkpoint.

    Args:
        place: The checkpoint's position in the data, from `Input.place`.
        reader: Must be at the start of the source. The check may advance it as far as `place`.
        read_again: Returns a reader at the start of the source, or `None` if it cannot restart.
    """

    def __init__(
        self, place: dict[str, Any], reader: Prefetcher, read_again: Callable[[], Prefetcher | None]
    ) -> None:
        self._position, self._saved = place["position"], place["checksums"]
        self._reader, self._read_again = reader, read_again
        self._has_state = bool(place["state"])
        self._random: set[int] = set()
        self._varying: set[int] = set()

    def change(self) -> str | None:
        """Describes how the batches differ from the checkpoint's. Returns `None` if they match."""
        change = self._change_in_head()
        if change or self._reader.can_seek or self._has_state or self._saved["totals"] is None:
            return change
        return self._change_in_replay()

    def _change_in_head(self) -> str | None:
        head = self._saved["head"]
        preview = self._reader.preview(len(head))
        self._varying = preview.varying()
        if not (differing := preview.differing(head)):
            return None
        first = self._reader.preview(_PREVIEW_LENGTH)
        second = self._reader.preview(_PREVIEW_LENGTH) if self._reopen() else None
        self._random = first.differing(second.sums) if second else differing
        self._varying = first.varying()
        if differing - self._random:
            return "its first batches are different"
        if self._varying - self._random or self._has_state:
            return None
        if second is None:
            return "its first batches are different"
        if any(first.is_shuffle_of(second, leaf) for leaf in self._random):
            return f"it comes in a new order each time (to resume exactly, {_SEED_IT})"
        _logger.warning(
            "The input's batches are different each time it is read, so their order cannot be "
            "checked. Training goes on after the first %d. That is right for random augmentation. "
            "If the order is random, %s. For a live stream, set `resume_input=False`.",
            self._position,
            _SEED_IT,
        )
        return None

    def _change_in_replay(self) -> str | None:
        history = self._replay()
        if self._reader.position < self._position:
            return f"it ends after {self._reader.position} of the {self._position} batches"
        if not (differing := history.differing(self._saved["totals"]) - self._random):
            return None
        totals = list(history.totals)
        shows_order = bool(self._varying - self._random - differing)
        if shows_order and (not self._reopen() or differing <= self._replay().differing(totals)):
            return None  # A random augmentation, too rare to have shown in the first batches.
        return f"some of its first {self._position} batches are different, or in another order"

    def _replay(self) -> Any:
        self._reader.skip_to(self._position)
        return self._reader.history

    def _reopen(self) -> bool:
        reader = self._read_again()
        self._reader = reader or self._reader
        return reader is not None
