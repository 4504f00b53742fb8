"""The models and data that every contender trains."""

import dataclasses
import sys
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax

sys.path.append(str(Path(__file__).parents[1]))

from train_classifier import Split, load_idx_split


class MLP(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return nn.Dense(10)(nn.relu(nn.Dense(128)(x.reshape(len(x), -1))))


class CNN(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for channels in (16, 32):
            x = nn.max_pool(nn.relu(nn.Conv(channels, (3, 3))(x)), (2, 2), strides=(2, 2))
        return nn.Dense(10)(x.reshape(len(x), -1))


@dataclasses.dataclass(frozen=True)
class Workload:
    """`loop` steps make one trip to the device, and a measurement covers `loops` of them.

    Quick workloads get more `rounds` of measurement, since noise moves them more.
    """

    model: nn.Module
    optimizer: Any
    batch_size: int
    loop: int
    loops: int
    rounds: int


WORKLOADS = {
    "mlp": Workload(MLP(), optax.sgd(0.05), batch_size=32, loop=100, loops=25, rounds=21),
    "cnn": Workload(CNN(), optax.adam(1e-3), batch_size=64, loop=25, loops=3, rounds=5),
}


def load_images(directory: Path) -> Split:
    images, labels = load_idx_split(directory, "train")
    return Split(images, labels.astype(np.int32))


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
