"""Measures the state that each of 8 JAX devices holds while training with Adam.

The bytes are those of the variables' real shards. The temporaries are what XLA reserves on each
device for the compiled training loop. Weights are compared with those of the unsharded run.
"""

import argparse
import collections
import os
import statistics
import sys
import time
from typing import Any, NamedTuple

os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")

import jax
import numpy as np

import ipu_ops
from ipu_ops import extend, layers, losses, optimizers

DEVICES, STEPS, BATCH, FIELDS, CLASSES = 8, 8, 16, 4, 10
TARGETS = {None: 1.0, "optimizer_state": 0.45, "weights": 0.2}


class Result(NamedTuple):
    state: int
    temporaries: int
    seconds: float
    weights: dict[str, np.ndarray]


def train(sharded: str | None, args: argparse.Namespace, window: int) -> Result:
    config = ipu_ops.IPUConfig()
    config.auto_select_ipus = config.jax_devices = DEVICES
    config.shard_across_replicas = sharded
    config.configure_ipu_system()
    ids = np.random.default_rng(0).integers(args.rows, size=(4096, FIELDS), dtype=np.int32)
    data = ipu_ops.Dataset.from_tensor_slices((ids, ids.sum(1) % CLASSES))
    infeed = ipu_ops.IPUInfeedQueue(data.repeat().batch(BATCH))

    def step(ids: jax.Array, labels: jax.Array) -> Any:
        x = layers.Embedding(args.rows, 64)(ids).reshape(BATCH, -1)
        for _ in range(args.layers):
            x = layers.Dense(args.width, "tanh")(x)
        loss = losses.sparse_softmax_cross_entropy(labels, layers.Dense(CLASSES)(x))
        optimizer: Any = optimizers.CrossReplicaOptimizer(optimizers.AdamOptimizer(1e-3))
        if window > 1:
            optimizer = optimizers.GradientAccumulationOptimizerV2(optimizer, window)
        return optimizer.minimize(loss)

    def loop() -> tuple[list[Any], None]:
        ipu_ops.repeat(STEPS, step, infeed_queue=infeed)
        return [], None

    with ipu_ops.VariableStore() as store:
        ipu_ops.utils.reset_ipu_seed(0)
        program = extend.Program(loop, [], owner=train)
        program()
        weights = {variable.name: variable.numpy() for variable in ipu_ops.trainable_variables()}
        seconds = statistics.median(timed(program) for _ in range(args.rounds))
        temporaries = max(x.memory_analysis().temp_size_in_bytes for x in program.compile())
        return Result(largest_share(store), temporaries, seconds / STEPS, weights)


def timed(program: extend.Program[None]) -> float:
    start = time.perf_counter()
    program()
    program.wait()
    return time.perf_counter() - start


def largest_share(store: ipu_ops.VariableStore) -> int:
    """Returns the bytes of variables on the device that holds the most."""
    held = collections.Counter[jax.Device]()
    for stored in extend.Snapshot.view(store).variables.values():
        for shard in stored.array.addressable_shards:
            held[shard.device] += shard.data.nbytes
    return max(held.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=50_001, help="rows of the embedding table")
    parser.add_argument("--width", type=int, default=1024, help="units in each dense layer")
    parser.add_argument("--layers", type=int, default=4, help="hidden layers")
    parser.add_argument("--rounds", type=int, default=3, help="timed runs of the loop")
    args, is_met = parser.parse_args(), True
    print("| Accumulation | Sharded | State per device | Ratio | Target | Temporaries ", end="")
    print("| Step | Largest difference in a weight |\n" + "|---" * 8 + "|")
    for window in (1, 4):
        results = {sharded: train(sharded, args, window) for sharded in TARGETS}
        for sharded, result in results.items():
            ratio, pairs = result.state / results[None].state, results[None].weights.items()
            difference = max(np.abs(result.weights[name] - value).max() for name, value in pairs)
            is_met &= ratio <= TARGETS[sharded] and difference < 1e-4
            print(
                f"| {window} | {sharded} | {result.state / 2**20:.1f} MiB | {ratio:.3f} "
                f"| {TARGETS[sharded]} | {result.temporaries / 2**20:.1f} MiB "
                f"| {result.seconds * 1e3:.0f} ms | {difference:.1e} |"
            )
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
