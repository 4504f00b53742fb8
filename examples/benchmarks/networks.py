"""The networks and losses, in Flax. `contenders/pytorch_networks.py` has the same in PyTorch."""

from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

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


def normalized(x: jax.Array, width: int, size: int, stride: int = 1, groups: int = 1) -> jax.Array:
    x = nn.Conv(width, (size, size), stride, feature_group_count=groups, use_bias=False)(x)
    return nn.BatchNorm(use_running_average=False)(x)


class Residual(nn.Module):
    """A block for each width, and all but the first halve the image. The default is ResNet-8."""

    stem: int = 3
    widths: Sequence[int] = (16, 32, 64)
    kernels: Sequence[int] = (3, 3, 3)

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.relu(normalized(x, self.widths[0], self.stem))
        for width, size, stride in zip(self.widths, self.kernels, (1, 2, 2), strict=True):
            y = normalized(nn.relu(normalized(x, width, size, stride)), width, 3)
            x = nn.relu(y + (x if stride == 1 else normalized(x, width, 1, stride)))
        return nn.Dense(10)(x.mean((1, 2)))


class Separable(nn.Module):
    """A short MobileNet: a stem, then pairs of a depthwise and a pointwise convolution."""

    widths: Sequence[int]
    kernels: Sequence[int]

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.relu(normalized(x, self.widths[0], 3))
        for width, size, stride in zip(self.widths[1:], self.kernels, (1, 2, 1, 2, 1), strict=True):
            x = nn.relu(normalized(x, x.shape[-1], size, stride, groups=x.shape[-1]))
            x = nn.relu(normalized(x, width, 1))
        return nn.Dense(10)(x.mean((1, 2)))


class Conv1D(nn.Module):
    """Classifies signals of `channels` sensors."""

    channels: int
    widths: Sequence[int]
    kernels: Sequence[int]

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for depth, (width, size) in enumerate(zip(self.widths, self.kernels, strict=True)):
            x = nn.relu(nn.Conv(width, (size,))(nn.max_pool(x, (2,), (2,)) if depth else x))
        return nn.Dense(10)(x.mean(1))


class LSTM(nn.Module):
    """Predicts the token after each token."""

    vocabulary: int
    embedding: int
    width: int
    layers: int

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(self.vocabulary, self.embedding)(tokens)
        for _ in range(self.layers):
            x = nn.RNN(nn.OptimizedLSTMCell(self.width))(x)
        return nn.Dense(self.vocabulary)(x)


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, characters: jax.Array) -> jax.Array:
        x = nn.Embed(CHARACTERS, WIDTH)(characters) + nn.Embed(CONTEXT, WIDTH)(jnp.arange(CONTEXT))
        mask = np.tri(CONTEXT, dtype=bool)[None, None]
        for _ in range(2):
            x += nn.MultiHeadAttention(HEADS)(nn.LayerNorm()(x), mask=mask)
            x += nn.Dense(WIDTH)(nn.relu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x))))
        return nn.Dense(CHARACTERS)(nn.LayerNorm()(x))


class Decoder(nn.Module):
    """A small GPT."""

    vocabulary: int
    width: int
    heads: int
    layers: int
    length: int

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(self.vocabulary, self.width)(tokens)
        x += nn.Embed(self.length, self.width)(jnp.arange(self.length))
        mask = nn.make_causal_mask(tokens)
        for _ in range(self.layers):
            x += nn.MultiHeadAttention(self.heads)(nn.LayerNorm()(x), mask=mask)
            x += nn.Dense(self.width)(nn.gelu(nn.Dense(4 * self.width)(nn.LayerNorm()(x))))
        return nn.Dense(self.vocabulary)(nn.LayerNorm()(x))


class Click(nn.Module):
    """All fields share one table. Their rows and the example's numbers go through a perceptron."""

    rows: int
    fields: int
    width: int
    hidden: Sequence[int]

    @nn.compact
    def __call__(self, features: tuple[jax.Array, jax.Array]) -> jax.Array:
        ids, numbers = features
        table = nn.Embed(self.rows, self.width, embedding_init=nn.initializers.uniform(0.05))
        x = jnp.hstack([table(ids).reshape(-1, self.fields * self.width), numbers])
        for width in self.hidden:
            x = nn.relu(nn.Dense(width)(x))
        return nn.Dense(1)(x)[:, 0]


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def binary_cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.sigmoid_binary_cross_entropy(logits, labels).mean()
