"""Where variables live."""

import contextvars
import hashlib
from collections import Counter
from collections.abc import Hashable
from typing import TYPE_CHECKING, Self

import numpy as np
from jax.core import ShapedArray

from ipu_ops import errors
from ipu_ops.execution.run import Stored
from ipu_ops.state.unnamed import Unnamed
from ipu_ops.tracing.cells import Cell
from ipu_ops.tracing.source_threads import is_prefetching

if TYPE_CHECKING:
    from ipu_ops.state.variables import Variable


class VariableStore:
    """A set of named variables, with a random stream.

    There is a process-wide default. `with VariableStore():` starts afresh, and a store can be
    entered again later. A name means the same variable in every program of a store.

    >>> from ipu_ops import get_variable
    >>> with VariableStore() as store:
    ...     w = get_variable("w", initializer=[1.0, 2.0])
    >>> list(store.variables)
    ['w']

    Args:
        seed: With a variable's name, it fixes the variable's initial value. It also seeds
            `next_rng_key`.
    """

    def __init__(self, *, seed: int = 0) -> None:
        self.variables: dict[str, Variable] = {}
        self._seed, self._replicas_differ = seed, True
        self._names: dict[Hashable, str] = {}
        self._unnamed: dict[Hashable, dict[str, Unnamed]] = {}
        self._taken: set[str] = set()
        self._suffixes: Counter[str] = Counter()
        self._waiting: dict[str, Stored] = {}
        word = np.dtype(np.uint32)
        self._stream = Cell(ShapedArray((3,), word), self._stream_words, "the random seed")
        self._draws = Cell(ShapedArray((), word), lambda: np.uint32(0), "the random stream")

    def __enter__(self) -> Self:
        _stores.set((*_stores.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        if current_store() is self:  # A generator may be closed on another thread.
            _stores.set(_stores.get()[:-1])

    def _key_words(self, name: str) -> np.ndarray:
        """The two words of a random key that depends on only the seed and `name`."""
        digest = hashlib.blake2b(f"{self._seed}/{name}".encode(), digest_size=8).digest()
        return np.frombuffer(digest, "<u4")

    def _stream_words(self) -> np.ndarray:
        return np.array([*self._key_words(""), self._replicas_differ], np.uint32)

    def _unique_name(self, identity: Hashable | None, wanted: str) -> str:
        """Finds a free name, and gives the same one whenever it meets `identity` again."""
        if identity in self._names:
            return self._names[identity]
        name = wanted
        while name in self._taken or name in self.variables:
            self._suffixes[wanted] += 1
            name = f"{wanted}_{self._suffixes[wanted]}"
        self._taken.add(name)
        if identity is not None:
            self._names[identity] = name
        return name


_stores = contextvars.ContextVar[tuple[VariableStore, ...]]("stores", default=(VariableStore(),))


def current_store() -> VariableStore:
    return _stores.get()[-1]


def check_new_variable(name: str) -> None:
    """Refuses to let a generator copy a variable of the default store into the store it feeds."""
    default, *entered = _stores.get()
    if is_prefetching() and len(entered) == 1 and name in default.variables:
        raise errors.FailedPreconditionError(
            f"A generator uses {name!r}, which is in the default store, but it runs in the store "
            "that it feeds and would get new weights there. Make the variable in a VariableStore, "
            "and use it inside `with store:` in the generator."
        )
