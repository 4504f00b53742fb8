"""`compile` and `function`, which trace a Python function, run it and return its results."""

import dataclasses
import enum
import functools
import inspect
import logging
import numbers
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from ipu_ops.arrays import as_array, as_arrays, columns_of, is_array_data, is_table
from ipu_ops.callables import code_of
from ipu_ops.devices.system import trace_settings
from ipu_ops.lowering.fingerprint import Identity, is_hashable
from ipu_ops.precision import array_type
from ipu_ops.program.guards import Guards
from ipu_ops.program.program import Program, check_captures
from ipu_ops.program.reach import Reach, is_host_iterator
from ipu_ops.program.replica_results import copies_of_results, to_host_with_replicas
from ipu_ops.program.retracing import log_change, log_retrace
from ipu_ops.state.names import current_scope
from ipu_ops.state.store import current_store
from ipu_ops.state.variables import Variable
from ipu_ops.tracing.checks import trap
from ipu_ops.tracing.device_scope import current_ordinal
from ipu_ops.tracing.frames import current_frame
from ipu_ops.tracing.host import require_plain_host
from ipu_ops.tracing.values import Op, is_op, to_host

_logger = logging.getLogger("ipu_ops")

_COMMON_NODES = frozenset((tuple, dict, np.ndarray))


def compile(computation: Callable[..., Any], inputs: Sequence[Any] | None = None) -> Any:
    """Compiles and immediately runs `computation(*inputs)` on the IPU device.

    It traces on every call, so it sees the current queues, closures and globals. If the traced
    program equals an earlier one, nothing is compiled.

    >>> compile(lambda x, y: x + y, [1.0, 2.0])
    [array(3., dtype=float32)]

    Returns:
        Replica 0's results, as NumPy arrays that also have `.numpy()`. One array, or a flat
        sequence of arrays, gives a list. Nested results keep their structure. Each `Op`, such as
        `minimize` returns, is dropped. If no arrays remain, the result is `None`.
    """
    _check_callable(computation)
    if not isinstance(inputs, list | tuple | None):
        raise TypeError(
            f"`inputs` must be a list of the computation's arguments, got {type(inputs).__name__}. "
            "Write `inputs=[x]` for a single one."
        )

    @functools.wraps(computation)
    def without_ops(*args: Any) -> Any:
        return _drop_ops(_refuse_estimator_spec(computation(*args)))

    results = run_once(without_ops, *(inputs or ()))
    if not jax.tree.leaves(results):
        return None
    items = results if type(results) in (list, tuple) else [results]
    return list(items) if jax.tree_util.all_leaves(items) else results


