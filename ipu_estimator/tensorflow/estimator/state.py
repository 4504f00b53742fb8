"""Saves the host's and the device's variables in one TensorFlow checkpoint, and restores them."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from ipu_estimator.checkpoints.contents import Bundle, Checkpoint
from ipu_estimator.checkpoints.state import to_state
from ipu_estimator.summaries.events import event_writer
from ipu_estimator.tensorflow.estimator.steps import FEED_PREFIX
from ipu_estimator.tensorflow.graphs.placement import is_pinned
from ipu_estimator.tensorflow.graphs.saving import saved_keys, saved_slices, saved_values
from ipu_estimator.tensorflow.graphs.session import HostSession
from ipu_estimator.tensorflow.ipu.slices import BUFFER_SCOPE
from ipu_ops import Variable
from ipu_ops.extend import Snapshot, Stored, hosts
from ipu_ops.files import as_path, replace_file


def with_host_values(
    device: Checkpoint, session: HostSession, saver: Any, meta_graph: bytes
) -> Checkpoint:
    """Returns the checkpoint that `saver` would write, with the runtime's own state beside it.

    That state is each replica's value of a variable that differs between replicas, and the
    variables that are not in the graph, such as gradient accumulators.
    """
    values, keys = saved_values(session, saver), saved_keys(saver)
    own = {name for name in device.variables if _is_runtime_state(name, session.graph)}
    kept = {name: name for name in own} | {n: keys[n] for n in device.per_replica if n in keys}
    return dataclasses.replace(
        device,
        variables=values | {key: device.variables[name] for name, key in kept.items()},
        per_replica=frozenset(kept[name] for name in device.per_replica if name in kept),
        bundle=Bundle(frozenset(values), meta_graph, saved_slices(session.graph, saver)),
    )


def runtime_state(
    checkpoint: Checkpoint, variables: Mapping[str, Variable], session: HostSession, saver: Any
) -> Snapshot:
    """Returns what `with_host_values` saved beside TensorFlow's values, for `variables`."""
    state, keys, graph = to_state(checkpoint), saved_keys(saver), session.graph
    saved = state.variables
    own = {name: saved[name] for name in variables.keys() & saved if _is_runtime_state(name, graph)}
    for name in variables.keys() - saved.keys():
        if (dense := "/".join(name.rsplit(f"{BUFFER_SCOPE}/", 1))) in saved:
            own[name] = _with_counts(saved[dense])
    names = [name for name in variables if keys.get(name) in checkpoint.per_replica]
    on_host = session.read([graph.get_operation_by_name(name) for name in names])
    for name, value in zip(names, on_host, strict=True):
        if np.array_equal(saved[keys[name]].merged, value):  # Or a hook has assigned it since.
            own[name] = saved[keys[name]]
    return Snapshot(own, state.draws)


def _with_counts(total: Stored) -> Stored:
    """Converts a sum of dense gradients to the form in which sparse ones are accumulated."""
    array = np.asarray(total.array)
    rows = array.reshape(*array.shape[: 1 + total.per_replica], -1)
    return Stored(np.concatenate([rows, rows.any(-1, keepdims=True)], -1), total.distribution)


def _is_runtime_state(name: str, graph: tf.Graph) -> bool:
    try:
        return graph.get_operation_by_name(name).type != "VarHandleOp"
    except (KeyError, ValueError):
        return not name.startswith(FEED_PREFIX)


def write_graph(graph: tf.Graph, saver: Any, model_dir: str, *, as_text: bool) -> bytes:
    """Writes the graph for TensorBoard, and perhaps as text. Returns it for `.meta` files."""
    with graph.as_default():
        meta_graph = tf.compat.v1.train.export_meta_graph(saver_def=saver.saver_def)
    whole = bytes(meta_graph.SerializeToString())
    for node in meta_graph.graph_def.node:  # As text, a dataset's arrays would take minutes.
        if node.op == "Const" and node.ByteSize() > 2**16 and _is_input(graph, node.name):
            node.op = "Placeholder"
            node.attr["shape"].shape.CopyFrom(node.attr["value"].tensor.tensor_shape)
            del node.attr["value"]
    if hosts.is_chief():
        event_writer(model_dir).graph(meta_graph.graph_def.SerializeToString())
        if as_text:
            replace_file(as_path(model_dir) / "graph.pbtxt", str(meta_graph.graph_def))
    return whole


def _is_input(graph: tf.Graph, name: str) -> bool:
    return all(map(is_pinned, graph.get_operation_by_name(name).outputs[0].consumers()))
