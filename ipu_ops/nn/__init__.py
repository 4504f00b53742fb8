"""Neural-network operations, under the names that TensorFlow and Graphcore give them."""

from ipu_ops.nn.activations import dropout, gelu, swish
from ipu_ops.nn.cross_entropy import (
    softmax_cross_entropy_with_logits,
    sparse_softmax_cross_entropy_with_logits,
)
from ipu_ops.nn.embedding import embedding_bag, embedding_lookup
from ipu_ops.nn.normalization import group_norm, instance_norm, layer_norm
from ipu_ops.nn.structure import get_current_iteration_counter, outlined_function

__all__ = [
    "dropout",
    "embedding_bag",
    "embedding_lookup",
    "gelu",
    "get_current_iteration_counter",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "outlined_function",
    "softmax_cross_entropy_with_logits",
    "sparse_softmax_cross_entropy_with_logits",
    "swish",
]
