"""Operators whose output shape depends on input values. Those inputs must be constants."""

from typing import Any

import numpy as np

from ipu_ops.onnx.node import Node
from ipu_ops.onnx.operators.shapes import namespace
from ipu_ops.onnx.registry import operator


@operator("NonZero", static=[0])
def non_zero(node: Node, x: np.ndarray) -> np.ndarray:
    return np.argwhere(x).T.astype(np.int64)


@operator("Compress", static=[1])
def compress(node: Node, x: Any, condition: np.ndarray) -> Any:
    length = x.size if node["axis"] is None else x.shape[node["axis"]]
    return namespace(x).take(x, np.flatnonzero(condition[:length]), node["axis"])


@operator("Unique", static=[0])
def unique(node: Node, x: np.ndarray) -> tuple[np.ndarray, ...]:
    values, first, inverse, counts = np.unique(x, True, True, True, node["axis"])
    order = np.arange(len(first)) if node["sorted"] else np.argsort(first)
    inverse = np.argsort(order)[inverse.ravel()]
    return values.take(order, node["axis"]), first[order], inverse, counts[order]


@operator("NonMaxSuppression", static=range(5))
def non_max_suppression(
    node: Node,
    boxes: np.ndarray,
    scores: np.ndarray,
    limit: np.ndarray | None = None,
    max_overlap: np.ndarray | None = None,
    min_score: np.ndarray | None = None,
) -> np.ndarray:
    a, b = boxes[..., :2], boxes[..., 2:]
    corners = (a - b / 2, a + b / 2) if node["center_point_box"] else (a, b)
    low, high = np.minimum(*corners), np.maximum(*corners)
    selected = []
    for batch, label in np.ndindex(scores.shape[:2]):
        left = np.argsort(-scores[batch, label], kind="stable")
        if min_score is not None:
            left = left[scores[batch, label, left] > min_score.item()]
        for _ in range(0 if limit is None else limit.item()):
            if not left.size:
                break
            selected.append((batch, label, left[0]))
            overlaps = _overlaps_with_first(low[batch, left], high[batch, left])
            left = left[1:][overlaps <= (0 if max_overlap is None else max_overlap.item())]
    return np.array(selected, np.int64).reshape(-1, 3)


def _overlaps_with_first(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    areas = (high - low).prod(-1)
    shared = (np.minimum(high[0], high[1:]) - np.maximum(low[0], low[1:])).clip(0).prod(-1)
    return shared / np.where(shared > 0, areas[0] + areas[1:] - shared, 1)
