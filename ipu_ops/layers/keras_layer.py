"""The base class of the layers that take Keras' arguments."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, TypedDict

import flax.linen as nn
import jax
import jax.numpy as jnp

from ipu_ops.arrays import as_array, as_dtype, as_float
from ipu_ops.layers import options as parse
from ipu_ops.layers.base import Trainable
from ipu_ops.layers.constraints import Constraint
from ipu_ops.layers.flat_modules import Applied, Structure
from ipu_ops.layers.flax_layer import Flax
from ipu_ops.program.settings import FixedSettings
from ipu_ops.state.extra_losses import ExtraLoss, Regularizer, summed
from ipu_ops.state.variables import Variable

_HALF_TYPES = (jnp.float16, jnp.bfloat16)


class LayerOptions(TypedDict, total=False):
    """The keywords that every `KerasLayer` takes."""

    name: str | None
    dtype: Any
    trainable: Trainable
    variables: Mapping[Any, Any] | None
    activity_regularizer: str | Regularizer | None


class _WeightRules(NamedTuple):
    path: str
    regularizer: Regularizer | None
    constraint: Constraint | None


class LayerScope(nn.Module):
    """A Linen module whose body is a function, which gets the module as its first argument."""

    forward: Callable[..., Any]

    @nn.compact
    def __call__(self, inputs: jax.Array, **options: Any) -> Any:
        return self.forward(self, inputs, **options)

    @nn.nowrap
    def inline(self, module: nn.Module) -> nn.Module:
        """Returns `module`, set to create its variables directly under the layer's name."""
        nn.share_scope(self, module)
        return module


class KerasLayer(FixedSettings, Flax):
    """The base class of Keras-style layers. A subclass implements `_forward` with Linen.

    Args:
        name: The prefix of its variables. The default is Keras', such as `dense` or `dense_1`.
        dtype: The type of its weights and computation. By default the weights are float32, and so
            is the computation unless the input is float16 or bfloat16.
        trainable: Whether optimizers update its weights by default, or a function of a weight's
            name, such as `kernel`, that says so.
        variables: Initial values by name, as in `{"kernel": kernel, "bias": bias}`.
        activity_regularizer: A penalty on each output, which is divided by the batch size.
    """

    _keras_names: ClassVar[dict[str, str]] = {}
    """Maps Flax's variable names to Keras' names, where they differ."""

    def __init__(
        self,
        *,
        name: str | None = None,
        dtype: Any = None,
        trainable: Trainable = True,
        variables: Mapping[Any, Any] | None = None,
        activity_regularizer: str | Regularizer | None = None,
    ) -> None:
        if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
            raise TypeError(f"A layer's `dtype` must be a floating-point type, got {dtype!r}.")
        super().__init__(
            LayerScope(self._forward, parent=None), name, variables=variables, trainable=trainable
        )
        self._dtype = None if dtype is None else as_dtype(dtype)
        self._weight_dtype: Any = jnp.float32 if dtype is None else self._dtype
        self._activity = parse.regularizer("activity_regularizer", activity_regularizer)
        self._rules: tuple[_WeightRules, ...] = ()

    def __call__(self, inputs: Any, training: bool | None = None) -> Any:
        """Applies the layer. Only dropout and batch normalization look at `training`."""
        return self._run(inputs)

    def _forward(self, scope: LayerScope, x: jax.Array) -> Any:
        raise NotImplementedError

    def _run(self, inputs: Any, **options: Any) -> Any:
        return super().__call__(as_array(inputs), **options)

    def _restrict(self, weight: str, regularizer: Any, constraint: Any) -> None:
        """Gives the weight with this name a regularizer and a constraint. Either may be `None`."""
        prefix = weight.partition("_")[0]  # As in `recurrent_regularizer`.
        regularizer = parse.regularizer(f"{prefix}_regularizer", regularizer)
        constraint = parse.constraint(f"{prefix}_constraint", constraint)
        self._rules += (_WeightRules(weight, regularizer, constraint),)

    def _keep_outputs(self, applied: Applied, variables: dict[str, Variable]) -> None:
        losses = self._activity_losses(applied.result)
        for path, regularizer, constraint in self._rules:
            if (weight := variables.get(path)) is None:
                continue
            weight.constraint = constraint or weight.constraint
            if regularizer and weight.trainable:
                losses.append(ExtraLoss.of_weight(weight, regularizer))
        self._keep_losses(losses)

    def _activity_losses(self, result: Any) -> list[ExtraLoss]:
        if (regularizer := self._activity) is None:
            return []
        label = f"the activity regularizer of the layer {self.name!r}"
        return [
            ExtraLoss(self.name, label, summed(regularizer(y)) / jnp.maximum((*y.shape, 1)[0], 1))
            for y in map(as_float, jax.tree.leaves(result))
        ]

    def _cast(self, x: jax.Array) -> jax.Array:
        if jnp.iscomplexobj(x):
            raise TypeError(
                f"Layer {self.name!r} takes real numbers, got {x.dtype}. Pass the real and the "
                "imaginary parts as features, or give a Flax module to `layers.Flax`."
            )
        if self._dtype is not None:
            return x.astype(self._dtype)
        return x if x.dtype in _HALF_TYPES else x.astype(jnp.float32)

    def _check_input(self, x: jax.Array, fits: bool, expected: str) -> None:
        if not fits:
            raise ValueError(
                f"Layer {self.name!r} expects an input {expected}, got shape {x.shape}."
            )

    def _draw_key(self) -> jax.Array:
        # Never used: a layer that drops values passes `_forward` a key, and only when training.
        return jax.random.key(0)

    def _paths(self, structure: Structure) -> list[str]:
        return [self._keras_names.get(path, path) for path in structure.paths]
