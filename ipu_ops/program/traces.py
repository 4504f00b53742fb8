"""Keeps the traces of a function, and finds the one that is right for a call."""

import dataclasses
import functools
import logging
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from jax.extend.backend import get_backend

from ipu_ops.devices.system import JAX_SETTINGS, System, trace_settings
from ipu_ops.precision import is_exact
from ipu_ops.program.guards import Guards
from ipu_ops.program.program import OBSERVATION, is_unobserved
from ipu_ops.program.reach import Reach, is_host_iterator
from ipu_ops.program.replica_results import (
    copies_of_results,
    has_simple_results,
    to_host_with_replicas,
)
from ipu_ops.program.retracing import log_change, log_retrace
from ipu_ops.program.signatures import Call, Pattern, Static
from ipu_ops.state.names import Scope, current_scope
from ipu_ops.state.registry import Registry, current_registry
from ipu_ops.tracing.device_scope import current_ordinal
from ipu_ops.tracing.frames import current_frame
from ipu_ops.tracing.values import HostArray

_logger = logging.getLogger("ipu_ops")

# Each returns a part of the context: the scopes and settings that affect how a function is traced.
_CONTEXT: tuple[Callable[[], Any], ...] = (
    *(current_registry, current_scope, current_ordinal, System.current, get_backend, is_exact),
    *(functools.partial(getattr, setting, "value") for setting in JAX_SETTINGS),
)
_WATCHED = tuple(dict.fromkeys([*OBSERVATION, *_CONTEXT]))

_Context: TypeAlias = Sequence[tuple[Callable[[], Any], Any]]  # Each reader, with its value.


class Traces:
    """The traces of one function. A trace is replaced when a value that it read changes."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self._fn = fn
        self._entry_for = functools.lru_cache(maxsize=128)(lambda *_: _Entry())
        self._last_traced: Call | None = None
        self._last_found: tuple[_Trace, _Context] | None = None

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Returns `fn(*args, **kwargs)`, computed on the device. In device code it calls `fn`."""
        if self._last_found:  # Checking that it still applies is much cheaper than a search.
            trace, context = self._last_found
            if (results := trace.repeat(args, kwargs, context)) is not None:
                return trace.unflatten(results)
        if current_frame():
            return self._fn(*args, **kwargs)
        call, arrays = Call.of(args, kwargs)
        trace = self._find(call)
        return trace.unflatten(trace.run(arrays))

    def _find(self, call: Call) -> "_Trace":
        fn, entry = self._fn, self._entry_for(call, _key(*map(operator.call, _CONTEXT)))
        if (trace := entry.trace) is not None:
            if (change := trace.guards.change()) is None:
                entry.changes_in_a_row = 0
                if trace.is_repeatable and is_unobserved():
                    self._last_found = trace, [(read, read()) for read in _WATCHED]
                return trace
            entry.changes_in_a_row += 1
            log_change(_logger, fn, change, entry.changes_in_a_row)
        elif last := self._last_traced:
            reason = "the arguments' structure, the variable store, a scope or a setting changed"
            log_retrace(_logger, fn, last.inputs(fn), call.inputs(fn), otherwise=reason)
        self._last_found = None
        entry.trace = trace = _Trace(fn, call)
        self._last_traced = call
        return trace


class _Trace:
    """A function's program for one call signature, with the `Guards` that detect a stale trace.

    Attributes:
        unflatten: Gives a list of results the structure in which the function returned them.
    """

    def __init__(self, fn: Callable[..., Any], call: Call) -> None:
        _refuse_host_iterators(call)
        arguments = call.arguments()
        before = Reach(fn, *arguments)
        self._program = program = call.trace(fn)
        self.guards, tree = Guards(program, before, Reach(fn, *arguments)), program.extra
        is_one_array = tree.num_nodes == tree.num_leaves
        self.unflatten: Callable[..., Any] = (
            operator.itemgetter(0) if is_one_array else tree.unflatten
        )
        self._pattern, self._copies = Pattern(call), copies_of_results(program)
        self._has_simple_results = has_simple_results(program)

    @property
    def is_repeatable(self) -> bool:
        return self._has_simple_results and self._program.direct is not None

    def run(self, arrays: Sequence[Any]) -> list[Any]:
        """Runs the program, and returns copies of its results on the host."""
        results = self._program(*arrays)
        if self._has_simple_results:
            return [np.array(result.array).view(HostArray) for result in results]
        return list(map(to_host_with_replicas, results, self._copies))

    def repeat(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], context: _Context
    ) -> list[Any] | None:
        """Runs by the program's `DirectCall`, or returns `None` if that or this trace won't do."""
        direct, arrays = self._program.direct, self._pattern.arrays_in(args, kwargs)
        if direct is None or arrays is None:
            return None
        for read, value in context:
            if read() is not value:
                return None
        if self.guards.change() is not None or (outputs := direct.run(arrays)) is None:
            return None
        results = []
        for i, _ in direct.results:
            results.append(np.array(outputs[i]).view(HostArray))
        return results


@dataclasses.dataclass
class _Entry:
    trace: _Trace | None = None
    changes_in_a_row: int = 0


def _key(
    registry: Registry, scope: Scope, ordinal: int, system: System, backend: Any, *rest: Any
) -> Hashable:
    """Returns the cache key of a context. Systems whose settings trace alike get the same key."""
    return registry, scope.name, scope.reuse, trace_settings(ordinal, system, backend), *rest


def _refuse_host_iterators(call: Call) -> None:
    for leaf in call.leaves:
        if isinstance(leaf, Static) and is_host_iterator(leaf.value):
            raise TypeError(
                f"An argument is a host iterator ({type(leaf.value).__name__}), which would be "
                "read only once, while tracing. Pass `next(iterator)`, or an infeed: "
                "`IPUInfeedQueue(data)`, or `iter(dataset)` inside `strategy.scope()`."
            )
