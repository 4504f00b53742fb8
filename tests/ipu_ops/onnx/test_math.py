"""ONNX's maths against onnxruntime, and against NumPy where onnxruntime has no kernel."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from onnx import TensorProto
from onnx_support import check, one_node

from ipu_ops import errors
from ipu_ops.onnx.graph import Graph, opsets_of


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def run(op_type, inputs, opset, **attributes):
    model = one_node(op_type, list(map(np.asarray, inputs)), opset, **attributes)
    graph = Graph(model.graph, opsets_of(model.opset_import))
    return graph({f"x{i}": x for i, x in enumerate(inputs)})["y0"]


def table(*groups):
    """Parametrizes a test by groups of operators, opset, inputs and optionally attributes."""
    return pytest.mark.parametrize(
        ("op_type", "opset", "inputs", "attributes"),
        [
            pytest.param(name, opset, inputs, dict(*attributes), id=f"{name}-{opset}")
            for names, opset, inputs, *attributes in groups
            for name in names.split()
        ],
    )


X, ROW, CUBE = normal(2, 3), normal(3), normal(2, 3, 4)
INTS, DIVISORS = np.int32([[-7, 7, 2], [9, -9, 9]]), np.int32([2, -4, 2])
FLAGS = np.array([[True, False, True], [False, False, True]])
BYTES = np.uint8([[1, 200, 7], [255, 0, 64]])
SPECIAL = np.float32([np.inf, -np.inf, np.nan, 0.5, 1.5, -2.5])
SCALE, ZERO = np.float32(0.02), np.uint8(100)


@table(
    ("Abs Relu Selu", 6, [X]),
    ("Elu LeakyRelu HardSigmoid", 6, [X], {"alpha": 0.7}),
    ("Shrink", 9, [X], {"bias": 0.1, "lambd": 0.3}),
    ("ThresholdedRelu Celu", 12, [X], {"alpha": 0.3}),
    ("PRelu Add Sub Mul Div", 7, [X, ROW]),
    ("Pow", 7, [abs(X), ROW]),
    ("Sum Mean Min Max", 8, [X, ROW, normal(2, 1)]),
    ("Mod", 10, [X, ROW], {"fmod": 1}),
    ("Clip", 6, [X], {"min": -0.2}),
    ("Clip", 11, [X, None, np.float32(0.1)]),
    ("Where", 9, [FLAGS, X, ROW]),
    ("Softmax LogSoftmax", 9, [CUBE]),
    ("LogSoftmax", 13, [np.float32([1, 1, 0])]),
    ("Softmax", 13, [CUBE], {"axis": 1}),
    ("ReduceSum ReduceMean ReduceMax ReduceL1 ReduceL2", 11, [CUBE], {"axes": [-1, 0]}),
    ("ReduceMin ReduceProd ReduceSumSquare ReduceLogSum", 7, [abs(X)], {"keepdims": 0}),
    ("ReduceLogSumExp", 18, [X, [1]]),
    ("CumSum", 11, [X, np.int32(-1)], {"exclusive": 1, "reverse": 1}),
    ("MatMul", 9, [X, CUBE]),
    ("Gemm", 7, [X, X, ROW], {"transA": 1, "alpha": 0.5, "beta": 2.0}),
    ("Einsum", 12, [X, CUBE], {"equation": "ij, ...jk -> ...ik"}),
    ("Det", 11, [normal(2, 2, 2)]),
    ("DequantizeLinear", 13, [BYTES, abs(ROW), BYTES[0]]),
)
def test_values_and_gradients(op_type, opset, inputs, attributes):
    check(op_type, inputs, opset, gradient=True, **attributes)


@table(
    ("Log Sqrt Acosh", 9, [abs(X) + 1]),
    ("Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Atanh Erf Sign", 9, [X / 4]),
    ("Neg Exp Tanh Reciprocal Sigmoid Softplus Softsign", 6, [X]),
    ("HardSwish Mish Gelu", 20, [X]),
    ("Floor Ceil Round IsNaN", 11, [SPECIAL]),
    ("IsInf", 10, [SPECIAL], {"detect_negative": 0}),
    ("Div Mod Equal Less Greater LessOrEqual GreaterOrEqual", 12, [INTS, DIVISORS]),
    ("Pow", 12, [INTS, np.int64([0, 3, -1])]),
    ("Pow", 12, [X, np.int64(3)]),
    ("And Or Xor", 7, [FLAGS, FLAGS[0]]),
    ("Not", 7, [FLAGS]),
    ("BitwiseAnd BitwiseOr BitwiseXor", 18, [INTS, DIVISORS]),
    ("BitwiseNot", 18, [INTS]),
    ("BitShift", 11, [BYTES, np.uint8([1, 2, 3])], {"direction": "LEFT"}),
    ("Hardmax", 11, [CUBE]),
    ("Hardmax", 13, [CUBE], {"axis": -2}),
    ("Cast", 6, [X * 5], {"to": TensorProto.INT64}),
    ("Cast", 9, [X], {"to": TensorProto.DOUBLE}),
    ("CastLike", 15, [INTS * 40, BYTES]),
    ("ReduceMean ReduceMax", 11, [INTS], {"axes": [1]}),
    ("ReduceSum", 13, [X], {"noop_with_empty_axes": 1}),
    ("ArgMax ArgMin", 7, [X]),
    ("ArgMax", 12, [INTS], {"axis": -1, "select_last_index": 1, "keepdims": 0}),
    ("MatMulInteger", 10, [BYTES, BYTES.T, ZERO, BYTES[:, 0]]),
    ("QuantizeLinear", 10, [X * 3, SCALE, ZERO]),
    ("QuantizeLinear", 21, [X, abs(normal(2, 2)) / 50, BYTES[:, :2]], {"block_size": 2}),
    ("QLinearMatMul", 10, [BYTES, SCALE, ZERO, BYTES.T, SCALE, ZERO, SCALE * 9, ZERO]),
)
def test_values(op_type, opset, inputs, attributes):
    check(op_type, inputs, opset, **attributes)


@pytest.mark.parametrize(
    ("op_type", "opset", "inputs", "attributes", "wanted"),
    [
        ("Add", 6, [CUBE, ROW], {"broadcast": 1, "axis": 1}, CUBE + ROW[:, None]),
        ("Mul", 6, [X, ROW], {"broadcast": 1}, X * ROW),
        ("PRelu", 6, [CUBE, ROW], {}, np.where(CUBE < 0, CUBE * ROW[:, None], CUBE)),
        ("Pow", 15, [jnp.asarray(X), np.array(2, np.float32)], {}, X * X),
        ("Gemm", 29, [CUBE, X], {"transA": 1, "transB": 1}, CUBE.transpose(0, 2, 1) @ X.T),
        ("LogSoftmax", 13, [np.float32([0, -30])], {}, np.float32([-np.exp(-30), -30])),
        ("Swish", 24, [X], {"alpha": 2.0}, X / (1 + np.exp(-2 * X))),
        ("CumProd", 26, [DIVISORS, np.array(0)], {"exclusive": 1}, np.int32([1, 2, -8])),
        ("BitCast", 26, [X], {"to": TensorProto.INT32}, X.view(np.int32)),
        ("Expm1", 29, [X], {}, np.expm1(X)),
        ("Log1p", 29, [abs(X)], {}, np.log1p(abs(X))),
        ("ReduceL2", 11, [np.float16([300, 400])], {}, np.float16([500])),
        ("Clip", 6, [jnp.asarray([-2, 2], np.float16)], {"max": 1.0}, np.float16([-2, 1])),
        ("Div", 7, [np.int64([2**40 + 2]), np.int64([2])], {}, np.int64([2**39 + 1])),
    ],
)
def test_against_numpy(op_type, opset, inputs, attributes, wanted):
    result = run(op_type, inputs, opset, **attributes)
    assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape)
    np.testing.assert_allclose(result, wanted, rtol=1e-5)


@pytest.mark.parametrize(("saturate", "largest"), [(1, 448), (0, np.nan)])
def test_float8_saturates(saturate, largest):
    x = np.float32([1.06, 1e6])
    result = run("Cast", [x], 19, to=TensorProto.FLOAT8E4M3FN, saturate=saturate)
    np.testing.assert_array_equal(result.astype(np.float32), [1, largest])


@pytest.mark.parametrize("op_type", ["Dropout", "EyeLike"])
def test_a_constant_keeps_its_type_through_an_operator_that_does_not_fold(op_type):
    assert run(op_type, [np.float64(X)], 13).dtype == np.float64


def test_an_operator_newer_than_its_model_has_its_defaults():
    check("LayerNormalization", [X, ROW], 11)
    np.testing.assert_array_equal(run("Trilu", [X], 11), np.triu(X))


def test_a_norm_of_zero_has_a_zero_gradient():
    def norm(x):
        model = one_node("ReduceL2", [ROW], 11, keepdims=0)
        return Graph(model.graph, {"": 11})({"x0": x})["y0"]

    np.testing.assert_array_equal(jax.grad(norm)(jnp.zeros(3)), 0)


@table(
    ("Add MatMul", 9, [X, INTS]),
    ("Add", 6, [X, ROW], {"broadcast": 1, "axis": 2}),
    ("Softmax ArgMax", 9, [X], {"axis": 2}),
    ("ReduceSum", 11, [X], {"axes": [-3]}),
    ("Gemm", 11, [CUBE, X]),
    ("Cast Einsum", 13, [X]),
    ("Cast", 13, [X], {"to": 0}),
    ("DepthToSpace", 13, [CUBE[None]], {"blocksize": 0}),
    ("BitShift", 11, [BYTES, BYTES], {"direction": "UP"}),
    ("BitCast", 26, [X], {"to": TensorProto.INT8}),
    ("QuantizeLinear", 21, [X, normal(2, 1)], {"block_size": 2}),
)
def test_an_invalid_node_is_named(op_type, opset, inputs, attributes):
    with pytest.raises(errors.InvalidArgumentError, match=f"{op_type}-{opset}"):
        run(op_type, inputs, opset, **attributes)
