"""Runs a weight update whose batches differ in shape, or are too few for all replicas and steps."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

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

_Arrays: TypeAlias = list[list[list[np.ndarray]]]  # By step and replica, the arrays of a batch.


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

    Args:
        step_for: Returns the trace for a shape of batch. `None` leaves that to a subclass.

    Attributes:
        window: The number of steps.
    """

    def __init__(
        self,
        elements: Sequence[ElementSpec],
        step_for: Callable[[ElementSpec], ReplicaStep] | None,
        uneven: UnevenSteps,
        replicas: int,
    ) -> None:
        self._uneven, self._sizes = uneven, batch_sizes(elements)
        self._elements = [elements[i : i + replicas] for i in range(0, len(elements), replicas)]
        self.window, self.replicas = len(self._elements), replicas
        self._steps = [list(map(step_for, step)) for step in self._elements] if step_for else []
        for parts in self._steps:
            uneven.check([part.program for part in parts])

    def run(self, reader: Prefetcher, summary_schedule: tuple[int, int]) -> Iterator[Outputs]:
        """Runs the update on `reader`'s next batches, and yields the outputs of each step."""
        return self._run(self._consume(reader), summary_schedule)

    def inspect(self, inspection: Inspection, past: PastBatches) -> dict[tuple[int, int], Element]:
        """Runs the update again, unseen, and returns the loss of each step and replica."""
        steps = self._batches(self._arrays(functools.partial(past.take, 1)))
        batches = [[(inspection.stepwise(x), *rest) for x, *rest in step] for step in steps]
        collections.deque(self._uneven.run(batches, [np.zeros((), np.int32)] * 2), maxlen=0)
        return inspection.sent([part.loss_outlet for parts in self._steps for part in parts])

    def step_at(self, step: int, replica: int) -> DeviceStep:
        """Returns the trace that a replica runs in one step of the update."""
        return self._steps[step][replica]

    def _run(
        self,
        arrays: _Arrays,
        summary_schedule: tuple[int, int],
        retrace: Callable[[int], Sequence[Any]] | None = None,
    ) -> Iterator[Outputs]:
        schedule = [np.asarray(min(n, MOST_STEPS), np.int32) for n in summary_schedule]
        running = self._uneven.run(self._batches(arrays), schedule, retrace)
        for parts, _ in zip(self._steps, running, strict=True):
            # A step that several replicas ran holds an entry for each of them.
            by_shape = [
                part.take_outputs(self._sizes[part.element]) for part in dict.fromkeys(parts)
            ]
            yield _as_one_step(by_shape, by_examples=not parts[0].counts_all_replicas)

    def _consume(self, reader: Prefetcher) -> _Arrays:
        def take(element: ElementSpec) -> list[np.ndarray]:
            _, leaves = reader.peek(1, element)
            reader.advance(1)
            return leaves

        return self._arrays(take)

    def _arrays(self, take: Callable[[ElementSpec], list[np.ndarray]]) -> _Arrays:
        return [[[leaf[0, ...] for leaf in take(x)] for x in step] for step in self._elements]

    def _batches(self, arrays: _Arrays) -> list[list[Any]]:
        """Returns the program, the arrays and the number of examples of each step and replica."""
        batches = []
        for parts, elements, step in zip(self._steps, self._elements, arrays, strict=True):
            sizes: Sequence[float] = [self._sizes[element] for element in elements]
            if parts[0].counts_all_replicas:  # The loss has weighted the replicas already.
                sizes = [sum(sizes) / len(sizes)] * len(sizes)
            batches.append(list(zip((part.program for part in parts), step, sizes, strict=True)))
        return batches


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
