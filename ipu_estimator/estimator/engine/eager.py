"""Traces `model_fn` again for every step and replica, with real values, for `run_eagerly`.

Each trace is then run as any other is. So Python's `if` takes effect, and traces that are equal
share one executable.
"""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from ipu_estimator.estimator.engine.device_loop import DeviceLoop
from ipu_estimator.estimator.engine.device_step import DeviceStep
from ipu_estimator.estimator.engine.inputs import Input
from ipu_estimator.estimator.engine.model import TracedModel, state_for
from ipu_estimator.estimator.engine.protocol import StepModel, StepResult
from ipu_estimator.estimator.engine.uneven import ReplicaStep, UnevenUpdate
from ipu_estimator.hooks.base import SessionRunHook
from ipu_estimator.outputs import Outputs
from ipu_ops import errors
from ipu_ops.extend import (
    EagerStep,
    ElementSpec,
    Prefetcher,
    Snapshot,
    StepContext,
    hosts,
    muted,
)

S = TypeVar("S", bound=DeviceStep)

_DIVERGED = (
    "With `run_eagerly`, replicas 0 and {} computed different things in one step, but all replicas "
    "run one program. A Python `if` or a Python number, such as `float(loss)`, has changed the "
    "computation. Use `jnp.where` or `ipu_ops.cond` for that, or run one replica."
)


class _Showing:
    """A `StepModel` that shows its Python code the values of the step `now`."""

    def __init__(self, model: StepModel, now: EagerStep) -> None:
        self._model, self.now = model, now
        self.model_fn, self.config = model.model_fn, model.config

    def step(
        self, element: Any, mode: str, context: StepContext, hooks: Sequence[SessionRunHook]
    ) -> StepResult:
        with self.now.showing(element):
            return self._model.step(element, mode, context, hooks)


class EagerModel(TracedModel):
    """A `TracedModel` whose `main` trace only makes the variables and the hooks, and never runs."""

    _model: _Showing

    def __init__(
        self, model: _Showing, data: Input, hooks: Sequence[SessionRunHook], state: Snapshot
    ) -> None:
        self._first_state: Snapshot | None = state
        self._fetches: list[tuple[weakref.ref[Any], str]] = []
        super().__init__(model, data.mode, data.element, hooks)

    @classmethod
    def start(
        cls, model: StepModel, data: Input, hooks: Sequence[SessionRunHook], state: Snapshot
    ) -> "EagerModel":
        """Makes the first trace, muted, on the first batch and with the variables in `state`."""
        if hosts.count() > 1:
            raise errors.UnimplementedError(
                "`run_eagerly` needs a job of one process. Its replicas give the same results."
            )
        count, arrays = data.reader.peek(1, data.element)
        batch = [x[0, ...] if count else np.zeros(x.shape[1:], x.dtype) for x in arrays]
        replicas = model.config.ipu_run_config.num_replicas
        first = EagerStep([[batch] * replicas], replicas=replicas)
        with contextlib.suppress(Exception), muted():
            return cls(_Showing(model, first), data, hooks, state)
        # The user will want the prints and breakpoints that come before the error.
        loud = dataclasses.replace(first, mutes_dry_runs=False)
        return cls(_Showing(model, loud), data, hooks, Snapshot())

    def switch(self, variant: Hashable) -> None:
        if state := self._first_state:
            state.restore(self.store)
        self._first_state = None
        super().switch(variant)

    def fetch_name(self, item: Any) -> str | None:
        """Also knows the tracers of later traces, for as long as a hook holds them."""
        names = (name for tracer, name in self._fetches if item is not None and tracer() is item)
        return next(names, None) or super().fetch_name(item)

    def next_step(self, reader: Prefetcher, element: ElementSpec, replicas: int) -> DeviceLoop:
        """Traces the step of `reader`'s next batches. Run the result for one step only."""
        _, arrays = reader.peek(replicas, element)
        batches = [[[x[replica, ...] for x in arrays] for replica in range(replicas)]]
        is_alone = replicas < self.main.replicas
        make = functools.partial(
            DeviceLoop, self._model, self.mode, element, self._hooks, single_replica=is_alone
        )
        return self.trace_replicas(EagerStep(batches, replicas=replicas), [make] * replicas)[0]

    def make_replica_step(self, element: ElementSpec) -> ReplicaStep:
        return ReplicaStep(self._model, element, self._hooks, self.uneven)

    def trace_replicas(self, step: EagerStep, makers: Sequence[Callable[[], S]]) -> list[S]:
        """Traces each replica's step. Replicas whose batches are alike get the first's trace."""
        firsts: dict[ElementSpec, S] = {}
        traces = []
        for replica, make in enumerate(makers):
            trace = self.trace(dataclasses.replace(step, replica=replica), make)
            first = firsts.setdefault(trace.element, trace)
            if first is not trace and first.program.fingerprint() != trace.program.fingerprint():
                raise errors.UnimplementedError(_DIVERGED.format(replica))
            traces.append(first)
        return traces

    def trace(self, step: EagerStep, make: Callable[[], S]) -> S:
        """Returns the trace that `make` makes, with the values of `step`."""
        self._model.now = step
        with self.entered():
            trace = make()
        self._check_variables_are_its_own(trace.program)
        if self._saved is not None:
            state_for(self._saved, trace.program, self.store)
        self._fetches = [pair for pair in self._fetches if pair[0]() is not None]
        self._fetches += [(weakref.ref(x), name) for name, x in trace.result.fetches.items()]
        return trace


