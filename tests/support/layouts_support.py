"""One model in every layout of replicas, accumulation and pipelining, and in a plain loop."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from support import ipu_options

import ipu_ops
from ipu_estimator import (
    EstimatorSpec,
    IPUEstimator,
    IPUPipelineEstimatorSpec,
    IPURunConfig,
    RunConfig,
)
from ipu_ops import optimizers

START = {"a": np.float32([0.5, -0.3]), "b": np.float32([0.2, 0.7])}


def rule():
    """Its momentum would show an update too many, and its clipping a gradient that is split."""
    return optax.chain(optax.clip_by_global_norm(2.0), optax.sgd(0.1, momentum=0.5))


def weight(name):
    return ipu_ops.get_variable(name, initializer=START[name])


def hidden(a, x):
    return jnp.tanh(x[..., None] * a)


@dataclasses.dataclass(frozen=True)
class Layout:
    replicas: int = 1
    window: int = 1
    kind: str = "accumulate, then average"
    devices: int = 1
    windows_per_loop: int = 2

    @property
    def group(self):
        return self.replicas * self.window

    def estimator(self, directory, loss_fn, **settings):
        """`loss_fn(predictions, labels, b)` gives the loss."""
        shards = 2 if self.kind == "pipeline" else 1
        options = ipu_options(self.replicas * shards, self.devices)
        loop = self.window * self.windows_per_loop
        run_config = IPURunConfig(loop, options, num_replicas=self.replicas, num_shards=shards)

        def first(x, labels):
            return hidden(weight("a"), x), labels

        def second(values, labels):
            b = weight("b")
            return loss_fn(values @ b, labels, b)

        def model_fn(features, labels, mode):
            if self.kind == "pipeline":
                return IPUPipelineEstimatorSpec(
                    mode,
                    [first, second],
                    self.window,
                    lambda loss: {"loss": loss},
                    lambda loss: ipu_ops.OptimizerFunctionOutput(self.optimizer(), loss),
                    reduction_method="mean",
                )
            loss = second(*first(features, labels))
            return EstimatorSpec(mode, loss=loss, train_op=self.optimizer().minimize(loss))

        return IPUEstimator(model_fn, directory, RunConfig(run_config, **settings))

    def optimizer(self):
        def accumulating(inner, method):
            kind = optimizers.GradientAccumulationOptimizerV2
            return kind(inner, self.window, reduction_method=method)

        if self.kind == "pipeline" or self.window == 1:
            return optimizers.CrossReplicaOptimizer(rule())
        if self.kind == "average, then accumulate":
            return optimizers.CrossReplicaOptimizer(accumulating(rule(), "running_mean"))
        return accumulating(optimizers.CrossReplicaOptimizer(rule()), "mean")


LAYOUTS = [
    Layout(replicas=3),
    Layout(replicas=4, devices=4),
    Layout(window=3),
    Layout(replicas=2, window=2, devices=2),
    Layout(replicas=2, window=3, kind="average, then accumulate", windows_per_loop=1),
    Layout(window=3, kind="pipeline"),
    Layout(replicas=2, window=2, kind="pipeline", devices=4),
]


def in_groups(items, size):
    items = iter(items)
    return list(iter(lambda: list(itertools.islice(items, size)), []))


def joined(batches):
    return jax.tree.map(lambda *parts: np.concatenate(parts), *batches)


def predict(params, x):
    return hidden(params["a"], x) @ params["b"]


def train_plainly(loss_of_update, updates):
    """`loss_of_update(params, update)` is the loss of all the batches of one update."""
    params, transformation = START, rule()
    state = transformation.init(params)
    for update in updates:
        changes, state = transformation.update(jax.grad(loss_of_update)(params, update), state)
        params = optax.apply_updates(params, changes)
    return params


def assert_weights(estimator, expected):
    for name, value in expected.items():
        np.testing.assert_allclose(estimator.get_variable_value(name), value, atol=2e-6)
