"""Trains an NNX model on two replicas from a Grain pipeline, and takes it back as plain NNX.

It needs Grain: `pip install grain`.
"""

import tempfile

import grain
import jax
import numpy as np
import optax
from flax import nnx

import ipu_ops
from ipu_estimator import EstimatorSpec, IPUEstimator, IPURunConfig, ModeKeys, RunConfig, metrics

REPLICAS = 2
BATCH_SIZE = 16  # On each replica.


class Classifier(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.hidden = nnx.Linear(2, 32, rngs=rngs)
        self.norm = nnx.BatchNorm(32, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.head = nnx.Linear(32, 2, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.head(self.dropout(nnx.relu(self.norm(self.hidden(x)))))


network = ipu_ops.layers.Flax(lambda rngs: Classifier(rngs), name="net")


def model_fn(features: jax.Array, labels: jax.Array, mode: str) -> EstimatorSpec:
    logits = network(features, training=mode == ModeKeys.TRAIN)
    loss = ipu_ops.losses.sparse_softmax_cross_entropy(labels, logits)
    train_op = ipu_ops.optimizers.CrossReplicaOptimizer(optax.adam(0.02)).minimize(loss)
    accuracy = metrics.accuracy(labels, logits.argmax(-1))
    return EstimatorSpec(mode, loss=loss, train_op=train_op, eval_metric_ops={"accuracy": accuracy})


def label(point: np.ndarray) -> tuple[np.ndarray, int]:
    """Class 1 is the inside of the unit circle."""
    return point, int(point @ point < 1)


def main() -> None:
    points = np.random.default_rng(0).normal(size=(1001, 2))
    examples = grain.MapDataset.source(points).map(label)
    in_memory = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)  # The infeed reads ahead.
    train = examples[:800].shuffle(seed=0).repeat().batch(BATCH_SIZE).to_iter_dataset(in_memory)
    test = examples[800:].batch(BATCH_SIZE).to_iter_dataset(in_memory)

    ipus = ipu_ops.IPUConfig()
    ipus.auto_select_ipus = REPLICAS
    config = RunConfig(
        IPURunConfig(iterations_per_loop=50, ipu_options=ipus, num_replicas=REPLICAS),
        model_dir=tempfile.mkdtemp(prefix="nnx-"),
        resume_input=True,
    )
    estimator = IPUEstimator(model_fn, config=config)

    # Checkpoints hold the state of Grain's iterator, so each call goes on where the last stopped.
    for _ in range(2):
        estimator.train(lambda: train, steps=100)
        results = estimator.evaluate(lambda: test)
        print(f"step {results['global_step']}: accuracy {results['accuracy']:.4f}")

    model = network.to_flax(source=estimator)
    model.eval()
    print(f"classes of (0, 0) and (2, 2): {model(np.array([[0.0, 0.0], [2.0, 2.0]])).argmax(-1)}")


if __name__ == "__main__":
    main()
