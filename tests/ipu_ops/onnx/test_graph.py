"""What a front end may ask of a node: its output types, and forms not tuned for a CPU."""

import jax
import numpy as np
import pytest
from onnx_support import one_node

from ipu_ops import VariableStore, next_rng_key
from ipu_ops.onnx.graph import Graph, opsets_of
from ipu_ops.utils import reset_ipu_seed

IMAGES = np.ones((1, 2, 4, 4), np.float32)


def graph_of(op_type, inputs, **attributes):
    model = one_node(op_type, inputs, 17, **attributes)
    return Graph(model.graph, opsets_of(model.opset_import))


def abstract_output(op_type, *constants, **attributes):
    (node,) = graph_of(op_type, [IMAGES, *constants], **attributes).steps
    inputs = [jax.ShapeDtypeStruct(IMAGES.shape, IMAGES.dtype), *constants]
    (output,) = node.abstract_eval(dict(zip(node.proto.input, inputs, strict=True))).values()
    return output


def test_abstract_eval_reads_shapes_from_constants():
    assert abstract_output("Reshape", np.array([8, -1])) == jax.ShapeDtypeStruct((8, 4), "float32")


def test_abstract_eval_keeps_constants_and_64_bit_types():
    assert abstract_output("Shape").tolist() == [1, 2, 4, 4]
    assert abstract_output("ArgMax").dtype == np.int64


def test_abstract_eval_leaves_the_random_stream_alone():
    def key_after(action):
        with VariableStore():
            reset_ipu_seed(1)
            action()
            return jax.random.key_data(next_rng_key()).tolist()

    assert key_after(lambda: abstract_output("RandomNormalLike")) == key_after(lambda: None)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="Other backends never transpose.")
@pytest.mark.parametrize("optimize", [True, False])
def test_pooling_moves_the_channels_only_when_optimized_for_cpu(optimize):
    graph = graph_of("MaxPool", [IMAGES], kernel_shape=[2, 2])
    run = jax.make_jaxpr(lambda x: graph({"x0": x}, optimize_for_cpu=optimize)[graph.outputs[0]])
    assert ("transpose" in str(run(IMAGES))) == optimize
