"""Traces a model for each shape of batch in one call of `train`, `evaluate` or `predict`."""

import contextlib
import functools
import logging
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

from ipu_estimator.estimator.engine.device_loop import DeviceLoop
from ipu_estimator.estimator.engine.device_step import DeviceStep
from ipu_estimator.estimator.engine.protocol import StepModel
from ipu_estimator.estimator.engine.uneven import ReplicaStep
from ipu_estimator.estimator.specs import ModeKeys
from ipu_estimator.hooks.base import SessionRunHook
from ipu_ops import Variable, VariableStore, errors, ipu_scope
from ipu_ops.extend import (
    ElementSpec,
    Program,
    Snapshot,
    Stored,
    System,
    UnevenSteps,
    check_vocabularies,
)
from ipu_ops.profiling.measuring import log_retrace

S = TypeVar("S", bound=DeviceStep)

_logger = logging.getLogger("ipu_estimator")
_stores = weakref.WeakSet[VariableStore]()


class TracedModel:
    """A model in one `ModeKeys` mode, with its variables and a program for each shape of batch.

    Each estimator call traces the model again, and so sees the current values of its closures. A
    trace that equals an earlier one shares its executable, so nothing is compiled twice.

    Attributes:
        main: The loop for the shape of the first batch, on all replicas. Only the hooks that
            `model_fn` returned in this trace are run.
        store: The model's variables.
    """

    _saved: Snapshot | None = None

    def __init__(
        self, model: StepModel, mode: str, element: ElementSpec, hooks: Sequence[SessionRunHook]
    ) -> None:
        self._model, self.mode, self._hooks = model, mode, hooks
        self._system = System.current()
        self.store = VariableStore(seed=model.config.tf_random_seed or 0)
        _stores.add(self.store)
        self._variants: dict[Hashable, dict[Hashable, Any]] = {}
        self._element = element
        self.switch(None)
        self.uneven = UnevenSteps(window=self.main.window, replicas=self.main.replicas)

    def switch(self, variant: Hashable) -> None:
        """Makes later steps use the traces of `variant`, tracing the model again if it is new.

        This is for a model whose step changes during a call, as when a hook feeds another value.
        """
        self._steps = self._variants.setdefault(variant, {})
        if not self._steps:
            with self.entered():
                loop = DeviceLoop(self._model, self.mode, self._element, self._hooks)
                self._check_variables_are_its_own(loop.program)
            self._steps[self._element, "loop"] = loop
        self.main: DeviceLoop = self._steps[self._element, "loop"]

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Makes the model's variables, device and IPU configuration the current ones."""
        device = f"/device:IPU:{self._model.config.ipu_run_config.ordinal}"
        with self._system.applied(), self.store, ipu_scope(device):
            yield

    def state_from(self, saved: Snapshot) -> Snapshot:
        """Returns a checkpoint's values under this model's variable names. See `state_for`."""
        # Later traces need only the names, and the values would stay in memory.
        self._saved = Snapshot(dict.fromkeys(saved.variables, Stored(None)), None, saved.unnamed)
        return state_for(saved, self.main.program, self.store)

    def training_controls(self) -> list[Variable]:
        """Returns the scalars, such as a learning rate, that affect the update but not the loss."""
        if self.mode != ModeKeys.TRAIN:
            return []
        scalars = (v for v in self.store.variables.values() if not (v.trainable or v.shape))
        read = filter(self.main.program.reads, scalars)
        return [variable for variable in read if variable not in self.main.loss_variables]

    def loop(self, element: ElementSpec, *, single_replica: bool = False) -> DeviceLoop:
        """Returns the device loop for batches of shape `element`, tracing it on first use."""
        make = functools.partial(
            DeviceLoop, self._model, self.mode, element, self._hooks, single_replica=single_replica
        )
        return self._step(element, "single" if single_replica else "loop", make)

    def replica_step(self, element: ElementSpec) -> ReplicaStep:
        """Returns one replica's step, for an update whose batches differ in shape."""
        make = functools.partial(ReplicaStep, self._model, element, self._hooks, self.uneven)
        return self._step(element, "replica", make)

    def fetch_name(self, item: Any) -> str | None:
        """Returns the key under which steps send the tracer `item` to the host, or `None`."""
        names = (step.result.fetch_name(item) for step in self._steps.values())
        return next((name for name in names if name is not None), None)

    def counterpart(self, variable: Variable) -> Variable:
        """Returns this model's variable of the same name if `variable` is from an earlier trace.

        A variable that was made outside any `model_fn` is returned unchanged.
        """
        name = variable.name
        is_from_a_model = any(store.variables.get(name) is variable for store in list(_stores))
        return self.store.variables.get(name, variable) if is_from_a_model else variable

    def _step(self, element: ElementSpec, kind: str, make: Callable[[], S]) -> S:
        if (element, kind) not in self._steps:
            first = self.main.element
            if element.tree != first.tree:
                raise ValueError(
                    f"The data's elements must all have one structure, but {first} is followed by "
                    f"{element}. Give each the same keys, and labels either always or never."
                )
            _log_retrace(self._model, self.main.result.input_names, first, element)
            if len(self._steps) == _MANY_SHAPES:
                _logger.warning(_TOO_MANY_SHAPES, _MANY_SHAPES)
            with self.entered():
                self._check_values_are_the_same()
                try:
                    step = make()
                    self._check_variables_are_its_own(step.program)
                except Exception as error:
                    error.add_note(_OTHER_SHAPE.format(first, element))
                    raise
            if self._saved is not None:
                state_for(self._saved, step.program, self.store)
            self._steps[element, kind] = step
        return self._steps[element, kind]  # type: ignore[no-any-return]

    def _check_values_are_the_same(self) -> None:
        def trace_again() -> Hashable:
            loop = DeviceLoop(self._model, self.mode, self.main.element, self._hooks)
            return loop.program.fingerprint()

        if self.mode != ModeKeys.PREDICT and not (self._hooks or self.main.result.hooks):
            return  # Neither a hook nor the caller has had a turn.
        # Values that differ in every trace are the model's own random numbers, and no change.
        if self.main.program.fingerprint() != trace_again() == trace_again():
            raise RuntimeError(
                "A Python value that `model_fn` reads has changed during this call, so batches of "
                "different shapes would use different values. Change it between calls, or keep it "
                "in a variable with `trainable=False`, and `assign` to that."
            )

    def _check_variables_are_its_own(self, program: Program[Any]) -> None:
        for cell, is_written in program.foreign_cells(self.store):
            if is_written:
                raise ValueError(
                    f"`model_fn` changes {cell.label}, which was made outside it and so would not "
                    "be saved. Make the variable inside `model_fn`."
                )
            if cell.trainable and self.mode == ModeKeys.TRAIN:
                raise ValueError(
                    f"`model_fn` reads {cell.label}, which was made outside it and so would be "
                    "neither trained nor saved. Make it inside `model_fn`, or with "
                    "`trainable=False`."
                )


