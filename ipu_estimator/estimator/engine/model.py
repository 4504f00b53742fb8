"""The traced forms of a `model_fn` in one call, and the variables that they share."""

import contextlib
import functools
import logging
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

from ipu_estimator.checkpoints.state import SavedState
from ipu_estimator.estimator.engine.batches import check_batch
from ipu_estimator.estimator.engine.device_loop import DeviceLoop
from ipu_estimator.estimator.engine.device_step import DeviceStep
from ipu_estimator.estimator.engine.functions import UserCode
from ipu_estimator.estimator.engine.saving import state_for
from ipu_estimator.estimator.engine.uneven import ReplicaStep
from ipu_estimator.estimator.specs import ModeKeys
from ipu_estimator.hooks.base import SessionRunHook
from ipu_ops import Variable, VariableStore, ipu_scope
from ipu_ops.devices.system import current_system
from ipu_ops.feeds.staging import ElementSpec
from ipu_ops.program.program import Program
from ipu_ops.program.retracing import log_retrace
from ipu_ops.state.snapshots import StoreState

S = TypeVar("S", bound=DeviceStep)

_logger = logging.getLogger("ipu_estimator")
_stores = weakref.WeakSet[VariableStore]()


class TracedModel:
    """A `model_fn` in one mode. Each call makes its own, and so sees the current closures.

    A trace that equals an earlier one shares its executable, so nothing is compiled again.

    Attributes:
        main: The loop over batches like the first, on all replicas. Its spec's hooks are used.
        watched: The position in `Outputs.watched` of each value that a hook was given, by its
            `id`. Another shape of batch is another trace, whose values match by position.
    """

    _saved: SavedState | None = None

    def __init__(
        self, code: UserCode, mode: str, element: ElementSpec, hooks: Sequence[SessionRunHook]
    ) -> None:
        self._code, self.mode, self._hooks = code, mode, hooks
        self._system = current_system()
        self.store = VariableStore(seed=code.config.tf_random_seed or 0)
        _stores.add(self.store)
        self._buffers: dict[Hashable, Any] = {}
        self.watched: dict[int, int] = {}
        with self.entered():
            self.main = self._traced(DeviceLoop(code, mode, element, hooks))
        self._steps: dict[Hashable, Any] = {(element, "loop"): self.main}

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        device = f"/device:IPU:{self._code.config.ipu_run_config.ordinal}"
        with self._system.applied(), self.store, ipu_scope(device):
            yield

    def state_from(self, saved: SavedState) -> StoreState:
        """A checkpoint's values, which must have all that this or a later trace reads."""
        self._saved = saved
        return state_for(saved, self.main.program, self.store)

    def training_controls(self) -> list[Variable]:
        """The single numbers, such as a rate or a counter, that training reads but its loss not."""
        if self.mode != ModeKeys.TRAIN:
            return []
        scalars = (v for v in self.store.variables.values() if not (v.trainable or v.shape))
        return [v for v in scalars if self.main.program.reads(v) and v not in self.main.behind_loss]

    def loop(self, element: ElementSpec, *, single_replica: bool = False) -> DeviceLoop:
        """The loop over batches of one shape, on all replicas or on one."""
        make = functools.partial(
            DeviceLoop, self._code, self.mode, element, self._hooks, single_replica=single_replica
        )
        return self._step(element, "lone" if single_replica else "loop", make)

    def replica_step(self, element: ElementSpec) -> ReplicaStep:
        """The step of a replica whose batch is unlike others of the same update."""
        shared: Any = {"window": self.main.window, "buffers": self._buffers}
        make = functools.partial(ReplicaStep, self._code, element, self._hooks, **shared)
        return self._step(element, "replica", make)

    def counterpart(self, variable: Variable) -> Variable:
        """This model's form of a variable that a hook may have got from another call's trace."""
        name = variable.name
        is_a_models = any(store.variables.get(name) is variable for store in list(_stores))
        return self.store.variables.get(name, variable) if is_a_models else variable

    def _step(self, element: ElementSpec, kind: str, make: Callable[[], S]) -> S:
        if (element, kind) not in self._steps:
            check_batch(element, self.main.element)
            _log_retrace(self._code, self.main.element, element)
            with self.entered():
                self._check_values_are_the_same()
                try:
                    step = self._traced(make())
                except Exception as error:
                    error.add_note(_OTHER_SHAPE.format(self.main.element, element))
                    raise
            if self._saved is not None:
                state_for(self._saved, step.program, self.store)
            self._steps[element, kind] = step
        return self._steps[element, kind]  # type: ignore[no-any-return]

    def _traced(self, step: S) -> S:
        self._check_variables_are_its_own(step.program)
        self.watched |= {id(value): position for position, value in enumerate(step.watched)}
        return step

    def _check_values_are_the_same(self) -> None:
        """A later trace must not see other values than the first, or one call would mix them."""

        def trace_again() -> Hashable:
            return DeviceLoop(
                self._code, self.mode, self.main.element, self._hooks
            ).program.fingerprint()

        if self.mode != ModeKeys.PREDICT and not (self._hooks or self.main.hooks):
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


_OTHER_SHAPE = (
    "`model_fn` took the first batch, {}, but failed on {}. Every batch is used, whatever its "
    "shape. Read sizes from the arrays, or leave out short batches with `drop_remainder=True`."
)


def _log_retrace(code: UserCode, old: ElementSpec, new: ElementSpec) -> None:
    def inputs(spec: ElementSpec) -> dict[str, Any]:
        nest = spec.tree.unflatten(spec.leaves)
        parts = nest if isinstance(nest, tuple) else [nest]
        return dict(zip(("features", "labels"), parts, strict=False))

    reason = "a batch runs apart from the other replicas'"
    log_retrace(_logger, code.model_fn, inputs(old), inputs(new), otherwise=reason)
