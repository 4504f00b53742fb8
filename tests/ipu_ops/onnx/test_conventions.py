"""Older opsets, 64-bit types and run-time indices, against onnxruntime."""

import numpy as np
import pytest
from onnx_support import check, one_node, reference

import ipu_ops
from ipu_ops import errors
from ipu_ops.layers import Onnx

IMAGE = np.arange(70, dtype=np.float32).reshape(1, 1, 7, 10)
LARGE = np.array([[2**60 + 1, -(2**45) - 3, 7], [2**53 + 1, 3, -(2**31) - 1]])
OTHER = np.array([[3, -7, 2**33 + 1], [-5, 2**35, 11]])


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("scales", [(0.6, 0.6), (2.5, 0.3), (0.75, 0.99), (1 / 3, 1.7)])
def test_resize_of_opset_10(mode, scales):
    check("Resize", [IMAGE, np.float32([1, 1, *scales])], 10, mode=mode)


@pytest.mark.parametrize("end", [2**31 - 1, 2**63 - 1, -(2**63)])
def test_a_backward_slice_without_an_end(end):
    check("Slice", [IMAGE, [-1], [end], [2], [-1]], 11)


@pytest.mark.parametrize(
    ("op_type", "inputs"),
    [
        *((op_type, [LARGE, OTHER]) for op_type in ("Add", "Div", "Mod", "Max", "Less")),
        ("MatMul", [OTHER, np.array([[2], [3], [5]])]),
        ("Pow", [np.array([3, 2**20 + 1]), np.float32([2, 2])]),
        ("Pow", [np.int32([30001]), np.float32([2])]),
        ("ReduceL2", [np.int32([2**30, 2**30 + 3])]),
        ("ReduceMax", [LARGE]),
        ("CumSum", [LARGE, np.array(1)]),
    ],
)
def test_integers_are_exact(op_type, inputs):
    model = one_node(op_type, inputs, 15)
    given = {f"x{i}": x for i, x in enumerate(inputs)}
    (result,) = ipu_ops.compile(lambda: Onnx(model)(**given))
    np.testing.assert_array_equal(np.asarray(result), reference(model, given)[0], strict=True)


ONE = np.ones((1, 1, 1), np.float32)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        ("MaxUnpool", [ONE, np.array([[[5]]])], {"kernel_shape": [2]}),
        ("RoiAlign", [IMAGE, np.float32([[0, 0, 2, 2]]), np.array([5])], {}),
        ("MaxRoiPool", [IMAGE, np.float32([[5, 0, 0, 2, 2]])], {"pooled_shape": [1, 1]}),
        ("RNN", [ONE, ONE, ONE, np.float32([[0, 0]]), np.int32([5])], {"hidden_size": 1}),
    ],
)
def test_an_index_out_of_range_is_refused(op_type, inputs, attributes):
    layer = Onnx(one_node(op_type, inputs, 16, **attributes))
    with pytest.raises(errors.InvalidArgumentError, match=rf"{op_type}.* 5 is"):
        ipu_ops.compile(layer, inputs)
