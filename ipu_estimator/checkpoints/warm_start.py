"""Initialises some of a model's variables from another model's weights."""

import difflib
import logging
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from ipu_estimator.checkpoints.bookkeeping import TRAINING_STATE
from ipu_estimator.checkpoints.computed import rounded
from ipu_estimator.checkpoints.name_maps import Counterpart, NameMap
from ipu_estimator.checkpoints.sources.finding import Tensors, open_source
from ipu_estimator.checkpoints.warm_start_settings import (
    WarmStartReport,
    WarmStartSettings,
    patterns_of,
)
from ipu_estimator.global_step import GLOBAL_STEP
from ipu_ops import Variable
from ipu_ops.extend import Snapshot, Stored, average_names, check_vocabularies, regions

_logger = logging.getLogger("ipu_estimator")


class WarmStart:
    """Reads the initial values that an estimator's `warm_start_from` selects, when first needed.

    Attributes:
        report: What the last call of `state` matched and missed.
    """

    report: WarmStartReport | None = None

    def __init__(self, source: Any) -> None:
        settings = source if isinstance(source, WarmStartSettings) else WarmStartSettings(source)
        self._source = settings.ckpt_to_initialize_from
        self._patterns = patterns_of(settings.vars_to_warm_start)
        self._model_only = isinstance(settings.vars_to_warm_start, str)
        self._names = NameMap("var_name_to_prev_var_name", settings.var_name_to_prev_var_name)
        self._vocabularies = dict(settings.var_name_to_vocab_info or {})

    def first_step(self) -> int:
        """Returns the global step at which training starts, without tracing the model."""
        if self._model_only or not self._matches(GLOBAL_STEP):
            return 0
        source, wanted = open_source(self._source, together=True), self._names(GLOBAL_STEP)
        if not (wanted and (name := source.find(wanted.name))):
            return 0
        step = source.snapshot.variables[name].array
        return int(regions.copy(_laid_out(source, GLOBAL_STEP, wanted, step, ())))

    def state(
        self,
        variables: Mapping[str, Variable],
        *,
        is_training: bool = False,
        controls: Collection[Variable] = (),
    ) -> Snapshot:
        """Returns the saved values of those `variables` that the `WarmStartSettings` select.

        Args:
            controls: Training settings held in variables, such as a learning rate. One is skipped
                unless it is in `var_name_to_prev_var_name`, or `vars_to_warm_start` is a list.
        """
        source = open_source(self._source, together=True)
        fresh = {v.name for v in controls} - self._names.keys if self._model_only else set()
        chosen = self._choose(source, variables, fresh, is_training)
        tables, saved = self._vocabularies, source.snapshot.variables
        check_vocabularies(saved, variables, taken=chosen.keys() - tables.keys())
        found = _find(source, chosen, variables)
        averages = {} if self._model_only else self._averages(variables, chosen, found, saved)
        # The state of a run belongs to the weights that it trained, and not to their averages.
        if not (is_training and any(_is_training_state(variables[x]) for x in chosen | averages)):
            saved = source.snapshot.averaged().variables
        found |= {name: wanted.name for name, wanted in averages.items()}
        values = {
            name: self._start_of(source, variables[name], wanted, saved[found[name]].array)
            for name, wanted in (chosen | averages).items()
        }
        self._announce(source, variables, found)
        return Snapshot(values)

    def _choose(
        self,
        source: Tensors,
        variables: Mapping[str, Variable],
        fresh: Collection[str],
        is_training: bool,
    ) -> dict[str, Counterpart]:
        """Returns the counterpart of each variable to take, apart from moving averages."""
        averages = {average for name in variables for average in average_names(name)}
        selected = [name for name in variables if self._matches(name) and name not in fresh]
        chosen = {
            name: wanted
            for name in selected
            if name not in averages
            and self._is_eligible(variables[name])
            and (wanted := self._names(name))
            and (source.find(wanted.name) or self._is_needed(variables[name], source))
        }
        # Evaluation and prediction may not create all the variables that the settings name.
        eligible = [name for name, variable in variables.items() if self._is_eligible(variable)]
        if is_training:
            self._names.check_all_is_used(variables)
            self._check_keys(chosen)
        if is_training or not chosen:
            self._check_patterns(eligible)
        elif source.is_checkpoint:
            self._check_patterns([*eligible, *source.snapshot.variables])
        if not chosen:
            raise ValueError(
                f"The warm start takes nothing from {source.label}, which has "
                f"{sorted(source.weights)!s:.400}. The model has {sorted(eligible)!s:.400}."
            )
        return chosen

    def _is_eligible(self, variable: Variable) -> bool:
        return variable.trainable or not self._model_only or not _is_training_state(variable)

    def _is_needed(self, variable: Variable, source: Tensors) -> bool:
        """Returns whether it is an error if the source lacks a variable that is selected."""
        if variable.trainable or variable.name in self._names.keys:
            return True
        if Snapshot.is_optional(variable):
            return False
        if source.is_checkpoint and not self._model_only:
            return True
        # An unsaved scalar, such as a new counter or rate, is not a learned weight.
        return bool(variable.shape) and not _is_training_state(variable)

    def _matches(self, name: str) -> bool:
        return any(pattern.match(name) for pattern in self._patterns)

    def _averages(
        self,
        variables: Mapping[str, Variable],
        chosen: Mapping[str, Counterpart],
        found: Mapping[str, str],
        saved: Collection[str],
    ) -> dict[str, Counterpart]:
        """A moving average comes only with its own weight, so it never describes another."""
        averages = {}
        for name, wanted in chosen.items():
            new, old = average_names(name), average_names(found[name])
            is_wanted = all(x in variables and self._matches(x) for x in new)
            if is_wanted and all(x in saved for x in old) and name not in self._vocabularies:
                averages[new[0]] = Counterpart(old[0], wanted.layout)
                averages[new[1]] = Counterpart(old[1])
        return averages

    def _start_of(
        self, source: Tensors, variable: Variable, wanted: Counterpart, tensor: Any
    ) -> Stored:
        name, shape = variable.name, variable.shape
        if name not in self._vocabularies:
            value = rounded(_laid_out(source, name, wanted, tensor, shape), variable.dtype, name)
            return Stored(value if shape else np.asarray(value))
        old, new = self._vocabularies[name]
        if shape[:1] != (new.size,):
            raise ValueError(
                f"{name!r} has shape {shape}, but its new vocabulary in "
                f"`var_name_to_vocab_info` has {new.size} ids. Give the table `size` rows."
            )
        rows = _laid_out(source, name, wanted, tensor, (old.size, *shape[1:]))
        sources = new.ids_in(old)
        table = np.asarray(rounded(rows, variable.dtype, name))[np.maximum(sources, 0)]
        if (is_new := sources < 0).any():
            table[is_new] = variable.numpy()[is_new]
        return Stored(table)

    def _announce(
        self, source: Tensors, variables: Mapping[str, Variable], matched: dict[str, str]
    ) -> None:
        others = (variable for name, variable in variables.items() if name not in matched)
        initial = [v.name for v in others if not (_is_training_state(v) or Snapshot.is_optional(v))]
        unused = sorted(set(source.weights) - set(matched.values()))
        report = WarmStartReport(source.label, matched, sorted(initial), unused)
        if report != self.report:
            _logger.log(logging.WARNING if initial or unused else logging.INFO, "%s", report)
        self.report = report

    def _check_keys(self, chosen: Collection[str]) -> None:
        options = {"prev_var_name": self._names.keys, "vocab_info": self._vocabularies}
        for option, names in options.items():
            if unused := sorted(name for name in names if name not in chosen):
                raise ValueError(
                    f"`var_name_to_{option}` has {unused}, but its keys must be among the "
                    f"variables that are warm-started: {sorted(chosen)!s:.600}."
                )

    def _check_patterns(self, names: Sequence[str]) -> None:
        for pattern in self._patterns:
            if not any(map(pattern.match, names)):
                raise ValueError(
                    f"In `vars_to_warm_start`, {pattern.pattern!r} matches the start of no "
                    f"variable's name. Choose among {sorted(set(names))!s:.600}. Optimizer state "
                    "and `global_step` are matched only by expressions in a list."
                )


