"""Variables: named, mutable state that works like an array."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray

from ipu_ops.arrays import as_array, as_dtype, is_key
from ipu_ops.precision import NARROW, x64_if
from ipu_ops.state.indexing import allow_variables_as_indices, checked_index
from ipu_ops.state.initializers import Initializer, Start, start_from, start_with
from ipu_ops.state.names import automatic_name, current_namespace, current_scope, scoped
from ipu_ops.state.registry import check_new_variable, current_registry
from ipu_ops.state.saved_values import fitted
from ipu_ops.tracing.cells import Category, Cell
from ipu_ops.tracing.checks import checked
from ipu_ops.tracing.concrete import is_showing, text_of, values_of
from ipu_ops.tracing.frames import current_frame
from ipu_ops.tracing.values import Op


class Variable:
    """State that works like an array in `jnp` code, on the host and in device code.

    >>> v = Variable([1.0, 2.0])
    >>> _ = v.assign_add([1.0, 1.0])
    >>> print(jnp.sum(v * 2))
    10.0

    On the host, each `Variable(...)` is new, and a name that is taken gets a number. In device
    code, the next trace of the same function finds the variable again. The host sees replica 0's
    value. Raw `jax.lax` functions need `jnp.asarray(v)`. Two variables are `==` only if they are
    the same one, so that `v in variables` works; against an array, `==` compares elements.

    Args:
        initial_value: An array, or a function of no arguments that returns one.
        trainable: Whether optimizers update it by default. The attribute can be set later.

    Attributes:
        constraint: A function that optimizers apply to the value after each update, or `None`.
    """

    name: str
    constraint: Callable[[jax.Array], Any] | None = None
    _cell: Cell
    _declared_trainable: bool

    __array_priority__ = 100  # So that NumPy leaves `array * variable` to `__rmul__`.

    def __new__(
        cls, initial_value: Any, trainable: bool = True, name: str | None = None, dtype: Any = None
    ) -> "Variable":
        namespace = current_namespace()
        if name and namespace and scoped(name) not in namespace.declared:
            name = scoped(name)
        else:
            name = automatic_name(name or "Variable")
        value = initial_value() if callable(initial_value) else initial_value
        return declare(name, start_from(as_array(value, dtype)), trainable=trainable)

    @property
    def trainable(self) -> bool:
        return self._cell.trainable

    @trainable.setter
    def trainable(self, value: bool) -> None:
        self._cell.trainable = bool(value)
        if current_namespace():  # The next trace declares it again, and may not set it.
            self._declared_trainable = bool(value)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._cell.aval.shape

    @property
    def dtype(self) -> np.dtype:
        return self._cell.aval.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def assign(self, value: Any) -> Op:
        """Sets the variable to `value`, which must have the variable's shape."""
        is_float = jnp.issubdtype(self.dtype, jnp.inexact)
        given, value = value, as_array(value)  # Floats are cast from `given`, to round once.
        if value.shape != self.shape:
            raise ValueError(
                f"Cannot assign shape {value.shape} to variable {self.name!r} of shape "
                f"{self.shape}. Reshape or broadcast the value first."
            )
        kinds = jnp.inexact, jnp.complexfloating
        if any(jnp.issubdtype(value.dtype, k) and not jnp.issubdtype(self.dtype, k) for k in kinds):
            raise TypeError(
                f"Cannot assign {value.dtype} to variable {self.name!r} of {self.dtype} without "
                "rounding. Cast the value, or make the variable from a value of that kind."
            )
        self._cell.write(as_array(given if is_float else self._checked_integers(value), self.dtype))
        return Op()

    def _checked_integers(self, value: Any) -> Any:
        if not isinstance(value, jax.core.Tracer):
            return np.asarray(value)
        if self.dtype == bool or np.can_cast(value.dtype, self.dtype):
            return value
        if value.dtype in NARROW and self.dtype not in NARROW and not jax.enable_x64.value:
            raise TypeError(
                f"Cannot assign {value.dtype} to variable {self.name!r} of {self.dtype}, in which "
                f"it could wrap. Make the variable with `dtype=np.{value.dtype}`, or cast it."
            )
        cast = value.astype(self.dtype)
        fits = (cast.astype(value.dtype) == value) & ((cast < 0) == (value < 0))
        message = f"The value {{value}} does not fit in variable {self.name!r} of {self.dtype}."
        return checked(cast, fits, message, value=value)

    def assign_add(self, delta: Any) -> Op:
        return self.assign(self + delta)

    def assign_sub(self, delta: Any) -> Op:
        return self.assign(self - delta)

    def numpy(self) -> Any:
        """Returns a NumPy copy of replica 0's value. In device code, it needs `run_eagerly`."""
        if current_frame() and is_showing():
            return np.array(*values_of([self._cell.read()]))[()]
        if current_frame():
            raise RuntimeError(
                f"Variable {self.name!r} has no NumPy value in device code. Use it in `jnp` "
                "functions, or show it with `print_tensor`."
            )
        return self._cell.to_numpy()[()]

    def __jax_array__(self) -> jax.Array:
        return self._cell.read()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(jax.Array, name):
            raise AttributeError(f"'Variable' object has no attribute {name!r}")
        return getattr(self._cell.read(), name)

    def __len__(self) -> int:
        return len(self._cell.read())

    def __iter__(self) -> Iterator[jax.Array]:
        return iter(self._cell.read())

    def __eq__(self, other: object) -> Any:
        return self is other if isinstance(other, Variable) else _apply(operator.eq, self, other)

    def __ne__(self, other: object) -> Any:
        return (
            self is not other if isinstance(other, Variable) else _apply(operator.ne, self, other)
        )

    __hash__ = object.__hash__

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, _: Any) -> Self:
        return self  # A copy of a layer or a container shares the original's variables.

    def __getitem__(self, index: Any) -> jax.Array:
        index = checked_index(index, self.shape, f"variable {self.name!r}")
        return _apply(operator.getitem, self, index)

    def __add__(self, other: Any) -> jax.Array:
        return _apply(operator.add, self, other)

    def __sub__(self, other: Any) -> jax.Array:
        return _apply(operator.sub, self, other)

    def __format__(self, spec: str) -> str:
        return format(self.numpy(), spec) if spec else repr(self)

    def __repr__(self) -> str:
        value = f": {text_of(self._cell.read())}" if current_frame() and is_showing() else ""
        return f"<Variable {self.name!r} {self.dtype}{list(self.shape)}{value}>"


