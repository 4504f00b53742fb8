"""The programs of `examples/tensorflow`, with their default sizes, rewritten for `IPUEstimator`."""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from contenders.ours import Ticker
from contenders.programs import FOLDER
from networks import MLP, cross_entropy
from worker import Clock, Job

import ipu_ops
from ipu_estimator import EstimatorSpec, IPUEstimator, IPURunConfig, RunConfig

ROWS, LENGTH, VOCABULARY, WIDTH, HEADS = 20_000, 32, 32, 64, 4


class CNN(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for channels in (16, 32):
            x = nn.max_pool(nn.relu(nn.Conv(channels, (3, 3))(x)), (2, 2), strides=(2, 2))
        x = nn.relu(nn.Dense(128)(x.reshape(len(x), -1)))
        return nn.Dense(10)(nn.Dropout(0.25, deterministic=False)(x))


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        def embed(ids: jax.Array, count: int) -> jax.Array:
            return nn.Embed(count, WIDTH, embedding_init=nn.initializers.normal(0.5))(ids)

        dropout = nn.Dropout(0.1, deterministic=False)
        x = embed(tokens, VOCABULARY) + embed(jnp.arange(LENGTH), LENGTH)
        for _ in range(2):
            y = nn.LayerNorm(1e-3)(x)
            projections = [nn.DenseGeneral((HEADS, WIDTH // HEADS), use_bias=False) for _ in "qkv"]
            y = nn.dot_product_attention(*(project(y) for project in projections))
            x += dropout(nn.Dense(WIDTH)(y.reshape(x.shape)))
            y = nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm(1e-3)(x)), approximate=False)
            x += dropout(nn.Dense(WIDTH)(y))
        return nn.Dense(VOCABULARY)(nn.LayerNorm(1e-3)(x))


def warm_up_then_decay(step: jax.Array) -> jax.Array:
    progress = (step + 1) / 200
    return 3e-3 * jnp.minimum(progress, progress**-0.5)


MODELS = {
    "mlp": (MLP(), optax.sgd(0.05)),
    "cnn": (CNN(), optax.adam(optax.cosine_decay_schedule(2e-3, 10**9))),
    "transformer": (
        Transformer(),
        optax.chain(optax.clip_by_global_norm(1.0), optax.adam(warm_up_then_decay, b2=0.98)),
    ),
}


def train(job: Job, clock: Clock, input_fn: Callable[[], Any]) -> None:
    model, optimizer = MODELS[job.model]

    def model_fn(features: jax.Array, labels: jax.Array, mode: str) -> EstimatorSpec:
        loss = cross_entropy(ipu_ops.layers.Flax(model)(features), labels)
        train_op = ipu_ops.optimizers.OptaxOptimizer(optimizer).minimize(loss)
        hooks = [Ticker(clock, loss)]
        return EstimatorSpec(mode, loss=loss, train_op=train_op, training_hooks=hooks)

    config = RunConfig(IPURunConfig(job.loop), model_dir=tempfile.mkdtemp(), progress_bar=False)
    IPUEstimator(model_fn, config=config).train(input_fn)


def with_tf_data(job: Job, clock: Clock) -> None:
    """Reads the data through the TensorFlow program's own pipeline."""
    sys.path.insert(0, str(FOLDER))
    if job.model == "transformer":
        import transformer

        path = Path(tempfile.mkdtemp(), "train.tfrecord")
        transformer.write_records(path, ROWS, LENGTH, seed=0)
        train(job, clock, lambda: transformer.read_batches(path, LENGTH, job.batch_size, 10_000))
    else:
        import fashion_data

        split, _ = fashion_data.load(Path(job.data))
        train(job, clock, lambda: fashion_data.training_batches(split, job.batch_size, 60_000))


def with_our_dataset(job: Job, clock: Clock) -> None:
    """Reads the same examples from arrays, and does not import TensorFlow."""
    if job.model == "transformer":
        features = np.random.RandomState(0).randint(VOCABULARY, size=(ROWS, LENGTH))
        arrays = features.astype(np.int32), np.sort(features).astype(np.int32)
    else:
        sys.path.append(str(FOLDER.parent))
        import train_classifier

        images, labels = train_classifier.load_idx_split(Path(job.data), "train")
        arrays = images, labels.astype(np.int32)
    examples = ipu_ops.Dataset.from_tensor_slices(arrays)
    train(job, clock, lambda: examples.shuffle(len(arrays[0])).repeat().batch(job.batch_size))
