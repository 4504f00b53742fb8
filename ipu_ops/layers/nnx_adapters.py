"""Adds range checks to NNX's `Embed`, and frozen or cross-replica statistics to `BatchNorm`."""

import functools
from typing import Any

from flax import nnx

from ipu_ops.layers.batch_statistics import moving_average, pooled_moments, pooled_replicas
from ipu_ops.layers.flat_modules import Trains
from ipu_ops.nn.embedding import checked_flax_ids


def adapt(module: nnx.Module, *, trains: Trains) -> None:
    """Edits `module` so that each `Embed` checks its ids and each `BatchNorm` can span replicas.

    A `BatchNorm` whose statistics do not train uses the moving ones. Subclasses that override
    `__call__` are not adapted.
    """
    for path, node in nnx.iter_graph(module):
        kind: Any = type(node)
        if kind.__call__ is nnx.Embed.__call__:
            object.__setattr__(node, "__class__", _embed(kind, "/".join(map(str, path))))
        elif kind.__call__ is nnx.BatchNorm.__call__:
            is_frozen = not trains("/".join(map(str, (*path, "mean"))))
            object.__setattr__(node, "__class__", _batch_norm(kind, is_frozen))


@functools.cache
def _embed(kind: Any, name: str) -> type:
    class Embed(kind):
        def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            ids = checked_flax_ids(inputs, self.num_embeddings, name)
            return super().__call__(ids, *args, **kwargs)

    return Embed


@functools.cache
def _batch_norm(kind: Any, is_frozen: bool) -> type:
    class BatchNorm(kind):
        def __call__(self, x: Any, use_running_average: Any = None, *, mask: Any = None) -> Any:
            flag = self.use_running_average if use_running_average is None else use_running_average
            if is_frozen or flag:
                return super().__call__(x, use_running_average=True)
            if (group := pooled_replicas(self)) is None:
                return super().__call__(x, use_running_average, mask=mask)
            statistics, samples = (
                (self.mean, self.var),
                pooled_moments(x, self.axis, group, mask)[:2],
            )
            averages = [statistic.get_value() for statistic in statistics]
            for statistic, sample in zip(statistics, samples, strict=True):
                statistic.set_value(sample)
            y = super().__call__(x, use_running_average=True)
            for statistic, average, sample in zip(statistics, averages, samples, strict=True):
                statistic.set_value(moving_average(average, sample, self.momentum))
            return y

    return BatchNorm
