"""Checks many replicas, a stalled input and the memory of long runs, on the CPU.

Every run has a process of its own, so that it starts with a clean peak of memory, chooses its
number of JAX devices, and can be seen to abort. The memory checks need Linux.
"""

import argparse
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

import ipu_ops
from ipu_estimator import EstimatorSpec, IPUEstimator, IPURunConfig, RunConfig, summary
from ipu_ops import layers, optimizers

BATCH_SIZE = 128  # On all replicas together.
STALL_SECONDS = 60  # XLA aborts the process if a CPU collective waits for 40.

Weights = dict[str, np.ndarray]


def examples(replicas: int) -> ipu_ops.Dataset:
    """Each step takes the same examples, whatever the number of replicas."""
    x = np.random.default_rng(0).normal(size=(1009, 8))
    dataset = ipu_ops.Dataset.from_tensor_slices((x, x[:, :4].argmax(1)))
    return dataset.shuffle(len(x), seed=0).repeat().batch(BATCH_SIZE // replicas)


def stalling(replicas: int, seconds: float) -> Iterator[Any]:
    """Stops in the middle of a loop, when half of the replicas have their batch."""
    for index, batch in enumerate(examples(replicas)):
        if index == 25 * replicas + replicas // 2:
            time.sleep(seconds)
        yield batch


def learn(x: jax.Array, labels: jax.Array) -> tuple[jax.Array, Any]:
    logits = layers.Dense(4)(layers.Dense(16, "tanh")(x))
    loss = ipu_ops.losses.sparse_softmax_cross_entropy(labels, logits)
    return loss, optimizers.CrossReplicaOptimizer(optax.sgd(0.1, momentum=0.9)).minimize(loss)


def model_fn(features: jax.Array, labels: jax.Array, mode: str) -> EstimatorSpec:
    summary.scalar("mean", features.mean())
    summary.histogram("features", features)
    loss, train_op = learn(features, labels)
    return EstimatorSpec(mode, loss=loss, train_op=train_op)


def ipus(count: int) -> ipu_ops.IPUConfig:
    config = ipu_ops.IPUConfig()
    config.auto_select_ipus = count
    return config


def train(steps: int, replicas: int, data: Any = None) -> Weights:
    """Trains an estimator, which writes summaries and checkpoints."""
    layout = IPURunConfig(10, ipus(replicas), num_replicas=replicas)
    config = RunConfig(layout, save_checkpoints_steps=500, progress_bar=False)
    with tempfile.TemporaryDirectory() as model_dir:
        estimator = IPUEstimator(model_fn, model_dir, config)
        estimator.train(lambda: examples(replicas) if data is None else data, steps=steps)
        assert estimator.get_variable_value("global_step") == steps
        return {name: estimator.get_variable_value(name) for name in estimator.get_variable_names()}


def repeat(steps: int, replicas: int, data: Any = None) -> Weights:
    """Trains in a single `repeat` over an infeed."""
    ipus(replicas).configure_ipu_system()
    infeed = ipu_ops.IPUInfeedQueue(examples(replicas) if data is None else data)

    def step(x: jax.Array, labels: jax.Array) -> None:
        learn(x, labels)

    ipu_ops.compile(lambda: ipu_ops.repeat(steps, step, infeed_queue=infeed))
    return {variable.name: np.asarray(variable) for variable in ipu_ops.trainable_variables()}


def with_stall(run: Callable[..., Weights], seconds: float) -> Weights:
    return run(60, 4, stalling(4, seconds))


def peak_mebibytes(run: Callable[..., Weights], steps: int) -> float:
    run(steps, 2)
    # `getrusage` would count the peak of the process that started this one.
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def use_cpu(devices: int) -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices)


def in_new_process(function: Callable[..., Any], *args: Any, devices: int = 1) -> Any:
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, use_cpu, (devices,)) as process:
        return process.submit(function, *args).result()


def difference(found: Weights, expected: Weights) -> float:
    assert expected and found.keys() == expected.keys()
    return np.max([np.abs(found[name] - expected[name]).max() for name in expected])


def report(passed: bool, text: str) -> bool:
    print(f"{'ok' if passed else 'FAILED'}: {text}", flush=True)
    return passed


def check_replicas() -> Iterator[bool]:
    expected = in_new_process(train, 200, 1)
    for devices in (1, 4):
        error = difference(in_new_process(train, 200, 64, devices=devices), expected)
        yield report(error < 1e-5, f"64 replicas, {devices=}, are within {error:.1e} of one")


def check_stall() -> Iterator[bool]:
    for run in (train, repeat):
        smooth, stalled = (
            in_new_process(with_stall, run, seconds, devices=4) for seconds in (0, STALL_SECONDS)
        )
        error = difference(stalled, smooth)
        text = f"{run.__name__} on 4 devices changes by {error:g} after a {STALL_SECONDS} s stall"
        yield report(error == 0, text)


def check_memory() -> Iterator[bool]:
    for run, short, long in ((train, 10_000, 100_000), (repeat, 10_000, 1_000_000)):
        before, after = (in_new_process(peak_mebibytes, run, steps) for steps in (short, long))
        yield report(
            after <= 1.1 * before,
            f"{run.__name__} peaks at {before:.0f} MiB in {short:,} steps, and at {after:.0f} MiB "
            f"in {long:,} ({after / before - 1:+.1%})",
        )


CHECKS = {"replicas": check_replicas, "stall": check_stall, "memory": check_memory}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", choices=CHECKS, help="default: all")
    args = parser.parse_args()
    checks = [CHECKS[args.check]] if args.check else CHECKS.values()
    results = [passed for check in checks for passed in check()]
    raise SystemExit(not all(results))


if __name__ == "__main__":
    main()
