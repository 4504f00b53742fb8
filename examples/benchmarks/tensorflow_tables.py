"""Times a step of a TensorFlow click model with a small and a large table, in several layouts.

All fields of an example share one table, and their rows go through a perceptron. Adagrad trains
everything but a host embedding, which trains itself by descent.
"""

import argparse
import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import ipu_estimator.tensorflow  # noqa: F401

# isort: split
import tensorflow.compat.v1 as tf
from tensorflow.python import ipu

WIDTH, HIDDEN, RATE, WINDOW, EXAMPLES = 16, 256, 0.05, 4, 2**16
Lookup = Callable[[Any], Any]


def variable(rows: int, look_up: Callable[..., Any] = tf.nn.embedding_lookup) -> Lookup:
    table = tf.get_variable("table", [rows, WIDTH], initializer=tf.random_normal_initializer())
    return functools.partial(look_up, table)


def host_embedding(rows: int) -> Lookup:
    spec = ipu.embedding_ops.HostEmbeddingOptimizerSpec(RATE)
    create = ipu.embedding_ops.create_host_embedding
    return create("table", [rows, WIDTH], tf.float32, optimizer_spec=spec).lookup


def accumulating(optimizer: Any) -> Any:
    return ipu.optimizers.CrossReplicaGradientAccumulationOptimizerV2(optimizer, WINDOW)


class Case(NamedTuple):
    """A way to train the model. With no replicas it runs in plain TensorFlow."""

    replicas: int
    wrap: Callable[[Any], Any] = ipu.optimizers.CrossReplicaOptimizer
    table: Callable[[int], Lookup] = variable


CASES = {
    "Plain TensorFlow": Case(0, lambda optimizer: optimizer),
    "1 replica": Case(1, lambda optimizer: optimizer),
    "4 replicas": Case(4),
    f"4 replicas, {WINDOW} steps an update": Case(4, accumulating),
    "4 replicas, `embedding_ops.embedding_lookup`": Case(
        4, table=functools.partial(variable, look_up=ipu.embedding_ops.embedding_lookup)
    ),
    "4 replicas, host embedding": Case(4, table=host_embedding),
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs=2, default=[10_000, 10_000_000])
    parser.add_argument("--batch-size", type=int, default=256, help="over all replicas")
    parser.add_argument("--fields", type=int, default=1, help="ids in each example")
    parser.add_argument("--steps", type=int, default=400, help="in each run of the loop")
    parser.add_argument("--rounds", type=int, default=5, help="timed runs; the fastest counts")
    args = parser.parse_args()
    if min(*args.rows, args.batch_size, args.fields, args.steps, args.rounds) < 1:
        parser.error("Every number must be at least 1.")
    if args.steps % WINDOW or args.batch_size % 4:
        parser.error(f"--steps must be a multiple of {WINDOW}, and --batch-size one of 4.")
    return args


def training(case: Case, rows: int, args: argparse.Namespace) -> tuple[list[Any], list[Any]]:
    """Returns the ops that start the input, and those that run `args.steps` steps in turn."""
    random = np.random.default_rng(0)
    log = random.integers(rows, size=(EXAMPLES, args.fields)), random.random(EXAMPLES) > 0.5
    data = tf.data.Dataset.from_tensor_slices(log)
    data = data.batch(args.batch_size // (case.replicas or 1), True).cache().repeat()
    look_up = case.table(rows)

    def step(ids: Any, clicks: Any) -> Any:
        x = tf.reshape(look_up(ids), [-1, args.fields * WIDTH])
        logits = tf.keras.layers.Dense(1)(tf.keras.layers.Dense(HIDDEN, "relu")(x))
        loss = tf.losses.sigmoid_cross_entropy(clicks[:, None], logits)
        return case.wrap(tf.train.AdagradOptimizer(RATE)).minimize(loss)

    if not case.replicas:
        iterator = tf.data.make_initializable_iterator(data)
        return [iterator.initializer], [step(*iterator.get_next())] * args.steps
    infeed = ipu.ipu_infeed_queue.IPUInfeedQueue(data)

    def counting(steps: Any, *batch: Any) -> Any:  # Fetching the count waits for the device.
        return steps + 1, step(*batch)

    loop = ipu.ipu_compiler.compile(lambda: ipu.loops.repeat(args.steps, counting, [0], infeed))
    return [infeed.initializer], [loop]


def step_seconds(case: Case, rows: int, args: argparse.Namespace) -> float:
    ipu.config.reset_ipu_configuration()
    if case.replicas:
        config = ipu.config.IPUConfig()
        config.auto_select_ipus = case.replicas
        config.configure_ipu_system()
    with tf.Graph().as_default():
        starts, runs = training(case, rows, args)
        with tf.Session() as session:
            session.run([tf.global_variables_initializer(), *starts])
            times = []
            for _ in range(1 + args.rounds):
                start = time.perf_counter()
                for op in runs:
                    session.run(op)
                times.append(time.perf_counter() - start)
    return min(times[1:]) / args.steps


def main() -> None:
    args = parse_arguments()
    few, many = args.rows
    print(f"| Program | µs a step, {few:,} rows | {many:,} rows | Ratio |\n|---|---|---|---|")
    for name, case in CASES.items():
        small, large = (1e6 * step_seconds(case, rows, args) for rows in args.rows)
        print(f"| {name} | {small:.0f} | {large:.0f} | {large / small:.2f} |", flush=True)


if __name__ == "__main__":
    main()
