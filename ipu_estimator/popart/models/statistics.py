"""Gives batch normalizations running statistics of their own."""

from collections import Counter

import onnx

from ipu_estimator.popart.models.files import append_initializer
from ipu_ops.onnx.loading import find_messages


def unshare_statistics(model: onnx.ModelProto) -> None:
    """Replaces each `Identity` copy of a running statistic with an initializer of its own.

    Exporters store equal initializers only once, but training must update each one separately.
    """
    graph, nodes = model.graph, list(find_messages(model.graph, onnx.NodeProto))
    norms = [node for node in nodes if node.op_type == "BatchNormalization"]
    parameters = {id for node in norms for id in node.input[1:]}
    statistics = {id for node in norms for id in node.input[3:]}
    readers = Counter(id for node in nodes for id in node.input)
    shared = {tensor.name: tensor for tensor in graph.initializer if readers[tensor.name] > 1}
    for node in [node for node in graph.node if node.op_type == "Identity"]:
        source, id = node.input[0], node.output[0]
        if source in shared and id in parameters and {source, id} & statistics:
            tensor = onnx.TensorProto()
            tensor.CopyFrom(shared[source])
            tensor.name = id
            append_initializer(model, tensor)
            graph.node.remove(node)
