"""Every use that `Keras` makes of Keras 3's private interface."""

import contextlib
import functools
import random
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import keras
from keras.src.random import seed_generator
from keras.src.utils.naming import to_snake_case

from ipu_ops.layers.batch_statistics import group_size, pooled_moments
from ipu_ops.layers.flat_modules import Trains
from ipu_ops.nn.embedding import checked_flax_ids


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    """Returns the layers directly inside a layer, each once and always in the same order."""
    inside = layer.layers if isinstance(layer, keras.Model) else vars(layer)["_layers"]
    return list({id(child): child for child in inside}.values())


def can_train(layer: keras.Layer, weight: keras.Variable) -> bool:
    """Returns whether a layer's own weight trains, or would if the layer were not frozen."""
    return weight.trainable or any(x is weight for x in vars(layer)["_trainable_variables"])


def kind_of(layer: keras.Layer) -> str:
    """Returns the name that Keras gives the first unnamed layer of this class."""
    return to_snake_case(type(layer).__name__)


def seeded(seed: int) -> contextlib.AbstractContextManager[None]:
    """Seeds the initializers made in the block, and leaves Python's `random` to other threads."""
    return _overriding(seed_generator, python_random=random.Random(seed))


def adapting(
    layer: keras.Layer, prefix: str, trains: Trains
) -> contextlib.AbstractContextManager[Any]:
    """Makes an `Embedding` check its ids, and a `BatchNormalization` freeze or span replicas."""
    if type(layer).call is keras.layers.Embedding.call:
        return _overriding(layer, call=functools.partial(_embed, layer, prefix))
    if not isinstance(layer, keras.layers.BatchNormalization):
        return contextlib.nullcontext()
    if not trains(f"{prefix}moving_mean"):
        return _overriding(layer, _trainable=False)
    if group_size() == 1:
        return contextlib.nullcontext()
    return _overriding(layer, _moments=functools.partial(_moments, layer.axis, group_size()))


def _embed(layer: keras.Layer, prefix: str, inputs: Any) -> Any:
    ids = inputs if jnp.issubdtype(inputs.dtype, jnp.integer) else inputs.astype(jnp.int32)
    return type(layer).call(layer, checked_flax_ids(ids, layer.input_dim, f"{prefix}embeddings"))


def _moments(axis: int, group: int, inputs: Any, mask: Any) -> tuple[Any, ...]:
    return pooled_moments(inputs, axis, group, None if mask is None else mask[..., None])[:2]


@contextlib.contextmanager
def _overriding(target: Any, **attributes: Any) -> Iterator[None]:
    """Sets attributes for the block, without Keras' tracking of them."""
    members = vars(target)
    before = {name: members[name] for name in attributes if name in members}
    members.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del members[name]
        members.update(before)
