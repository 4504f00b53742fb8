"""The models and data that every contender trains.

Only the functions that load data import the library, so a hand-written loop does not pay for it.
"""

import dataclasses
import sys
from collections.abc import Callable
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

sys.path.append(str(Path(__file__).parents[1]))

Examples = tuple[np.ndarray, np.ndarray]  # Features and labels.
CHARACTERS, CONTEXT, WIDTH, HEADS = 95, 64, 128, 4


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


class ResNet8(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def normalized(x: jax.Array, channels: int, size: int, stride: int) -> jax.Array:
            x = nn.Conv(channels, (size, size), stride, use_bias=False)(x)
            return nn.BatchNorm(use_running_average=False)(x)

        x = nn.relu(normalized(x, 16, 3, 1))
        for channels, stride in (16, 1), (32, 2), (64, 2):
            y = normalized(nn.relu(normalized(x, channels, 3, stride)), channels, 3, 1)
            x = nn.relu(y + (x if stride == 1 else normalized(x, channels, 1, stride)))
        return nn.Dense(10)(x.mean((1, 2)))


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, characters: jax.Array) -> jax.Array:
        x = nn.Embed(CHARACTERS, WIDTH)(characters) + nn.Embed(CONTEXT, WIDTH)(jnp.arange(CONTEXT))
        mask = np.tri(CONTEXT, dtype=bool)[None, None]
        for _ in range(2):
            x += nn.MultiHeadAttention(HEADS)(nn.LayerNorm()(x), mask=mask)
            x += nn.Dense(WIDTH)(nn.relu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x))))
        return nn.Dense(CHARACTERS)(nn.LayerNorm()(x))


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def load_images(directory: Path | None) -> Examples:
    """Fashion-MNIST, or without a directory scikit-learn's digits, enlarged to 28x28."""
    import train_classifier

    if directory:
        images, labels = train_classifier.load_idx_split(directory, "train")
    else:
        (digits, labels), _ = train_classifier.load_digits()
        pixels = np.arange(28) * 8 // 28
        images, labels = (
            np.tile(digits[:, pixels][:, :, pixels], (16, 1, 1, 1)),
            np.tile(labels, 16),
        )
    return images.astype(np.float32), labels.astype(np.int32)


def load_colour_images(directory: Path | None) -> Examples:
    """The first 16,384 images, padded to 32x32 and repeated to three channels."""
    images, labels = (array[:16_384] for array in load_images(directory))
    return np.pad(images, ((0, 0), (2, 2), (2, 2), (0, 0))).repeat(3, axis=-1), labels


def load_passages(directory: Path | None = None) -> Examples:
    """Passages of Python's docstrings, and the character after each of their characters."""
    import pipelined_transformer

    text, _ = pipelined_transformer.load_text()
    rows = np.lib.stride_tricks.sliding_window_view(text, CONTEXT + 1)[::16]
    return rows[:, :-1].astype(np.int32), rows[:, 1:].astype(np.int32)


@dataclasses.dataclass(frozen=True)
class Workload:
    """A step takes one batch, and `loop` steps make one trip to the device.

    The optimizer gets the mean gradient of every `accumulation` steps.
    """

    model: nn.Module
    optimizer: optax.GradientTransformation
    load: Callable[[Path | None], Examples]
    batch_size: int
    loop: int
    accumulation: int = 1


WORKLOADS = {
    "mlp": Workload(MLP(), optax.sgd(0.05), load_images, batch_size=32, loop=100),
    "cnn": Workload(CNN(), optax.adam(1e-3), load_images, batch_size=64, loop=25),
    "resnet8": Workload(ResNet8(), optax.sgd(0.05, 0.9), load_colour_images, batch_size=64, loop=4),
    "transformer": Workload(
        Transformer(), optax.adam(1e-3), load_passages, batch_size=16, loop=8, accumulation=4
    ),
}