class EagerUpdate(UnevenUpdate):
    """A weight update of several steps, or of uneven batches. Each step is traced as it comes."""

    def __init__(self, elements: Sequence[ElementSpec], model: EagerModel) -> None:
        self._model = model
        super().__init__(elements, None, model.uneven, model.main.replicas)

    def run(self, reader: Prefetcher, summary_schedule: tuple[int, int]) -> Iterator[Outputs]:
        arrays = self._consume(reader)
        examples = np.zeros(self._model.main.window, np.float32)
        examples[: self.window] = [sum(map(self._sizes.__getitem__, x)) for x in self._elements]
        start = EagerStep(arrays, replicas=self.replicas, examples=examples)

        def retrace(number: int) -> list[Any]:
            if number:
                self._steps[number][:] = self._trace(start, number)
            return [part.program for part in self._steps[number]]

        self._steps = [self._trace(start, 0)]
        self._steps += self._stand_ins(start)
        yield from map(self._by_replica, self._run(arrays, summary_schedule, retrace))

    def _trace(self, start: EagerStep, number: int) -> list[ReplicaStep]:
        makers = [self._maker(element) for element in self._elements[number]]
        parts = self._model.trace_replicas(dataclasses.replace(start, step=number), makers)
        self._uneven.check([part.program for part in parts])
        return parts

    def _stand_ins(self, start: EagerStep) -> list[list[ReplicaStep]]:
        """Returns traces for the later steps, by which the weights of their losses are counted."""
        first = self._steps[0][0]
        known = {part.element: part for part in self._steps[0]}
        for number, elements in enumerate(self._elements):
            for replica, element in enumerate(elements):
                if element not in known and first.program.has_weighted_losses:
                    step = dataclasses.replace(start, step=number, replica=replica)
                    with muted():
                        known[element] = self._model.trace(step, self._maker(element))
        return [[known.get(element, first) for element in step] for step in self._elements[1:]]

    def _maker(self, element: ElementSpec) -> Callable[[], ReplicaStep]:
        return functools.partial(self._model.make_replica_step, element)

    def _by_replica(self, outputs: Outputs) -> Outputs:
        """Gives logged values a replica axis, as a compiled loop does."""

        def arranged(x: np.ndarray) -> np.ndarray:
            return x.swapaxes(0, 1) if len(x) == self.replicas else x

        return dataclasses.replace(outputs, logs=jax.tree.map(arranged, outputs.logs))
