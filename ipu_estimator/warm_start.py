"""Starting a new model from some of another's variables."""

import dataclasses
import difflib
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from ipu_estimator.checkpoints import Checkpoint, latest_checkpoint, read_at
from ipu_estimator.checkpoints.directory import is_directory
from ipu_estimator.engine.saving import to_weights
from ipu_estimator.global_step import GLOBAL_STEP
from ipu_ops import Variable
from ipu_ops.runtime import PathLike, Stored, StoreState


@dataclasses.dataclass(frozen=True)
class WarmStartSettings:
    """Which variables take their first values from a checkpoint, and under what names.

    >>> settings = WarmStartSettings("pretrained", vars_to_warm_start="encoder/")

    Attributes:
        ckpt_to_initialize_from: A checkpoint's prefix, or a directory, for its newest.
        vars_to_warm_start: A regular expression for the start of the names of *trainable*
            variables. In a list, the expressions may match any variable: batch statistics,
            optimizer state and `global_step` too.
        var_name_to_vocab_info: Not supported.
        var_name_to_prev_var_name: The checkpoint's name for each variable that has been renamed.
    """

    ckpt_to_initialize_from: PathLike
    vars_to_warm_start: str | Sequence[str] = ".*"
    var_name_to_vocab_info: Mapping[str, Any] | None = None
    var_name_to_prev_var_name: Mapping[str, str] | None = None

    def __post_init__(self) -> None:
        source, renamed = self.ckpt_to_initialize_from, self.var_name_to_prev_var_name
        if not isinstance(source, str | os.PathLike):
            raise TypeError(
                f"A warm start needs a checkpoint's prefix or a directory, got {source!r:.80}."
            )
        if not source:
            raise ValueError("The path to warm-start from is empty.")
        if self.var_name_to_vocab_info:
            raise NotImplementedError(
                "`var_name_to_vocab_info` is not supported. Leave the embedding out of "
                "`vars_to_warm_start`, and give it an initializer with the rows in their new order."
            )
        if not isinstance(renamed, Mapping | None):
            raise TypeError(f"`var_name_to_prev_var_name` must be a dict, got {renamed!r:.80}.")
        _patterns(self.vars_to_warm_start)


class WarmStart:
    """Applies `warm_start_from`. It reads nothing until asked, as a resumed run needs no source."""

    def __init__(self, source: WarmStartSettings | PathLike) -> None:
        settings = source if isinstance(source, WarmStartSettings) else WarmStartSettings(source)
        self._source = os.fspath(settings.ckpt_to_initialize_from)
        self._patterns = _patterns(settings.vars_to_warm_start)
        self._trainable_only = isinstance(settings.vars_to_warm_start, str)
        self._renamed = dict(settings.var_name_to_prev_var_name or {})

    def first_step(self) -> int:
        """The global step that training starts at, which is known without tracing the model."""
        if not self._chooses(GLOBAL_STEP, trainable=False):
            return 0
        return int(self._value(to_weights(self._read()).variables, GLOBAL_STEP, ()).array)

    def state(self, variables: Mapping[str, Variable], *, is_training: bool) -> StoreState:
        """Replica 0's saved value for each of a model's variables that is chosen."""
        saved = to_weights(self._read()).variables
        chosen = {n: v for n, v in variables.items() if self._chooses(n, trainable=v.trainable)}
        if is_training:  # The other modes may make only some of the variables.
            self._check_choice(chosen, variables)
        elif not chosen:
            warnings.warn(
                "`vars_to_warm_start` matches no variable, so the model is freshly initialised.",
                stacklevel=2,
            )
        return StoreState({name: self._value(saved, name, v.shape) for name, v in chosen.items()})

    def _chooses(self, name: str, *, trainable: bool) -> bool:
        is_eligible = trainable or not self._trainable_only
        return is_eligible and any(pattern.match(name) for pattern in self._patterns)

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

    def _check_choice(self, chosen: Mapping[str, Any], variables: Mapping[str, Any]) -> None:
        if unused := sorted(self._renamed.keys() - chosen.keys()):
            raise ValueError(
                f"`var_name_to_prev_var_name` has {unused}, but its keys must be among the "
                f"variables that are warm-started: {sorted(chosen)!s:.600}."
            )
        for pattern in self._patterns:
            if not any(map(pattern.match, chosen)):
                kind = "trainable variable" if self._trainable_only else "variable"
                names = (n for n, v in variables.items() if v.trainable or not self._trainable_only)
                warnings.warn(
                    f"In `vars_to_warm_start`, {pattern.pattern!r} matches the start of no "
                    f"{kind}'s name. Those are {sorted(names)!s:.600}.",
                    stacklevel=2,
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
    try:
        return [re.compile(text) for text in texts]
    except re.error as error:
        message = f"In `vars_to_warm_start`, {error.pattern!r} is no regular expression: {error}."
        raise ValueError(message) from error
