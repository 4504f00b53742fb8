"""What a user asks of a warm start, and the report of what it did."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ipu_estimator.checkpoints.name_maps import NameMap, Names
from ipu_estimator.checkpoints.sources.finding import as_source
from ipu_ops import VocabularyLookup

_MOST_SHOWN = 12


@dataclasses.dataclass(frozen=True)
class WarmStartSettings:
    """Which variables take their initial values from other weights, and under what names.

    >>> settings = WarmStartSettings("pretrained", vars_to_warm_start="encoder/")

    Attributes:
        ckpt_to_initialize_from: A checkpoint's prefix, a directory or an estimator to use its
            newest checkpoint, a safetensors file, an Orbax folder, or a dict of arrays.
        vars_to_warm_start: A regular expression that is matched against the start of each model
            variable's name, including batch statistics and frozen weights. A list of expressions
            can also select optimizer state and `global_step`.
        var_name_to_vocab_info: The old and the new `VocabularyLookup`, as a pair, for each table
            whose vocabulary has changed. Each id gets the row that its strings had before.
        var_name_to_prev_var_name: The source's name and layout for each variable, where they
            differ from its own. It is a dict, a list of rules or a function.
    """

    ckpt_to_initialize_from: Any
    vars_to_warm_start: str | Sequence[str] = ".*"
    var_name_to_vocab_info: Mapping[str, Any] | None = None
    var_name_to_prev_var_name: Names | None = None

    def __post_init__(self) -> None:
        source = as_source("warm_start_from", self.ckpt_to_initialize_from)
        object.__setattr__(self, "ckpt_to_initialize_from", source)
        _check_vocabulary_pairs(self.var_name_to_vocab_info or {})
        NameMap("var_name_to_prev_var_name", self.var_name_to_prev_var_name)
        patterns_of(self.vars_to_warm_start)


@dataclasses.dataclass(frozen=True)
class WarmStartReport:
    """What a warm start matched and missed. Its `str` is the summary that the log gets.

    Attributes:
        source: The path or URL that the weights came from.
        matched: The source's name for each variable that took a value.
        initial: The variables that keep their initial values, except optimizer state and the step.
        unused: The source's weights that no variable took.
    """

    source: str
    matched: dict[str, str]
    initial: list[str]
    unused: list[str]

    def __str__(self) -> str:
        return (
            f"Warm-started {len(self.matched)} variables from {self.source}. "
            f"Left at their initial values: {_some(self.initial)}. "
            f"Unused in the source: {_some(self.unused)}."
        )


def patterns_of(choice: Any) -> list[re.Pattern[str]]:
    texts = choice if isinstance(choice, list | tuple) else [choice]
    if not all(isinstance(text, str) for text in texts):
        raise TypeError(
            "`vars_to_warm_start` must be a regular expression or a list of them, got "
            f"{choice!r:.80}."
        )
    if not texts:
        raise ValueError("`vars_to_warm_start` is empty. To take nothing, omit `warm_start_from`.")
    try:
        return [re.compile(text) for text in texts]
    except re.error as error:
        message = f"In `vars_to_warm_start`, {error.pattern!r} is no regular expression: {error}."
        raise ValueError(message) from error


def _check_vocabulary_pairs(pairs: Any) -> None:
    def is_pair(x: Any) -> bool:
        return (
            isinstance(x, list | tuple)
            and [isinstance(v, VocabularyLookup) for v in x] == [True] * 2
        )

    if not (isinstance(pairs, Mapping) and all(map(is_pair, pairs.values()))):
        raise TypeError(
            "`var_name_to_vocab_info` must map a table's name to its old and new "
            f"`VocabularyLookup`, as in `{{'words/embeddings': (old, new)}}`, got {pairs!r:.120}."
        )


def _some(names: Sequence[str]) -> str:
    shown, more = ", ".join(map(repr, names[:_MOST_SHOWN])), len(names) - _MOST_SHOWN
    return f"{shown} and {more} more" if more > 0 else shown or "none"
