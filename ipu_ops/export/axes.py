"""The shapes of an export's inputs, and the axes in them whose size each call chooses."""

import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import jax
import numpy as np

from ipu_ops import arguments
from ipu_ops.strings import device_type, holds_strings

BATCH = "batch"
_RESERVED = ("floordiv", "max", "min", "mod")  # The functions in JAX's symbolic sizes.
_SAMPLE_SIZE = 8

Sizes: TypeAlias = dict[str, Any]
"""The size of the batch and of each free axis, by name. A size is a number or a symbol."""


@dataclasses.dataclass(frozen=True)
class Axis:
    """An axis of an export's inputs whose size may change from call to call.

    Axes with the same name have the same size in a call.

    >>> length = Axis("length", max=512)
    >>> 512 in length, 513 in length
    (True, False)

    Attributes:
        min, max: The smallest and the largest size. Each defaults to the model's own limit, such as
            the width of a filter or the rows of a position table, if it has one.
        multiple_of: A number that divides every size, such as the width of a patch.
    """

    name: str
    _: dataclasses.KW_ONLY
    min: int = 1
    max: int | None = None
    multiple_of: int = 1

    def __post_init__(self) -> None:
        name = arguments.text("name", self.name)
        if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) or name in _RESERVED:
            raise ValueError(
                f"An axis needs a name of ASCII letters, digits and underscores, other than "
                f"{', '.join(_RESERVED)}. Got {name!r}."
            )
        for field in ("min", "multiple_of", *(() if self.max is None else ("max",))):
            object.__setattr__(self, field, arguments.integer(field, getattr(self, field), 1))
        if self.nearest(self.min) not in self:
            raise ValueError(f"No size fits {self}.")

    def __contains__(self, size: int) -> bool:
        return self.min <= size <= (self.max or size) and size % self.multiple_of == 0

    def nearest(self, size: int) -> int:
        """Returns the first allowed size from `size` up, or the largest if there is none."""
        size = max(size, self.min)
        size += -size % self.multiple_of
        return min(size, self.max - self.max % self.multiple_of) if self.max else size

    @property
    def expression(self) -> str:
        """The size as JAX writes it. With `multiple_of`, the symbol counts the multiples."""
        return self.name if self.multiple_of == 1 else f"{self.multiple_of}*{self.name}"

    @property
    def rule(self) -> str:
        """The allowed sizes, in words."""
        span = f"from {self.min} to {self.max}" if self.max else f"at least {self.min}"
        return span if self.multiple_of == 1 else f"{span} and a multiple of {self.multiple_of}"


class ArrayType(NamedTuple):
    """The shape and dtype of an export's input or output.

    >>> print(ArrayType((None, Axis("length", max=512), 3), "float32"))
    float32[batch, length, 3]

    Attributes:
        shape: Each size is a number, or else is free: `None`, a name or an `Axis`. An input's first
            axis is the batch.
        dtype: `str` or `object` for strings.
    """

    shape: tuple[int | str | Axis | None, ...]
    dtype: Any

    def __str__(self) -> str:
        name = "string" if holds_strings(np.dtype(self.dtype)) else np.dtype(self.dtype)
        sizes = [getattr(n, "name", n) for n in self.shape]
        shown = (("?" if i else BATCH) if n is None else str(n) for i, n in enumerate(sizes))
        return f"{name}[{', '.join(shown)}]"


