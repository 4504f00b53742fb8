"""Every `ai.onnx` operator: values against ONNX's evaluator, gradients against differences."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from onnx import TensorProto, numpy_helper, parser
from onnx.reference import ReferenceEvaluator
from onnx_support import one_node, reference

import ipu_ops
from ipu_ops.onnx import registry
from ipu_ops.onnx.graph import Graph, opsets_of


@functools.cache
def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def weights_for(y):
    """They all differ, so that a misplaced gradient shows."""
    is_float = y.dtype.kind == "f"
    return normal(*y.shape).astype(y.dtype) if is_float else np.zeros(y.shape, jax.dtypes.float0)


def weighted_sum(outputs):
    return sum(np.vdot(y, weights_for(y)) for y in outputs if y.dtype.kind == "f")


class Case:
    """One node. By default it has the newest opset."""

    def __init__(self, op_type, inputs, opset=29, outputs=1, **attributes):
        inputs = [None if x is None else np.asarray(x) for x in inputs]
        self.op_type, self.opset, self.attributes = op_type, opset, attributes
        self.model = one_node(op_type, inputs, opset, outputs, **attributes)
        if op_type == "If":  # Its branches capture the other inputs.
            del self.model.graph.node[0].input[1:]
        self.given = {f"x{i}": x for i, x in enumerate(inputs) if x is not None}
        self.graph = Graph(self.model.graph, opsets_of(self.model.opset_import))
        self.traced = {k: x for k, x in self.given.items() if k not in self.graph.static_values()}
        self.floats = {k: x for k, x in self.traced.items() if x.dtype == np.float64}

    def __call__(self, traced):
        values = self.graph(self.given | traced)
        return [values[name] for name in self.graph.outputs]

    def both_ways(self, floats):
        """The outputs, and the gradients of their `weighted_sum`."""
        outputs, pullback = jax.vjp(self, floats)
        return outputs, *pullback(list(map(weights_for, outputs)))

    def assert_values(self, outputs):
        if self.op_type in ("MaxRoiPool", "Scatter"):  # Only onnxruntime has them, in float32.
            given = self.given | {name: np.float32(x) for name, x in self.floats.items()}
            model = one_node(self.op_type, list(given.values()), self.opset, **self.attributes)
            wanted = reference(model, given)
        else:
            wanted = ReferenceEvaluator(self.model).run(None, self.given)
        for result, expected in zip(outputs, wanted, strict=False):
            assert result.shape == expected.shape
            np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-6)


def each(op_types, *args, **options):
    return [(op_type, args, options) for op_type in op_types.split()]


def over(*groups):
    rows = [row for group in groups for row in group]
    return pytest.mark.parametrize(("op_type", "args", "options"), rows, ids=[r[0] for r in rows])


X, Y, ROW, CUBE = normal(2, 3), normal(3, 2).T, normal(3), normal(2, 3, 2)
IMAGE, KERNEL = normal(1, 2, 3, 4), normal(2, 2, 2, 2)
INTS, FLAGS, BYTES = np.int32([[-7, 7, 2], [9, -9, 1]]), X > 0, np.uint8([[1, 200, 7], [3, 0, 64]])
SCALE, ZERO = np.float32(0.02), np.uint8(100)
BYTE_IMAGE, BYTE_KERNEL = BYTES.reshape(1, 1, 2, 3), BYTES[:, :2].reshape(1, 1, 2, 2)
POOL = {"kernel_shape": [2, 2], "strides": [1, 2], "pads": [1, 0, 0, 1]}
SQUARE = parser.parse_graph("square () => (double[2, 3] y) { y = Mul(x1, x1) }")
SINE = parser.parse_graph("sine () => (double[2, 3] y) { y = Sin(x1) }")
LOOP_BODY = parser.parse_graph(
    """body (int64 i, bool go, double[3] s) => (bool again, double[3] t)
    { again = Identity(go) t = Sin(s) }"""
)
SCAN_BODY = parser.parse_graph(
    "body (double[3] s, double[3] x) => (double[3] t, double[3] y) { t = Mul(s, x) y = Sin(t) }"
)


def recurrent(op_type, gates):
    weights = [normal(1, 2 * gates, 2), normal(2 * gates, 2)[None], normal(1, 4 * gates)]
    return each(op_type, [CUBE, *weights, None, normal(1, 3, 2)], outputs=2, hidden_size=2)


DIFFERENTIABLE = [
    each("Abs Neg Exp Expm1 Reciprocal Erf Sin Cos Tan Atan Sinh Cosh Tanh Asinh Identity", [X]),
    each("Asin Acos Atanh", [X / 4]),
    each("Log Log1p Sqrt Acosh", [abs(X) + 1]),
    each("Ceil Floor Round Sign Hardmax", [X]),  # Their gradients are zero.
    each("Relu Selu Gelu Mish HardSwish Sigmoid Softplus Softsign Softmax LogSoftmax", [X]),
    each("Celu Elu HardSigmoid LeakyRelu Swish ThresholdedRelu", [X], alpha=0.5),
    each("Gelu", [X], approximate="tanh"),
    each("Shrink", [X], bias=0.125, lambd=0.25),
    each("Add Sub Mul Div PRelu Max Min Sum Mean", [X, ROW]),
    each("Pow", [abs(X), ROW]),
    each("Mod", [X, ROW], fmod=1),
    each("Clip", [X, -0.3, 0.3]),
    each("Where", [FLAGS, X, ROW]),
    each("Cast", [X], to=TensorProto.DOUBLE),
    each("CastLike", [X, ROW]),
    each("Dropout", [X], outputs=2),
    each("ReduceL1 ReduceL2 ReduceLogSumExp ReduceMax ReduceMin ReduceMean", [CUBE, [0, -1]]),
    each("ReduceLogSum ReduceProd ReduceSum ReduceSumSquare", [abs(X), [1]], keepdims=0),
    each("CumSum CumProd", [X, 1], exclusive=1, reverse=1),
    each("MatMul", [X, CUBE]),
    each("Gemm", [X, Y, ROW], transA=1, alpha=0.5, beta=2.0),
    each("Einsum", [X, CUBE], equation="ij,bjk->bik"),
    each("Det", [normal(2, 2, 2)]),
    each("DFT", [CUBE], inverse=1),
    each("STFT", [normal(1, 6, 1), 2, normal(4)]),
    each("Flatten Transpose Trilu", [CUBE]),
    each("Reshape", [X, [3, -1]]),
    each("Squeeze Unsqueeze", [IMAGE, [0]]),
    each("Expand", [ROW, [2, 1]]),
    each("Tile", [X, [2, 1]]),
    each("Concat", [X, Y], axis=1),
    each("Split", [X, [1, 2]], outputs=2, axis=1),
    each("Slice", [X, [2], [0], [1], [-1]]),
    each("Pad", [X, [1, 0, 0, 2], 0.5]),
    each("Pad", [X, [1, 0, 0, 2]], mode="reflect"),
    each("DepthToSpace SpaceToDepth", [normal(1, 4, 2, 2)], blocksize=2),
    each("OneHot", [[2, 0], 3, [0.5, 2.0]]),
    each("Compress", [X, [True, False, True]], axis=1),
    each("NegativeLogLikelihoodLoss", [X, [2, 0]]),
    each("Gather GatherElements", [X, [[2, 2], [0, -1]]], axis=1),
    each("GatherND", [X, [[1, 2], [1, 2], [0, 0]]]),
    each("Scatter", [X, [[1, 0, 1]], ROW[None]], opset=10),
    each("ScatterElements", [X, [[1, 0, 1], [1, 1, 0]], Y], reduction="add"),
    each("ScatterElements", [X, [[1, 0, 1], [1, 1, 0]], Y], reduction="mul"),
    each("ScatterElements", [X, [[1, 0, 1], [1, 1, 0]], Y], reduction="max"),
    each("ScatterND", [X, [[1]], ROW[None]]),
    each("TensorScatter", [CUBE, normal(2, 1, 2), [2, 0]]),
    each("TopK", [X, [2]], outputs=2),
    each("ReverseSequence", [X, [2, 1, 2]]),
    each("Conv ConvTranspose", [IMAGE, KERNEL, normal(2)], **POOL),
    each("AveragePool MaxPool LpPool", [IMAGE], **POOL),
    each("AveragePool", [IMAGE], **POOL, count_include_pad=1),
    each("MaxPool", [IMAGE], outputs=2, kernel_shape=[2, 2], dilations=[1, 2]),
    each("GlobalAveragePool GlobalMaxPool GlobalLpPool LpNormalization", [IMAGE]),
    each("MaxUnpool", [normal(1, 1, 2), [[[1, 2]]]], kernel_shape=[2], strides=[2]),
    each("Col2Im", [normal(1, 4, 2), [2, 3], [2, 2]]),
    each("LRN", [normal(3, 3, 1, 1)], size=3, alpha=0.5),
    each("BatchNormalization", [CUBE, ROW, X[0], X[1], abs(ROW)]),
    each("BatchNormalization", [CUBE, ROW, X[0], X[1], abs(ROW)], outputs=3, training_mode=1),
    each("InstanceNormalization", [CUBE, ROW, X[0]]),
    each("LayerNormalization", [X, ROW, Y[0]]),
    each("Upsample", [IMAGE, np.float32([1, 1, 2, 2])], opset=9),
    each("Resize", [X, None, None, [3, 2]], mode="linear"),
    each("Resize", [X, None, None, [3, 5]], mode="cubic"),
    each("AffineGrid", [normal(1, 2, 3), [1, 1, 2, 3]]),
    each("GridSample", [IMAGE, normal(1, 2, 2, 2) / 2]),
    each("RoiAlign", [IMAGE, [[0.3, 0.6, 2.9, 2.2]], [0]], output_width=2, sampling_ratio=2),
    each("MaxRoiPool", [IMAGE, [[0.0, 0, 1, 3, 2]]], opset=21, pooled_shape=[1, 2]),
    recurrent("RNN", 1) + recurrent("GRU", 3) + recurrent("LSTM", 4),
    each("If", [True, X], then_branch=SQUARE, else_branch=SINE),
    each("Loop", [3, True, ROW], body=LOOP_BODY),
    each("Scan", [ROW, X], outputs=2, body=SCAN_BODY, num_scan_inputs=1),
    each("DequantizeLinear", [BYTES, 0.02, ZERO]),
]

NOT_DIFFERENTIABLE = [
    each("ArgMax ArgMin IsInf IsNaN Shape Size EyeLike NonZero", [X]),
    each("Equal Greater GreaterOrEqual Less LessOrEqual", [INTS, INTS[0]]),
    each("And Or Xor", [FLAGS, FLAGS[0]]),
    each("Not", [FLAGS]),
    each("BitwiseAnd BitwiseOr BitwiseXor", [INTS, INTS[0]]),
    each("BitwiseNot", [INTS]),
    each("BitShift", [BYTES, BYTES % 3], direction="LEFT"),
    each("BitCast", [INTS], to=TensorProto.UINT32),
    each("Constant", [], value=numpy_helper.from_array(X)),
    each("ConstantOfShape", [[2, 1]]),
    each("Range", [1, 8, 3]),
    each("Unique", [INTS % 3], outputs=4),
    each("MelWeightMatrix", [4, 16, 8192, np.float32(0), np.float32(4096)]),
    each("NonMaxSuppression", [normal(1, 5, 4), normal(1, 2, 5), [3], [0.1]]),
    each("QuantizeLinear", [np.float32(X), SCALE, ZERO]),
    each("MatMulInteger", [BYTES, BYTES.T, ZERO]),
    each("ConvInteger", [BYTE_IMAGE, BYTE_KERNEL, ZERO]),
    each("QLinearMatMul", [BYTES, SCALE, ZERO, BYTES.T, SCALE, ZERO, SCALE * 9, ZERO]),
    each("QLinearConv", [BYTE_IMAGE, SCALE, ZERO, BYTE_KERNEL, SCALE, ZERO, SCALE * 9, ZERO]),
]

# They have no gradient either, and test_onnx_nn.py checks their distributions.
RANDOM = [
    each("Bernoulli RandomNormalLike RandomUniformLike", [np.full(40, 0.5)], seed=1.5),
    each("RandomNormal RandomUniform", [], shape=[4], seed=1.5),
    each("Multinomial", [X], sample_size=20, seed=1.5),
]


def test_every_operator_is_in_a_table():
    listed = {row[0] for group in (*DIFFERENTIABLE, *NOT_DIFFERENTIABLE, *RANDOM) for row in group}
    assert listed == {op_type for domain, op_type in registry._operators if not domain}


@over(*DIFFERENTIABLE)
def test_values_and_gradients(op_type, args, options):
    case = Case(op_type, *args, **options)
    with jax.enable_x64(True):
        evaluate = jax.jit(case.both_ways)
        outputs, gradients = evaluate(case.floats)
        case.assert_values(outputs)
        for name, x in case.floats.items():
            steps = 1e-6 * np.eye(x.size).reshape(-1, *x.shape)
            ahead, behind = (
                np.array([weighted_sum(evaluate(case.floats | {name: p})[0]) for p in points])
                for points in (x + steps, x - steps)
            )
            slopes = ((ahead - behind) / 2e-6).reshape(x.shape)
            np.testing.assert_allclose(gradients[name], slopes, 1e-5, 1e-6, strict=True)

        halves = {name: x.astype(np.float16) for name, x in case.floats.items()}
        outputs, gradients = jax.eval_shape(case.both_ways, halves)
    assert jax.tree.map(lambda x: (x.dtype, x.shape), gradients) == {
        name: (np.float16, x.shape) for name, x in halves.items()
    }
    assert outputs[0].dtype == (np.float64 if op_type == "Cast" else np.float16)


@over(*NOT_DIFFERENTIABLE)
def test_values(op_type, args, options):
    case = Case(op_type, *args, **options)
    with jax.enable_x64(True):
        case.assert_values(jax.jit(case)(case.traced))


INF = np.inf


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "wanted"),
    [
        ("Abs", [[-2.0, 0, 2]], {}, [-1, 0, 1]),
        ("Relu", [[-INF, 0, 2]], {}, [0, 0, 1]),
        ("ReduceL1", [[-2.0, 0, 2]], {}, [-1, 0, 1]),
        ("ReduceL2", [[0.0, 0]], {}, [0, 0]),
        ("ReduceProd", [[0.0, 2, 3]], {}, [6, 0, 0]),
        ("ReduceLogSumExp", [[[-INF, -INF], [0, -INF]], [1]], {}, [[0, 0], [1, 0]]),
        ("CumProd", [[2.0, 0, 3], 0], {}, [1, 8, 0]),
        ("Softmax", [[0, -INF]], {}, [0, 0]),
        ("LogSoftmax", [[0, -INF]], {}, [-1, 1]),
        ("GlobalLpPool", [[[[0.0, -2]]]], {"p": 1}, [[[0, -1]]]),
        ("LpPool", [[[[0.0, 0]]]], {"kernel_shape": [2]}, [[[0, 0]]]),
        ("Pow", [[0.0, -2], 2.0], {}, [0, -4]),
        ("Pow", [[0.0, -2], 0.0], {}, [0, 0]),
        ("Det", [[[1.0, 2, 3], [2, 4, 6], [0, 0, 1]]], {}, [[4, -2, 0], [-2, 1, 0], [0, 0, 0]]),
        ("Gelu", [[-1e3, 1e3]], {"approximate": "tanh"}, [0, 1]),
        *[(name, [[-1e3, 1e3]], {}, [0, 1]) for name in ("Celu", "Elu", "Mish", "Softplus")],
    ],
)
def test_gradients_at_kinks_masks_and_extremes(op_type, inputs, attributes, wanted):
    case = Case(op_type, inputs, **attributes)
    gradients = jax.jit(jax.grad(lambda floats: case(floats)[0].sum()))(case.floats)
    np.testing.assert_allclose(gradients["x0"], wanted, atol=1e-5)


def test_dropout_passes_the_gradient_through_its_mask():
    case = Case("Dropout", [np.ones(64), 0.75, True], outputs=2)

    @ipu_ops.function
    def step(x):
        weights = ipu_ops.Variable(np.ones(64, np.float32), name="weights")
        y, mask = case({"x0": x * weights})
        return ipu_ops.gradients(y.sum(), [weights])[0], mask

    gradient, mask = step(np.ones(64))
    assert 0 < mask.sum() < 32
    np.testing.assert_allclose(gradient, 4 * mask)


@over(*RANDOM, each("Dropout", [np.ones(40), 0.5, True], seed=3))
def test_a_seed_replaces_that_of_the_store(op_type, args, options):
    def draws(store_seed, **changes):
        case = Case(op_type, *args, **options | changes)
        ipu_ops.utils.reset_ipu_seed(store_seed)
        return [np.asarray(case({})[0]).tolist() for _ in range(2)]

    first, second = draws(0)
    assert first != second
    assert draws(0, seed=2 * options["seed"]) != draws(1) == [first, second]


@pytest.mark.parametrize(
    ("opset", "total"),
    [(11, "ReduceSum <axes = [1], keepdims = 0> (e)"), (13, "ReduceSum <keepdims = 0> (e, axes)")],
)
def test_a_log_of_a_sum_of_exponentials_neither_overflows_nor_rounds_to_zero(opset, total):
    model = parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": {opset}]>
        g (float[2, 2] x) => (float[2] y) <int64[1] axes = {{1}}>
        {{ e = Exp(x) s = {total} y = Log(s) }}"""
    )
    y = ipu_ops.layers.Onnx(model)(jnp.array([[0.0, -30], [200, 200]]))
    np.testing.assert_allclose(y, [np.exp(-30), 200 + np.log(2)], rtol=1e-6)
