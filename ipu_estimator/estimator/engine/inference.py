"""One call of `evaluate` or `predict`, which runs every example exactly once."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from ipu_estimator.estimator.engine.call import EstimatorCall
from ipu_estimator.estimator.engine.device_loop import DeviceLoop
from ipu_estimator.estimator.engine.eager import EagerModel
from ipu_estimator.hooks.session import HookSession
from ipu_estimator.outlets import squeeze_replica_axis
from ipu_estimator.outputs import Outputs

T = TypeVar("T")


class InferenceCall(EstimatorCall[HookSession]):
    """One call of `evaluate` or `predict`. It never pads or drops a batch.

    Padding would change a scalar loss. So when there are too few batches of one shape to fill every
    replica, each of those batches runs alone on one replica.
    """

    def results(
        self, finish: Callable[[Outputs], T], steps: int | None = None, per_loop: int = 0
    ) -> Iterator[T]:
        """Runs device loops until `steps` steps have run or the data ends.

        Args:
            finish: Does the host's work for some steps of a loop, before the hooks' `after_run`.
                Its results are yielded once the hooks have run.
            per_loop: The largest number of batches in a loop. 0 means `iterations_per_loop` batches
                for each replica.
        """
        run_config = self.session.config.ipu_run_config
        per_loop = per_loop or run_config.iterations_per_loop * run_config.num_replicas
        self._remaining = math.inf if steps is None else steps * run_config.num_replicas
        self.begin()
        while self._remaining and not self.session.stop_requested and self.data.reader.spec_at(0):
            batches = int(min(per_loop, self._remaining))
            finished: list[T] = []
            self.run_loop(functools.partial(self._run_batches, batches, finish, finished))
            yield from finished

    def _run_batches(self, batches: int, finish: Callable[[Outputs], T], finished: list[T]) -> None:
        batches = min(batches, self.session.loop_limit * self.model.main.replicas)
        while batches and (loop := self._next_loop(batches)):
            most = 1 if isinstance(self.model, EagerModel) else loop.bound
            outputs = loop.run(self.data.reader, min(batches // loop.replicas, most), (0, 0))
            self.record(outputs)
            finished.append(finish(outputs))
            batches -= outputs.steps * outputs.replicas
            self._remaining -= outputs.steps * outputs.replicas

    def _next_loop(self, batches: int) -> DeviceLoop | None:
        replicas, reader = self.model.main.replicas, self.data.reader
        try:
            if (element := reader.spec_at(0)) is None:
                return None
            others = (reader.spec_at(offset) for offset in range(1, replicas))
            is_full = batches >= replicas and all(other == element for other in others)
            if not isinstance(self.model, EagerModel):
                return self.model.loop(element, single_replica=not is_full)
        except Exception:
            if not self.session.loop.outputs:
                raise
            return None  # Deliver the earlier results first. The next loop raises the error again.
        return self.model.next_step(reader, element, replicas if is_full else 1)


def predictions(
    call: InferenceCall, keys: Sequence[str] | None, *, single_examples: bool
) -> Iterator[Any]:
    """Yields the predictions in the order of the data."""
    main, per_loop = call.model.main, 0
    replicas = main.replicas
    if call.data.is_on_demand:  # Its next batch may depend on the answer to this one.
        per_loop = 1 if single_examples and not main.program.has_collectives else replicas
    for final in itertools.chain.from_iterable(call.results(_final_predictions, None, per_loop)):
        arrays = selected_predictions(final, keys)
        arrays = _by_example(arrays) if single_examples else squeeze_replica_axis(arrays, replicas)
        tree: Any
        leaves, tree = jax.tree.flatten(arrays)
        yield from map(tree.unflatten, zip(*leaves, strict=True))


def _final_predictions(outputs: Outputs) -> list[Any]:
    """Returns blocks of `[steps, replicas, ...]` predictions, after any `host_fn`."""
    arrays, fn, grid = outputs.values["predictions"], outputs.host_fn, outputs.grid
    if fn is None:
        return [arrays]
    batches = [fn(jax.tree.map(operator.itemgetter(index), arrays)) for index in np.ndindex(grid)]
    if len({tuple(map(np.shape, jax.tree.leaves(batch))) for batch in batches}) > 1:
        return [jax.tree.map(lambda x: np.asarray(x)[None, None], one) for one in batches]
    return [jax.tree.map(lambda *xs: np.stack(xs).reshape(*grid, *np.shape(xs[0])), *batches)]


def selected_predictions(arrays: Any, keys: Sequence[str] | None) -> Any:
    """Returns the entries of the predictions that `predict_keys` names."""
    if keys is None:
        return arrays
    if not isinstance(arrays, dict):
        raise ValueError("`predict_keys` needs `predictions` to be a dict, but it is one array.")
    if selected := {key: value for key, value in arrays.items() if key in keys}:
        return selected
    raise ValueError(
        f"None of `predict_keys` {list(keys)} is among the predictions {list(arrays)}."
    )


def _by_example(arrays: Any) -> Any:
    """Flattens `[steps, replicas, batch]` into one axis. The batch axis may be absent."""
    if len({leaf.shape[2:3] for leaf in jax.tree.leaves(arrays)}) > 1:
        shapes = {key: value.shape[2:] for key, value in arrays.items()}
        raise ValueError(
            f"To be split into examples, all predictions need the same batch size, got {shapes}. "
            "Choose some with `predict_keys`, or pass `yield_single_examples=False`."
        )
    return jax.tree.map(lambda x: x.reshape(math.prod(x.shape[:3]), *x.shape[3:]), arrays)
