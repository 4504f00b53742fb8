"""Adds range checks to Linen's `Embed`, and frozen or cross-replica statistics to `BatchNorm`."""

import contextlib
from collections.abc import Callable
from typing import Any

import flax.linen as nn

from ipu_ops.layers.batch_statistics import moving_average, pooled_moments, pooled_replicas
from ipu_ops.layers.flat_modules import Trains
from ipu_ops.nn.embedding import checked_flax_ids


def adapting(*, trains: Trains) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which `Embed` checks its ids and `BatchNorm` can span replicas.

    A `BatchNorm` whose statistics do not train uses the moving ones. A subclass's own `__call__` is
    not intercepted.
    """

    def intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        module = context.module
        method = getattr(type(module), context.method_name, None)
        if method is nn.Embed.__call__:
            return _embed(module, call, *args, **kwargs)
        if method is nn.BatchNorm.__call__:
            is_frozen = not trains("/".join((*module.path, "mean")))
            return _batch_norm(module, call, *args, **kwargs, is_frozen=is_frozen)
        return call(*args, **kwargs)

    return nn.intercept_methods(intercept)


def _embed(embed: nn.Embed, call: Callable[..., Any], inputs: Any) -> Any:
    return call(checked_flax_ids(inputs, embed.num_embeddings, "/".join(embed.path)))


def _batch_norm(
    norm: nn.BatchNorm,
    call: Callable[..., Any],
    x: Any,
    use_running_average: bool | None = None,
    *,
    mask: Any = None,
    is_frozen: bool,
) -> Any:
    is_moving = use_running_average or norm.use_running_average
    group = (
        None if is_moving or norm.is_initializing() else 1 if is_frozen else pooled_replicas(norm)
    )
    if group is None:
        return call(x, use_running_average, mask=mask)
    statistics = dict(norm.variables["batch_stats"])
    if not is_frozen:
        mean, variance, _ = pooled_moments(x, norm.axis, group, mask)
        for name, sample in (("mean", mean), ("var", variance)):
            average = moving_average(statistics[name], sample, norm.momentum)
            norm.put_variable("batch_stats", name, average)
            statistics[name] = sample
    with_given_statistics = norm.clone(use_running_average=True, parent=None)
    return with_given_statistics.apply({**norm.variables, "batch_stats": statistics}, x)
