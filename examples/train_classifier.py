"""Trains a small CNN on four replicas, then evaluates it and predicts.

By default it uses the 8x8 handwritten digits that ship with scikit-learn. `--data-dir` reads a set
in MNIST's format, such as Fashion-MNIST.
"""

import argparse
import gzip
import math
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
import optax

import ipu_ops
from ipu_estimator import (
    EstimatorSpec,
    IPUEstimator,
    IPURunConfig,
    ModeKeys,
    RunConfig,
    metrics,
    summary,
)

REPLICAS = 4
BATCH_SIZE = 16  # On each replica.
ACCUMULATION = 2


class Split(NamedTuple):
    images: np.ndarray  # [N, H, W, 1], from 0 to 1.
    labels: np.ndarray


class Classifier(nn.Module):
    classes: int

    @nn.compact
    def __call__(self, x: jax.Array, training: bool) -> jax.Array:
        for channels in (16, 32):
            x = nn.relu(nn.max_pool(nn.Conv(channels, (3, 3))(x), (2, 2), strides=(2, 2)))
        x = nn.relu(nn.Dense(128)(x.reshape(len(x), -1)))
        x = nn.Dropout(0.2, deterministic=not training)(x)
        return nn.Dense(self.classes)(x)


def model_fn(features: jax.Array, labels: jax.Array, mode: str, params: dict[str, Any]) -> Any:
    network = ipu_ops.layers.Flax(Classifier(params["classes"]), name="net")
    logits = network(features, training=mode == ModeKeys.TRAIN)
    classes = logits.argmax(-1)
    if mode == ModeKeys.PREDICT:
        return EstimatorSpec(mode, predictions={"class": classes, "scores": nn.softmax(logits)})

    loss = ipu_ops.losses.sparse_softmax_cross_entropy(labels, logits)
    if mode == ModeKeys.EVAL:
        accuracy = metrics.accuracy(labels, classes)
        return EstimatorSpec(mode, loss=loss, eval_metric_ops={"accuracy": accuracy})

    summary.scalar("batch_accuracy", (classes == labels).mean())
    summary.histogram("logits", logits)
    summary.image("inputs", features)
    rate = optax.cosine_decay_schedule(4e-3, params["steps"] // ACCUMULATION)
    optimizer = ipu_ops.optimizers.CrossReplicaGradientAccumulationOptimizerV2(
        optax.adamw(rate, weight_decay=0.05), ACCUMULATION, reduction_method="mean"
    )
    return EstimatorSpec(mode, loss=loss, train_op=optimizer.minimize(loss))


def load_digits() -> tuple[Split, Split]:
    """Holds out every fifth image."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    images, is_test = digits.images[..., None] / 16, np.arange(len(digits.target)) % 5 == 0
    train, test = (Split(images[rows], digits.target[rows]) for rows in (~is_test, is_test))
    return train, test


def load_idx_split(directory: Path, prefix: str) -> Split:
    images = read_idx(directory, f"{prefix}-images", axes=3)
    labels = read_idx(directory, f"{prefix}-labels", axes=1)
    if len(images) != len(labels) or not len(labels):
        raise ValueError(f"{directory} has {len(images)} {prefix} images but {len(labels)} labels.")
    return Split(images[..., None] / np.float32(255), labels)


def read_idx(directory: Path, stem: str, *, axes: int) -> np.ndarray:
    """Reads an IDX file of bytes: two zeros, a type, a rank, big-endian sizes, and the data."""
    names = [f"{stem}{dash}idx{axes}-ubyte{suffix}" for suffix in ("", ".gz") for dash in "-."]
    path = next((directory / name for name in names if (directory / name).is_file()), None)
    if path is None:
        raise FileNotFoundError(f"{directory} has no {names[0]} or {names[0]}.gz.")
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    header = 4 + 4 * axes
    if len(data) < header or data[:4] != bytes([0, 0, 8, axes]):
        raise ValueError(f"{path} is not an IDX file of bytes with {axes} axes.")
    shape = np.frombuffer(data, ">u4", axes, offset=4).tolist()
    if len(data) - header != math.prod(shape):
        raise ValueError(f"{path} declares shape {shape}, but holds {len(data) - header} values.")
    return np.frombuffer(data, np.uint8, offset=header).reshape(shape)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, help="a folder of IDX files, gzipped or not")
    parser.add_argument("--model-dir", help="for events and checkpoints (default: a new folder)")
    parser.add_argument("--steps", type=int, help="the step to stop at (default: by the data)")
    args = parser.parse_args()
    try:
        if args.data_dir:
            train, test = (load_idx_split(args.data_dir, prefix) for prefix in ("train", "t10k"))
        else:
            train, test = load_digits()
    except (OSError, EOFError, ValueError) as error:
        parser.error(str(error))
    except ModuleNotFoundError:
        parser.error("The digits need `pip install scikit-learn`. Or give --data-dir.")
    steps = args.steps
    if steps is None:  # Six passes over the data, and more if it is small.
        steps = max(2000, round(6 * len(train.labels) / (REPLICAS * BATCH_SIZE), -2))
    if steps < 1 or steps % ACCUMULATION:
        parser.error(f"--steps must be a positive multiple of {ACCUMULATION}, got {steps}.")

    ipus = ipu_ops.IPUConfig()
    ipus.auto_select_ipus = REPLICAS
    config = RunConfig(
        IPURunConfig(iterations_per_loop=100, ipu_options=ipus, num_replicas=REPLICAS),
        model_dir=args.model_dir or tempfile.mkdtemp(prefix="classifier-"),
        tf_random_seed=0,
    )
    params = {"classes": int(train.labels.max()) + 1, "steps": int(steps)}
    estimator = IPUEstimator(model_fn, config=config, params=params)

    def training_data() -> ipu_ops.Dataset:
        examples = ipu_ops.Dataset.from_tensor_slices(tuple(train))
        return examples.shuffle(len(train.labels)).repeat().batch(BATCH_SIZE)

    def test_data() -> ipu_ops.Dataset:
        return ipu_ops.Dataset.from_tensor_slices(tuple(test)).batch(BATCH_SIZE)

    estimator.train(training_data, max_steps=int(steps))
    results = estimator.evaluate(test_data)
    predicted = np.array([item["class"] for item in estimator.predict(test_data)])

    print(f"model directory: {estimator.model_dir} (open it with `tensorboard --logdir`)")
    print(f"first predictions: {predicted[:10]}, labels: {test.labels[:10]}")
    print(f"correct: {(predicted == test.labels).sum()} of {len(predicted)} test images")
    print(f"test loss: {results['loss']:.4f} at step {results['global_step']}")
    print(f"test accuracy: {results['accuracy']:.4f}")


if __name__ == "__main__":
    main()
