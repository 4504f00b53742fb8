"""The network, optimizer and loss of each model that the JAX contenders train."""

import dataclasses
from collections.abc import Callable

import flax.linen as nn
import jax
import networks
import optax


@dataclasses.dataclass(frozen=True)
class Workload:
    """`network` takes a job's sizes."""

    network: Callable[..., nn.Module]
    optimizer: optax.GradientTransformation
    loss: Callable[[jax.Array, jax.Array], jax.Array] = networks.cross_entropy

    @property
    def model(self) -> nn.Module:
        """The network, if its sizes are fixed."""
        return self.network()


WORKLOADS = {
    "mlp": Workload(networks.MLP, optax.sgd(0.05)),
    "cnn": Workload(networks.CNN, optax.adam(1e-3)),
    "resnet8": Workload(networks.Residual, optax.sgd(0.05, 0.9)),
    "transformer": Workload(networks.Transformer, optax.adam(1e-3)),
    "residual": Workload(networks.Residual, optax.sgd(0.05, 0.9)),
    "separable": Workload(networks.Separable, optax.sgd(0.05, 0.9)),
    "conv1d": Workload(networks.Conv1D, optax.adam(1e-3)),
    "lstm": Workload(networks.LSTM, optax.adam(2e-3)),
    "decoder": Workload(networks.Decoder, optax.adamw(1e-3, weight_decay=0.01)),
    "click": Workload(networks.Click, optax.adagrad(0.05), networks.binary_cross_entropy),
}
