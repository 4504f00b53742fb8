"""Operators whose results are known while tracing."""

from typing import Any

import numpy as np

from ipu_ops.onnx.node import Node
from ipu_ops.onnx.registry import operator

_CONSTANT_TYPES = {
    "value": None,
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}


@operator("Constant", folds=False)
def constant(node: Node) -> np.ndarray:
    for name, dtype in _CONSTANT_TYPES.items():
        if node[name] is not None and (array := np.asarray(node[name], dtype)).dtype.kind != "O":
            return array
    raise node.unsupported("a string or a sparse tensor")


@operator("Identity")
def identity(node: Node, x: Any) -> Any:
    return x


@operator("Shape", folds=False)
def shape(node: Node, x: Any) -> np.ndarray:
    return np.array(x.shape[node["start"] : node["end"]], np.int64)


@operator("Size", folds=False)
def size(node: Node, x: Any) -> np.ndarray:
    return np.array(x.size, np.int64)
