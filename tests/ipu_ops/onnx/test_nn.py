import jax
import numpy as np
import pytest
from onnx import TensorProto
from onnx_support import check, one_node, reference

from ipu_ops import errors
from ipu_ops.onnx.graph import Graph, opsets_of


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def integers(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max, shape, dtype)


def run(op_type, inputs, opset, outputs=1, training=False, **attributes):
    inputs = [None if x is None else np.asarray(x) for x in inputs]
    model = one_node(op_type, inputs, opset, outputs, **attributes)
    graph = Graph(model.graph, opsets_of(model.opset_import))
    values = graph({f"x{i}": x for i, x in enumerate(inputs)}, training=training)
    return [values[name] for name in graph.outputs]


def case(op_type, inputs, opset, **options):
    return pytest.param(op_type, inputs, opset, options, id=f"{op_type}-{opset}")


X, LINE = normal(2, 4, 6, 5), normal(2, 4, 7)
STATISTICS = [normal(4), normal(5)[:4], normal(6)[:4], np.exp(normal(7)[:4])]
ROIS = np.float32([[0.37, 1.1, 3.9, 4.6], [2.2, 2.1, 2.6, 2.8], [-40.3, -3.2, 31.1, 60.7]])
POOL = {"kernel_shape": [3, 2], "strides": [2, 2]}


def sequence(gates, directions, lengths=None):
    weights = [normal(directions, gates * 2, 3), normal(directions, gates * 2, 2)]
    lengths = lengths and np.int32(lengths)
    state = normal(directions, 3, 2)
    return [normal(4, 3, 3), *weights, normal(directions, gates * 4), lengths, state]


DIFFERENTIABLE = [
    case(
        "Conv", [X, normal(6, 2, 3, 2), normal(6)], 7, group=2, pads=[1, 0, 2, 1], dilations=[2, 1]
    ),
    case(
        "ConvTranspose",
        [X, normal(4, 3, 3, 2), normal(6)],
        10,
        group=2,
        strides=[2, 3],
        pads=[1, 0, 3, 1],
        output_padding=[1, 2],
    ),
    case("MaxPool", [X], 7, **POOL, pads=[1, 0, 1, 1]),
    case("MaxPool", [X], 10, outputs=2, **POOL, dilations=[1, 2], ceil_mode=1, pads=[1, 1, 0, 0]),
    case("AveragePool", [X], 10, **POOL, ceil_mode=1, pads=[0, 1, 0, 0]),
    case("LpPool", [X], 11, **POOL, p=3),
    case("BatchNormalization", [X, *STATISTICS], 15, outputs=3, training_mode=1, momentum=0.7),
    case("LpNormalization", [LINE], 7, axis=1),
    case(
        "LSTM",
        [*sequence(4, 2, [4, 0, 2]), -normal(2, 3, 2), normal(2, 6)],
        7,
        outputs=3,
        hidden_size=2,
        direction="bidirectional",
    ),
]
FORWARD = [
    case("GlobalMaxPool", [LINE], 7),
    case("BatchNormalization", [X, *STATISTICS], 9, epsilon=0.1),
    case("InstanceNormalization", [LINE, *STATISTICS[:2]], 7),
    case("LayerNormalization", [LINE, normal(4, 7), normal(7)], 17, axis=1),
    case("GridSample", [X, normal(2, 3, 2, 2)], 16),
    case("AffineGrid", [normal(1, 2, 3), [1, 1, 3, 2]], 20, align_corners=1),
    case("AffineGrid", [normal(2, 3, 4), [2, 1, 1, 2, 3]], 20),
    case("RoiAlign", [X, ROIS, np.int64([1, 0, 1])], 10, output_height=2, output_width=3),
    case("LRN", [X], 7, size=3, alpha=0.5),
    case("GRU", sequence(3, 1, [4, 1, 2]), 7, outputs=2, hidden_size=2, direction="reverse"),
    case("Conv", [LINE, normal(3, 4, 4)], 11, auto_pad="SAME_LOWER", strides=[2]),
    case("ConvTranspose", [LINE, normal(4, 2, 3)], 11, auto_pad="SAME_UPPER", strides=[2]),
    case("ConvTranspose", [LINE, normal(4, 2, 3)], 10, output_shape=[14], strides=[2]),
    case(
        "ConvInteger",
        [integers(np.uint8, 1, 2, 4, 4), integers(np.uint8, 3, 2, 2, 2), np.uint8(9)],
        10,
        pads=[1, 1, 0, 0],
    ),
    case(
        "QLinearConv",
        [
            integers(np.uint8, 1, 2, 4, 4),
            np.float32(0.02),
            np.uint8(120),
            integers(np.uint8, 2, 2, 2, 2),
            np.float32([0.01, 0.03]),
            np.uint8([128, 128]),
            np.float32(0.07),
            np.uint8(100),
            np.int32([500, -70]),
        ],
        10,
    ),
    case("MaxPool", [X], 8, outputs=2, **POOL, storage_order=1, auto_pad="SAME_UPPER"),
    case("MaxPool", [integers(np.int8, 1, 2, 5, 5)], 12, **POOL, pads=[1, 1, 1, 1]),
    case("AveragePool", [X], 7, **POOL, count_include_pad=1, pads=[1, 1, 2, 0]),
    case("AveragePool", [X], 10, **POOL, count_include_pad=1, ceil_mode=1),
    case("AveragePool", [X], 19, **POOL, count_include_pad=1, ceil_mode=1, pads=[1, 1, 1, 1]),
    case("GlobalAveragePool", [X], 7),
    case("GlobalLpPool", [X], 7, p=3),
    case(
        "MaxUnpool",
        [normal(1, 2, 2), np.int64([[[1, 2], [4, 7]]])],
        9,
        kernel_shape=[2],
        strides=[2],
    ),
    case(
        "Col2Im",
        [normal(2, 8, 6), np.int64([3, 4]), np.int64([2, 2])],
        18,
        strides=[1, 2],
        pads=[1, 0, 0, 1],
    ),
    case("BatchNormalization", [LINE, *[np.exp(normal(4, 7))] * 4], 7, spatial=0),
    case("LpNormalization", [np.float32([[0, 0], [1, -3]])], 7, p=1),
    case("MaxRoiPool", [X, np.c_[np.float32([1, 0, 1]), ROIS]], 7, pooled_shape=[2, 4]),
    case("Dropout", [X], 7),
    case("GridSample", [X, normal(2, 3, 2, 2)], 16, mode="bicubic", padding_mode="reflection"),
    case(
        "GridSample",
        [X, normal(2, 3, 2, 2)],
        20,
        mode="nearest",
        padding_mode="border",
        align_corners=1,
    ),
    case("RoiAlign", [X, ROIS, np.int64([1, 0, 1])], 16, output_height=2, mode="max"),
    case(
        "RNN",
        sequence(1, 2, [4, 1, 2]),
        7,
        outputs=2,
        hidden_size=2,
        direction="bidirectional",
        activations=["Relu", "Softsign"],
        clip=1.5,
    ),
    case("GRU", sequence(3, 1), 7, outputs=2, hidden_size=2, linear_before_reset=1, clip=0.8),
    case("LSTM", sequence(4, 1), 7, outputs=3, hidden_size=2, clip=0.4, input_forget=1),
    case(
        "LSTM",
        sequence(4, 1),
        7,
        hidden_size=2,
        activations=["HardSigmoid", "Elu", "ScaledTanh"],
        activation_alpha=[0.3, 0.7, 1.2],
        activation_beta=[0.4, 0.6],
    ),
]


