"""Control flow in device code: `repeat`, `while_loop` and `cond`."""

import dataclasses
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import PyTreeDef

from ipu_ops import errors
from ipu_ops.arrays import as_array, as_arrays
from ipu_ops.callables import code_of
from ipu_ops.precision import NARROW
from ipu_ops.program.compiling import run_once
from ipu_ops.program.divisors import run_steps
from ipu_ops.program.signatures import flatten_results
from ipu_ops.state.names import rewound_naming
from ipu_ops.tracing import control
from ipu_ops.tracing.bodies import Traced
from ipu_ops.tracing.calls import Infeed, as_list, call_with_element, check_arguments, check_infeed
from ipu_ops.tracing.frames import current_frame, require_frame
from ipu_ops.tracing.values import Op, is_op


def repeat(
    n: Any,
    body: Callable[..., Any],
    inputs: Any = None,
    infeed_queue: Infeed | None = None,
    use_while_v1: bool = True,
) -> Any:
    """Runs `body` `n` times, in one compiled loop.

    >>> from ipu_ops import compile
    >>> compile(lambda: repeat(10, lambda x: 2 * x, inputs=[1]))
    [array(1024, dtype=int32)]

    Args:
        n: A Python integer, or an integer scalar computed on the device.
        body: Takes the carried values and then one infeed element, as `*element` if it is a tuple
            or `**element` if a dict. Returns the new carried values, followed by any `Op`s.
        inputs: The first carried values: a list, a tuple or a single value.
        use_while_v1: Has no effect.

    Returns:
        The final carried values: a list of several, a single one alone, or an `Op` if none.
    """
    if not current_frame():
        return run_once(lambda: repeat(n, body, inputs, infeed_queue), owner=code_of(body))
    loop = _Loop(body, inputs, infeed_queue)
    count = iterations("n", n)
    if not isinstance(count, int):
        return loop.run_while(lambda *_: True, limit=count)
    traced = loop.trace(lambda *leaves: (loop.step(leaves), None))
    for window in traced.windows:
        if count % window:
            raise errors.FailedPreconditionError(
                f"The loop runs {count} times, but an optimizer in it accumulates {window} "
                f"mini-batches, so the last gradients would not be applied. Use a multiple of "
                f"{window}."
            )
    return loop.result(run_steps(traced, control.INDEX.type(count), loop.leaves, bound=count))


def while_loop(
    condition: Callable[..., Any],
    body: Callable[..., Any],
    inputs: Any = None,
    infeed_queue: Infeed | None = None,
    maximum_iterations: Any = None,
    use_while_v1: bool = True,
) -> Any:
    """Runs `body` for as long as `condition(*carried values)` holds.

    The other arguments and the result are those of `repeat`. All replicas run the same number of
    iterations. A replica that has finished early keeps its values, skips its infeed elements and
    enqueues zeros.

    Args:
        maximum_iterations: An upper limit. A gradient through the loop needs a Python integer.
    """
    if not current_frame():
        arguments = condition, body, inputs, infeed_queue, maximum_iterations
        return run_once(lambda: while_loop(*arguments), owner=code_of(body))
    limit = maximum_iterations
    limit = None if limit is None else iterations("maximum_iterations", limit)
    return _Loop(body, inputs, infeed_queue).run_while(condition, limit=limit)


def until_exhausted(
    body: Callable[..., Any], inputs: Any, condition: Callable[..., Any] | None = None
) -> Any:
    """Adds a loop that ends, with no error, when an infeed that `body` reads runs out.

    Elements too few for a weight update on all replicas stay unread, and an error of the input is
    raised. The arguments and the result are those of `while_loop`.
    """
    loop, most = _Loop(body, inputs, None), control.MAX_ITERATIONS
    if condition:
        return loop.run_while(condition, limit=None, drain=True)
    traced = loop.trace(lambda *leaves: (loop.step(leaves), None))
    count = control.INDEX.type(most - most % math.lcm(*traced.windows))
    return loop.result(
        run_steps(traced, count, loop.leaves, bound=most, drain=True, checks_end=True)
    )


