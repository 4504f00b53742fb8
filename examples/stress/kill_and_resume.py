"""Kills a training run at random moments, and checks that it ends as an unbroken run does.

The model has every kind of state that a resume could lose: a shuffle, dropout, batch statistics
on each of two replicas, Adam's moments, accumulated gradients and prefetched batches. It trains
once as a plain model and once as a pipeline of two stages. Needs `tensorboard`, and not Windows.
"""

import argparse
import logging
import multiprocessing
import random
import signal
import tempfile
import time
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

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
from ipu_estimator.checkpoints.storage import read_checkpoint
from ipu_ops import layers, optimizers

REPLICAS = 2
WINDOW = 4
LOOP = 3 * WINDOW
SAVE_STEPS = 20 * LOOP
STAGES = {"plain": 1, "pipeline": 2}

# Workers fork from a server that has done the slow imports, but has started no JAX backend.
workers = multiprocessing.get_context("forkserver")
workers.set_forkserver_preload(
    ["ipu_estimator", "optax", "tensorboardX", EventAccumulator.__module__]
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


def train(model_dir: Path, stages: int, max_steps: int, report: ReportStep) -> None:
    jax.config.update("jax_compilation_cache_dir", str(model_dir.parent / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    ipus = ipu_ops.IPUConfig()
    ipus.auto_select_ipus = REPLICAS * stages
    config = RunConfig(
        IPURunConfig(LOOP, ipus, num_replicas=REPLICAS, num_shards=stages, prefetch_depth=3),
        tf_random_seed=0,
        save_checkpoints_steps=SAVE_STEPS,
        save_summary_steps=LOOP,
        keep_checkpoint_max=2,
        progress_bar=False,
    )
    IPUEstimator(model_fn, model_dir, config).train(input_fn, [report], max_steps=max_steps)


def launch(
    model_dir: Path, stages: int, max_steps: int, *, limit: int | None = None
) -> tuple[BaseProcess, ReportStep]:
    report = ReportStep(workers.RawValue("q"), limit)
    worker = workers.Process(target=train, args=(model_dir, stages, max_steps, report), daemon=True)
    worker.start()
    return worker, report


def join(worker: BaseProcess, expected: int) -> None:
    worker.join()
    if worker.exitcode != expected:
        raise SystemExit(f"A worker ended with status {worker.exitcode}, and not {expected}.")


def wait_until(condition: Callable[[], Any], worker: BaseProcess) -> None:
    while worker.is_alive() and not condition():
        time.sleep(0.001)


def unfinished_saves(model_dir: Path) -> set[tuple[Path, int]]:
    """The data folders that have no index. The time tells a new attempt from a killed one."""
    try:
        folders = (path for path in model_dir.glob("model.ckpt-*") if path.suffix != ".index")
        return {(p, p.stat().st_mtime_ns) for p in folders if not Path(f"{p}.index").exists()}
    except FileNotFoundError:  # One was rotated away as we looked.
        return unfinished_saves(model_dir)


def kill_once(model_dir: Path, stages: int, max_steps: int, *, after: int, aim: bool) -> bool:
    """Kills a launch soon after a step, or in the next save. Says whether a save was cut short."""
    litter, limit = unfinished_saves(model_dir), max_steps - LOOP
    worker, report = launch(model_dir, stages, max_steps, limit=limit)
    wait_until(lambda: report.step.value >= after, worker)
    if aim:
        wait_until(
            lambda: unfinished_saves(model_dir) - litter or report.step.value >= limit, worker
        )
    time.sleep(random.uniform(0, 0.01))
    worker.kill()
    join(worker, -signal.SIGKILL)
    return bool(unfinished_saves(model_dir) - litter)


def final_state(model_dir: Path) -> dict[str, tuple[Any, ...]]:
    """Every replica's copy of every variable and optimizer slot, as bytes."""
    variables = read_checkpoint(latest_checkpoint(model_dir)).variables
    return {name: (x.dtype, x.shape, x.tobytes()) for name, x in variables.items()}


def loss_curve(model_dir: Path) -> list[tuple[int, Any]]:
    """What TensorBoard shows."""
    logging.getLogger("tensorboard").setLevel(logging.ERROR)  # It warns of every restart.
    events = EventAccumulator(str(model_dir), {"tensors": 0}, {"scalars": 0}).Reload()
    return [(event.step, event.tensor_proto) for event in events.Tensors("loss")]


def stress(folder: Path, model: str, kills: int) -> None:
    unbroken, broken, stages = folder / "unbroken", folder / "broken", STAGES[model]
    span = kills * SAVE_STEPS
    max_steps = span + 2 * SAVE_STEPS
    join(launch(unbroken, stages, max_steps)[0], 0)

    moments = sorted(random.sample(range(1, span), kills))
    in_saves = sum(
        kill_once(broken, stages, max_steps, after=step, aim=index % 3 == 0)
        for index, step in enumerate(moments)
    )
    join(launch(broken, stages, max_steps)[0], 0)

    expected, found = final_state(unbroken), final_state(broken)
    if differing := [name for name in expected | found if expected.get(name) != found.get(name)]:
        raise SystemExit(f"{model}: these differ from the unbroken run's: {differing}")
    curve = loss_curve(broken)
    if [step for step, _ in curve] != list(range(0, max_steps, LOOP)):
        raise SystemExit(f"{model}: TensorBoard shows a step twice, or misses one.")
    if curve != loss_curve(unbroken):
        raise SystemExit(f"{model}: the losses differ from the unbroken run's.")
    print(
        f"{model}: {kills} kills in {max_steps} steps, {in_saves} during a save. All {len(found)} "
        f"variables are bit-identical, and TensorBoard shows the same {len(curve)} losses."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50, help="for each model (default: 50)")
    parser.add_argument("--model", choices=STAGES, help="default: both")
    parser.add_argument("--folder", type=Path, help="a new one, in which to keep the runs")
    args = parser.parse_args()
    if args.kills < 1:
        parser.error(f"--kills must be at least 1, got {args.kills}.")
    if args.folder and args.folder.exists():
        parser.error(f"{args.folder} exists, and the runs must start afresh. Name a new folder.")
    with tempfile.TemporaryDirectory() as temporary:
        for model in [args.model] if args.model else STAGES:
            stress(Path(args.folder or temporary, model), model, args.kills)


if __name__ == "__main__":
    main()
