"""`Strings`: an array of strings as device code sees it."""

from collections.abc import Iterator, Sequence
from typing import Any, NoReturn, Self

import jax
import numpy as np

from ipu_ops.precision import array_type
from ipu_ops.strings.text import fingerprints, holds_strings


@jax.tree_util.register_pytree_node_class
class Strings:
    """An array of strings in device code, which holds a 64-bit fingerprint in place of each one.

    An infeed makes one of each array of strings. A `HashLookup` or a `VocabularyLookup` turns it
    into ids. It can also be indexed, reshaped and compared. The text itself cannot be recovered.

    >>> words = Strings([["to", "be"], ["or", ""]])
    >>> words, words[:, 0], (words != "").tolist()
    (string[2, 2], string[2], [[True, True], [True, False]])

    Args:
        values: Strings on the host, in a list, an array, or a column of pandas or Arrow.

    Attributes:
        fingerprints: A uint64 array of the same shape, with FarmHash's `Fingerprint64` of each.
    """

    __array_ufunc__ = None  # So that `array == strings` calls `__eq__` here.

    def __init__(self, values: Any) -> None:
        self.fingerprints: Any = fingerprints(values)

    @classmethod
    def from_fingerprints(cls, fingerprints: Any) -> Self:
        """Returns the strings that have these `fingerprints`."""
        strings = object.__new__(cls)
        strings.fingerprints = fingerprints
        return strings

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.fingerprints.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(object)

    def reshape(self, *shape: Any) -> Self:
        return self.from_fingerprints(self.fingerprints.reshape(*shape))

    def __len__(self) -> int:
        return len(self.fingerprints)

    def __getitem__(self, index: Any) -> Self:
        return self.from_fingerprints(self.fingerprints[index])

    def __iter__(self) -> Iterator[Self]:
        return map(self.from_fingerprints, self.fingerprints)

    def __eq__(self, other: object) -> Any:
        theirs = other if isinstance(other, Strings) else Strings(other)
        with jax.enable_x64(True):  # Or JAX would cut the host's fingerprints to 32 bits.
            return self.fingerprints == theirs.fingerprints

    def __ne__(self, other: object) -> Any:
        return ~(self == other)

    def __repr__(self) -> str:
        shape = getattr(self.fingerprints, "shape", None)
        return f"Strings({self.fingerprints!r})" if shape is None else f"string{list(shape)}"

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            f"This {self} holds strings, not numbers. Turn them into ids with a `HashLookup` or a "
            "`VocabularyLookup`. If they are numbers written as text, convert them in `input_fn`."
        )

    __array__ = __jax_array__ = astype = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rmatmul__ = _refuse

    def tree_flatten(self) -> tuple[tuple[Any], None]:
        return (self.fingerprints,), None

    @classmethod
    def tree_unflatten(cls, _: None, children: tuple[Any]) -> Self:
        return cls.from_fingerprints(*children)


def is_strings(value: Any) -> bool:
    """Returns whether a value is a `Strings`. It suits the `is_leaf` argument of `jax.tree`."""
    return isinstance(value, Strings)


def device_type(shape: Sequence[Any], dtype: Any) -> Any:
    """Returns the `ShapeDtypeStruct` of an array on a device, inside `Strings` for strings."""
    if holds_strings(dtype):
        return Strings.from_fingerprints(array_type(shape, np.uint64))
    return array_type(shape, dtype)
