"""The traced forms of a `model_fn` in one mode, and the variables that they share."""

import contextlib
import threading
from collections.abc import Hashable, Iterator, Sequence

from ipu_estimator.engine.device_loop import DeviceLoop
from ipu_estimator.engine.functions import UserCode
from ipu_estimator.engine.inputs import check_batch
from ipu_estimator.hooks.base import SessionRunHook
from ipu_ops import VariableStore, ipu_scope, runtime
from ipu_ops.runtime import ElementSpec


class Model:
    """A `model_fn` for one mode and one shape of full batch.

    Attributes:
        main: The loop over full batches, on all replicas.
        required: The variables that a checkpoint must have.
        lock: Held while a call uses the store. Several `predict` iterators may share one model.
        user: The call whose values the store now holds.
    """

    def __init__(
        self, code: UserCode, mode: str, element: ElementSpec, hooks: Sequence[SessionRunHook]
    ) -> None:
        self._code, self._mode = code, mode
        self.store = VariableStore(seed=code.config.tf_random_seed or 0)
        self.lock = threading.RLock()
        self.user: object = None
        self._others: dict[ElementSpec, DeviceLoop] = {}
        with self.entered():
            self.main = DeviceLoop(code, mode, element, hooks=hooks)
        program = self.main.program
        variables = self.store.variables.items()
        self.required = [name for name, variable in variables if program.reads(variable)]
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
            with self.entered():
                loop = DeviceLoop(self._code, self._mode, element, lone=True, hooks=hooks)
            self._others[element] = loop
        return self._others[element]

    def _check_variables_are_its_own(self) -> None:
        if foreign := self.main.program.written_outside(self.store):
            raise ValueError(
                f"`model_fn` changes {foreign[0]}, which was made outside it and so would not be "
                "saved. Make the variable inside `model_fn`."
            )


class Models:
    """An estimator's models, each traced once."""

    def __init__(self, code: UserCode) -> None:
        self._code = code
        self._models: dict[Hashable, Model] = {}

    def get(self, mode: str, element: ElementSpec, hooks: Sequence[SessionRunHook]) -> Model:
        key = mode, element, runtime.jax_devices(), runtime.active_config().allow_recompute
        if key not in self._models:
            self._models[key] = Model(self._code, mode, element, hooks)
        return self._models[key]
