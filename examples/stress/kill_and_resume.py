"""Kills a training run at random moments, and checks that it ends as an unbroken run does.

The model has every kind of state that a resume could lose: a shuffle, dropout, batch statistics
on each of two replicas, Adam's moments, accumulated gradients and prefetched batches. It trains
once as a plain model and once as a pipeline of two stages, in a local folder and on an S3 server
that this script starts on 127.0.0.1. Needs the `dev` extra, and not Windows.
"""

import argparse
import contextlib
import logging
import multiprocessing
import os
import random
import signal
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import fsspec
import jax
import numpy as np
import optax
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import ipu_ops
from ipu_estimator import (
    EstimatorSpec,
    IPUEstimator,
    IPUPipelineEstimatorSpec,
    IPURunConfig,
    RunConfig,
    hooks,
    latest_checkpoint,
)
from ipu_estimator.checkpoints.changes import marks
from ipu_estimator.checkpoints.storage import read_checkpoint
from ipu_estimator.summaries.events import event_files
from ipu_ops import layers, optimizers
from ipu_ops.files import AnyPath, as_path, copy_file, names_in

REPLICAS = 2
WINDOW = 4
LOOP = 3 * WINDOW
SAVE_STEPS = 20 * LOOP
STAGES = {"plain": 1, "pipeline": 2}
STORES = ("local", "s3")

# Workers fork from a server that has done the slow imports, but has started no JAX backend.
workers = multiprocessing.get_context("forkserver")
workers.set_forkserver_preload(
    ["ipu_estimator", "optax", "s3fs", "tensorboardX", EventAccumulator.__module__]
)


