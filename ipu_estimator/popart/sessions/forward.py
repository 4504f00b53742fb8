"""Traces a model's forward pass, placing each node on its IPU and applying recomputation."""

import collections
import contextlib
import itertools
import math
import operator
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

import ipu_ops
from ipu_estimator.popart.models.annotations import RECOMPUTE, RecomputeType
from ipu_estimator.popart.sessions.job import Job
from ipu_estimator.popart.sessions.placement import NodePlacement, tag
from ipu_estimator.popart.settings.option_types import RecomputationType
from ipu_ops.onnx.graph import GraphNode, Values

_NORMS = ("BatchNormalization", "GroupNormalization", "InstanceNormalization", "LayerNormalization")


class Forward:
    """Runs nodes of the forward pass, adding their outputs to a mapping from ids to values."""

    def __init__(self, job: Job, placement: NodePlacement, *, optimize_for_cpu: bool) -> None:
        self._placement, self._recomputation = placement, job.options.autoRecomputation
        self._watched, self._training = frozenset(job.model.gradients), job.model.training
        self._optimize_for_cpu = optimize_for_cpu

    def __call__(self, steps: Sequence[GraphNode], values: Values) -> None:
        for ipu, on_ipu in itertools.groupby(steps, self._placement.ipus.get):
            with contextlib.nullcontext() if ipu is None else ipu_ops.ipu_shard(ipu):
                marked = self._marked(list(on_ipu))
                for is_recomputed, pairs in itertools.groupby(marked, operator.itemgetter(1)):
                    run = self._recompute if is_recomputed else self._run
                    run([step for step, _ in pairs], values)

    def watch(self, names: Collection[str], values: Values) -> None:
        """Replaces each tensor in `names` with a copy, if a run returns that tensor's gradient.

        Otherwise an `Identity`'s input and output would be one JAX value, with one gradient.
        """
        for name in names:
            if name in self._watched:
                values[name] = jnp.copy(values[name])

    def _run(self, steps: Sequence[GraphNode], values: Values) -> None:
        for step in steps:
            step(values, self._training, optimize_for_cpu=self._optimize_for_cpu)
            self.watch(step.proto.output, values)

    def _recompute(self, steps: Sequence[GraphNode], values: Values) -> None:
        made: dict[str, Any] = {}

        def run() -> dict[str, Any]:
            self._run(steps, collections.ChainMap(made, values))
            return {name: value for name, value in made.items() if isinstance(value, jax.Array)}

        results = jax.checkpoint(run)()
        values.update(made | results)  # Constants stay on the host.

    def _marked(self, steps: Sequence[GraphNode]) -> Iterator[tuple[GraphNode, bool]]:
        """Yields each node, and whether the backward pass recomputes its outputs."""
        mode, stride = self._recomputation, math.isqrt(len(steps)) + 1
        for position, step in enumerate(steps, 1):
            node, mark = step.proto, tag(step, RECOMPUTE)
            must_keep = node.op_type == "PrintTensor" or not self._watched.isdisjoint(node.output)
            if must_keep or not self._training:
                yield step, False
            elif mark:
                yield step, mark == RecomputeType.Recompute.value
            elif mode is RecomputationType.NormOnly:
                yield step, node.op_type in _NORMS
            elif mode is RecomputationType.Standard:
                yield step, position % stride > 0  # Keeps about √n of n nodes.
            else:
                yield step, mode is not RecomputationType.NoRecompute