@pytest.mark.parametrize(("op_type", "inputs", "opset", "options"), DIFFERENTIABLE)
def test_values_and_gradients(op_type, inputs, opset, options):
    check(op_type, inputs, opset, gradient=True, **options)


@pytest.mark.parametrize(("op_type", "inputs", "opset", "options"), FORWARD)
def test_values(op_type, inputs, opset, options):
    check(op_type, inputs, opset, **options)


@pytest.mark.parametrize(
    ("op_type", "inputs", "options", "message"),
    [
        ("Conv", [X, normal(2, 4, 7, 1)], {}, "does not fit"),
        ("Conv", [X, normal(2, 4, 1, 1), normal(1)], {}, r"bias must have the shape \(2,\)"),
        ("MaxPool", [X], {"kernel_shape": [2]}, "2 spatial axes"),
        ("MaxPool", [X], {**POOL, "auto_pad": "SAME"}, "auto_pad must be"),
        ("BatchNormalization", [X, normal(3), *STATISTICS[1:]], {}, r"\(4,\), not \(3,\)"),
        ("Dropout", [X], {"ratio": 1.0}, r"in \[0, 1\)"),
        ("LSTM", sequence(3, 1), {}, "W must have the shape"),
    ],
)
def test_invalid_nodes(op_type, inputs, options, message):
    with pytest.raises(errors.InvalidArgumentError, match=message):
        run(op_type, inputs, 10, **options)


