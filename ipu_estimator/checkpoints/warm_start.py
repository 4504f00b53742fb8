"""Initialises some of a model's variables from another model's checkpoint."""

import dataclasses
import difflib
import os
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from ipu_estimator.checkpoints.directory import is_directory, latest_checkpoint, read_at
from ipu_estimator.checkpoints.state import to_weights
from ipu_estimator.checkpoints.storage import Checkpoint
from ipu_estimator.global_step import GLOBAL_STEP
from ipu_ops import Variable, VocabularyLookup
from ipu_ops.extend import Category, Snapshot, Stored, check_vocabularies
from ipu_ops.files import PathLike, RemotePath, absolute_path

_TRAINING_STATE = (Category.OPTIMIZER_STATE, Category.ACCUMULATORS)


@dataclasses.dataclass(frozen=True)
class WarmStartSettings:
    """Which variables take their initial values from a checkpoint, and under what names.

    >>> settings = WarmStartSettings("pretrained", vars_to_warm_start="encoder/")

    Attributes:
        ckpt_to_initialize_from: A checkpoint's prefix, or a directory to use its newest checkpoint.
        vars_to_warm_start: A regular expression that is matched against the start of each model
            variable's name, including batch statistics and frozen weights. A list of expressions
            can also select optimizer state and `global_step`.
        var_name_to_vocab_info: The old and the new `VocabularyLookup`, as a pair, for each table
            whose vocabulary has changed. Each id gets the row that its strings had before.
        var_name_to_prev_var_name: The checkpoint's name for each variable that has been renamed.
    """

    ckpt_to_initialize_from: PathLike
    vars_to_warm_start: str | Sequence[str] = ".*"
    var_name_to_vocab_info: Mapping[str, Any] | None = None
    var_name_to_prev_var_name: Mapping[str, str] | None = None

    def __post_init__(self) -> None:
        source, renamed = self.ckpt_to_initialize_from, self.var_name_to_prev_var_name
        if not isinstance(source, str | os.PathLike | RemotePath):
            raise TypeError(
                "A warm start needs a checkpoint's prefix or a directory, got "
                f"{type(source).__name__}."  # Its value may be a URL with a password.
            )
        if not source:
            raise ValueError("The path to warm-start from is empty.")
        source = absolute_path("warm_start_from", source)
        object.__setattr__(self, "ckpt_to_initialize_from", source)
        _check_vocabulary_pairs(self.var_name_to_vocab_info or {})
        if not isinstance(renamed, Mapping | None):
            raise TypeError(f"`var_name_to_prev_var_name` must be a dict, got {renamed!r:.80}.")
        _patterns(self.vars_to_warm_start)