def body(x: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
    x = layers.BatchNormalization()(layers.Dense(32)(x), training=True)
    return layers.Dropout(0.2)(jax.nn.relu(x), training=True), labels


def head(x: jax.Array, labels: jax.Array) -> jax.Array:
    logits = layers.Dense(4)(layers.Dropout(0.1)(x, training=True))
    return ipu_ops.losses.sparse_softmax_cross_entropy(labels, logits)


def optimize(loss: jax.Array) -> ipu_ops.OptimizerFunctionOutput:
    return ipu_ops.OptimizerFunctionOutput(optimizers.CrossReplicaOptimizer(optax.adam(1e-3)), loss)


def model_fn(features: jax.Array, labels: jax.Array, mode: str, config: RunConfig) -> Any:
    if config.ipu_run_config.num_shards > 1:
        return IPUPipelineEstimatorSpec(mode, [body, head], WINDOW, optimizer_function=optimize)
    loss = head(*body(features, labels))
    optimizer = optimizers.CrossReplicaGradientAccumulationOptimizerV2(optax.adam(1e-3), WINDOW)
    return EstimatorSpec(mode, loss=loss, train_op=optimizer.minimize(loss))


def input_fn() -> ipu_ops.Dataset:
    x = np.random.default_rng(0).normal(size=(1009, 8))  # No batch or loop ends with an epoch.
    examples = ipu_ops.Dataset.from_tensor_slices((x, x[:, :4].argmax(1)))
    return examples.shuffle(300).repeat().batch(8).prefetch(4)


class ReportStep(hooks.SessionRunHook):
    """Shows the killer each finished loop, and waits to be killed rather than run past `limit`."""

    def __init__(self, step: Any, limit: int | None) -> None:
        self.step, self.limit = step, limit

    def after_run(self, run_context: hooks.SessionRunContext, run_values: Any) -> None:
        self.step.value = run_context.session.step
        if self.limit and self.step.value >= self.limit:
            multiprocessing.parent_process().join()


@dataclass(frozen=True)
class Run:
    """A training run. `s3` has the options of s3fs, and `scratch` is a local folder."""

    model_dir: AnyPath
    stages: int
    max_steps: int
    scratch: Path
    s3: dict[str, Any]


def train(run: Run, report: ReportStep) -> None:
    warnings.filterwarnings("error", "Skipping the damaged checkpoint")  # No kill may damage one.
    fsspec.config.conf["s3"] = run.s3
    jax.config.update("jax_compilation_cache_dir", str(run.scratch / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    ipus = ipu_ops.IPUConfig()
    ipus.auto_select_ipus = REPLICAS * run.stages
    config = RunConfig(
        IPURunConfig(LOOP, ipus, num_replicas=REPLICAS, num_shards=run.stages, prefetch_depth=3),
        tf_random_seed=0,
        save_checkpoints_steps=SAVE_STEPS,
        save_summary_steps=LOOP,
        keep_checkpoint_max=2,
        progress_bar=False,
    )
    estimator = IPUEstimator(model_fn, str(run.model_dir), config)
    estimator.train(input_fn, [report], max_steps=run.max_steps)


def launch(run: Run, *, limit: int | None = None) -> tuple[BaseProcess, ReportStep]:
    report = ReportStep(workers.RawValue("q"), limit)
    worker = workers.Process(target=train, args=(run, report), daemon=True)
    worker.start()
    return worker, report


def join(worker: BaseProcess, expected: int) -> None:
    worker.join()
    if worker.exitcode != expected:
        raise SystemExit(f"A worker ended with status {worker.exitcode}, and not {expected}.")


def wait_until(condition: Callable[[], Any], worker: BaseProcess) -> None:
    while worker.is_alive() and not condition():
        time.sleep(0.001)


def finish(run: Run) -> float:
    """Trains to the end. Returns the mean number of seconds from one save to the next."""
    worker, report = launch(run)
    wait_until(lambda: report.step.value, worker)
    start = time.monotonic()
    wait_until(lambda: report.step.value == run.max_steps, worker)
    seconds = time.monotonic() - start
    join(worker, 0)
    return seconds * SAVE_STEPS / run.max_steps


def kill_once(run: Run, *, after: int, delay: float, aim: bool) -> bool:
    """Kills a launch `delay` seconds after a step or, with `aim`, after the next save has begun.

    Returns whether a save was cut short. A save marks the data that it writes or deletes, and
    removes its marks when it ends.
    """
    litter, limit = set(marks(run.model_dir)), run.max_steps - LOOP

    def is_saving() -> bool:
        return bool(set(marks(run.model_dir)) - litter)

    worker, report = launch(run, limit=limit)
    wait_until(lambda: report.step.value >= after, worker)
    if aim:
        wait_until(lambda: is_saving() or report.step.value >= limit, worker)
    time.sleep(delay)
    worker.kill()
    join(worker, -signal.SIGKILL)
    return is_saving()


def final_state(run: Run) -> dict[str, tuple[Any, ...]]:
    """Every replica's copy of every variable and optimizer slot, as bytes."""
    variables = read_checkpoint(latest_checkpoint(run.model_dir)).variables
    arrays = {name: np.asarray(value) for name, value in variables.items()}
    return {name: (x.dtype, x.shape, x.tobytes()) for name, x in arrays.items()}


def loss_curve(run: Run) -> list[tuple[int, Any]]:
    """What TensorBoard shows."""
    logging.getLogger("tensorboard").setLevel(logging.ERROR)  # It warns of every restart.
    with tempfile.TemporaryDirectory() as folder:
        for file in event_files(run.model_dir):
            copy_file(file, Path(folder, file.name))
        events = EventAccumulator(folder, {"tensors": 0}, {"scalars": 0}).Reload()
    return [(event.step, event.tensor_proto) for event in events.Tensors("loss")]


def contents(run: Run) -> set[str]:
    return {name for name in names_in(run.model_dir) if "tfevents" not in name}


def stress(label: str, unbroken: Run, kills: int) -> None:
    broken = replace(unbroken, model_dir=unbroken.model_dir.with_name("broken"))
    period = finish(unbroken)
    moments = sorted(random.sample(range(1, kills * SAVE_STEPS), kills))
    in_saves = sum(
        kill_once(broken, after=step, delay=random.uniform(0, period / 2), aim=index % 2 == 0)
        for index, step in enumerate(moments)
    )
    finish(broken)

    expected, found = final_state(unbroken), final_state(broken)
    if differing := [name for name in expected | found if expected.get(name) != found.get(name)]:
        raise SystemExit(f"{label}: these differ from the unbroken run's: {differing}")
    curve = loss_curve(broken)
    if [step for step, _ in curve] != list(range(0, broken.max_steps, LOOP)):
        raise SystemExit(f"{label}: TensorBoard shows a step twice, or misses one.")
    if curve != loss_curve(unbroken):
        raise SystemExit(f"{label}: the losses differ from the unbroken run's.")
    if litter := contents(broken) ^ contents(unbroken):
        raise SystemExit(f"{label}: only one of the two runs has the files {sorted(litter)}.")
    print(
        f"{label}: {kills} kills in {broken.max_steps} steps, {in_saves} during a save. All "
        f"{len(found)} variables are bit-identical, and TensorBoard shows the same {len(curve)} "
        "losses.",
        flush=True,
    )


@contextlib.contextmanager
def s3_server() -> Iterator[dict[str, Any]]:
    """Serves the empty bucket `stress`, and yields the options with which s3fs reaches it."""
    from moto.server import ThreadedMotoServer

    os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "no_proxy": "127.0.0.1"}
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    try:
        options = fsspec.config.conf["s3"] = {
            "endpoint_url": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
            "key": "dummy",
            "secret": "dummy",
            "client_kwargs": {"region_name": "eu-west-1"},
        }
        fsspec.filesystem("s3").mkdir("stress")
        yield options
    finally:
        server.stop()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50, help="for each run (default: 50)")
    parser.add_argument("--model", choices=STAGES, help="default: both")
    parser.add_argument("--store", choices=STORES, help="default: both")
    parser.add_argument("--folder", type=Path, help="a new one, in which to keep the local runs")
    args = parser.parse_args()
    if args.kills < 1:
        parser.error(f"--kills must be at least 1, got {args.kills}.")
    if args.folder and args.folder.exists():
        parser.error(f"{args.folder} exists, and the runs must start afresh. Name a new folder.")
    max_steps = (args.kills + 2) * SAVE_STEPS
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        s3 = {} if args.store == "local" else stack.enter_context(s3_server())
        for store in [args.store] if args.store else STORES:
            root = as_path("s3://stress" if store == "s3" else args.folder or scratch)
            for model in [args.model] if args.model else STAGES:
                run = Run(root / model / "unbroken", STAGES[model], max_steps, scratch, s3)
                stress(f"{store}, {model}", run, args.kills)


if __name__ == "__main__":
    main()
