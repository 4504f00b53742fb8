"""In-place rewrites of an ONNX graph, for numerical accuracy and to freeze batch statistics."""

from collections.abc import Set

import onnx
from onnx import helper

from ipu_ops.onnx.node import attribute_value
from ipu_ops.onnx.registry import GRAPHCORE


def fuse_softmax_losses(graph: onnx.GraphProto, opset: int, keep: Set[str]) -> None:
    """Edits `graph` so that a Graphcore `Nll` loss after a `Softmax` differentiates the logits.

    The logits then get the gradient `p - onehot` even where `p` underflows, which would otherwise
    stop learning on the worst samples. No node is added: `Nll` takes the logits as a third input.

    Args:
        opset: The model's version of `ai.onnx`.
        keep: Softmax outputs to leave unfused, because their own gradients are requested.
    """
    softmaxes = {
        node.output[0]: node
        for node in graph.node
        if node.op_type == "Softmax" and node.domain in ("", "ai.onnx")
        if node.output[0] not in keep
    }
    for node in graph.node:
        if _takes_probabilities(node) and node.input[0] in softmaxes:
            softmax = softmaxes[node.input[0]]
            axis = _attribute(softmax, "axis", 1 if opset < 13 else -1)
            node.input.append(softmax.input[0])
            node.attribute.append(helper.make_attribute("softmax_axis", axis))
            node.attribute.append(helper.make_attribute("softmax_flattens", int(opset < 13)))
        for attribute in node.attribute:
            if attribute.HasField("g"):
                fuse_softmax_losses(attribute.g, opset, keep)


def fuse_log_sum_exp(graph: onnx.GraphProto, keep: Set[str] = frozenset()) -> None:
    """Turns each `Log(ReduceSum(Exp(x)))` into a `ReduceLogSumExp(x)`, in place.

    The fused operator does not overflow, and is accurate near zero. The `Exp` and `ReduceSum` nodes
    stay in the graph. Tensors in `keep` are left unfused, because their gradients are requested.
    """
    producers = {
        (node.op_type, node.output[0]): node
        for node in graph.node
        if node.domain in ("", "ai.onnx") and node.input and node.output
        if node.op_type == "Log" or node.output[0] not in keep
    }
    for log in (node for (op_type, _), node in producers.items() if op_type == "Log"):
        total = producers.get(("ReduceSum", log.input[0]))
        if total and (exp := producers.get(("Exp", total.input[0]))):
            log.op_type = "ReduceLogSumExp"
            log.input[:] = [exp.input[0], *total.input[1:]]
            copied = ("axes", "keepdims", "noop_with_empty_axes")
            log.attribute.extend(a for a in total.attribute if a.name in copied)
    for attribute in (a for node in graph.node for a in node.attribute if a.HasField("g")):
        fuse_log_sum_exp(attribute.g, keep)


def freeze_statistics(graph: onnx.GraphProto) -> None:
    """Makes each `BatchNormalization` use its running statistics without updating them."""
    for node in list(graph.node):
        for attribute in node.attribute:
            if attribute.HasField("g"):
                freeze_statistics(attribute.g)
            elif (node.op_type, attribute.name) == ("BatchNormalization", "training_mode"):
                attribute.i = 0
        if node.op_type == "BatchNormalization":
            pairs = zip(node.input[3:] * 2, node.output[1:], strict=False)
            graph.node.extend(helper.make_node("Identity", [x], [y]) for x, y in pairs if y)
            del node.output[1:]


def _takes_probabilities(node: onnx.NodeProto) -> bool:
    is_unfused = (node.domain, node.op_type, len(node.input)) == (GRAPHCORE, "Nll", 2)
    return is_unfused and not _attribute(node, "inputIsLogProbability", 0)


def _attribute(node: onnx.NodeProto, name: str, default: int) -> int:
    return next((attribute_value(a) for a in node.attribute if a.name == name), default)