class WarmStart:
    """Reads the initial values that an estimator's `warm_start_from` selects, when first needed."""

    def __init__(self, source: WarmStartSettings | PathLike) -> None:
        settings = source if isinstance(source, WarmStartSettings) else WarmStartSettings(source)
        self._source = str(settings.ckpt_to_initialize_from)
        self._patterns = _patterns(settings.vars_to_warm_start)
        self._model_only = isinstance(settings.vars_to_warm_start, str)
        self._renamed = dict(settings.var_name_to_prev_var_name or {})
        self._vocabularies = dict(settings.var_name_to_vocab_info or {})

    def first_step(self) -> int:
        """Returns the global step at which training starts, without tracing the model."""
        if self._model_only or not self._matches(GLOBAL_STEP):
            return 0
        return int(self._value(to_weights(self._read()).variables, GLOBAL_STEP, ()).first)

    def state(
        self,
        variables: Mapping[str, Variable],
        *,
        is_training: bool,
        controls: Collection[Variable],
    ) -> Snapshot:
        """Returns the saved values of those `variables` that the `WarmStartSettings` select.

        Args:
            controls: Training settings held in variables, such as a learning rate. One is skipped
                unless it is in `var_name_to_prev_var_name`, or `vars_to_warm_start` is a list.
        """
        saved = to_weights(self._read()).variables
        fresh = {v.name for v in controls} - self._renamed.keys() if self._model_only else set()
        eligible = {
            n: v for n, v in variables.items() if n not in fresh and self._is_eligible(v, saved)
        }
        chosen = {name: variable for name, variable in eligible.items() if self._matches(name)}
        for option, names in ("prev_var_name", self._renamed), ("vocab_info", self._vocabularies):
            if is_training and (unused := sorted(names.keys() - chosen.keys())):
                raise ValueError(
                    f"`var_name_to_{option}` has {unused}, but its keys must be among the "
                    f"variables that are warm-started: {sorted(chosen)!s:.600}."
                )
        check_vocabularies(saved, variables, taken=chosen.keys() - self._vocabularies.keys())
        # Evaluation and prediction may not create all the variables that the patterns select.
        self._check_patterns([*eligible] if is_training or not chosen else [*eligible, *saved])
        return Snapshot({name: self._start_of(v, name, saved) for name, v in chosen.items()})

    def _start_of(self, variable: Variable, name: str, saved: Mapping[str, Stored]) -> Stored:
        if name not in self._vocabularies:
            return self._value(saved, name, variable.shape)
        old, new = self._vocabularies[name]
        if variable.shape[:1] != (new.size,):
            raise ValueError(
                f"{name!r} has shape {variable.shape}, but its new vocabulary in "
                f"`var_name_to_vocab_info` has {new.size} ids. Give the table `size` rows."
            )
        rows = np.asarray(self._value(saved, name, (old.size, *variable.shape[1:])).first)
        sources = new.ids_in(old)
        table = rows[np.maximum(sources, 0)]
        if (is_new := sources < 0).any():
            table[is_new] = variable.numpy()[is_new]
        return Stored(table)

    def _is_eligible(self, variable: Variable, saved: Mapping[str, Stored]) -> bool:
        is_saved = variable.name in saved or variable.name in self._renamed
        if Snapshot.is_optional(variable) and not is_saved:
            return False
        if variable.trainable or not self._model_only:
            return True
        if variable.name == GLOBAL_STEP or Snapshot.category_of(variable) in _TRAINING_STATE:
            return False
        # An unsaved scalar, such as a new counter or rate, is not a learned weight.
        return bool(variable.shape) or is_saved

    def _matches(self, name: str) -> bool:
        return any(pattern.match(name) for pattern in self._patterns)

    def _read(self) -> Checkpoint:
        if is_directory(self._source) and latest_checkpoint(self._source) is None:
            raise ValueError(f"There is no checkpoint in {self._source} to warm-start from.")
        return read_at(self._source)

    def _value(self, saved: Mapping[str, Stored], name: str, shape: tuple[int, ...]) -> Stored:
        previous = self._renamed.get(name, name)
        problem = f"Cannot warm-start {name!r} from {self._source}"
        if previous not in saved:
            likely = _likeliest_first(saved, previous, shape)
            raise ValueError(
                f"{problem}, which has no {previous!r}. Leave it out of `vars_to_warm_start`, or "
                f"use `var_name_to_prev_var_name` to map it to one of {likely!s:.600}."
            )
        if saved[previous].array.shape != shape:
            raise ValueError(
                f"{problem}: it has shape {shape}, but the saved {previous!r} has shape "
                f"{saved[previous].array.shape}. Leave it out of `vars_to_warm_start`."
            )
        return saved[previous]

    def _check_patterns(self, names: Sequence[str]) -> None:
        for pattern in self._patterns:
            if not any(map(pattern.match, names)):
                raise ValueError(
                    f"In `vars_to_warm_start`, {pattern.pattern!r} matches the start of no "
                    f"variable's name. Choose among {sorted(set(names))!s:.600}. Optimizer state "
                    "and `global_step` are matched only by expressions in a list."
                )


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


def _likeliest_first(saved: Mapping[str, Stored], name: str, shape: tuple[int, ...]) -> list[str]:
    def distance(other: str) -> tuple[bool, float]:
        likeness = difflib.SequenceMatcher(a=name, b=other).ratio()
        return saved[other].array.shape != shape, -likeness

    return sorted(sorted(saved), key=distance)


def _patterns(choice: Any) -> list[re.Pattern[str]]:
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