def _is_training_state(variable: Variable) -> bool:
    return variable.name == GLOBAL_STEP or Snapshot.category_of(variable) in TRAINING_STATE


def _find(
    source: Tensors, chosen: Mapping[str, Counterpart], variables: Mapping[str, Variable]
) -> dict[str, str]:
    """Returns the full name of each variable's tensor, or raises if any is missing."""
    found = {name: full for name, wanted in chosen.items() if (full := source.find(wanted.name))}
    if missing := [name for name in chosen if name not in found]:
        name, wanted = missing[0], chosen[missing[0]].name
        likely = _likeliest_first(source.snapshot.variables, wanted, variables[name].shape)
        raise ValueError(
            f"Cannot warm-start {name!r} from {source.label}, which has no {wanted!r}. Leave it "
            "out of `vars_to_warm_start`, or use `var_name_to_prev_var_name` to map it to one of "
            f"{likely!s:.600}. The source lacks {len(missing)} of the {len(chosen)} selected "
            f"variables: {missing!s:.400}."
        )
    return found


def _laid_out(
    source: Tensors, name: str, wanted: Counterpart, tensor: Any, shape: tuple[int, ...]
) -> Any:
    try:
        return wanted.to_variable(tensor, shape)
    except ValueError as error:
        raise ValueError(
            f"Cannot warm-start {name!r} from {source.label}: it has shape {shape}, but the saved "
            f"{wanted.name!r} has shape {tensor.shape}, and {error}. Correct "
            "`var_name_to_prev_var_name`, or leave it out of `vars_to_warm_start`."
        ) from error


def _likeliest_first(saved: Mapping[str, Stored], name: str, shape: tuple[int, ...]) -> list[str]:
    def distance(other: str) -> tuple[bool, float]:
        likeness = difflib.SequenceMatcher(a=name, b=other).ratio()
        return np.prod(saved[other].shape) != np.prod(shape), -likeness

    return sorted(sorted(saved), key=distance)
