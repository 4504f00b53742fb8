"""ONNX's operators that rearrange, index, resize, select and take spectra."""

import jax
import numpy as np
import pytest
from onnx import TensorProto, numpy_helper
from onnx_support import check, one_node, reference

from ipu_ops import errors
from ipu_ops.onnx.graph import Graph, opsets_of


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def floats(*values):
    return np.array(values, np.float32)


def case(op_type, opset, *inputs, **options):
    inputs = [None if x is None else np.asarray(x) for x in inputs]
    return pytest.param(op_type, opset, inputs, options, id=f"{op_type}-{opset}")


def fold(op_type, opset, inputs, options):
    model = one_node(op_type, inputs, opset, **options)
    graph = Graph(model.graph, opsets_of(model.opset_import))
    values = graph({f"x{i}": x for i, x in enumerate(inputs) if x is not None})
    return [values[name] for name in graph.outputs]


X, MATRIX, IMAGE, EMPTY = normal(2, 3, 4), normal(3, 4), normal(1, 2, 4, 5), floats()
BOXES = abs(normal(2, 9, 4))
FIELDS = ("op_type", "opset", "inputs", "options")

REARRANGEMENTS = [
    case("Reshape", 6, X, [0, -1, 2]),
    case("Flatten", 6, X),
    case("Flatten", 11, X, axis=-1),
    case("Squeeze", 6, normal(1, 3, 1)),
    case("Squeeze", 11, normal(1, 3, 1), axes=[-1]),
    case("Unsqueeze", 11, X, axes=[-1, 1]),
    case("Transpose", 6, X),
    case("Concat", 6, X, normal(2, 1, 4), axis=1),
    case("Split", 6, X, outputs=2, axis=2, split=[1, 3]),
    case("Split", 18, normal(7), outputs=3, num_outputs=3),
    case("Slice", 6, X, starts=[1, -2], ends=[2**63 - 1, 3]),
    case("Slice", 11, X, [-1, -9], [-(2**63), -9], [-1, 1], [-2, -1]),
    case("Tile", 6, MATRIX, [2, 3]),
    case("Expand", 8, normal(3, 1), [2, 1, 4]),
    case("Pad", 6, MATRIX, pads=[1, -1, 0, 2], value=1.5),
    case("Pad", 6, MATRIX, pads=[1, 2, 2, -1], mode="reflect"),
    case("Pad", 18, MATRIX, [1, 2], np.float32(3), [-1]),
    case("DepthToSpace", 6, normal(1, 8, 2, 3), blocksize=2),
    case("DepthToSpace", 11, normal(1, 8, 2, 3), blocksize=2, mode="CRD"),
    case("SpaceToDepth", 6, normal(1, 2, 4, 6), blocksize=2),
    case("Trilu", 14, X, -1, upper=0),
    case("ConstantOfShape", 9, [2, 3], value=numpy_helper.from_array(np.array([7]))),
    case("Range", 11, 9, -2, -3),
    case("Range", 11, *floats(0.5, 2, 0.4)),
    case("EyeLike", 9, MATRIX, k=1, dtype=TensorProto.INT64),
    case("Gather", 6, X, [[0, 2], [2, 1]], axis=1),
    case("Gather", 11, X, -1, axis=-1),
    case("GatherElements", 11, MATRIX, [[0, -1], [3, 3]], axis=1),
    case("GatherND", 11, X, [[0, -1], [1, 1]]),
    case("GatherND", 12, X, [[[0], [2]], [[1], [1]]], batch_dims=1),
    case("ReverseSequence", 10, X, [2, 1, 2]),
    case("NonZero", 9, MATRIX > 0),
    case("Compress", 9, MATRIX, [True, False, True], axis=1),
    case("Unique", 11, [3, 1, 3, 0, 1], outputs=4, sorted=0),
    case("NonMaxSuppression", 10, BOXES, normal(2, 2, 9), [3], floats(0.1), floats(-0.5)),
]
COMPUTATIONS = [
    case("OneHot", 9, [[0, 2], [5, 1]], 3, floats(-1, 2), axis=1),
    case("OneHot", 11, floats(-1, 2), floats(4), floats(0, 1)),
    case("Scatter", 9, MATRIX, [[2, 0, 1]], normal(1, 3)),
    case("ScatterElements", 16, MATRIX, [[1, 3, -3]], normal(1, 3), axis=1, reduction="mul"),
    case("ScatterND", 11, X, [[1, 0], [0, -1]], normal(2, 4)),
    case("ScatterND", 18, MATRIX, [[1], [1]], normal(2, 4), reduction="max"),
    case("TensorScatter", 24, X, normal(2, 2, 4), [2, 0], mode="circular"),
    case("TopK", 6, X, outputs=2, k=2, axis=1),
    case("TopK", 11, [4, -(2**31), 4, 0], [3], outputs=2, largest=0),
    case("Upsample", 7, IMAGE, scales=[1.0, 1.0, 2.0, 1.5]),
    case("Upsample", 9, IMAGE, floats(1, 1, 2, 1.5), mode="linear"),
    case("Resize", 10, IMAGE, floats(1, 1, 0.6, 1.4), mode="linear"),
    case("Resize", 11, IMAGE, EMPTY, EMPTY, [1, 2, 7, 3], mode="cubic", exclude_outside=1),
    case("Resize", 18, IMAGE, None, None, [3, 2], mode="linear", antialias=1, axes=[2, 3]),
    case("DFT", 17, normal(1, 5, 1), 8, onesided=1),
    case("DFT", 20, normal(1, 3, 4, 2), inverse=1),
    case("STFT", 17, normal(2, 16, 1), 3, normal(8)),
    case("MelWeightMatrix", 17, 8, 64, 8000, *floats(100, 3800)),
]


