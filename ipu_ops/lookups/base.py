"""What all lookups share, and `HashLookup`, the simplest one."""

import abc
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ipu_ops import arguments
from ipu_ops.state.variables import Variable
from ipu_ops.strings import Strings, fingerprints
from ipu_ops.strings.farmhash import hash_decimals

MOST_IDS = 2**31 - 1  # Ids are int32.


class Lookup(abc.ABC):
    """A function of a string's fingerprint, written once for NumPy and for JAX."""

    size: int

    def __call__(self, values: Any) -> Any:
        """Returns the int32 id of each string or integer, in an array of the same shape.

        Args:
            values: In device code, `Strings` or an array of integers. On the host, also a single
                value, a list, a NumPy array, or a column of pandas or Arrow.
        """
        if isinstance(values, Variable):
            values = jnp.asarray(values)
        array = values.fingerprints if isinstance(values, Strings) else values
        if isinstance(values, Strings) and array.dtype != np.uint64:
            raise TypeError(
                f"JAX has cut these strings' fingerprints to {array.dtype}. Look them up before "
                "you pass them to `jax.jit`, or use `ipu_ops.function`."
            )
        if not isinstance(array, jax.core.Tracer):
            hashes = np.asarray(array) if isinstance(values, Strings) else fingerprints(values)
            return self._ids(hashes, np).astype(np.int32)
        if not jnp.issubdtype(array.dtype, jnp.integer):
            raise TypeError(
                f"A lookup takes strings or integer ids, but got {array.dtype}{list(array.shape)}. "
                "Read the column as strings: a gap in a column of integers makes it floats."
            )
        self._on_trace()
        with jax.enable_x64(True):
            traced = array if isinstance(values, Strings) else hash_decimals(array)
            return self._ids(traced, jnp).astype(jnp.int32)

    @abc.abstractmethod
    def _ids(self, hashes: Any, xp: ModuleType) -> Any:
        """Maps fingerprints to ids with the functions of `xp`, which is NumPy or `jax.numpy`."""

    def _on_trace(self) -> None:  # noqa: B027
        """Called each time that the lookup becomes part of a traced function."""


class HashLookup(Lookup):
    """Spreads strings over `num_buckets` ids, as `tf.strings.to_hash_bucket_fast` does.

    It needs no list of the strings, but different strings may share an id. A string has the same
    id in every process, on every machine and in every release.

    >>> HashLookup(1000)(["ada", "grace", "ada"]).tolist()
    [604, 375, 604]

    Attributes:
        size: The number of ids, and so of rows that an embedding table needs.
    """

    def __init__(self, num_buckets: int) -> None:
        self.size = checked_size(arguments.count("num_buckets", num_buckets))

    def __repr__(self) -> str:
        return f"HashLookup({self.size})"

    def _ids(self, hashes: Any, xp: ModuleType) -> Any:
        return hashes % np.uint64(self.size)


def checked_size(size: int) -> int:
    if size > MOST_IDS:
        raise ValueError(f"A lookup has at most {MOST_IDS} ids, but this one would have {size}.")
    return size