def cond(pred: Any, true_fn: Callable[[], Any], false_fn: Callable[[], Any]) -> Any:
    """Returns `true_fn()` if `pred` holds, and else `false_fn()`.

    Both functions take no arguments, and must return the same structure, shapes and dtypes. They
    may assign variables, use feeds and print, which happens only on the side that is taken.
    """
    for name, fn in (("true_fn", true_fn), ("false_fn", false_fn)):
        check_arguments(fn, f"`{name}`", (), (), {})
    if not current_frame():
        return run_once(lambda: cond(pred, true_fn, false_fn), owner=code_of(true_fn))
    predicate = _predicate(pred, "`pred`")

    def side(fn: Callable[[], Any]) -> Any:
        return control.trace_branch(lambda: flatten_results(None if is_op(r := fn()) else r))

    on_true, on_false = side(true_fn), side(false_fn)
    if on_true.extra != on_false.extra:
        raise TypeError(
            f"The sides of `cond` must return the same structure, but `true_fn` returns "
            f"{on_true.extra} and `false_fn` returns {on_false.extra}."
        )
    on_true, on_false = _widened(on_true, on_false), _widened(on_false, on_true)
    first, second = ([var.aval for var in traced.body.outvars] for traced in (on_true, on_false))
    _check_types(first, second, "`true_fn` returns", "`false_fn` returns")
    results = on_true.extra.unflatten(control.run_branch(predicate, on_true, on_false))
    return Op() if results is None else results


class _Loop:
    """A user's loop body, as a function of flat lists of arrays."""

    def __init__(self, body: Callable[..., Any], inputs: Any, infeed: Infeed | None) -> None:
        check_infeed(infeed)
        if hasattr(inputs, "_dequeue"):
            raise TypeError("`inputs` is an infeed queue. Pass it as `infeed_queue=`.")
        self._body, self._infeed = body, infeed
        values = [as_arrays(value) for value in as_list(inputs)]
        self._count = len(values)
        self._tree: PyTreeDef
        self.leaves, self._tree = jax.tree.flatten(values)

    def trace(self, step: Callable[..., Any], *front: Any) -> Traced[None]:
        """Traces `step(*front, *self.leaves)`. Retraces if a carried value widens to 64 bits."""
        feeds, same_names = require_frame("A loop").tracing.feeds, rewound_naming()
        known, leaves = len(feeds), self.leaves
        traced = control.trace_loop(step, [*front, *leaves])
        if all(map(operator.is_, leaves, self.leaves)):
            return traced
        while len(feeds) > known:
            feeds.popitem()
        with same_names:
            return self.trace(step, *front)

    def step(self, leaves: Sequence[Any]) -> list[Any]:
        carried = self._tree.unflatten(leaves)
        returned = call_with_element(self._body, "The loop body", carried, self._infeed)
        values = _without_trailing_ops(as_list(returned))
        if len(values) != self._count:
            is_one_tuple = self._count == 1 and isinstance(carried[0], tuple | list)
            advice = " Its one value is a sequence, so write `return (state,)`." * is_one_tuple
            raise TypeError(
                f"The loop body must return the {self._count} carried values, followed by any "
                f"ops, but it returned {len(values)} values.{advice}"
            )
        results, tree = jax.tree.flatten([as_arrays(value) for value in values])
        if tree != self._tree:
            raise TypeError(f"The loop carries {self._tree}, but its body returns {tree}.")
        self.leaves = list(map(_as_wide_as, self.leaves, results))
        results = [
            as_array(new, old.dtype) if _wider(new, old) or _wider(old, new) else new
            for new, old in zip(results, leaves, strict=True)
        ]
        _check_types(leaves, results, "The loop carries", "its body returns")
        return results

    def run_while(self, condition: Callable[..., Any], *, limit: Any, drain: bool = False) -> Any:
        """Adds a loop whose first carried value is `condition`, recomputed in each iteration."""
        is_static = isinstance(limit, int | None)
        same_names = rewound_naming()  # The condition is traced before the loop and again in it.

        def holds(done: Any, leaves: Sequence[Any]) -> Any:
            carried = self._tree.unflatten(leaves)
            result = call_with_element(condition, "The condition", carried, None)
            flag = _predicate(result, "The loop's condition")
            return flag if is_static else flag & (done < limit)

        def step(_flag: Any, done: Any, *leaves: Any) -> tuple[list[Any], None]:
            nonlocal same_names
            results = self.step(leaves)
            with same_names:
                same_names = rewound_naming()
                return [holds(done + 1, results), done + 1, *results], None

        none = control.INDEX.type(0)
        front = holds(none, list(map(jnp.asarray, self.leaves))), none
        traced = self.trace(step, *front)
        if traced.windows:
            raise errors.FailedPreconditionError(
                f"An optimizer accumulates {max(traced.windows)} mini-batches in a loop of unknown "
                "length. Use `repeat` with a Python integer that is a multiple of that."
            )
        bound = limit if is_static else None
        count = control.INDEX.type(control.MAX_ITERATIONS if bound is None else bound)
        carry = [*front, *self.leaves]
        results = control.run_loop(
            traced, count, carry, bound=bound, conditional=True, drain=drain, checks_end=drain
        )
        return self.result(results[len(front) :])

    def result(self, leaves: Sequence[Any]) -> Any:
        values = self._tree.unflatten(leaves)
        if len(values) == 1:
            return values[0]
        return values or Op()