def test_batch_normalization_with_five_outputs_uses_the_batch():
    y, *statistics = run("BatchNormalization", [X, *STATISTICS], 9, outputs=5, momentum=0.75)
    mean, variance = X.mean((0, 2, 3)), X.var((0, 2, 3))
    moved = [0.75 * STATISTICS[2] + 0.25 * mean, 0.75 * STATISTICS[3] + 0.25 * variance]
    np.testing.assert_allclose(statistics, [*moved, mean, variance], atol=1e-6)
    (wanted,) = run("BatchNormalization", [X, *STATISTICS[:2], mean, variance], 9)
    np.testing.assert_allclose(y, wanted, atol=1e-5)


def test_half_precision_statistics_do_not_overflow():
    x, one = np.float16([[[-400, 400]]]), np.float16([1])
    (y,) = run("InstanceNormalization", [x, one, one], 7)
    np.testing.assert_array_equal(y, np.float16([[[0, 2]]]), strict=True)


@pytest.mark.parametrize(
    ("opset", "extra", "options"),
    [(7, [], {"ratio": 0.25, "training": True}), (13, [np.float32(0.25), np.True_], {})],
)
def test_dropout_scales_what_a_fresh_mask_keeps(opset, extra, options):
    x = normal(4000)
    (y, mask), (_, other) = (run("Dropout", [x, *extra], opset, 2, **options) for _ in range(2))
    assert mask.dtype == (bool if opset >= 10 else x.dtype)
    assert np.mean(mask) == pytest.approx(0.75, abs=0.03)
    assert not np.array_equal(mask, other)
    np.testing.assert_allclose(y, x * mask / 0.75, rtol=1e-6)


@pytest.mark.parametrize(
    ("op_type", "inputs", "options", "dtype", "mean", "deviation"),
    [
        ("RandomNormal", [], {"shape": [4000], "mean": 2.0, "scale": 0.5}, "float32", 2, 0.5),
        ("RandomNormalLike", [normal(4000)], {"dtype": TensorProto.DOUBLE}, "float64", 0, 1),
        ("RandomUniform", [], {"shape": [4000], "low": 1.0, "high": 4.0}, "float32", 2.5, 0.87),
        ("RandomUniformLike", [normal(4000)], {}, "float32", 0.5, 0.29),
        ("Bernoulli", [np.full(4000, 0.2, "f")], {"dtype": TensorProto.BOOL}, "bool", 0.2, 0.4),
        ("Multinomial", [np.log(np.float32([[1, 4]]))], {"sample_size": 4000}, "int32", 0.8, 0.4),
    ],
)
def test_distributions(op_type, inputs, options, dtype, mean, deviation):
    (sample,) = map(np.asarray, run(op_type, inputs, 15, **options))
    assert (sample.size, sample.dtype) == (4000, dtype)
    assert (sample.mean(), sample.std()) == pytest.approx((mean, deviation), abs=0.05)


@pytest.mark.parametrize("mode", [np.array, jax.numpy.array], ids=["constant", "computed"])
def test_dropout_is_the_identity_unless_its_input_says_training(mode):
    model = one_node("Dropout", [X, np.array(0.5), np.array(False)], 13, outputs=2)
    graph = Graph(model.graph, opsets_of(model.opset_import))
    values = graph({"x0": X, "x1": np.array(0.5), "x2": mode(False)}, training=True)
    np.testing.assert_array_equal(values["y0"], X)
    assert values["y1"].all()


def test_batch_first_layout_is_a_transpose():
    x, w, r, bias, lengths, h = inputs = sequence(1, 2, [4, 1, 2])
    options = {"outputs": 2, "hidden_size": 2, "direction": "bidirectional"}
    given = {f"x{i}": value for i, value in enumerate(inputs)}
    y, final = reference(one_node("RNN", inputs, 14, **options), given)
    swapped = [x.swapaxes(0, 1), w, r, bias, lengths, h.swapaxes(0, 1)]
    results = run("RNN", swapped, 14, layout=1, **options)
    np.testing.assert_allclose(results[0], y.transpose(2, 0, 1, 3), atol=1e-5)
    np.testing.assert_allclose(results[1], final.swapaxes(0, 1), atol=1e-5)


@pytest.mark.parametrize(
    "attributes",
    [{}, {"pads": [1, 0, 2, 1], "strides": [2, 3]}, {"dilations": [2, 1], "pads": [0, 2, 1, 0]}],
)
@pytest.mark.parametrize("groups", [1, 2])
def test_integer_convolution_as_a_gpu_runs_it(attributes, groups, monkeypatch):
    monkeypatch.setattr("ipu_ops.onnx.operators.convolution.is_for_cpu", lambda node: False)
    inputs = [integers(np.uint8, 2, 3 * groups, 7, 6), integers(np.uint8, 4, 3, 3, 2), np.uint8(9)]
    check("ConvInteger", inputs, 10, tolerance=0, group=groups, **attributes)
