"""The click model in `IPUEstimator.train`. `Job.size` is the number of rows."""

import jax
import jax.numpy as jnp
import optax
from clicks import HIDDEN, RATE, WIDTH
from contenders.ours import Ticker, estimator_for
from worker import Clock, Job

import ipu_ops
from ipu_estimator import EstimatorSpec
from ipu_ops import layers, optimizers


def train(job: Job, clock: Clock) -> None:
    def model_fn(features: tuple[jax.Array, ...], labels: jax.Array, mode: str) -> EstimatorSpec:
        ids, numbers = features
        x = jnp.hstack([layers.Embedding(job.size, WIDTH)(ids).reshape(len(ids), -1), numbers])
        for width in HIDDEN:
            x = layers.Dense(width, "relu")(x)
        loss = optax.sigmoid_binary_cross_entropy(layers.Dense(1)(x)[:, 0], labels).mean()
        train_op = optimizers.CrossReplicaOptimizer(optimizers.AdagradOptimizer(RATE)).minimize(
            loss
        )
        return EstimatorSpec(
            mode, loss=loss, train_op=train_op, training_hooks=[Ticker(clock, loss)]
        )

    *features, labels = job.arrays()
    examples = ipu_ops.Dataset.from_tensor_slices((tuple(features), labels))
    batches = examples.shuffle(len(labels)).repeat().batch(job.batch_size)
    never = {"save_checkpoints_steps": None, "save_checkpoints_secs": None}
    estimator_for(model_fn, job, **never).train(lambda: batches)
