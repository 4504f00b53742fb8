"""Says where the NaN or the infinity that ended `train` came from."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ipu_estimator.estimator.engine.inputs import Input
from ipu_estimator.estimator.engine.journal import Journal, assign
from ipu_estimator.estimator.engine.past_batches import PastBatches
from ipu_estimator.estimator.engine.replay import Inexact, Link, Replay, Trail
from ipu_ops import errors
from ipu_ops.extend import Computed, Fed, Held

_NOT_FOUND = (
    "The cause was not found, because the steps could not be replayed exactly. {} Try a lower "
    "learning rate, and check the data for NaNs."
)


def diagnose(journal: Journal | None, data: Input, find: Callable[[Replay], Trail]) -> str:
    """Returns the text of the trail that `find` returns, or the reason why there is none."""
    if journal is None:
        return _NOT_FOUND.format("The job has several processes. Resume it in one to find it.")
    foreign = journal.foreign_state()
    try:
        with contextlib.closing(PastBatches(data, journal.chunks)) as batches:
            return _describe(find(Replay(journal, batches)))
    except (Inexact, errors.OpError) as error:
        return _NOT_FOUND.format(error)
    except KeyboardInterrupt:
        return _NOT_FOUND.format("The replay was interrupted.")
    except Exception as error:  # Nothing may hide the error that this explains.
        return _NOT_FOUND.format(f"The replay raised {error!r:.300}.")
    finally:
        assign(foreign)


def _describe(trail: Trail) -> str:
    links = trail.links[::-1]
    computed = [link for link in links if isinstance(_origin(link), Computed)]
    backward = next((link for link in computed if _origin(link).location.is_backward), None)
    turn = next((link for link in computed if np.isnan(link.element.number)), None)
    if links and np.isnan(links[0].element.number):
        turn = None  # It was never an infinity.
    parts = []
    if trail.held:
        parts.append(_in_variable(*trail.held, is_assigned=trail.is_assigned))
    elif isinstance(_origin(first := links[0]), Fed):
        parts.append(_in_input(first))
    elif isinstance(_origin(first), Computed):
        parts.append(_in_operation(first, backward))
    else:  # A constant, such as a mask of -inf, is at fault only where it does harm.
        user = computed[0] if computed else first
        parts += [_in_operation(link, backward) for link in ([turn] if turn else computed[:1])]
        parts.append(f"The {_text(first.element.number)} is a constant of the model{_place(user)}")
        turn = None
    if backward and not _is_derivative(links[0], backward):
        parts.append(
            "A `where` that hides a value from the loss does not hide it from the gradient. In "
            f"step {_step(backward)}, it spoilt the gradient of this line{_place(backward)}"
        )
    if turn:
        parts.append(f"In step {_step(turn)}, {_operation(turn, backward)}{_place(turn)}")
    later = links[1:] if trail.held else links
    if cells := [_origin(link).cell.label for link in later if isinstance(_origin(link), Held)]:
        parts.append(f"It spread through {', then '.join(dict.fromkeys(cells))}.")
    return "\n".join(parts)


def _in_variable(held: Held, step: int, *, is_assigned: bool) -> str:
    if is_assigned:
        return f"It began before step {step}, when a hook assigned it to {held.cell.label}."
    return (
        f"It was in {held.cell.label} before step {step}, the earliest that could be replayed. It "
        "comes from an earlier step, or from that variable's initial or restored value."
    )


def _in_input(link: Link) -> str:
    element = link.element
    index = np.unravel_index(element.position, element.value.array.shape)
    name = f"{_input_name(link, _origin(link))}{list(map(int, index)) or ''}"
    return (
        f"It began in the input data: `{name}` is {_text(element.number)} in the batch of step "
        f"{_step(link)}{_replica(link)}."
    )


def _in_operation(link: Link, backward: Link | None) -> str:
    what = _operation(link, backward)
    return f"It began in step {_step(link)}{_replica(link)}, where {what}{_place(link, calls=4)}"


def _operation(link: Link, backward: Link | None) -> str:
    """Returns text such as "`log` made NaN from -2"."""
    origin, element = _origin(link), link.element
    location = origin.location
    text = f"`{location.operation}` made {_text(element.number)}"
    if (operands := origin.numbers_at(element.position)) is not None:
        text += f" from {' and '.join(map(_text, operands))}"
    if not _is_derivative(link, backward):
        return text
    primal = None if location.is_backward else location.primal_operation
    return f"{text}, in the gradient of {f'`{primal}`' if primal else 'this line'}"


def _is_derivative(link: Link, backward: Link | None) -> bool:
    """Returns whether an element is part of a gradient. Some parts come in the forward pass."""
    if backward is None or not isinstance(origin := _origin(link), Computed):
        return False
    location = origin.location
    is_residual = location.primal_operation and _step(link) == _step(backward)
    return bool(location.is_backward or is_residual)


def _place(link: Link, *, calls: int = 1) -> str:
    """Ends a sentence with the scope and the source lines of an element, as far as known."""
    if (location := getattr(_origin(link), "location", None)) is None:
        return "."
    scope, lines = location.scope, location.lines(calls)
    return (f" (in {scope})" if scope else "") + (f":\n{lines}" if lines else ".")


def _input_name(link: Link, origin: Fed) -> str:
    step = link.entry.work.step_at(origin.step, origin.replica)
    if origin.leaf < len(names := step.result.input_names):
        return str(names[origin.leaf])
    nest = step.element.tree.unflatten(step.element.leaves)
    parts = nest if isinstance(nest, tuple) and len(nest) <= 2 else [nest]
    paths = [
        f"{name}{jax.tree_util.keystr(path)}"
        for name, part in zip(("features", "labels"), parts, strict=False)
        for path, _ in jax.tree.leaves_with_path(part)
    ]
    return paths[origin.leaf]


def _replica(link: Link) -> str:
    is_shared = link.element.value.is_shared and link.entry.work.replicas > 1
    return " on every replica" if is_shared else f" on replica {_origin(link).replica}"


def _origin(link: Link) -> Any:
    return link.element.value.origin


def _step(link: Link) -> int:
    return link.step + int(_origin(link).step)


def _text(number: Any) -> str:
    return "NaN" if np.isnan(number) else f"{np.asarray(number).item():.4g}"
