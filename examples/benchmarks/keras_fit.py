"""Times Keras 3's `fit` in an `IPUStrategy` scope against the same code outside one.

Both use Keras' JAX back end and default arguments. They take turns to train for an epoch on made-up
examples, in one process. The first epoch compiles, and is reported by itself.
"""

import argparse
import contextlib
import io
import os
import time

os.environ["KERAS_BACKEND"] = "jax"

import keras
import numpy as np
import synthetic
from contenders import keras_models
from keras import layers

import ipu_ops
from ipu_estimator import IPUStrategy


def wide_cnn(x):
    """A second convolutional network, with other kernels, widths and layers."""
    for channels, size in (24, 5), (40, 3), (56, 3):
        x = layers.MaxPooling2D()(layers.Conv2D(channels, size, activation="relu")(x))
    x = layers.Dropout(0.25)(layers.Dense(96, "relu")(layers.Flatten()(x)))
    return layers.Dense(10)(x)


MODELS = {  # The network, an image's side and channels, the batch size, and the steps in an epoch.
    "cnn": (keras_models.cnn, 28, 1, 64, 100),
    "wide_cnn": (wide_cnn, 36, 3, 48, 40),
    "resnet8": (keras_models.resnet8, 32, 3, 64, 10),
    "mlp": (keras_models.mlp, 28, 1, 32, 1000),
}


def compiled(network, shape):
    keras.utils.set_random_seed(0)
    inputs = keras.Input(shape)
    model = keras.Model(inputs, network(inputs))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("adam", loss, metrics=["accuracy"])
    return model


def timed_epoch(model, scope, data, batch_size):
    """Returns the elapsed seconds, the processor's seconds and the loss."""
    start, processor = time.perf_counter(), time.process_time()
    with scope(), contextlib.redirect_stdout(io.StringIO()):  # Both draw their progress bars.
        (loss,) = model.fit(*data, batch_size).history["loss"]
    return time.perf_counter() - start, time.process_time() - processor, loss


def race(name, rounds):
    network, side, channels, batch_size, steps = MODELS[name]
    data = synthetic.images(batch_size * steps, side, channels)
    scopes = {"IPUStrategy": IPUStrategy().scope, "plain": contextlib.nullcontext}
    models = {label: compiled(network, data[0].shape[1:]) for label in scopes}
    epochs = {label: [] for label in scopes}
    for _ in range(1 + rounds):
        for label, scope in scopes.items():
            epochs[label].append(timed_epoch(models[label], scope, data, batch_size))

    print(f"{name}: {steps} batches of {batch_size}")
    for label, (first, *later) in epochs.items():
        elapsed, processor, _ = 1e3 * np.median(later, axis=0) / steps
        print(
            f"  {label:12} first epoch {first[0]:5.2f} s with loss {first[2]:.5f}, "
            f"then {elapsed:6.2f} ms a step ({processor:.2f} of processor time)"
        )
    ratios = np.divide(epochs["plain"], epochs["IPUStrategy"])[1:, :2]
    for clock, column in zip(("elapsed", "processor"), ratios.T, strict=True):
        low, median, high = np.percentile(column, [25, 50, 75])
        print(f"  speed over plain, by {clock} time: {median:.2f} ({low:.2f} to {high:.2f})")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["cnn"])
    parser.add_argument("--rounds", type=int, default=5, help="epochs to time, after the first")
    parser.add_argument("--replicas", type=int, default=1)
    args = parser.parse_args()
    config = ipu_ops.IPUConfig()
    config.auto_select_ipus = args.replicas
    config.configure_ipu_system()
    for name in args.models:
        race(name, args.rounds)


if __name__ == "__main__":
    main()
