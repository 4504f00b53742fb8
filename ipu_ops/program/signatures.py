"""Splits a call's arguments into arrays and a hashable signature, and traces a function for one."""

import enum
import inspect
import numbers
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from ipu_ops.arrays import as_array, as_arrays, columns_of, is_array_data, is_table
from ipu_ops.callables import code_of
from ipu_ops.lowering.fingerprint import Identity, is_hashable
from ipu_ops.precision import array_type
from ipu_ops.program.program import Program, check_captures
from ipu_ops.state.variables import Variable
from ipu_ops.tracing.checks import trap
from ipu_ops.tracing.host import require_plain_host
from ipu_ops.tracing.values import HostArray, Op, is_op

_COMMON_NODES = frozenset((tuple, dict, np.ndarray))


class Call(NamedTuple):
    """The signature of a call: its arguments, with each array replaced by its shape and dtype."""

    tree: PyTreeDef
    leaves: tuple[Any, ...]

    @classmethod
    def of(cls, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Self, list[Any]]:
        """Splits arguments into their hashable `Call` and a flat list of their arrays."""
        require_plain_host("run a program")
        leaves, tree = jax.tree_util.tree_flatten((tuple(args), dict(kwargs)), _is_leaf)
        if any(type(leaf) is not np.ndarray and is_table(leaf) for leaf in leaves):
            nests = (columns_of(leaf) if is_table(leaf) else leaf for leaf in leaves)
            return cls.of(*jax.tree.unflatten(tree, nests))
        arrays: list[Any] = []
        described: list[Any] = []
        for leaf in leaves:
            if _is_input(leaf):
                arrays.append(array := as_array(leaf))
                described.append((array.shape, array.dtype))
            else:
                described.append(Static(leaf))
        check_captures(arrays)
        return cls(tree, tuple(described)), arrays

    def arguments(self) -> tuple[Sequence[Any], dict[str, Any]]:
        """Returns the positional and keyword arguments, with an abstract value for each array."""
        return self.tree.unflatten(
            x.value if isinstance(x, Static) else array_type(*x) for x in self.leaves
        )

    def inputs(self, fn: Callable[..., Any]) -> dict[str, Any]:
        """Returns the arguments by name. If binding to `fn` fails, positionals go in "args"."""
        leaves = (x if isinstance(x, Static) else array_type(*x) for x in self.leaves)
        args, kwargs = self.tree.unflatten(leaves)
        try:
            return dict(inspect.signature(fn).bind(*args, **kwargs).arguments)
        except (TypeError, ValueError):
            return {"args": args, **kwargs}

    def trace(self, fn: Callable[..., Any], *, owner: Hashable = None) -> Program[PyTreeDef]:
        def flat(*arrays: Any) -> tuple[list[Any], PyTreeDef]:
            inputs = iter(arrays)
            leaves = (x.value if isinstance(x, Static) else next(inputs) for x in self.leaves)
            args, kwargs = self.tree.unflatten(leaves)
            results, tree = flatten_results(refuse_estimator_spec(fn(*args, **kwargs)))
            trap(results, "a result")
            return results, tree

        types = [array_type(*x) for x in self.leaves if not isinstance(x, Static)]
        return Program(flat, types, owner=owner or code_of(fn))


class Pattern:
    """Recognises arguments that have a known `Call`, if they are plain arrays and numbers."""

    def __init__(self, call: Call) -> None:
        leaves = list(enumerate(call.leaves))
        self._tree, self._count = call.tree, len(leaves)
        self._is_flat = call.tree == jax.tree.structure(((0,) * len(leaves), {}))
        self._statics = [(i, x.value) for i, x in leaves if isinstance(x, Static)]
        self._arrays = [(i, *x) for i, x in leaves if not isinstance(x, Static)]

    def arrays_in(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any] | None:
        """Returns the arrays that `Call.of` would, or `None` if the arguments may not match."""
        if kwargs or not self._is_flat:
            args, tree = jax.tree_util.tree_flatten((tuple(args), kwargs))
            if tree != self._tree:
                return None
        elif len(args) != self._count:
            return None
        for i, shape, dtype in self._arrays:
            x = args[i]
            if type(x) is not np.ndarray and not _is_concrete(x):
                if type(x) not in (int, float):
                    return None
                args = [*args[:i], x := as_array(x), *args[i + 1 :]]
            if x.shape != shape or x.dtype != dtype:
                return None
        if not self._statics:
            return args
        if any(args[i] is not value for i, value in self._statics):
            return None
        return [args[i] for i, _, _ in self._arrays]


class Static(Identity):
    """A cache key for a non-array argument. It compares by value if hashable, else by identity."""

    def __hash__(self) -> int:
        try:
            return hash(self.value)
        except TypeError:
            return super().__hash__()

    def __eq__(self, other: Any) -> bool:
        if not isinstance(other, Static) or type(other.value) is not type(self.value):
            return False
        mine, theirs = self.value, other.value
        return mine is theirs or (is_hashable(mine) and is_hashable(theirs) and mine == theirs)


def flatten_results(results: Any) -> tuple[list[Any], PyTreeDef]:
    """Flattens a function's results to arrays and a structure, replacing each `Op` with `None`."""
    return jax.tree.flatten(jax.tree.map(lambda x: None if is_op(x) else as_arrays(x), results))


def refuse_estimator_spec(results: Any) -> Any:
    # By name, so that it recognises the spec of any estimator library without importing one.
    if any(kind.__name__.endswith("EstimatorSpec") for kind in type(results).__mro__):
        raise ValueError(
            f"The computation returned an {type(results).__name__}. Estimators compile their "
            "`model_fn` by themselves, so pass it to `IPUEstimator` without `compile`."
        )
    return results


def _is_leaf(node: Any) -> bool:
    if type(node) in _COMMON_NODES:
        return False
    return isinstance(node, Variable | Iterator) or is_array_data(node)


def _is_concrete(leaf: Any) -> bool:
    if isinstance(leaf, jax.Array):
        return not isinstance(leaf, jax.core.Tracer)
    return type(leaf) is HostArray or isinstance(leaf, np.generic)


def _is_input(leaf: Any) -> bool:
    if isinstance(leaf, (np.ndarray, list, jax.Array)):
        return True
    is_data = isinstance(leaf, numbers.Number) or hasattr(leaf, "__array__")
    return is_data and not isinstance(leaf, bool | Variable | Op | enum.Enum | type)