def function(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a compiled callable, like `tf.function`.

    `fn` is traced for each set of argument shapes and dtypes, and again when a closure, a global
    or an attribute that it reads has changed. Arrays, numbers and lists of numbers are traced. Any
    other argument, such as a bool, a string, a queue or a variable, is static: `fn` gets it as it
    is, and is traced again for each new value.

    >>> double = function(lambda x: 2 * x)
    >>> double([1, 2]).numpy()
    array([2, 4], dtype=int32)

    Results keep their structure, with `None` for each `Op`. In device code the callable calls `fn`.
    """
    _check_callable(fn)
    traces = _TraceCache(fn)

    @functools.wraps(fn)
    def compiled(*args: Any, **kwargs: Any) -> Any:
        if current_frame():
            return fn(*args, **kwargs)
        call, arrays = Call.of(args, kwargs)
        return traces.current(call).run(arrays)

    return compiled


def run_once(fn: Callable[..., Any], *args: Any, owner: Hashable = None) -> Any:
    """Traces and runs `fn(*args)` without keeping the trace. In device code it just calls `fn`."""
    if current_frame():
        return fn(*args)
    call, arrays = Call.of(args, {})
    program = call.trace(fn, owner=owner)
    return program.extra.unflatten(map(to_host, program(*arrays)))


def trace_context() -> Hashable:
    """Returns a cache key for the scopes and settings that affect how a function is traced."""
    scope = current_scope()
    return current_store(), scope.name, scope.reuse, trace_settings(current_ordinal())


class Call(NamedTuple):
    """The signature of a call: its arguments, with each array replaced by its shape and dtype."""

    tree: PyTreeDef
    leaves: tuple[Any, ...]

    @classmethod
    def of(cls, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Self, list[Any]]:
        """Splits arguments into their hashable `Call` and a flat list of their arrays."""
        require_plain_host("run a program")
        leaves, tree = jax.tree_util.tree_flatten((args, kwargs), _is_leaf)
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
            results, tree = flatten_results(_refuse_estimator_spec(fn(*args, **kwargs)))
            trap(results, "a result")
            return results, tree

        types = [array_type(*x) for x in self.leaves if not isinstance(x, Static)]
        return Program(flat, types, owner=owner or code_of(fn))


class _Trace:
    """A function's program for one call signature, with the `Guards` that detect a stale trace."""

    def __init__(self, fn: Callable[..., Any], call: Call) -> None:
        for leaf in call.leaves:
            if isinstance(leaf, Static) and is_host_iterator(leaf.value):
                raise TypeError(
                    f"An argument is a host iterator ({type(leaf.value).__name__}), which would be "
                    "read only once, while tracing. Pass `next(iterator)`, or an infeed: "
                    "`IPUInfeedQueue(data)`, or `iter(dataset)` inside `strategy.scope()`."
                )
        arguments = call.arguments()
        before = Reach(fn, *arguments)
        self._program = call.trace(fn)
        self.guards = Guards(self._program, before, Reach(fn, *arguments))
        self._copies = copies_of_results(self._program)

    def run(self, arrays: Sequence[Any]) -> Any:
        results = map(to_host_with_replicas, self._program(*arrays), self._copies)
        return self._program.extra.unflatten(results)


@dataclasses.dataclass
class _CacheEntry:
    trace: _Trace | None = None
    changes_in_a_row: int = 0


class _TraceCache:
    """The cache of one function's traces. A trace is replaced when a value that it read changes."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self._fn = fn
        self._last: Call | None = None
        self._entry_for = functools.lru_cache(maxsize=128)(lambda *_: _CacheEntry())

    def current(self, call: Call) -> _Trace:
        fn, entry = self._fn, self._entry_for(call, trace_context())
        if (trace := entry.trace) is not None:
            if (change := trace.guards.change()) is None:
                entry.changes_in_a_row = 0
                return trace
            entry.changes_in_a_row += 1
            log_change(_logger, fn, change, entry.changes_in_a_row)
        elif self._last is not None:
            reason = "the arguments' structure, the variable store, a scope or a setting changed"
            log_retrace(_logger, fn, self._last.inputs(fn), call.inputs(fn), otherwise=reason)
        entry.trace = trace = _Trace(fn, call)
        self._last = call
        return trace


def flatten_results(results: Any) -> tuple[list[Any], PyTreeDef]:
    """Flattens a function's results to arrays and a structure, replacing each `Op` with `None`."""
    return jax.tree.flatten(jax.tree.map(lambda x: None if is_op(x) else as_arrays(x), results))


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


def _is_leaf(node: Any) -> bool:
    if type(node) in _COMMON_NODES:
        return False
    return isinstance(node, Variable | Iterator) or is_array_data(node)


def _is_input(leaf: Any) -> bool:
    if isinstance(leaf, (np.ndarray, list, jax.Array)):
        return True
    is_data = isinstance(leaf, numbers.Number) or hasattr(leaf, "__array__")
    return is_data and not isinstance(leaf, bool | Variable | Op | enum.Enum | type)


def _check_callable(fn: Any) -> None:
    if not callable(fn):
        raise TypeError(f"Expected a function to compile, got {type(fn).__name__}.")


def _refuse_estimator_spec(results: Any) -> Any:
    # By name, so that it recognises the spec of any estimator library without importing one.
    if any(kind.__name__.endswith("EstimatorSpec") for kind in type(results).__mro__):
        raise ValueError(
            f"The computation returned an {type(results).__name__}. Estimators compile their "
            "`model_fn` by themselves, so pass it to `IPUEstimator` without `compile`."
        )
    return results


def _drop_ops(nest: Any) -> Any:
    if type(nest) in (list, tuple):
        return type(nest)(_drop_ops(item) for item in nest if not is_op(item))
    if type(nest) is dict:
        return {key: _drop_ops(item) for key, item in nest.items() if not is_op(item)}
    return nest
