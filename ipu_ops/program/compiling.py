"""`compile` and `function`, which trace a Python function, run it and return its results."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax

from ipu_ops.program.signatures import Call, refuse_estimator_spec
from ipu_ops.program.traces import Traces
from ipu_ops.tracing.frames import current_frame
from ipu_ops.tracing.values import is_op, to_host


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
        return _drop_ops(refuse_estimator_spec(computation(*args)))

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
    traces = Traces(fn)

    @functools.wraps(fn)
    def compiled(*args: Any, **kwargs: Any) -> Any:
        return traces.call(args, kwargs)

    return compiled


def run_once(fn: Callable[..., Any], *args: Any, owner: Hashable = None) -> Any:
    """Traces and runs `fn(*args)` without keeping the trace. In device code it just calls `fn`."""
    if current_frame():
        return fn(*args)
    call, arrays = Call.of(args, {})
    program = call.trace(fn, owner=owner)
    return program.extra.unflatten(map(to_host, program(*arrays)))


def _check_callable(fn: Any) -> None:
    if not callable(fn):
        raise TypeError(f"Expected a function to compile, got {type(fn).__name__}.")


def _drop_ops(nest: Any) -> Any:
    if type(nest) in (list, tuple):
        return type(nest)(_drop_ops(item) for item in nest if not is_op(item))
    if type(nest) is dict:
        return {key: _drop_ops(item) for key, item in nest.items() if not is_op(item)}
    return nest
