"""An index, label or length that is out of range at run time is an error, as in onnxruntime."""

import numpy as np
import pytest
from onnx_support import check, one_node, reference

from ipu_ops import errors, function
from ipu_ops.onnx.graph import Graph, opsets_of

X = np.arange(12, dtype=np.float32).reshape(3, 4)
ONES = np.ones((1, 2), np.float32)


def compiled(model):
    graph = Graph(model.graph, opsets_of(model.opset_import))
    return function(lambda *inputs: graph({f"x{i}": x for i, x in enumerate(inputs)})["y0"])


@pytest.mark.parametrize(
    ("op_type", "inputs", "message"),
    [
        ("Gather", [X, [0, 3]], "index 3 is out of range for a length of 3"),
        ("Gather", [X, [-3, -4]], "index -4 "),
        ("GatherElements", [X, [[0, 5]]], "index 5 "),
        ("GatherND", [X, [[2, 4]]], "index 4 is out of range for a length of 4"),
        ("ScatterElements", [X, [[0, 3]], ONES], "index 3 "),
        ("ScatterND", [X, [[[0, 0], [1, -5]]], ONES], "index -5 "),
        ("ReverseSequence", [X, [1, 2, 3, 4]], "length 4 is not from 0 to 3"),
        ("ReverseSequence", [X, [1, -2, 3, 0]], "length -2 "),
    ],
)
def test_what_onnxruntime_refuses_is_refused(op_type, inputs, message):
    inputs = list(map(np.asarray, inputs))
    model = one_node(op_type, inputs, 13)
    with pytest.raises(Exception, match=r"(?i)INVALID_ARGUMENT|out of range|invalid"):
        reference(model, {f"x{i}": x for i, x in enumerate(inputs)})
    with pytest.raises(errors.InvalidArgumentError, match=f"^{op_type}-13 .*{message}"):
        compiled(model)(*inputs)


def test_a_64_bit_index_does_not_wrap_into_range():
    indices = np.array([2**32 + 1])
    with pytest.raises(errors.InvalidArgumentError, match="index 4294967297 "):
        compiled(one_node("Gather", [X, indices], 13))(X, indices)


@pytest.mark.parametrize("op_type", ["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"])
def test_a_label_is_a_class_or_the_ignored_one(op_type):
    labels, weights = np.array([3, -100, 0]), np.float32([1, 2, 3, 4])
    check(op_type, [X / 9, labels, weights], 13, gradient=True, ignore_index=-100)
    run = compiled(one_node(op_type, [X, labels], 13, ignore_index=-100))
    for label in -1, 4:
        with pytest.raises(errors.InvalidArgumentError, match=f"label {label} .* the 4 classes"):
            run(X, np.array([-100, label, 0]))
