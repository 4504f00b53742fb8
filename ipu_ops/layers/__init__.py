"""Layers: any Flax module, and Keras' common ones."""

from ipu_ops.layers.flax_layer import Flax

__all__ = ["Flax"]
