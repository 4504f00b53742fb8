"""Models, data and probes that the tests of the estimator, its hooks and its summaries share."""

import threading

import jax.numpy as jnp
import numpy as np
from support import ipu_options
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ipu_ops
from ipu_estimator import (
    EstimatorSpec,
    IPUEstimator,
    IPURunConfig,
    RunConfig,
    get_global_step,
    hooks,
    metrics,
)


def estimator(model_fn, directory, loop=1, replicas=1, devices=1, params=None, **settings):
    run_config = IPURunConfig(loop, ipu_options(replicas, devices), num_replicas=replicas)
    return IPUEstimator(model_fn, directory, RunConfig(run_config, **settings), params)


def unsaved(model_fn, directory, *args, **settings):
    """An estimator that spends no time on checkpoints."""
    return estimator(model_fn, directory, *args, save_checkpoints_secs=None, **settings)


def numbers(count, batch=1):
    """An `input_fn` for 0, 1, 2 and so on."""
    return lambda: ipu_ops.Dataset.from_tensor_slices(np.arange(count, dtype="f4")).batch(batch)


def summing(features, mode):
    """Adds all that it trains on to `total`. It predicts its input plus `total`."""
    total = ipu_ops.get_variable("total", initializer=0.0, trainable=False)
    predictions = features + total
    return EstimatorSpec(
        mode,
        predictions=predictions,
        loss=jnp.mean(features),
        train_op=total.assign_add(ipu_ops.cross_replica_sum(jnp.sum(features))),
        eval_metric_ops={"mean": metrics.mean(predictions)},
    )


def variables(model):
    return {name: model.get_variable_value(name) for name in model.get_variable_names()}


def events(directory):
    accumulator = EventAccumulator(str(directory), {"histograms": 0, "images": 0, "scalars": 0})
    return accumulator.Reload()


def scalars(directory, tag):
    return [(event.step, event.value) for event in events(directory).Scalars(tag)]


def reader_threads():
    return {thread for thread in threading.enumerate() if thread.name == "ipu-prefetch"}


class Fetch(hooks.SessionRunHook):
    """Keeps the value of `fetches` after each loop."""

    def __init__(self, fetches=None):
        self.fetches, self.results = fetches, []

    def before_run(self, run_context):
        return hooks.SessionRunArgs(self.fetches)

    def after_run(self, run_context, run_values):
        self.results.append(run_values.results)


class Crash(Exception):
    pass


class CrashAt(hooks.SessionRunHook):
    """Raises in place of the loop that would start at `step`."""

    def __init__(self, step):
        self.step = step

    def before_run(self, run_context):
        if run_context.session.run(get_global_step()) >= self.step:
            raise Crash
