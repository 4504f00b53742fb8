"""The traced forms of a `model_fn` in one mode, and the variables that they share."""

import contextlib
import logging
import threading
import warnings
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from ipu_estimator.engine.batches import check_batch
from ipu_estimator.engine.device_loop import DeviceLoop
from ipu_estimator.engine.functions import UserCode
from ipu_estimator.engine.watched import held_values
from ipu_estimator.hooks.base import SessionRunHook
from ipu_estimator.specs import ModeKeys
from ipu_ops import Variable, VariableStore, ipu_scope, runtime
from ipu_ops.runtime import ElementSpec

_logger = logging.getLogger("ipu_estimator")
_MODELS_WITH_WEIGHTS = 8
_stores = weakref.WeakSet[VariableStore]()


class Model:
    """A `model_fn` for one mode and one shape of full batch.

    Attributes:
        main: The loop over full batches, on all replicas.
        lock: Held while a call uses the store. Several `predict` iterators may share one model.
        sessions: How many calls are open.
        user: The call whose values the store now holds.
    """

    def __init__(
        self, code: UserCode, mode: str, element: ElementSpec, hooks: Sequence[SessionRunHook]
    ) -> None:
        self._code, self.mode = code, mode
        self.store = VariableStore(seed=code.config.tf_random_seed or 0)
        _stores.add(self.store)
        self.lock = threading.RLock()
        self.sessions = 0
        self.user: object = None
        self._others: dict[ElementSpec, DeviceLoop] = {}
        with self.entered():
            self.main = DeviceLoop(code, mode, element, hooks=hooks)
        self._check_variables_are_its_own()

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        device = f"/device:IPU:{self._code.config.ipu_run_config.ordinal}"
        with self.lock, self.store, ipu_scope(device):
            yield

    def loop_for_one(self, element: ElementSpec, hooks: Sequence[SessionRunHook]) -> DeviceLoop:
        """The loop for a batch that is short, or that has too few others to feed every replica."""
        if element not in self._others:
            check_batch(element, self.main.element)
            _log_retrace(self._code, self.main.element, element, "a leftover batch runs alone")
            with self.entered():
                loop = DeviceLoop(self._code, self.mode, element, lone=True, hooks=hooks)
            self._others[element] = loop
        return self._others[element]

    @property
    def watched(self) -> dict[int, int]:
        """The position in `Outputs.watched` of each value that a hook was given, by its `id`.

        Another shape of batch is another trace, whose values match the first's by position.
        """
        loops = self.main, *self._others.values()
        return {id(value): i for loop in loops for i, value in enumerate(loop.watched)}

    def serves(self, hooks: Sequence[SessionRunHook]) -> bool:
        """False if a hook that outlives `model_fn` holds only values that no loop here returns.

        It missed the call that traced them, or another mode's trace has replaced them since.
        """
        watched = self.watched
        held = (held_values([hook]) for hook in (*hooks, *self.main.hooks))
        return all(any(id(value) in watched for value in values) for values in held if values)

    def counterpart(self, variable: Variable) -> Variable:
        """This model's form of a variable that a hook may have got from another mode's trace."""
        name = variable.name
        is_a_models = any(store.variables.get(name) is variable for store in list(_stores))
        return self.store.variables.get(name, variable) if is_a_models else variable

    def release(self) -> None:
        """Frees the variables' values, unless a call is open. Each call loads its own."""
        if self.lock.acquire(blocking=False):
            try:
                if not self.sessions:
                    runtime.load_state(self.store, runtime.StoreState())
            finally:
                self.lock.release()

    def _check_variables_are_its_own(self) -> None:
        for cell, is_written in self.main.program.foreign_cells(self.store):
            if is_written:
                raise ValueError(
                    f"`model_fn` changes {cell.label}, which was made outside it and so would not "
                    "be saved. Make the variable inside `model_fn`."
                )
            if cell.trainable and self.mode == ModeKeys.TRAIN:
                warnings.warn(
                    f"`model_fn` reads {cell.label}, which was made outside it and so is neither "
                    "trained nor saved. Make it inside `model_fn`, or with `trainable=False`.",
                    stacklevel=2,
                )


class Models:
    """An estimator's models, each traced once.

    Only those used last keep their weights, or each new batch size would cost another copy.
    """

    def __init__(self, code: UserCode) -> None:
        self._code = code
        self._models: dict[Hashable, Model] = {}
        self._last_traced: dict[str, ElementSpec] = {}
        self._recent: list[Model] = []

    def get(self, mode: str, element: ElementSpec, hooks: Sequence[SessionRunHook]) -> Model:
        if runtime.is_prefetching():
            # This call feeds another, which holds its model's lock while it waits for the data.
            return Model(self._code, mode, element, hooks)
        key = mode, element, runtime.trace_settings(self._code.config.ipu_run_config.ordinal)
        if key not in self._models or not self._models[key].serves(hooks):
            if last := self._last_traced.get(mode):
                reason = "a hook needs its values" if key in self._models else "the set-up changed"
                _log_retrace(self._code, last, element, reason)
            self._models[key] = Model(self._code, mode, element, hooks)
            self._last_traced[mode] = element
        return self._used(self._models[key])

    def _used(self, model: Model) -> Model:
        recent = [model, *(other for other in self._recent if other is not model)]
        self._recent = recent[:_MODELS_WITH_WEIGHTS]
        for other in recent[_MODELS_WITH_WEIGHTS:]:
            other.release()
        return model


def _log_retrace(code: UserCode, old: ElementSpec, new: ElementSpec, otherwise: str) -> None:
    def inputs(spec: ElementSpec) -> dict[str, Any]:
        nest = spec.tree.unflatten(spec.leaves)
        parts = nest if isinstance(nest, tuple) else [nest]
        return dict(zip(("features", "labels"), parts, strict=False))

    runtime.log_retrace(_logger, code.model_fn, inputs(old), inputs(new), otherwise=otherwise)
