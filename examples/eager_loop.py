"""Trains a classifier on scikit-learn's digits, with a loop of your own under `IPUStrategy`."""

import argparse

import jax
import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import ipu_ops
from ipu_estimator import IPUStrategy, ReduceOp, get_replica_context
from ipu_ops import layers

REPLICAS = 2
BATCH_SIZE = 16


class Classifier:
    def __init__(self) -> None:
        self.hidden, self.output = layers.Dense(64, activation="relu"), layers.Dense(10)
        self.optimizer = ipu_ops.optimizers.AdamOptimizer(0.01)

    def logits(self, images: jax.Array) -> jax.Array:
        return self.output(self.hidden(images))

    def train_step(self, batches: ipu_ops.IPUInfeedQueue) -> jax.Array:
        images, labels = next(batches)  # Each replica gets a batch of its own.
        loss = ipu_ops.losses.sparse_softmax_cross_entropy(labels, self.logits(images))
        self.optimizer.minimize(loss / REPLICAS)  # The strategy sums the replicas' gradients.
        return get_replica_context().all_reduce(ReduceOp.MEAN, loss)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    epochs = parser.parse_args().epochs

    images, labels = load_digits(return_X_y=True)
    train_images, test_images, train_labels, test_labels = train_test_split(
        images.astype(np.float32) / 16, labels, test_size=0.2, random_state=0
    )
    dataset = ipu_ops.Dataset.from_tensor_slices((train_images, train_labels))
    dataset = dataset.shuffle(len(train_labels), seed=0).repeat().batch(BATCH_SIZE)
    steps = len(train_labels) // (BATCH_SIZE * REPLICAS)

    config = ipu_ops.IPUConfig()
    config.auto_select_ipus = REPLICAS
    config.configure_ipu_system()

    strategy = IPUStrategy()
    with strategy.scope():
        model, batches = Classifier(), iter(dataset)
        for epoch in range(1, epochs + 1):
            losses = [strategy.run(model.train_step, args=[batches]) for _ in range(steps)]
            print(f"epoch {epoch}: loss {np.mean(losses):.4f}")
        predictions = strategy.run(model.logits, args=[test_images]).argmax(-1)
    print(f"test accuracy: {np.mean(predictions == test_labels):.4f}")


if __name__ == "__main__":
    main()
