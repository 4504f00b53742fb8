"""The workloads' models in Keras 2 or 3, with Flax's initializers."""

from typing import Any

import keras
from keras import layers

LECUN = {"kernel_initializer": "lecun_normal"}
EMBEDDING = keras.initializers.RandomNormal(stddev=128**-0.5)


def mlp(x: Any) -> Any:
    return layers.Dense(10, **LECUN)(layers.Dense(128, "relu", **LECUN)(layers.Flatten()(x)))


def cnn(x: Any) -> Any:
    for channels in 16, 32:
        x = layers.Conv2D(channels, 3, padding="same", activation="relu", **LECUN)(x)
        x = layers.MaxPooling2D()(x)
    return layers.Dense(10, **LECUN)(layers.Flatten()(x))


def resnet8(x: Any) -> Any:
    def normalized(x: Any, channels: int, size: int, stride: int) -> Any:
        x = layers.Conv2D(channels, size, stride, "same", use_bias=False, **LECUN)(x)
        return layers.BatchNormalization(epsilon=1e-5)(x)

    x = layers.ReLU()(normalized(x, 16, 3, 1))
    for channels, stride in (16, 1), (32, 2), (64, 2):
        y = normalized(layers.ReLU()(normalized(x, channels, 3, stride)), channels, 3, 1)
        x = layers.ReLU()(y + (x if stride == 1 else normalized(x, channels, 1, stride)))
    return layers.Dense(10, **LECUN)(layers.GlobalAveragePooling2D()(x))


class AddPositions(layers.Layer):
    def build(self, shape: Any) -> None:
        self.table = self.add_weight(name="table", shape=shape[1:], initializer=EMBEDDING)

    def call(self, x: Any) -> Any:
        return x + self.table


def transformer(x: Any) -> Any:
    x = AddPositions()(layers.Embedding(95, 128, embeddings_initializer=EMBEDDING)(x))
    for _ in range(2):
        # Keras 2 would take the heads for a convolution's window, and LeCun's scale would be off.
        initializer = keras.initializers.RandomNormal(stddev=128**-0.5)
        attention = layers.MultiHeadAttention(4, 32, kernel_initializer=initializer)
        y = layers.LayerNormalization()(x)
        x += attention(y, y, use_causal_mask=True)
        y = layers.Dense(512, "relu", **LECUN)(layers.LayerNormalization()(x))
        x += layers.Dense(128, **LECUN)(y)
    return layers.Dense(95, **LECUN)(layers.LayerNormalization()(x))


def build(name: str, features: Any) -> keras.Model:
    inputs = keras.Input(features.shape[1:], dtype=features.dtype.name)
    network = {"mlp": mlp, "cnn": cnn, "resnet8": resnet8, "transformer": transformer}[name]
    return keras.Model(inputs, network(inputs))
