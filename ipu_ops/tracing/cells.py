"""Cells: mutable arrays that persist between runs of a program."""

import enum
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray

from ipu_ops import errors
from ipu_ops.devices import hosts
from ipu_ops.execution.lazy import LazyArray
from ipu_ops.execution.observers import enabled_observers
from ipu_ops.execution.run import STATE_LOCK, Stored
from ipu_ops.execution.stopwatch import Part, timed
from ipu_ops.precision import NARROW, x64_if
from ipu_ops.tracing.host import active_frame, is_prefetching, on_host, require_plain_host
from ipu_ops.tracing.values import to_host


class Category(enum.Enum):
    """What a variable or a buffer holds, such as weights or optimizer state.

    Memory reports group their totals by category, with these values as keys. A warm start skips
    `OPTIMIZER_STATE` and `ACCUMULATORS` by default.
    """

    WEIGHTS = "weights"
    OPTIMIZER_STATE = "optimizerState"
    ACCUMULATORS = "accumulators"
    CONSTANTS = "constants"
    STASHED = "stashedActivations"
    TEMPORARIES = "temporaries"


class Cell:
    """An array that device code and the host can both read and replace.

    The initial value is computed lazily, so a cell that is restored never computes it.
    A value that the host assigns moves to a device only when a program needs it.

    Attributes:
        changes_while_fed: Whether the cell is assigned by a program that reads an infeed.
        is_optional: Whether a checkpoint may lack the cell, which then has its initial value.
    """

    changes_while_fed = False
    is_optional = False

    def __init__(
        self,
        aval: ShapedArray,
        initial_value: Callable[[], Any],
        label: str,
        trainable: bool = False,
        category: Category = Category.TEMPORARIES,
    ) -> None:
        self.aval, self.label, self.trainable = aval, label, trainable
        self.category = category
        self._initial_value = initial_value
        self._stored: Stored | None = None

    @property
    def stored(self) -> Stored:
        """The current value, not a copy. The next run of a program may overwrite its buffer."""
        return self.initialize()

    @stored.setter
    def stored(self, stored: Stored | None) -> None:
        """Replaces the value. `None` resets the cell to its initial value."""
        self._stored = stored

    @property
    def is_unset(self) -> bool:
        """Whether the cell has its initial value, and has not computed that yet."""
        return self._stored is None

    def initialize(self) -> Stored:
        """Returns the current value, first computing the initial value if there is none."""
        if self._stored is None:
            with on_host(), timed(Part.COMPILE):  # An initializer is mostly compilation.
                self._stored = Stored(_private(self._initial_value()))
        return self._stored

    def holds(self, saved: Stored) -> bool:
        """Returns whether the cell was restored from `saved` and has not been assigned since."""
        origin = self._stored.origin if self._stored else None
        return origin is not None and origin() is saved.array

    def read(self) -> Any:
        """Returns a tracer in device code, and a copy of replica 0's value on the host."""
        if frame := active_frame.get():
            return frame.read(self)
        with on_host(), x64_if(self.aval.dtype in NARROW):
            return jnp.asarray(self.to_numpy())

    def to_numpy(self) -> np.ndarray:
        """Returns a NumPy copy of replica 0's value.

        In a job of several processes it reads this process's first replica, without communication.
        It therefore refuses a value that is sharded over the processes.
        """
        with STATE_LOCK:
            stored = self.stored
            if not stored.per_replica and hosts.is_split(stored.array):
                raise errors.FailedPreconditionError(
                    f"This process cannot read {self.label}, which is sharded over all processes. "
                    "Have every process call `ipu_ops.compile(lambda: variable)`, or read it from "
                    "a checkpoint with `get_variable_value`."
                )
            for observer in enabled_observers():
                if isinstance(stored.array, jax.Array):
                    observer.copied_to_host(self.label, stored.array)
            return np.asarray(to_host(stored._replace(array=hosts.local_shard(stored.array))))

    def write(self, value: Any) -> None:
        """Assigns a value of the same shape and dtype. On the host, all replicas get the value."""
        if frame := active_frame.get():
            frame.require_innermost(f"change {self.label}")
            frame.write(self, value)
        else:
            require_plain_host(f"change {self.label}")
            self.check_for_race()
            with STATE_LOCK:
                self._stored = Stored(np.array(value))

    def check_for_race(self) -> None:
        """Raises in a dataset's generator, if a program with an infeed also assigns this cell."""
        if self.changes_while_fed and is_prefetching():
            raise errors.FailedPreconditionError(
                f"A generator changes {self.label}, and so does a program that reads an infeed. "
                "They run at the same time, so changes would be lost and random keys would repeat. "
                "Give the generator its own state, and take its random numbers from NumPy or from "
                "its own JAX key."
            )


def _private(value: Any) -> Any:
    """Returns a value that nothing else can change, copying it only if something could."""
    is_read_only = isinstance(value, np.ndarray) and not value.flags.writeable
    return value if is_read_only or isinstance(value, LazyArray) else np.array(value)