def _apply(op: Any, *operands: Any) -> Any:
    with x64_if(any(isinstance(x, Variable) and x.dtype in NARROW for x in operands)):
        return op(*(as_array(x) if isinstance(x, Variable | list) else x for x in operands))


def _refuse_in_place(variable: Variable, _: Any) -> NoReturn:
    raise TypeError(
        f"An operator such as `+=` cannot change variable {variable.name!r}. Use `assign`, "
        "`assign_add` or `assign_sub`. For a new array, write `x = x + y`."
    )


def _add_operators() -> None:
    def direct(op: Any) -> Any:
        return lambda self, *others: _apply(op, self, *others)

    def reflected(op: Any) -> Any:
        return lambda self, other: _apply(op, other, self)

    binary = ["mul", "truediv", "floordiv", "mod", "pow", "matmul"]
    binary += ["and", "or", "xor", "lshift", "rshift"]
    for name in ("add", "sub", *binary):
        setattr(Variable, f"__r{name}__", reflected(getattr(operator, f"__{name}__")))
        setattr(Variable, f"__i{name}__", _refuse_in_place)
    for name in (*binary, "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert", "index"):
        setattr(Variable, f"__{name}__", direct(getattr(operator, f"__{name}__")))
    for kind in (bool, int, float):
        setattr(Variable, f"__{kind.__name__}__", direct(kind))


_add_operators()

# `jnp` functions are jitted and reject an object that only has `__jax_array__`. As a pytree, a
# variable goes in as its value and comes back as a plain array.
jax.tree_util.register_pytree_node(
    Variable, lambda variable: ((variable._cell.read(),), None), lambda _, leaves: leaves[0]
)


