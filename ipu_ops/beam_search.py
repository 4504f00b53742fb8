"""Beam search for connectionist temporal classification (CTC), in JAX or in TensorFlow.

PopART's operator must not need TensorFlow, and TensorFlow's op must be exported as plain ops. So
the search is written against the few functions of a `Library`.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_NEVER = -np.inf  # The logarithm of 0.


@dataclasses.dataclass(frozen=True)
class Library:
    """The array functions that the search calls. Except as noted, they behave as NumPy's do.

    Attributes:
        gather: As `tf.gather`, with the keywords `axis` and `batch_dims`.
        top_k: As `lax.top_k`.
        fold: Takes `(step, state, frames, lengths)`, applies `step(state, frame)` to each frame,
            and returns the last state. Example i keeps its state after `lengths[i]` frames.
    """

    arange: Callable[..., Any]
    equal: Callable[..., Any]
    fold: Callable[..., Any]
    full: Callable[..., Any]
    gather: Callable[..., Any]
    logaddexp: Callable[..., Any]
    matrix_transpose: Callable[..., Any]
    max: Callable[..., Any]
    reshape: Callable[..., Any]
    shape: Callable[..., Any]
    top_k: Callable[..., Any]
    where: Callable[..., Any]


class _Beams(NamedTuple):
    """The best sequences of labels so far. Each array starts with the axes `[batch, width]`.

    Attributes:
        closed: The log probability of a beam's alignments that end in a blank.
        opened: That of its alignments that end in its last label.
        labels: A row of labels for each beam, padded with the blank.
        shared: For each pair of beams, the length of their common prefix.
    """

    closed: Any
    opened: Any
    labels: Any
    lengths: Any
    shared: Any


def beam_search(
    xp: Library, log_p: Any, lengths: Any, *, blank: int, width: int, paths: int
) -> tuple[Any, Any, Any]:
    """Finds the `paths` most probable sequences of labels for each example, best first.

    >>> log_p = np.log(np.float32([[[0.6, 0.4]], [[0.6, 0.4]]]))
    >>> costs, _, labels = beam_search(JAX, log_p, np.array([2]), blank=0, width=2, paths=2)
    >>> [round(float(p), 2) for p in np.exp(-costs[0])], labels[0].tolist()
    ([0.64, 0.36], [[1, 0], [0, 0]])

    Args:
        log_p: Log probabilities in at least float32, of shape `[time, batch, classes]`.
        lengths: How many frames each example has.

    Returns:
        The negative log probabilities and the lengths, each `[batch, paths]`, and the labels,
        `[batch, paths, time]`, padded with the blank. If an example has fewer than `paths` possible
        sequences, the others are empty and have an infinite cost.
    """
    steps, batch = xp.shape(log_p)[0], xp.shape(log_p)[1]
    never = xp.full([batch, width], _NEVER, log_p.dtype)
    start = _Beams(
        closed=xp.where(xp.equal(xp.arange(width), 0), 0.0, never),
        opened=never,
        labels=xp.full([batch, width, steps], blank, np.int32),
        lengths=xp.full([batch, width], 0, np.int32),
        shared=xp.full([batch, width, width], 0, np.int32),
    )
    last = xp.fold(functools.partial(_extend, xp, blank, width), start, log_p, lengths)
    best = _Beams(*(x[:, :paths] for x in last))
    total = xp.logaddexp(best.closed, best.opened)
    is_absent = xp.equal(total, _NEVER)
    labels = xp.where(is_absent[..., None], blank, best.labels)
    return -total, xp.where(is_absent, 0, best.lengths), labels


def _extend(xp: Library, blank: int, width: int, beams: Sequence[Any], frame: Any) -> _Beams:
    """Extends the beams by one frame of log probabilities, and keeps the `width` best."""
    closed, opened, labels, lengths, shared = beams
    classes = int(frame.shape[1])
    total = xp.logaddexp(closed, opened)
    last = xp.gather(labels, xp.where(lengths > 0, lengths - 1, 0), axis=2, batch_dims=2)
    repeats = xp.equal(last[..., None], xp.arange(classes))
    longer = xp.where(repeats, closed[..., None], total[..., None]) + frame[:, None]
    opened += xp.gather(frame, last, axis=1, batch_dims=1)

    # Where one more label turns beam i into beam j, that probability belongs to beam j.
    joins = xp.equal(shared, lengths[..., None]) & xp.equal(shared + 1, lengths[:, None])
    joins &= (total > _NEVER)[:, None]
    joined = xp.where(joins, xp.gather(longer, last, axis=2, batch_dims=1), _NEVER)
    opened = xp.logaddexp(opened, xp.max(joined, 1))
    one, zero = np.float32(1), np.float32(0)
    is_taken = xp.where(joins, one, zero) @ xp.where(repeats, one, zero) > 0
    longer = xp.where(is_taken, _NEVER, longer)

    # A beam's candidate in the blank's column is the beam itself.
    closed = total + frame[:, blank, None]
    is_blank = xp.equal(xp.arange(classes), blank)
    candidates = xp.where(is_blank, xp.logaddexp(closed, opened)[..., None], longer)
    best, chosen = xp.top_k(xp.reshape(candidates, [-1, width * classes]), width)
    parents, added = chosen // classes, chosen % classes
    closed, opened, labels, lengths, shared = (
        xp.gather(x, parents, axis=1, batch_dims=1)
        for x in (closed, opened, labels, lengths, shared)
    )
    is_end = xp.equal(xp.arange(xp.shape(labels)[2]), lengths[..., None])
    labels, stays = xp.where(is_end, added[..., None], labels), xp.equal(added, blank)

    # Two beams share their parents' common prefix, and at most one more label.
    shared = xp.gather(shared, parents, axis=2, batch_dims=1)
    following = xp.gather(labels, shared, axis=2, batch_dims=2)
    agree = xp.equal(following, xp.matrix_transpose(following)) & ~xp.equal(following, blank)
    return _Beams(
        closed=xp.where(stays, closed, _NEVER),
        opened=xp.where(stays, opened, best),
        labels=labels,
        lengths=xp.where(stays, lengths, lengths + 1),
        shared=xp.where(agree, shared + 1, shared),
    )


def _gather(x: Any, indices: Any, *, axis: int, batch_dims: int) -> jax.Array:
    take: Callable[..., jax.Array] = functools.partial(jnp.take, axis=axis - batch_dims)
    for _ in range(batch_dims):
        take = jax.vmap(take)
    return take(x, indices)


def _fold(step: Callable[..., Any], state: Any, frames: Any, lengths: Any) -> Any:
    def advance(old: Any, item: tuple[jax.Array, jax.Array]) -> tuple[Any, None]:
        time, frame = item
        select = functools.partial(jax.vmap(jnp.where), time < lengths)
        return jax.tree.map(select, step(old, frame), old), None

    return lax.scan(advance, state, (jnp.arange(len(frames), dtype=np.int32), frames))[0]


JAX = Library(
    arange=functools.partial(jnp.arange, dtype=np.int32),
    equal=jnp.equal,
    fold=_fold,
    full=jnp.full,
    gather=_gather,
    logaddexp=jnp.logaddexp,
    matrix_transpose=jnp.matrix_transpose,
    max=jnp.max,
    reshape=jnp.reshape,
    shape=jnp.shape,
    top_k=lax.top_k,
    where=jnp.where,
)