def state_for(saved: Snapshot, program: Program[Any], store: VariableStore) -> Snapshot:
    """Returns a checkpoint's values under the names of the variables in `store`.

    Raises `NotFoundError` if the checkpoint lacks a variable that `program` reads.
    """
    check_vocabularies(saved.variables, store.variables)
    state = saved.renamed_for(store)
    if missing := sorted(
        v.name for v in state.missing(store.variables.values()) if program.reads(v)
    ):
        raise errors.NotFoundError(
            f"The checkpoint has no value for {', '.join(map(repr, missing))}. It was saved by "
            "another model or optimizer. Use that one, or train into another `model_dir`, where "
            "`warm_start_from` can take the variables that it does have. A layer that is made "
            "outside `model_fn` needs a `name`, or each new one gets a number."
        )
    return state


_OTHER_SHAPE = (
    "`model_fn` took the first batch, {}, but failed on {}. Every batch is used, whatever its "
    "shape. Read sizes from the arrays, or leave out short batches with `drop_remainder=True`."
)


_MANY_SHAPES = 8
_TOO_MANY_SHAPES = (
    "The model has been compiled for %d shapes of batch, and each new one takes as long again. Pad "
    "the batches to one shape, or to a few, as with `padded_batch(size, padded_shapes=...)`."
)


def _log_retrace(
    model: StepModel, names: Sequence[str], old: ElementSpec, new: ElementSpec
) -> None:
    def inputs(spec: ElementSpec) -> dict[str, Any]:
        if names:
            return dict(zip(names, spec.leaves, strict=False))
        nest = spec.tree.unflatten(spec.leaves)
        parts = nest if isinstance(nest, tuple) else [nest]
        return dict(zip(("features", "labels"), parts, strict=False))

    reason = "a size has changed" if names else "a batch runs apart from the other replicas'"
    log_retrace(_logger, model.model_fn, inputs(old), inputs(new), otherwise=reason)
