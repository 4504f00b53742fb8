"""One-node ONNX models, checked against onnxruntime and finite differences."""

import jax
import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

from ipu_ops.onnx.graph import Graph, opsets_of


def one_node(op_type, inputs, opset, outputs=1, **attributes):
    """A model whose inputs are x0, x1 and so on. `None` skips one."""
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    results = [f"y{i}" for i in range(outputs)]
    declared = [
        helper.make_tensor_value_info(name, numpy_helper.from_array(x).data_type, x.shape)
        for name, x in zip(names, inputs, strict=True)
        if name
    ]
    node = helper.make_node(op_type, names, results, **attributes)
    graph = helper.make_graph(
        [node], op_type, declared, list(map(helper.make_empty_tensor_value_info, results))
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def reference(model, given):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1  # The threads of a pool spin while they wait.
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, given)


def check(op_type, inputs, opset, outputs=1, gradient=False, tolerance=1e-4, **attributes):
    """Compares a traced node with onnxruntime.

    With `gradient`, it also compares a derivative in float64 with a central difference.
    """
    inputs = [None if x is None else np.asarray(x) for x in inputs]
    model = one_node(op_type, inputs, opset, outputs, **attributes)
    graph = Graph(model.graph, opsets_of(model.opset_import))
    given = {f"x{i}": x for i, x in enumerate(inputs) if x is not None}
    traced = {name: x for name, x in given.items() if name not in graph.static_values()}

    def run(traced):
        values = graph(given | traced)
        return [values[name] for name in graph.outputs]

    with jax.enable_x64(True):
        results = list(map(np.asarray, jax.jit(run)(traced)))
    for result, wanted in zip(results, reference(model, given), strict=True):
        assert result.dtype == wanted.dtype
        assert result.shape == wanted.shape
        np.testing.assert_allclose(result, wanted, rtol=tolerance, atol=tolerance)
    if gradient:
        floats = {k: np.float64(x) for k, x in traced.items() if x.dtype.kind == "f"}
        check_gradient(lambda floats: run(traced | floats), floats)


def check_gradient(fn, point):
    rng = np.random.default_rng(0)
    direction = {name: rng.normal(size=np.shape(x)) for name, x in point.items()}

    def loss(values):
        return sum(jax.numpy.sin(y).sum() for y in fn(values) if y.dtype.kind == "f")

    with jax.enable_x64(True):
        value_and_grad = jax.jit(jax.value_and_grad(loss))
        grads = value_and_grad(point)[1]
        moved = ({k: x + step * direction[k] for k, x in point.items()} for step in (1e-6, -1e-6))
        ahead, behind = (float(value_and_grad(values)[0]) for values in moved)
    slope = sum(np.vdot(np.asarray(grads[name]), direction[name]) for name in point)
    np.testing.assert_allclose(slope, (ahead - behind) / 2e-6, rtol=1e-4, atol=1e-5)
