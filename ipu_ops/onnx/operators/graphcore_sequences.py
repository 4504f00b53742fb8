"""Graphcore's operators on sequences of varying length: packed blocks and CTC decoding."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ipu_ops.arrays import as_float
from ipu_ops.beam_search import JAX, beam_search
from ipu_ops.onnx.node import Node
from ipu_ops.onnx.operators._ranges import checked_lengths, checked_starts, integers
from ipu_ops.onnx.operators.control_flow import scan
from ipu_ops.onnx.registry import GRAPHCORE, operator


@operator("CtcBeamSearchDecoder", domain=GRAPHCORE)
def ctc_beam_search_decoder(node: Node, log_p: Array, lengths: Array) -> tuple[Array, ...]:
    """Returns the negative log probabilities, lengths and labels of the most probable sequences."""
    blank, width, paths = (
        node.get("blank", 0),
        node.get("beam_width", 100),
        node.get("top_paths", 1),
    )
    if log_p.ndim != 3 or lengths.shape != log_p.shape[1:2] or not len(log_p):
        shapes = f"{list(log_p.shape)} and {list(lengths.shape)}"
        raise node.invalid(f"it takes the shapes [T, N, C] and [N] with T > 0, not {shapes}")
    if not jnp.issubdtype(log_p.dtype, jnp.floating):
        raise node.invalid(f"its log probabilities must be floats, not {log_p.dtype}")
    if not 0 <= blank < log_p.shape[2]:
        raise node.invalid(f"blank must be in [0, {log_p.shape[2]}), but got {blank}")
    if not 1 <= paths <= width:
        raise node.invalid(f"top_paths must be from 1 to beam_width, {width}, but got {paths}")
    lengths = checked_lengths(node, integers(node, "lengths", lengths), len(log_p))
    scores = lax.stop_gradient(as_float(log_p))
    costs, counts, labels = beam_search(JAX, scores, lengths, blank=blank, width=width, paths=paths)
    return costs.astype(log_p.dtype), counts.astype(np.uint32), labels.astype(np.uint32)


@operator("PackedDataBlock", domain=GRAPHCORE, folds=False)
def packed_data_block(node: Node, *inputs: Any) -> tuple[Array, ...]:
    """Runs the graph `callback` on batches of sequences that are packed along the first axis.

    The inputs are each packed tensor with its offsets and lengths, and then the result's offsets
    and lengths. As in a `Scan`, any inputs and outputs before those are state that the calls carry.
    """
    carried, longest = node.outputs - 1, node["maxSequenceLengths"]
    state, (*packed, offsets, lengths) = inputs[:carried], inputs[carried:]
    batch, size = node["callbackBatchSize"], node["resultSize"]
    _check_block(node, packed, offsets, lengths)
    batches = []
    for i, most in enumerate(longest):
        x, starts, counts = packed[3 * i : 3 * i + 3]
        rows = _rows(node, starts, counts, most, x.shape).reshape(-1, batch, most)
        batches.append(jnp.take(x, rows, 0, mode="fill", fill_value=0))
    attributes = {"body": node["callback"], "num_scan_inputs": len(batches)}
    *after, y = scan(dataclasses.replace(node, attributes=attributes), *state, *batches)
    if y.ndim < 3 or y.shape[1] != batch:
        raise node.invalid(
            f"its callback must return the shape [{batch}, length, ...], not {list(y.shape[1:])}"
        )
    rows = _rows(node, offsets, lengths, y.shape[2], (size, *y.shape[3:])).ravel()
    # Each row of the result looks up its source, so the later of two overlapping sequences wins.
    places = jnp.arange(rows.size, dtype=np.int32)
    sources = jnp.full(size, -1, np.int32).at[rows].max(places, mode="drop")
    flat = y.reshape(rows.size, *y.shape[3:])
    return *after, flat.at[sources].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def _check_block(node: Node, packed: list[Any], offsets: Array, lengths: Array) -> None:
    longest, batch = node["maxSequenceLengths"], node["callbackBatchSize"]
    if not longest or len(packed) != 3 * len(longest):
        raise node.invalid(
            f"it needs data, offsets and lengths for each of the maxSequenceLengths {longest}, and "
            f"the result's offsets and lengths, but has {len(packed) + 2} inputs"
        )
    if min(*longest, batch, node["resultSize"]) < 1:
        raise node.invalid(
            "maxSequenceLengths, resultSize and callbackBatchSize must be positive, but are "
            f"{longest}, {node['resultSize']} and {batch}"
        )
    if (results := len(node["callback"].outputs) - node.outputs + 1) != 1:
        raise node.invalid(f"its callback must have one output, not {results}")
    shapes = [list(x.shape) for i, x in enumerate(packed) if i % 3]
    shapes += [list(offsets.shape), list(lengths.shape)]
    if offsets.ndim != 1 or any(shape != shapes[0] for shape in shapes):
        raise node.invalid(f"its offsets and lengths must be vectors of one size, not {shapes}")
    if len(offsets) % batch:
        raise node.invalid(
            f"its {len(offsets)} sequences do not divide into batches of callbackBatchSize, "
            f"{batch}. Add sequences of length 0, or change that size"
        )


def _rows(node: Node, offsets: Array, lengths: Array, most: int, shape: tuple[int, ...]) -> Array:
    """Returns `[sequences, most]` indices of rows of `shape`. Padding points past the last row."""
    lengths = checked_lengths(node, integers(node, "lengths", lengths), most)
    offsets = checked_starts(node, integers(node, "offsets", offsets), lengths, shape)
    places = np.arange(most, dtype=np.int32)[None]
    return jnp.where(places < lengths[:, None], offsets[:, None] + places, shape[0])
