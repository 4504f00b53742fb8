"""Makes Linen's own `BatchNorm` and `Embed` follow the rules of our layers."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn

from ipu_ops.layers.batch_statistics import group_size, on_pooled_batch
from ipu_ops.nn.embedding import checked_flax_ids


def adapting(*, is_frozen: bool) -> contextlib.AbstractContextManager[None]:
    """Applies to the modules that run inside it, but not to subclasses with their own call."""

    def intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        module = context.module
        method = getattr(type(module), context.method_name, None)
        if method is nn.Embed.__call__:
            return _embed(module, call, *args, **kwargs)
        if method is nn.BatchNorm.__call__ and (is_frozen or group_size() > 1):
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
    normalize = functools.partial(call, use_running_average=use_running_average)
    if use_running_average or norm.use_running_average:
        return normalize(x, mask=mask)
    if is_frozen:
        return norm.clone(use_running_average=True, parent=None).apply(norm.variables, x)
    return on_pooled_batch(normalize, x, mask, norm.axis)
