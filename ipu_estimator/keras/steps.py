"""Runs a Keras model's `train_step`, `test_step` or `predict_step` in a loop on the replicas.

The step is traced for the whole batch, and each replica's device computes on its share. So losses,
batch statistics, dropout and metrics are those of plain Keras, whatever the step does with them.
"""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax.experimental import multihost_utils

from ipu_estimator.keras.batches import Batches, Execution, Shares
from ipu_estimator.keras.variables import Twin
from ipu_estimator.outlets import Outlet
from ipu_ops import replication_index
from ipu_ops.extend import (
    Category,
    ElementSpec,
    Keep,
    Program,
    StepContext,
    StepLoop,
    System,
    current_store,
    dequeue,
    hosts,
    stack_replicas,
)

_State = tuple[list[Twin], ...]


class ModelSteps:
    """Runs the steps of one mode, `"train"`, `"test"` or `"predict"`, and keeps their programs."""

    def __init__(self, model: keras.Model, mode: str) -> None:
        self._model, self._mode = model, mode
        self._state: _State = ()
        self._setting: tuple[Any, ...] = ()
        self._loops: dict[Hashable, _Loop] = {}

    def run(self, state: Sequence[Sequence[Any]], execution: Execution) -> tuple[Any, _State]:
        """Returns the last step's logs or all the steps' predictions, and the new state.

        Raises:
            StopIteration: If there are no more batches.
        """
        if not self._state and hosts.count() > 1 and execution.batches.replicas > 1:
            # Unless Keras was seeded, each process has drawn its own initial values.
            state = multihost_utils.broadcast_one_to_all(state)
        self._load(state)
        try:
            results = list(self._run_loops(execution))
            if not results:
                raise StopIteration
        except BaseException:  # Keras has emptied its variables, and would leave them so.
            for (originals, _), twins in zip(self._originals(), self._state, strict=True):
                for original, twin in zip(originals, twins, strict=True):
                    original.assign(twin)
            raise
        if self._mode != "predict":
            return results[-1][-1], self._state
        return jax.tree.map(_concatenated, *itertools.chain(*results)), self._state

    def _originals(self) -> list[tuple[list[keras.Variable], Category]]:
        """Returns Keras' variables, in the groups that make up a step's state."""
        model = self._model
        groups = [(model.trainable_variables, Category.WEIGHTS)]
        groups += [(model.non_trainable_variables, Category.WEIGHTS)]
        if self._mode == "train":
            groups += [(model.optimizer.variables, Category.OPTIMIZER_STATE)]
        if self._mode != "predict":
            groups += [(model.metrics_variables, Category.TEMPORARIES)]
        return groups

    def _load(self, state: Sequence[Sequence[Any]]) -> None:
        if state is not self._state:  # Keras has read its variables, which anyone may have changed.
            groups = self._originals()
            self._state = tuple([Twin.of(x, category) for x in xs] for xs, category in groups)
            for twin, value in zip(*map(jax.tree.leaves, (self._state, state)), strict=True):
                twin.load(value)

    def _run_loops(self, execution: Execution) -> Iterator[list[Any]]:
        batches, steps, bound = execution
        setting = self._state, System.current(), current_store(), batches.replicas
        if setting != self._setting:
            self._setting, self._loops = setting, {}
        end = batches.position + steps
        while batches.position < end and (spec := batches.next_spec()):
            if (key := (spec, bound)) not in self._loops:
                step = getattr(self._model, f"{self._mode}_step")
                self._loops[key] = _Loop(
                    step, self._mode, self._state, spec, bound, batches.replicas
                )
            yield self._loops[key].run(batches, end - batches.position)


class _Loop:
    """Runs `step` on consecutive batches of one shape."""

    def __init__(
        self, step: Any, mode: str, state: _State, spec: ElementSpec, bound: int, replicas: int
    ) -> None:
        self._step, self._mode, self._spec, self._replicas = step, mode, spec, replicas
        self._variables = jax.tree.map(lambda twin: twin.variable, state)
        self._source: Any = None

        def trace(count: Any) -> tuple[list[Any], None]:
            StepLoop(self._trace_step).add_steps(count, bound=bound, drain=True)
            return [], None

        count, name = jax.ShapeDtypeStruct((), np.int32), f"Keras' {mode}_step"
        self._program = Program(trace, [count], owner=self, name=name, replicas=replicas)
        if varying := self._program.varying_among(itertools.chain(*self._variables)):
            raise ValueError(
                f"`{mode}_step` would give each replica its own {varying[0].name!r}. It sees the "
                "whole batch, so it must not use `replication_index` or `next_rng_key`. Draw "
                "random numbers from a `keras.random.SeedGenerator`."
            )

    def run(self, batches: Batches, steps: int) -> list[Any]:
        """Runs up to `steps` steps. Returns each one's predictions, or the last one's logs."""
        self._source = batches.reader.elements(self._spec)
        try:
            self._program(np.int32(steps))
        finally:  # After an error too, so that nothing is left over for the next run.
            self._source, results = None, self._outlet.take()
        if self._mode != "predict":
            return [jax.tree.map(lambda x: x[-1, 0], results)]
        each_step = zip(*results.arrays, strict=True)
        return [Shares(list(arrays), results.tree, results.shapes).whole() for arrays in each_step]

    def connect(self, replicas: int) -> Any:
        return self._source

    def _trace_step(self, _: StepContext) -> None:
        share = dequeue(self, self, self._spec)
        batch = jax.tree.map(lambda x: stack_replicas(x, self._replicas), share).whole()
        state = tuple(list(map(jnp.asarray, group)) for group in self._variables)
        results, new_state = self._step(state, batch)
        if self._mode == "predict":  # This step returns only the variables that are not trained.
            new_state = state[0], new_state
            shares = Shares.of(jax.tree.map(jnp.asarray, results), self._replicas)
            self._outlet = Outlet(jax.tree.map(lambda x: x[replication_index()], shares))
        else:
            self._outlet = Outlet(results, Keep.LAST)
        self._assign(state, new_state)

    def _assign(self, state: Any, new_state: Any) -> None:
        if (sizes := [len(xs) for xs in new_state]) != (expected := [len(xs) for xs in state]):
            raise ValueError(
                f"`{self._mode}_step` must return a state like the one that it is given, with "
                f"lists of {expected} arrays, but the lists have {sizes}."
            )
        flat = (itertools.chain(*groups) for groups in (self._variables, state, new_state))
        for variable, old, new in zip(*flat, strict=True):
            if new is not old:
                variable.assign(jnp.asarray(new, variable.dtype))


def _concatenated(*arrays: np.ndarray) -> np.ndarray:
    return np.concatenate(arrays) if len(arrays) > 1 else arrays[0]
