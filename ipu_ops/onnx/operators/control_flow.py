"""If, Loop and Scan, as `lax` control flow. Every shape must be known while tracing."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ipu_ops.onnx.node import Node, Seed, key_from_store
from ipu_ops.onnx.registry import operator

# Exporters write a `while` as a loop with a huge trip count, which a masked scan would run in full.
_MOST_MASKED_TRIPS = 2**16
_MOST_UNROLLED_TRIPS = 1024

_Iteration = tuple[Any, list[Any], list[Any]]  # Whether to continue, the state, the scan outputs.


@operator("If", folds=False)
def if_(node: Node, condition: Any) -> tuple[Any, ...]:
    if isinstance(condition, np.ndarray):
        return tuple(node.run(node["then_branch" if condition.item() else "else_branch"], []))
    traced: list[list[Any]] = []

    def branch(name: str) -> list[Any]:
        traced.append(_arrays(node.run(node[name], [])))
        _require_alike(node, traced[0], traced[-1], "a run-time condition and branches that differ")
        return traced[-1]

    sides = lambda: branch("then_branch"), lambda: branch("else_branch")
    return tuple(lax.cond(condition.reshape(()), *sides))


@operator("Loop", static=[0], folds=False)
def loop(node: Node, count: Any = None, condition: Any = None, *initial: Any) -> tuple[Any, ...]:
    """Implements `Loop`.

    If the condition is traced and `count` is absent or above 2**16, the result comes from
    `lax.while_loop`, which has no reverse-mode gradient.
    """
    if count is None and condition is None:
        raise node.invalid("it has neither a trip count nor a condition, so it would never end")
    limit = np.iinfo(np.int64).max
    trips = limit if count is None else min(max(count.item(), 0), limit)
    body = _LoopBody(node, condition)
    going = np.array(True) if condition is None else condition.reshape(())
    if node["body"].static_values().intersection(node["body"].inputs):
        return _unrolled(body, trips, going, list(initial))
    state = _arrays(initial)
    again = body.constant_condition(state)
    if isinstance(going, np.ndarray) and (not going or again is not None):
        trips = 0 if not going else trips if again else min(trips, 1)
        if trips == limit:
            raise node.invalid("its condition is always true, so it would never end")
        indices = jnp.arange(trips, dtype=np.int64)
        state, outputs = lax.scan(lambda state, i: body.traced(i, state)[1:], state, indices)
        return *state, *outputs
    if len(node["body"].outputs) > 1 + len(state):
        raise node.unsupported("scan outputs whose length depends on a run-time condition")
    return _conditional(body, trips, jnp.asarray(going), state)


class _LoopBody:
    """A `Loop`'s body, as a function of the iteration index and the loop-carried state."""

    def __init__(self, node: Node, condition: Any) -> None:
        self.node, self._is_counted = node, condition is None
        self._node_at = _with_loop_keys(node)
        # The body runs only while its condition holds, so that input is a constant.
        self._true = np.ones(np.shape(condition), bool)

    def __call__(self, node: Node, index: Any, state: list[Any]) -> _Iteration:
        going, *results = node.run(node["body"], [index, self._true, *state])
        going = np.array(True) if self._is_counted else going.reshape(())
        return going, results[: len(state)], results[len(state) :]

    def traced(self, index: Any, state: list[Any]) -> _Iteration:
        going, after, outputs = self(self._node_at(index), index, state)
        return jnp.asarray(going), _next_state(self.node, state, after), _arrays(outputs)

    def constant_condition(self, state: list[Any]) -> bool | None:
        """Returns whether the body asks for another iteration, or `None` if only a run can tell."""
        if self._is_counted:
            return True
        found = []
        jax.eval_shape(lambda *args: found.append(self(self.node, *args)[0]), np.int64(0), state)
        return bool(found[0]) if isinstance(found[0], np.ndarray) else None


def _conditional(body: _LoopBody, trips: int, going: Any, state: list[Any]) -> tuple[Any, ...]:
    def is_running(carry: Any) -> Any:
        return (carry[0] < trips) & carry[1]

    def step(carry: Any) -> Any:
        return carry[0] + 1, *body.traced(carry[0], carry[2])[:2]

    def masked_step(carry: Any, _: None) -> Any:
        return lax.cond(carry[1], step, lambda carry: carry, carry), None

    start = jnp.zeros((), np.int64), going, state
    if trips > _MOST_MASKED_TRIPS:
        return tuple(lax.while_loop(is_running, step, start)[2])
    return tuple(lax.scan(masked_step, start, length=trips)[0][2])