def declare(
    name: str,
    start: Start,
    *,
    trainable: bool | None,
    maker: object = None,
    category: Category | None = None,
) -> Variable:
    """Returns the current store's variable with this full name, creating it if necessary.

    Args:
        name: The name, including any scope.
        start: A pair of the variable's `ShapedArray` and a function that returns its initial value.
            The function is called when the value is first needed, and never if one is restored.
        trainable: Whether optimizers update the variable. An existing variable's flag changes only
            if this differs from its last declaration, so a flag that the user set is kept. `None`
            leaves an existing variable as it is, and makes a new one trainable.
        maker: The layer or optimizer that owns the variable, which may declare it repeatedly.
        category: What the variable holds. The default is `WEIGHTS` if it is trainable or of a float
            dtype, and otherwise `TEMPORARIES`.

    Raises:
        ValueError: If the variable exists with another shape or dtype, or if one program declares
            it twice.
    """
    registry, namespace, reuse = current_registry(), current_namespace(), current_scope().reuse
    if namespace:
        is_same_maker = maker is not None and namespace.declared.get(name) is maker
        if name in namespace.declared and not (reuse or is_same_maker):
            raise ValueError(
                f"Variable {name!r} is made twice in one program. To share it, call one layer "
                "object twice or use `variable_scope(..., reuse=True)`. Otherwise rename one."
            )
        if name in namespace.declared and name in registry.variables:
            trainable = None
        namespace.declared.setdefault(name, maker)
    aval = ShapedArray(start[0].shape, start[0].dtype)
    if is_key(aval):
        raise TypeError(
            f"Variable {name!r} cannot hold a typed random key. Use `next_rng_key`, or store "
            "`jax.random.key_data(key)`."
        )
    if name not in registry.variables:
        check_new_variable(name)
        variable = registry.variables[name] = object.__new__(Variable)
        variable.name = name
        variable._declared_trainable = trainable = trainable is None or bool(trainable)
        if not jnp.issubdtype(aval.dtype, jnp.inexact):
            allow_variables_as_indices()
        is_weight = trainable or jnp.issubdtype(aval.dtype, jnp.inexact)
        category = category or (Category.WEIGHTS if is_weight else Category.TEMPORARIES)
        cell = Cell(aval, start[1], f"variable {name!r}", trainable, category)
        variable._cell = registry.cells[name] = cell
        if name in registry.pending:
            cell.stored = fitted(registry.pending.pop(name), aval, name)
    variable = registry.variables[name]
    if (variable.shape, variable.dtype) != (aval.shape, aval.dtype):
        raise ValueError(
            f"Variable {name!r} is {variable.dtype}{list(variable.shape)}, but "
            f"{aval.dtype}{list(aval.shape)} was asked for. Give the new one another name, or "
            "start afresh inside `with VariableStore():`."
        )
    if trainable is not None and bool(trainable) != variable._declared_trainable:
        declare_trainable(variable, bool(trainable))
    return variable


def cell_of(variable: Variable) -> Cell:
    """Returns the `Cell`, the internal mutable array, that holds a variable's value."""
    return variable._cell


def declare_trainable(variable: Variable, trainable: bool) -> None:
    """Sets `variable.trainable`, and records that value as the last one given to `declare`."""
    variable._declared_trainable = variable._cell.trainable = trainable


def get_variable(
    name: str,
    shape: int | Sequence[int] | None = None,
    dtype: Any = None,
    initializer: Initializer | Any = None,
    trainable: bool | None = None,
) -> Variable:
    """Returns the variable called `name` in the current scope, making it on first use.

    Args:
        shape: Needed unless `initializer` is a value, or the variable exists.
        dtype: By default that of a value given as `initializer`, else float32.
        initializer: A value, or a function such as `constant_initializer(0)` or one of
            `jax.nn.initializers`. The default is Glorot uniform, or zeros for integers.
        trainable: By default a new variable is trainable, and an existing one stays as it is.
    """
    name = scoped(name)
    existing = current_registry().variables.get(name)
    if existing is None and current_scope().reuse is True:
        raise ValueError(
            f"Variable {name!r} does not exist, so it cannot be reused. Check the name, or use "
            "`reuse=AUTO_REUSE` to make it."
        )
    wanted = None if shape is None else tuple(map(operator.index, np.atleast_1d(shape).tolist()))
    if initializer is not None and not callable(initializer):
        start = start_from(as_array(initializer, dtype))
        if wanted not in (None, start[0].shape):
            raise ValueError(
                f"Variable {name!r} has shape {wanted}, but its initial value has shape "
                f"{start[0].shape}. Leave `shape` out, or use `constant_initializer`."
            )
    elif existing is not None:
        dtype = as_dtype(dtype or existing.dtype)
        start = ShapedArray(existing.shape if wanted is None else wanted, dtype), existing.numpy
    elif wanted is None:
        raise ValueError(f"Variable {name!r} needs a `shape`, or a value as its `initializer`.")
    else:
        dtype = as_dtype(dtype or np.float32)
        start = start_with(initializer, name, wanted, dtype)
    return declare(name, start, trainable=trainable)


def trainable_variables(scope: str | None = None) -> list[Variable]:
    """Returns the store's trainable variables whose names start with `scope`, oldest first."""
    variables = current_registry().variables.values()
    return [v for v in variables if v.trainable and v.name.startswith(scope or "")]
