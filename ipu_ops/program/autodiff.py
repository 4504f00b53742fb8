"""Gradients of a value that has already been computed."""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal

from ipu_ops.arrays import as_float
from ipu_ops.lowering.bodies import Atom
from ipu_ops.lowering.gradients import find_path
from ipu_ops.lowering.introspection import captures_so_far
from ipu_ops.lowering.primitives import gradients_p
from ipu_ops.lowering.sparse.lookups import count_lookups
from ipu_ops.program.sparse import tables, with_few_rows
from ipu_ops.state.variables import Variable, cell_of
from ipu_ops.tracing.calls import as_list
from ipu_ops.tracing.frames import Frame, require_frame
from ipu_ops.tracing.probing import probe


def gradients(loss: Any, xs: Any) -> list[jax.Array | None]:
    """Returns the gradient of the sum of `loss` with respect to each of `xs`, in device code.

    >>> from ipu_ops import compile
    >>> compile(lambda x: gradients(x**2, [x]), [3.0])
    [array(6., dtype=float32)]

    Args:
        loss: A computed value of any shape, or a list of them.
        xs: Variables, inputs or intermediate values. A single one need not be in a list.

    Returns:
        One gradient for each `x`, or `None` if no differentiable path leads from it to `loss`. As
        in TensorFlow, the gradient for a complex `x` is the conjugate of `jax.grad`'s.
    """
    frame = require_frame("`gradients`, like an optimizer's `minimize` and `compute_gradients`,")
    _check_not_callable(loss)
    losses = [jnp.asarray(item) if isinstance(item, Variable) else item for item in as_list(loss)]
    traced = [item for item in losses if isinstance(item, jax.core.Tracer)]
    xs = as_list(xs)
    if not traced:
        return [None] * len(xs)
    owner = _innermost_owner(frame, traced)
    with owner.resumed():
        total = traced[0] if len(traced) == 1 else sum(map(jnp.sum, traced))
        _check_path_stays_inside(owner, total, xs)
        return _differentiate(owner, total, xs)


def scale_loss(loss: Any, scale: float | Variable) -> tuple[Any, Any]:
    """Returns `loss * scale` in at least float32, and the value of `scale` that was used.

    `loss` may be a list. If it was computed outside the current `cond`, the multiplication is
    traced outside too, because that is where `gradients` differentiates it.
    """
    _check_not_callable(loss)
    frame = require_frame("Loss scaling")
    owner = frame.owner_of(loss)
    with owner.resumed() if owner else contextlib.nullcontext():
        value = (owner or frame).read(cell_of(scale)) if isinstance(scale, Variable) else scale
        scaled = [as_float(jnp.asarray(part)) * value for part in as_list(loss)]
    return scaled if isinstance(loss, list | tuple) else scaled[0], value


def _check_not_callable(loss: Any) -> None:
    if callable(loss):
        raise TypeError("`loss` must be a computed value, not a function. Call it first.")


def _innermost_owner(frame: Frame, losses: Sequence[Any]) -> Frame:
    owners = [frame.owner_of(loss) for loss in losses]
    if None in owners:
        raise ValueError(
            "`loss` was not computed in this program's own code, but inside one of JAX's "
            "transformations or a loop that has ended. Return it from there first, or use "
            "`jax.grad`."
        )
    while frame not in owners and frame.parent:
        frame = frame.parent
    return frame


def _values_of(x: Any, frame: Frame) -> list[Any]:
    """Returns `[x]` for an array, or every value that a variable has had in the trace `frame`."""
    if isinstance(x, Variable):
        return frame.history.get(cell_of(x), [])
    if not isinstance(x, jax.Array):
        raise TypeError(
            f"Gradients are taken with respect to variables and device values, got "
            f"{type(x).__name__}. Pass it as an input, or wrap it in `jnp.asarray`."
        )
    return [x]


def _check_path_stays_inside(frame: Frame, loss: Any, xs: Sequence[Any]) -> None:
    """Raises `ValueError` if `loss` depends on `xs` through a value outside its loop or `cond`.

    Each body is differentiated separately, so that part of the gradient would be lost.
    """
    if (parent := frame.parent) is None:
        return
    eqns, (loss_atom,) = probe(frame, [loss])
    captures = captures_so_far(frame.trace)
    for var in find_path(eqns, captures, loss_atom).variables & captures.keys():
        value = captures[var]
        if outer := parent.owner_of(value):
            sources = [v for x in xs if x is not value for v in _values_of(x, outer)]
            outer_eqns, (atom, *atoms) = probe(outer, [value, *filter(outer.owner_of, sources)])
            if find_path(outer_eqns, atoms, atom).variables:
                raise ValueError(
                    "`loss` is computed in a loop or `cond`, from a value that was computed "
                    "outside it and also depends on what is being differentiated. Compute all of "
                    "`loss` in one place, or mark that value with `jax.lax.stop_gradient`."
                )
            _check_path_stays_inside(outer, value, [x for x in xs if x is not value])


def _differentiate(frame: Frame, loss: Any, xs: Sequence[Any]) -> list[Any]:
    groups = [_values_of(x, frame) for x in xs]
    values = [value for group in groups for value in group]
    eqns, (loss_atom, *atoms) = probe(frame, [loss, *values])
    if any(isinstance(atom, Literal) for atom in atoms):
        raise ValueError(
            "One of `xs` is a scalar constant, which JAX folds into the code that uses it. Pass "
            "it as an input of the program, or make it a Variable."
        )
    path = find_path(eqns, atoms, loss_atom)
    reached = {a: x for a, x in zip(atoms, values, strict=True) if a in path.variables}
    grads = zip(reached, gradients_p.bind(loss, *reached.values()), strict=True)
    results = {atom: grad.conj() if jnp.iscomplexobj(grad) else grad for atom, grad in grads}
    lookups = count_lookups(path.eqns, reached, [loss_atom])

    def total(x: Any, atoms: Sequence[Atom]) -> Any:
        parts = [results[atom] for atom in atoms]
        grad = sum(parts[1:], parts[0]) if parts else None
        if grad is None or not isinstance(x, Variable) or not all(map(lookups.get, atoms)):
            return grad
        tables.add(x)
        return with_few_rows(grad, sum(lookups[atom] for atom in atoms))

    remaining = iter(atoms)
    sources = [[a for a in (next(remaining) for _ in group) if a in results] for group in groups]
    return list(map(total, xs, sources))
