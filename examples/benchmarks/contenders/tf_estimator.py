"""TensorFlow 2.15's `tf.estimator`, with no checkpoints, summaries or logging."""

import itertools
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from contenders import keras_models
from worker import Clock, Job

v1 = tf.compat.v1
OPTIMIZERS = {
    "mlp": lambda: v1.train.GradientDescentOptimizer(0.05),
    "cnn": lambda: v1.train.AdamOptimizer(1e-3),
    "resnet8": lambda: v1.train.MomentumOptimizer(0.05, 0.9),
    "transformer": lambda: v1.train.AdamOptimizer(1e-3),
}


class Ticker(tf.estimator.SessionRunHook):
    def __init__(self, clock: Clock, loss: tf.Tensor, loop: int) -> None:
        self.clock, self.fetch = clock, tf.estimator.SessionRunArgs(loss)
        self.is_last = itertools.cycle([False] * (loop - 1) + [True])

    def before_run(self, run_context: Any) -> Any:
        return self.fetch

    def after_run(self, run_context: Any, run_values: Any) -> None:
        if next(self.is_last):
            self.clock.tick(run_values.results)


def batches(arrays: list[np.ndarray], size: int) -> tf.data.Dataset:
    """Shuffles and batches row numbers, and then gathers. The arrays stay out of the graph."""

    def load(_: tf.Tensor) -> Any:
        loaded = tf.numpy_function(lambda: arrays, [], [array.dtype for array in arrays])
        return tuple(map(tf.ensure_shape, loaded, [array.shape for array in arrays]))

    def gather(x: tf.Tensor, y: tf.Tensor) -> tf.data.Dataset:
        rows = tf.data.Dataset.range(len(arrays[0])).shuffle(len(arrays[0])).repeat()
        return rows.batch(size, True).map(lambda i: (tf.gather(x, i), tf.gather(y, i)))

    return tf.data.Dataset.range(1).map(load).flat_map(gather).prefetch(tf.data.AUTOTUNE)


def accumulate(optimizer: Any, loss: tf.Tensor, weights: list[Any], count: int) -> Any:
    """Applies the mean gradient on every `count`-th step."""
    sums = [tf.Variable(tf.zeros(weight.shape), trainable=False) for weight in weights]
    grads = map(tf.convert_to_tensor, tf.gradients(loss / count, weights))

    def update() -> Any:
        pairs = [(total.read_value(), w) for total, w in zip(sums, weights, strict=True)]
        with tf.control_dependencies([optimizer.apply_gradients(pairs)]):
            return tf.group([total.assign(tf.zeros(total.shape)) for total in sums])

    with tf.control_dependencies([s.assign_add(g) for s, g in zip(sums, grads, strict=True)]):
        step = v1.train.get_global_step().assign_add(1)
        return tf.cond(tf.equal(step % count, 0), update, tf.no_op)


def train(job: Job, clock: Clock) -> None:
    arrays = job.arrays()

    def model_fn(features: tf.Tensor, labels: tf.Tensor, mode: str) -> Any:
        model, optimizer = keras_models.build(job.model, arrays[0]), OPTIMIZERS[job.model]()
        logits, weights = model(features, training=True), model.trainable_variables
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
        if job.accumulation > 1:
            update = accumulate(optimizer, loss, weights, job.accumulation)
        else:
            update = optimizer.minimize(loss, v1.train.get_global_step(), weights)
        train_op = tf.group(update, model.get_updates_for(features))
        hooks = [Ticker(clock, loss, job.loop)]
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op, training_hooks=hooks)

    config = tf.estimator.RunConfig(
        tempfile.mkdtemp(dir=Path(job.data).parent),
        tf_random_seed=0,
        save_summary_steps=0,
        save_checkpoints_secs=None,
        log_step_count_steps=None,
    )
    tf.estimator.Estimator(model_fn, config=config).train(lambda: batches(arrays, job.batch_size))