@pytest.mark.parametrize(FIELDS, REARRANGEMENTS + COMPUTATIONS)
def test_values_and_gradients(op_type, opset, inputs, options):
    constant = op_type in ("Range", "NonMaxSuppression", "EyeLike", "MelWeightMatrix")
    gradient = not constant and any(x is not None and x.dtype.kind == "f" for x in inputs)
    check(op_type, inputs, opset, gradient=gradient, **options)


@pytest.mark.parametrize(FIELDS, REARRANGEMENTS)
def test_constants_keep_their_onnx_types(op_type, opset, inputs, options):
    given = {f"x{i}": x for i, x in enumerate(inputs) if x is not None}
    expected = reference(one_node(op_type, inputs, opset, **options), given)
    for result, wanted in zip(fold(op_type, opset, inputs, options), expected, strict=True):
        assert isinstance(result, np.ndarray)
        np.testing.assert_allclose(result, wanted, rtol=1e-6, strict=True)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(
    "transformation",
    ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_crop_and_resize"],
)
def test_resize_coordinates(mode, transformation):
    inputs = [IMAGE, floats(0, 0, 0.2, -0.3, 1, 1, 0.9, 1.2), EMPTY, [1, 2, 1, 8]]
    options = {"coordinate_transformation_mode": transformation, "extrapolation_value": 9.0}
    check("Resize", inputs, 11, mode=mode, **options)


def test_an_inexact_scale_does_not_decide_the_nearest_element():
    check("Resize", [normal(5), None, floats(0.6)], 13, nearest_mode="floor")


def test_resize_10_rounds_up_when_shrinking():
    (y,) = fold("Resize", 10, [np.arange(10), floats(0.7)], {})
    np.testing.assert_array_equal(y, [0, 2, 3, 5, 6, 8, 9])


@pytest.mark.parametrize(("dtype", "mean"), [(np.int8, -111), (np.float32, -331 / 3)])
def test_scattered_mean_includes_the_original(dtype, mean):
    inputs = [np.array([-100, 5], dtype), np.array([[0], [0]]), np.array([-110, -121], dtype)]
    (y,) = fold("ScatterND", 29, inputs, {"reduction": "mean"})
    np.testing.assert_allclose(y, np.array([mean, 5], dtype), rtol=1e-6, strict=True)


def test_scattered_factors_may_be_constants():
    x, indices, factors = floats(1, 2), np.array([1, 1]), floats(3, 4)
    model = one_node("ScatterElements", [x, indices, factors], 18, reduction="mul")
    graph = Graph(model.graph, opsets_of(model.opset_import))
    scatter = jax.jit(lambda x: graph({"x0": x, "x1": indices, "x2": factors})["y0"])
    assert scatter(x).tolist() == [1, 24]


@pytest.mark.parametrize(
    FIELDS,
    [
        case("Reshape", 13, X, [5, -1]),
        case("Reshape", 13, X, [-2, 4]),
        case("Flatten", 13, X, axis=4),
        case("Split", 13, X, outputs=2, axis=1),
        case("Slice", 13, X, [0], [1], [0], [0]),
        case("Tile", 13, X, [2]),
        case("Range", 11, 0, 1, 0),
        case("Gather", 13, X, [2]),
        case("ScatterND", 13, MATRIX, [[3]], normal(1, 4)),
        case("ScatterND", 13, MATRIX, [[0]], normal(1, 1)),
        case("Resize", 13, IMAGE, None, floats(2, 2)),
    ],
)
def test_invalid_nodes_are_refused(op_type, opset, inputs, options):
    with pytest.raises(errors.InvalidArgumentError, match=op_type):
        fold(op_type, opset, inputs, options)
