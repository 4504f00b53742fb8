"""Training through `IPUEstimator.train`."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from worker import Clock, Job
from workloads import WORKLOADS

import ipu_ops
from ipu_estimator import EstimatorSpec, IPUEstimator, IPURunConfig, RunConfig, hooks
from ipu_ops import optimizers


class Ticker(hooks.SessionRunHook):
    def __init__(self, clock: Clock, loss: jax.Array) -> None:
        self.clock, self.loss = clock, loss

    def before_run(self, run_context: Any) -> hooks.SessionRunArgs:
        return hooks.SessionRunArgs(self.loss)

    def after_run(self, run_context: Any, run_values: hooks.SessionRunValues) -> None:
        self.clock.tick(run_values.results)


def make_estimator(job: Job, clock: Clock | None) -> IPUEstimator:
    work = WORKLOADS[job.model]

    def model_fn(features: jax.Array, labels: jax.Array, mode: str) -> EstimatorSpec:
        logits = ipu_ops.layers.Flax(work.network(**job.sizes))(features)
        if labels is None:
            return EstimatorSpec(mode, predictions=logits)
        loss, optimizer = work.loss(logits, labels), optimizers.OptaxOptimizer(work.optimizer)
        if job.replicas > 1:
            optimizer = optimizers.CrossReplicaOptimizer(optimizer)
        if job.accumulation > 1:
            optimizer = optimizers.GradientAccumulationOptimizerV2(
                optimizer, job.accumulation, reduction_method="mean"
            )
        ticker = [Ticker(clock, loss)] if clock else []
        train_op = optimizer.minimize(loss)
        return EstimatorSpec(mode, loss=loss, train_op=train_op, training_hooks=ticker)

    # A table takes seconds to save, and no peer saves anything.
    never = {"save_checkpoints_steps": None, "save_checkpoints_secs": None}
    return estimator_for(model_fn, job, **never if job.model == "click" else {})


def estimator_for(
    model_fn: Callable[..., EstimatorSpec], job: Job, **settings: Any
) -> IPUEstimator:
    options = ipu_ops.IPUConfig()
    options.auto_select_ipus, options.jax_devices = job.replicas, 1
    layout = IPURunConfig(job.loop, ipu_options=options, num_replicas=job.replicas)
    directory = tempfile.mkdtemp(dir=Path(job.data).parent)  # The parent removes it.
    config = RunConfig(layout, model_dir=directory, progress_bar=False, **settings)
    return IPUEstimator(model_fn, config=config)


def train(job: Job, clock: Clock) -> None:
    features, labels = job.examples()
    examples = ipu_ops.Dataset.from_tensor_slices((features, labels))
    batches = examples.shuffle(len(labels)).repeat().batch(job.batch_size)
    make_estimator(job, clock).train(lambda: batches)
