"""Random keys for operators. A loop's body is traced once, so its keys are drawn before it."""

import contextlib
import contextvars
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from ipu_ops.onnx.node import Node
from ipu_ops.state.randomness import draw_key

Seed = int | float | None

_in_loop = contextvars.ContextVar[Callable[[Seed], Array] | None]("in_loop", default=None)


def next_key(seed: Seed = None) -> Array:
    """A new key, from the store's seed or else from a node's own."""
    return (_in_loop.get() or _from_store)(seed)


class LoopKeys:
    """The keys of a `Loop` or a `Scan`, one for each seed that its body draws with."""

    def __init__(self, node: Node) -> None:
        seeds = dict.fromkeys(_seeds(node["body"], node.training))
        self._keys = {seed: next_key(seed) for seed in seeds}

    @contextlib.contextmanager
    def on_trip(self, index: Any) -> Iterator[None]:
        draws = itertools.count()

        def derive(seed: Seed) -> Array:
            if seed not in self._keys:
                return _from_store(seed)
            return jax.random.fold_in(jax.random.fold_in(self._keys[seed], index), next(draws))

        token = _in_loop.set(derive)
        try:
            yield
        finally:
            _in_loop.reset(token)


def _from_store(seed: Seed) -> Array:
    return draw_key(None if seed is None else np.array([seed], np.float64).view(np.uint32))


def _seeds(graph: Any, training: bool) -> Iterator[Seed]:
    for step in graph.steps:
        kind = step.proto.op_type
        if kind.startswith(("Random", "Bernoulli", "Multinomial")) or (
            training and kind.endswith("Dropout")
        ):
            yield next((a.i or a.f for a in step.proto.attribute if a.name == "seed"), None)
        for inner in step.graphs.values():
            yield from _seeds(inner, training)
