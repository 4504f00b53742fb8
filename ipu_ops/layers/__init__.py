"""Layers: wrappers for Flax, Equinox, Keras and ONNX models, and the common Keras layers."""

import importlib
from typing import TYPE_CHECKING, Any

from ipu_ops.layers import constraints, regularizers
from ipu_ops.layers.flax_layer import Flax

if TYPE_CHECKING:
    from ipu_ops.layers.basic import Dense, Dropout, Embedding, EmbeddingBag, Flatten
    from ipu_ops.layers.equinox_layer import Equinox as Equinox
    from ipu_ops.layers.images import AveragePooling2D, Conv2D, MaxPooling2D
    from ipu_ops.layers.keras_model import Keras as Keras
    from ipu_ops.layers.normalization import BatchNormalization, LayerNormalization
    from ipu_ops.layers.onnx_layer import Onnx as Onnx
    from ipu_ops.layers.recurrent import GRU, LSTM

__all__ = [
    "GRU",
    "LSTM",
    "AveragePooling2D",
    "BatchNormalization",
    "Conv2D",
    "Dense",
    "Dropout",
    "Embedding",
    "EmbeddingBag",
    "Flatten",
    "Flax",
    "LayerNormalization",
    "MaxPooling2D",
    "constraints",
    "regularizers",
]


# `import *` leaves these out.
_NEED_AN_EXTRA = {"Equinox": "equinox_layer", "Keras": "keras_model", "Onnx": "onnx_layer"}


def _load(name: str) -> Any:
    if file := _NEED_AN_EXTRA.get(name):
        return getattr(importlib.import_module(f"{__name__}.{file}"), name)
    # These files import Flax, which is slow, so they wait until a layer is asked for.
    if name in __all__:
        for file in ("basic", "images", "normalization", "recurrent"):
            if layer := getattr(importlib.import_module(f"{__name__}.{file}"), name, None):
                return layer
    raise AttributeError(
        f"module {__name__!r} has no attribute {name!r}. For a Keras layer that is not here, give "
        "the Flax module to `layers.Flax`. For example, `Conv3D(8, 3)` is "
        '`layers.Flax(flax.linen.Conv(8, (3, 3, 3), padding="VALID"))`.'
    )


if not TYPE_CHECKING:  # A type checker that saw this would accept any name.
    __getattr__ = _load


def __dir__() -> list[str]:
    return __all__
