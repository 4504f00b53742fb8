"""Times training through `IPUEstimator.train` beside hand-written JAX, input pipeline included.

Each contender shuffles and gathers its own batches from the same arrays, and reads the loss once a
loop. They take turns for several rounds. The first loop of each turn, which compiles, is not timed.
"""

import argparse
import functools
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from workloads import WORKLOADS, Split, Workload, cross_entropy, load_images

import ipu_ops
from ipu_estimator import EstimatorSpec, IPUEstimator, IPURunConfig, RunConfig, hooks


class Result(NamedTuple):
    seconds_per_step: float
    loss: float


class Clock(hooks.SessionRunHook):
    """Notes the time and the last step's loss at the end of each loop."""

    def __init__(self) -> None:
        self.ticks: list[tuple[float, float]] = []
        self.watched: Any = None

    def tick(self, loss: Any) -> None:
        loss = float(loss)  # Waits for the device.
        self.ticks.append((time.perf_counter(), loss))

    def before_run(self, run_context: Any) -> hooks.SessionRunArgs:
        return hooks.SessionRunArgs(self.watched)

    def after_run(self, run_context: Any, run_values: hooks.SessionRunValues) -> None:
        self.tick(run_values.results)

    def result(self, loop: int) -> Result:
        times, losses = zip(*self.ticks, strict=True)
        late = losses[len(losses) // 2 :]
        return Result((times[-1] - times[0]) / (len(times) - 1) / loop, statistics.mean(late))


def with_estimator(work: Workload, data: Split) -> Result:
    clock = Clock()

    def model_fn(features: jax.Array, labels: jax.Array, mode: str) -> EstimatorSpec:
        loss = clock.watched = cross_entropy(ipu_ops.layers.Flax(work.model)(features), labels)
        train_op = ipu_ops.optimizers.OptaxOptimizer(work.optimizer).minimize(loss)
        return EstimatorSpec(mode, loss=loss, train_op=train_op, training_hooks=[clock])

    def input_fn() -> ipu_ops.Dataset:
        examples = ipu_ops.Dataset.from_tensor_slices(tuple(data))
        return examples.shuffle(len(data.labels)).repeat().batch(work.batch_size)

    with tempfile.TemporaryDirectory() as directory:
        config = RunConfig(IPURunConfig(work.loop), model_dir=directory, progress_bar=False)
        IPUEstimator(model_fn, config=config).train(input_fn, steps=work.loop * (work.loops + 1))
    return clock.result(work.loop)


def by_hand(work: Workload, data: Split, *, scan: bool) -> Result:
    def step(state: Any, batch: Any) -> tuple[Any, jax.Array]:
        (params, moments), (images, labels) = state, batch
        loss, grads = jax.value_and_grad(
            lambda p: cross_entropy(work.model.apply(p, images), labels)
        )(params)
        updates, moments = work.optimizer.update(grads, moments, params)
        return (optax.apply_updates(params, updates), moments), loss

    params = work.model.init(jax.random.key(0), data.images[:1])
    state = params, work.optimizer.init(params)
    run = jax.jit(functools.partial(jax.lax.scan, step) if scan else step, donate_argnums=0)
    shape = (work.loop, work.batch_size) if scan else (work.batch_size,)
    batches, clock = shuffled_batches(data, shape), Clock()
    batch = next(batches)
    for _ in range(work.loops + 1):
        for _ in range(1 if scan else work.loop):
            state, loss = run(state, batch)
            batch = next(batches)  # While the device is busy.
        clock.tick(np.ravel(loss)[-1])
    return clock.result(work.loop)


def shuffled_batches(data: Split, shape: tuple[int, ...]) -> Iterator[Any]:
    rng, size = np.random.default_rng(0), int(np.prod(shape))
    for _ in itertools.count():
        order = rng.permutation(len(data.labels))
        for rows in order[: len(order) // size * size].reshape(-1, *shape):
            yield data.images[rows], data.labels[rows]


CONTENDERS: dict[str, Callable[[Workload, Split], Result]] = {
    "IPUEstimator.train": with_estimator,
    "jit per step": functools.partial(by_hand, scan=False),
    "lax.scan": functools.partial(by_hand, scan=True),
}


def report(name: str, results: dict[str, list[Result]]) -> None:
    """Prints a row for each contender, with the median of its ratios to the first in each round."""
    times = {who: [1e6 * r.seconds_per_step for r in runs] for who, runs in results.items()}
    first = next(iter(times.values()))
    for who, runs in results.items():
        median = statistics.median(times[who])
        spread = f"{min(times[who]):,.0f} to {max(times[who]):,.0f}"
        ratio = np.median(np.divide(times[who], first))
        loss = statistics.mean(run.loss for run in runs)
        print(f"| {name} | {who} | {median:,.0f} | {spread} | {ratio:.2f} | {loss:.2f} |")


def print_heading() -> None:
    print(f"JAX {jax.__version__} on {jax.device_count()} x {jax.devices()[0].device_kind}\n")
    print("| Model | Run by | Median µs per step | Range | Relative time | Late loss |")
    print("|---|---|---|---|---|---|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, required=True, help="Fashion-MNIST's IDX files")
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    args = parser.parse_args()
    data = load_images(args.data_dir)
    print_heading()
    for name in args.models:
        results: dict[str, list[Result]] = {who: [] for who in CONTENDERS}
        for _ in range(WORKLOADS[name].rounds):
            for who, contender in CONTENDERS.items():
                results[who].append(contender(WORKLOADS[name], data))
        report(name, results)


if __name__ == "__main__":
    main()
