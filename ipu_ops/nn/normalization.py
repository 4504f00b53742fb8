"""Group, layer and instance normalisation, as functions that make their own variables."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from ipu_ops import arguments
from ipu_ops.arrays import as_array, as_float
from ipu_ops.state.initializers import constant_initializer
from ipu_ops.state.names import Scope, automatic_name, variable_scope
from ipu_ops.state.variables import get_variable

_EPSILON = 1.53e-5
_INITIAL_VALUES = {"beta": 0, "gamma": 1}


def group_norm(
    inputs: Any,
    groups: int = 2,
    channels_axis: int = -1,
    center: bool = True,
    scale: bool = True,
    epsilon: float = _EPSILON,
    param_initializers: Mapping[str, Any] | None = None,
    reuse: bool | str | None = None,
    variables_collections: Any = None,
    training: bool = True,
    trainable: bool = True,
    scope: str | Scope | None = None,
    strided_channel_grouping: bool = True,
) -> jax.Array:
    """Normalizes each group of channels in each example to a mean of 0 and a variance of 1.

    The result is then multiplied by the variable `gamma` and shifted by `beta`, which have one
    number per channel. Statistics are taken in float32 or wider.

    >>> from ipu_ops import VariableStore
    >>> with VariableStore() as store:
    ...     print(group_norm([[0.0, 50.0, 2.0, 30.0]]).round(), list(store.variables))
    [[-1.  1.  1. -1.]] ['GroupNorm/beta', 'GroupNorm/gamma']

    Args:
        inputs: An array with the batch on axis 0. Statistics span all the other axes.
        groups: Must divide the number of channels.
        center: Whether to add `beta`.
        scale: Whether to multiply by `gamma`.
        epsilon: Added to the variance.
        param_initializers: A dict of initializers for `"beta"` and `"gamma"`, by default 0 and 1.
        reuse: As for `variable_scope`. `True` needs a `scope`.
        variables_collections: Has no effect.
        training: Has no effect.
        scope: The variable scope. By default each call in a program gets its own (`GroupNorm`,
            `GroupNorm_1` and so on), which stays the same when the program is traced again.
        strided_channel_grouping: Channel c is in group `c % groups`. With `False` a group has
            consecutive channels, as in Flax and PyTorch.
    """
    x = _checked(inputs, channels_axis)
    channels = x.shape[channels_axis]
    if channels % arguments.count("groups", groups):
        raise ValueError(
            f"The {channels} channels on axis {channels_axis} of shape {x.shape} do not divide "
            f"into {groups} groups. Choose a `groups` that divides {channels}."
        )
    if not epsilon >= 0:
        raise ValueError(f"`epsilon` must not be negative, got {epsilon!r}.")
    initializers = _initializers(param_initializers)

    def parameter(name: str) -> jax.Array:
        return jnp.asarray(get_variable(name, [channels], x.dtype, initializers[name], trainable))

    with variable_scope(_scope_or_default(scope, reuse, "GroupNorm"), reuse):
        beta = parameter("beta") if center else None
        gamma = parameter("gamma") if scale else None
    y = as_float(jnp.moveaxis(x, channels_axis, -1))
    y = _standardize(y, groups, epsilon, strided=strided_channel_grouping)
    y = y if gamma is None else y * jnp.broadcast_to(gamma, y.shape)
    y = y if beta is None else y + jnp.broadcast_to(beta, y.shape)
    return jnp.moveaxis(y, -1, channels_axis).astype(x.dtype)


def layer_norm(
    inputs: Any,
    channels_axis: int = -1,
    center: bool = True,
    scale: bool = True,
    epsilon: float = _EPSILON,
    param_initializers: Mapping[str, Any] | None = None,
    reuse: bool | str | None = None,
    variables_collections: Any = None,
    training: bool = True,
    trainable: bool = True,
    scope: str | Scope | None = None,
) -> jax.Array:
    """Applies `group_norm` with one group, under the default scope `LayerNorm`.

    Statistics span every axis but the batch. To normalize over the last axis alone, as in a
    transformer, use `layers.LayerNormalization`.
    """
    scope = _scope_or_default(scope, reuse, "LayerNorm")
    return group_norm(groups=1, **locals())


def instance_norm(
    inputs: Any,
    channels_axis: int = -1,
    center: bool = True,
    scale: bool = True,
    epsilon: float = _EPSILON,
    param_initializers: Mapping[str, Any] | None = None,
    reuse: bool | str | None = None,
    variables_collections: Any = None,
    training: bool = True,
    trainable: bool = True,
    scope: str | Scope | None = None,
) -> jax.Array:
    """Applies `group_norm` with one group per channel, under the default scope `InstanceNorm`."""
    scope = _scope_or_default(scope, reuse, "InstanceNorm")
    return group_norm(groups=_checked(inputs, channels_axis).shape[channels_axis], **locals())


def _standardize(x: jax.Array, groups: int, epsilon: float, *, strided: bool) -> jax.Array:
    *leading, channels = x.shape
    split = (channels // groups, groups) if strided else (groups, channels // groups)
    grouped = x.reshape(*leading, *split)
    axes = (*range(1, len(leading)), -2 if strided else -1)
    # Centring first keeps a small variance exact beside a large mean.
    centred = grouped - grouped.mean(axes, keepdims=True)
    variance = jnp.square(centred).mean(axes, keepdims=True)
    return (centred * jax.lax.rsqrt(variance + epsilon)).reshape(x.shape)


def _checked(inputs: Any, channels_axis: int) -> jax.Array:
    x = jnp.asarray(as_array(inputs))
    if not 0 < abs(channels_axis) < x.ndim:
        raise ValueError(
            f"Expected inputs with the batch on axis 0 and the channels on another, but got shape "
            f"{x.shape} and {channels_axis=}. Add a batch axis, or choose another `channels_axis`."
        )
    return x if jnp.issubdtype(x.dtype, jnp.floating) else as_float(x)


def _initializers(given: Mapping[str, Any] | None) -> dict[str, Any]:
    chosen = _INITIAL_VALUES | dict(given or {})
    if unknown := [key for key in chosen if key not in _INITIAL_VALUES]:
        raise ValueError(f"`param_initializers` takes the keys 'beta' and 'gamma', got {unknown}.")
    return {key: x if callable(x) else constant_initializer(x) for key, x in chosen.items()}


def _scope_or_default(
    scope: str | Scope | None, reuse: bool | str | None, default: str
) -> str | Scope:
    if scope is not None:
        return scope
    if reuse is True:
        raise ValueError(
            "`reuse=True` needs to know what to reuse. Give both calls the same `scope`."
        )
    return Scope(automatic_name(default))
