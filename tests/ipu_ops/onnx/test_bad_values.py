"""A bad value does no harm where an operator does not read it, and raises if it has no result."""

import functools

import jax
import numpy as np
import pytest
from onnx_support import check, one_node

import ipu_ops
from ipu_ops import errors
from ipu_ops.onnx.graph import Graph, opsets_of
from ipu_ops.onnx.registry import GRAPHCORE


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def function_of(op_type, inputs, domain="", **attributes):
    model = one_node(op_type, inputs, 16, 1, **attributes)
    model.graph.node[0].domain = domain
    model.opset_import.add(domain=GRAPHCORE, version=1)
    graph = Graph(model.graph, opsets_of(model.opset_import))
    return lambda *xs: graph({f"x{i}": x for i, x in enumerate(xs)})[graph.outputs[0]]


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_grid_sample_pads_with_zeros_beside_a_nan(mode):
    image = normal(1, 1, 6, 6)
    image[..., 0, 0] = np.nan
    check(
        "GridSample", [image, np.float32([[[[-5, -5], [0.7, 0.7], [-0.8, -0.8]]]])], 16, mode=mode
    )


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("mode", ["avg", "max"])
def test_roi_align_reads_only_its_regions(mode, value):
    clean = normal(1, 2, 8, 8)
    spoilt = clean.copy()
    spoilt[0, 0, 0, 0] = value
    rois = np.float32([[3.2, 3.1, 6.4, 6.7], [-9, -9, -5, -5], [0, 0, 2, 2]]), np.zeros(3, np.int64)
    align = jax.jit(function_of("RoiAlign", [clean, *rois], mode=mode, output_height=2))
    result, expected = align(spoilt, *rois), align(clean, *rois)
    np.testing.assert_allclose(result[:2], expected[:2], atol=1e-6)
    np.testing.assert_allclose(result[2, 1], expected[2, 1], atol=1e-6)
    assert not np.isfinite(result[2, 0, 0, 0])


LENGTHS = np.int32([3, 1])
RECURRENT = {
    "RNN": ("RNN", "", [normal(1, 2, 3), normal(1, 2, 2), normal(1, 4)]),
    "GRU": ("GRU", "", [normal(1, 6, 3), normal(1, 6, 2), normal(1, 12)]),
    "LSTM": ("LSTM", "", [normal(1, 8, 3), normal(1, 8, 2), normal(1, 16)]),
    "Graphcore's": ("LSTM", GRAPHCORE, [normal(4, 5, 2), normal(4, 2), normal(2, 2, 2)]),
}


@pytest.mark.parametrize(("op_type", "domain", "weights"), RECURRENT.values(), ids=RECURRENT)
def test_padding_of_a_sequence_does_not_reach_gradients(op_type, domain, weights):
    clean = normal(3, 2, 3)
    padded = clean.copy()
    padded[1:, 1] = np.nan
    run = function_of(op_type, [clean, *weights, LENGTHS], domain)
    gradients = jax.jit(jax.grad(lambda xs: run(*xs, LENGTHS).sum()))
    got, wanted = gradients([padded, *weights]), gradients([clean, *weights])
    jax.tree.map(functools.partial(np.testing.assert_allclose, equal_nan=False), got, wanted)


@pytest.mark.parametrize(("op_type", "domain", "weights"), RECURRENT.values(), ids=RECURRENT)
def test_a_length_beyond_the_sequence_is_refused(op_type, domain, weights):
    inputs = [normal(2, 2, 3), *weights, LENGTHS]
    with pytest.raises(errors.InvalidArgumentError, match="length 3 is not from 0 to 2"):
        function_of(op_type, inputs, domain)(*inputs)


@pytest.mark.parametrize(
    ("op_type", "domain", "expected"),
    [("Div", "", -3), ("Mod", "", 1), ("Fmod", GRAPHCORE, -1), ("Remainder", GRAPHCORE, 1)],
)
def test_an_integer_is_not_divided_by_zero(op_type, domain, expected):
    x, y = np.int32([-7]), np.int32([2])
    divide = function_of(op_type, [x, y], domain)
    for run in (divide, ipu_ops.function(divide)):
        assert run(x, y) == expected
        with pytest.raises(errors.InvalidArgumentError, match="divided by zero"):
            run(x, 0 * y)