def _wider(a: Any, b: Any) -> bool:
    return a.dtype in NARROW and NARROW[a.dtype] == b.dtype


def _as_wide_as(value: Any, other: Any) -> Any:
    return as_array(value, other.dtype) if _wider(other, value) else value


def _widened(side: Traced[PyTreeDef], other: Traced[PyTreeDef]) -> Traced[PyTreeDef]:
    eqns, outvars = list(side.body.eqns), list(side.body.outvars)
    for i, like in enumerate(other.body.outvars):
        if _wider(like.aval, outvars[i].aval):
            with jax.enable_x64(True):
                trace_cast = jax.make_jaxpr(jnp.astype, static_argnums=1)
                (cast,) = trace_cast(outvars[i].aval, like.aval.dtype).eqns
            eqns.append(cast.replace(invars=[outvars[i]]))
            outvars[i] = cast.outvars[0]
    return dataclasses.replace(side, body=side.body.replace(eqns=eqns, outvars=outvars))


def _without_trailing_ops(returned: list[Any]) -> list[Any]:
    count = sum(not is_op(item) for item in returned)
    if any(map(is_op, returned[:count])):
        raise ValueError(
            "The loop body returns a value after an op (or None). Return the carried values "
            "first, and then any ops."
        )
    return returned[:count]


def loop_index() -> Any:
    """Returns the number of iterations that the innermost loop has finished, as a device scalar."""
    if (index := require_frame("A loop's counter").index) is None:
        raise errors.FailedPreconditionError(
            "There is no iteration to count outside a loop. Ask for the counter in the body of "
            "`repeat` or in a pipeline's stage."
        )
    return index


def iterations(name: str, value: Any, least: int = 0) -> Any:
    """Validates a loop count. Returns a Python integer, or the tracer if it is a device value."""
    count: Any = value if type(value) is int else as_array(value)
    if type(value) is not int and (count.shape or count.dtype.kind not in "iu"):
        raise TypeError(f"`{name}` must be one integer, got {value!r}.")
    if isinstance(count, jax.core.Tracer):
        return count
    if not least <= count <= control.MAX_ITERATIONS:
        raise ValueError(f"`{name}` must be from {least} to {control.MAX_ITERATIONS}, got {value}.")
    return operator.index(count)


def _predicate(value: Any, what: str) -> Any:
    array = jnp.asarray(as_array(value))
    if array.size != 1:
        raise ValueError(f"{what} must be a single truth value, got shape {array.shape}.")
    return array.reshape(()).astype(bool)


def _check_types(first: Sequence[Any], second: Sequence[Any], *names: str) -> None:
    def describe(field: str) -> str:
        a, b = (", ".join(str(getattr(x, field)) for x in side) for side in (first, second))
        return f"{names[0]} {field}s [{a}], but {names[1]} [{b}]."

    if [x.dtype for x in first] != [x.dtype for x in second]:
        raise TypeError(f"{describe('dtype')} Cast one to match the other.")
    if [x.shape for x in first] != [x.shape for x in second]:
        raise ValueError(f"{describe('shape')} They must be the same.")