def _unrolled(body: _LoopBody, trips: int, going: Any, state: list[Any]) -> tuple[Any, ...]:
    """Runs a `Loop` in Python, for a body whose shapes depend on the iteration index or state."""
    why = "a body whose inputs decide shapes"
    rows: list[list[Any]] = []
    while len(rows) < trips:
        if not isinstance(going, np.ndarray):
            raise body.node.unsupported(f"{why}, and a run-time condition")
        if not going:
            break
        if len(rows) == _MOST_UNROLLED_TRIPS:
            raise body.node.unsupported(f"{why}, and more than {_MOST_UNROLLED_TRIPS} trips")
        going, state, outputs = body(body.node, np.array(len(rows), np.int64), state)
        rows.append(_arrays(outputs))
    if not rows and len(body.node["body"].outputs) > 1 + len(state):
        raise body.node.unsupported(f"{why}, scan outputs, and no trips")
    return *state, *map(jnp.stack, zip(*rows, strict=True))


@operator("Scan", since=8, folds=False)
def batched_scan(node: Node, lengths: Any, *inputs: Any) -> tuple[Any, ...]:
    if lengths is not None:
        raise node.unsupported("`sequence_lens`")
    node_at, indices = _with_loop_keys(node), np.arange(len(inputs[0]), dtype=np.int32)
    return jax.vmap(lambda index, *example: scan(node_at(index), *example))(indices, *inputs)


@operator("Scan", since=9, folds=False)
def scan(node: Node, *inputs: Any) -> tuple[Any, ...]:
    def step(state: list[Any], trip: list[Any]) -> tuple[list[Any], list[Any]]:
        index, *elements = trip
        results = node_at(index).run(node["body"], [*state, *elements])
        return _next_state(node, state, results[:carried]), _arrays(results[carried:])

    def layouts(arrays: Sequence[Any], side: str) -> Any:
        zeros = [0] * len(arrays)
        legacy = node["directions"] if side == "input" else None
        directions = node[f"scan_{side}_directions"] or legacy or zeros
        return zip(arrays, node[f"scan_{side}_axes"] or zeros, directions, strict=True)

    node_at, carried = _with_loop_keys(node), len(inputs) - node["num_scan_inputs"]
    sequences = [
        jnp.moveaxis(x, axis, 0)[:: -1 if backward else 1]
        for x, axis, backward in layouts(inputs[carried:], "input")
    ]
    indices = jnp.arange(len(sequences[0]), dtype=np.int32)
    state, stacked = lax.scan(step, _arrays(inputs[:carried]), [indices, *sequences])
    return *state, *(
        jnp.moveaxis(y[:: -1 if backward else 1], 0, axis)
        for y, axis, backward in layouts(stacked, "output")
    )


def _with_loop_keys(node: Node) -> Callable[[Any], Node]:
    """Returns a function that maps an iteration's index to a `Node` with its own random keys.

    A loop's body is traced only once, so keys are drawn before the loop and mixed with the index.
    """
    seeds = dict.fromkeys(_seeds(node["body"], node.training))
    keys = {seed: node.key_source(seed) for seed in seeds}

    def node_at(index: Any) -> Node:
        draws = itertools.count()

        def key_source(seed: Seed) -> jax.Array:
            if seed not in keys:
                return key_from_store(seed)
            return jax.random.fold_in(jax.random.fold_in(keys[seed], index), next(draws))

        return dataclasses.replace(node, key_source=key_source)

    return node_at


def _seeds(graph: Any, training: bool) -> Iterator[Seed]:
    for step in graph.steps:
        kind = step.proto.op_type
        is_dropout = training and kind.endswith("Dropout")
        if is_dropout or kind.startswith(("Random", "Bernoulli", "Multinomial")):
            yield next((a.i or a.f for a in step.proto.attribute if a.name == "seed"), None)
        for inner in step.graphs.values():
            yield from _seeds(inner, training)


def _arrays(values: Sequence[Any]) -> list[Any]:
    return list(map(jnp.asarray, values))


def _next_state(node: Node, before: Sequence[Any], after: Sequence[Any]) -> list[Any]:
    state = _arrays(after)
    _require_alike(node, before, state, "state that changes type or shape from step to step")
    return state


def _require_alike(node: Node, first: Sequence[Any], second: Sequence[Any], what: str) -> None:
    one, other = (", ".join(f"{x.dtype}{list(x.shape)}" for x in xs) for xs in (first, second))
    if one != other:
        raise node.unsupported(f"{what}: {one} against {other}")
