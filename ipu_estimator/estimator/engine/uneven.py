"""Runs a weight update whose batches differ in shape, or are too few for all replicas and steps."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from ipu_estimator.estimator.engine.batches import batch_sizes
from ipu_estimator.estimator.engine.device_step import MOST_STEPS, DeviceStep
from ipu_estimator.estimator.engine.past_batches import PastBatches
from ipu_estimator.estimator.engine.protocol import StepModel
from ipu_estimator.estimator.specs import ModeKeys
from ipu_estimator.hooks.base import SessionRunHook
from ipu_estimator.outputs import Outputs
from ipu_estimator.summaries.recording import merged_summaries
from ipu_ops.extend import Element, ElementSpec, Inspection, Prefetcher, StepContext, UnevenSteps


class ReplicaStep(DeviceStep):
    """One replica's training step for one shape of batch, outside any loop."""

    program: Any
    _fetched_entry = 0  # The outfeeds get one entry for each replica, and hooks fetch replica 0's.

    def __init__(
        self,
        model: StepModel,
        element: ElementSpec,
        hooks: Sequence[SessionRunHook],
        uneven: UnevenSteps,
    ) -> None:
        super().__init__(model, ModeKeys.TRAIN, element, hooks)

        def step(context: StepContext, first: Any, period: Any, *arrays: Any) -> None:
            self._trace_step(context, element.tree.unflatten(arrays), (first, period))

        schedule = [jax.ShapeDtypeStruct((), np.int32)] * 2
        self.program = uneven.trace(
            step, schedule, element.leaves, owner=StepModel, name=self._name
        )


class UnevenUpdate:
    """One weight update, in which each batch is run by the `ReplicaStep` traced for its shape.

    As in a loop, replica r gets batch `t * replicas + r` in step t. Only `run` consumes batches.

    Attributes:
        window: The number of steps.
    """

    def __init__(
        self,
        elements: Sequence[ElementSpec],
        step_for: Callable[[ElementSpec], ReplicaStep],
        uneven: UnevenSteps,
        replicas: int,
    ) -> None:
        self._uneven, self._sizes = uneven, batch_sizes(elements)
        each = list(map(step_for, elements))
        self._steps = [each[start : start + replicas] for start in range(0, len(each), replicas)]
        self.window, self.replicas = len(self._steps), replicas
        for parts in self._steps:
            uneven.check([part.program for part in parts])

    def run(self, reader: Prefetcher, summary_schedule: tuple[int, int]) -> Iterator[Outputs]:
        """Runs the update on `reader`'s next batches, and yields the outputs of each step."""

        def take(element: ElementSpec) -> list[np.ndarray]:
            _, leaves = reader.peek(1, element)
            reader.advance(1)
            return leaves

        batches = [self._batches(parts, take) for parts in self._steps]
        schedule = [np.asarray(min(n, MOST_STEPS), np.int32) for n in summary_schedule]
        for parts, _ in zip(self._steps, self._uneven.run(batches, schedule), strict=True):
            # A step that several replicas ran holds an entry for each of them.
            by_shape = [
                part.take_outputs(self._sizes[part.element]) for part in dict.fromkeys(parts)
            ]
            yield _as_one_step(by_shape, by_examples=not parts[0].counts_all_replicas)

    def inspect(self, inspection: Inspection, past: PastBatches) -> dict[tuple[int, int], Element]:
        """Runs the update again, unseen, and returns the loss of each step and replica."""
        steps = (self._batches(parts, functools.partial(past.take, 1)) for parts in self._steps)
        batches = [[(inspection.stepwise(x), *rest) for x, *rest in step] for step in steps]
        collections.deque(self._uneven.run(batches, [np.zeros((), np.int32)] * 2), maxlen=0)
        return inspection.sent([part.loss_outlet for parts in self._steps for part in parts])

    def step_at(self, step: int, replica: int) -> DeviceStep:
        """Returns the trace that a replica runs in one step of the update."""
        return self._steps[step][replica]

    def _batches(
        self, parts: Sequence[ReplicaStep], take: Callable[[ElementSpec], list[np.ndarray]]
    ) -> list[Any]:
        sizes: Sequence[float] = [self._sizes[part.element] for part in parts]
        if parts[0].counts_all_replicas:  # The loss has weighted the replicas already.
            sizes = [sum(sizes) / len(sizes)] * len(sizes)
        return [
            (part.program, [leaf[0, ...] for leaf in take(part.element)], size)
            for part, size in zip(parts, sizes, strict=True)
        ]


def _as_one_step(by_shape: Sequence[Outputs], *, by_examples: bool) -> Outputs:
    """Merges the outputs of replicas that ran one step on batches of different shapes."""
    weights = [outputs.examples if by_examples else outputs.steps for outputs in by_shape]
    with np.errstate(invalid="ignore"):
        losses = [outputs.values["loss"].mean(dtype=np.float64) for outputs in by_shape]
        loss = np.average(losses, weights=weights).reshape(1, 1)
    first = by_shape[0]
    logs = zip(*(outputs.logs for outputs in by_shape), strict=False)
    return dataclasses.replace(
        first,
        steps=1,
        replicas=1,
        examples=sum(outputs.examples for outputs in by_shape),
        values={**first.values, "loss": loss},
        logs=[list(itertools.chain(*blocks)) for blocks in logs],
        summaries=merged_summaries(s for outputs in by_shape for s in outputs.summaries),
    )