@dataclasses.dataclass(frozen=True)
class Features:
    """The features that a model is exported for.

    Attributes:
        tree: The structure that holds them.
        types: Each feature's type. A free size is the name of its axis.
        batch: The batch size that the user gave.
        axes: The free axes other than the batch, by name.
        unnamed: The names given to the axes that were declared as `None`: one for each position.
    """

    tree: Any
    types: Sequence[ArrayType]
    batch: int
    axes: Mapping[str, Axis]
    unnamed: frozenset[str] = frozenset()

    @classmethod
    def of(cls, declared: Any) -> Self:
        """Checks a pytree of `ArrayType`s, as `serving_input_receiver_fn` declared them."""
        leaves, tree = jax.tree.flatten(declared, is_leaf=lambda x: isinstance(x, ArrayType))
        batches = {_batch_size(leaf.shape) for leaf in leaves}
        if len(batches) != 1 or 0 in batches:
            raise ValueError(
                "`serving_input_receiver_fn` must return one batch of features, whose first axes "
                f"are `None` or have one positive size. It gave {', '.join(map(str, leaves))}."
            )
        sizes = [pair for leaf in leaves for pair in enumerate(leaf.shape[1:], 1)]
        unnamed = frozenset(_name(i, size) for i, size in sizes if size is None)
        axes = {name: Axis(name) for pair in sizes if isinstance(name := _name(*pair), str)}
        axes |= _by_name(size for _, size in sizes if isinstance(size, Axis))
        if BATCH in axes:
            raise ValueError(f"Only an input's first axis can be {BATCH!r}. Use another name.")
        types = [
            x._replace(shape=(BATCH, *(_name(*pair) for pair in enumerate(x.shape[1:], 1))))
            for x in leaves
        ]
        return cls(tree, types, batches.pop(), axes, unnamed)

    @property
    def sample(self) -> Sizes:
        """The sizes for which the model is traced first."""
        return {BATCH: self.batch} | {k: x.nearest(_SAMPLE_SIZE) for k, x in self.axes.items()}

    def symbols(self, *, batch: int | None = None) -> Sizes:
        """Returns a symbol for each free axis, and also for the batch unless `batch` is given."""
        scope = jax.export.SymbolicScope(
            [f"{x.expression} >= {x.nearest(1)}" for x in self.axes.values() if x.min > 1]
            + [f"{x.expression} <= {x.nearest(x.max)}" for x in self.axes.values() if x.max]
        )
        texts = {BATCH: str(batch or BATCH)} | {k: x.expression for k, x in self.axes.items()}
        return {k: jax.export.symbolic_shape(text, scope=scope)[0] for k, text in texts.items()}

    def at(self, sizes: Mapping[Any, Any]) -> Any:
        """Returns the features as a pytree of device types with these sizes."""
        return self.tree.unflatten(
            device_type([sizes.get(n, n) for n in x.shape], x.dtype) for x in self.types
        )

    def bounded(self, name: str, **bounds: Any) -> Self:
        """Returns these features with another `min` or `max` for one axis."""
        axis = dataclasses.replace(self.axes[name], **bounds)
        return dataclasses.replace(self, axes={**self.axes, name: axis})

    def apart(self) -> Self:
        """Returns these features with an axis of its own for each `None`."""
        types = [
            x._replace(shape=tuple(f"{n}_{i}" if n in self.unnamed else n for n in x.shape))
            for i, x in enumerate(self.types)
        ]
        names = [n for x in types for n in x.shape[1:] if isinstance(n, str)]
        axes = {name: self.axes.get(name) or Axis(name) for name in names}
        return dataclasses.replace(self, types=types, axes=axes, unnamed=frozenset())


def axes_in(size: Any) -> list[str]:
    """Returns the names of the axes on which a size depends."""
    return [name for name in re.findall(r"[A-Za-z]\w*", str(size)) if name not in _RESERVED]


def _batch_size(shape: Sequence[Any]) -> int:
    if not shape:
        return 0
    if shape[0] is None or (isinstance(shape[0], str) and shape[0] == BATCH):
        return 1
    if isinstance(shape[0], str | Axis):
        raise ValueError(
            f"An input's first axis is the batch. Declare it as `None`, not as {shape[0]!r}."
        )
    return _number(shape[0])


def _name(position: int, size: Any) -> Any:
    """Returns the name of a free axis, or the size of a fixed one."""
    if size is None:
        return f"axis_{position}"
    return getattr(size, "name", size) if isinstance(size, str | Axis) else _number(size)


def _number(size: Any) -> int:
    if not isinstance(size, int | np.integer) or size < 0:
        raise ValueError(
            f"A size in an export's inputs is a number, `None`, a name or an `Axis`, got {size!r}. "
            "Declare a free one as in `ArrayType((None, 'length'), 'int32')`."
        )
    return int(size)


def _by_name(axes: Iterable[Axis]) -> dict[str, Axis]:
    found: dict[str, Axis] = {}
    for axis in axes:
        if (first := found.setdefault(axis.name, axis)) != axis:
            raise ValueError(f"{first} and {axis} have one name. Make them equal, or rename one.")
    return found
