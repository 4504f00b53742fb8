"""The Builder's models are checked by ONNX's checker and run by onnxruntime."""

import copy
import inspect

import jax
import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from popart_support import inference
from popart_support import run as run_session

import ipu_ops
from ipu_estimator import popart
from ipu_estimator.popart.models import annotations


def parse(builder):
    return onnx.load_from_string(builder.getModelProto())


def run(builder, outputs, feeds):
    """Runs the model, and checks the types and shapes that the builder gave for its outputs."""
    for id in outputs:
        builder.addOutputTensor(id)
    onnx.checker.check_model(builder.getModelProto())
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    results = onnxruntime.InferenceSession(builder.getModelProto(), options).run(outputs, feeds)
    for id, result in zip(outputs, results, strict=True):
        assert builder.getTensorShape(id) == list(result.shape)
        assert builder.getTensorDtypeString(id) == result.dtype.name
    return results


def floats(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


@pytest.fixture
def builder():
    return popart.Builder()


@pytest.fixture
def x(builder):
    return builder.addInputTensor(popart.TensorInfo("FLOAT", [1, 2, 4, 4]))


def test_ids_follow_scopes_and_take_the_first_free_suffix(builder, x):
    assert [x, builder.addInputTensor("FLOAT", [1], "input/2")] == ["input", "input/2"]
    assert [builder.addInputTensor(np.float32, [1]) for _ in "ab"] == ["input/1", "input/3"]
    assert builder.addInitializedInputTensor(floats(1)) == "init_input"
    with builder.nameScope("a"), builder.nameScope("b"):
        assert builder.addInputTensor("INT32", [], debugPrefix="n") == "a/b/n"
        assert builder.aiOnnx.split([x], 2, 1, debugName="cut") == ["a/b/Split:0", "a/b/Split:1"]
    assert builder.aiOnnx.add([x, x], "sum") == "Add:0"
    assert builder.createSubgraphBuilder().aiOnnx.add([x, x]) == "Add:0/1"
    assert [node.name for node in parse(builder).graph.node] == ["a/b/cut", "sum"]


def test_a_loaded_model_keeps_its_ids_and_opset(builder, x, tmp_path):
    y = builder.aiOnnxOpset9.relu([x], "same")
    builder.saveModelProto(path := tmp_path / "é b.onnx")
    loaded = popart.Builder(path, opsets={"ai.onnx": 11})
    loaded.virtualGraph(y, 1)
    z = loaded.aiOnnx.relu([y], "same")
    assert (z, loaded.aiOnnx.version, loaded.getVirtualGraph(y)) == ("Relu:0/1", 9, 1)
    data = floats(1, 2, 4, 4)
    np.testing.assert_array_equal(run(loaded, [z], {x: data})[0], np.maximum(data, 0))
    assert [file.name for file in tmp_path.iterdir()] == [path.name]


@pytest.mark.parametrize(
    ("opset", "name", "expected"),
    [
        (10, "conv", "args dilations group kernel_shape pads strides"),
        (10, "gemm", "args alpha beta transA transB"),
        (7, "maxpool", "args kernel_shape pads strides"),
        (10, "split", "args num_outputs axis split"),
        (10, "logical_if", "args num_outputs else_branch then_branch"),
        (9, "slice", "args ends starts axes"),
        (10, "constant", "value"),
        (11, "constant", "value is_value_sparse"),
    ],
)
def test_positional_arguments(builder, opset, name, expected):
    method = getattr(getattr(builder, f"aiOnnxOpset{opset}"), name)
    parameters = inspect.signature(method).parameters.values()
    positional = [p.name for p in parameters if p.kind is not p.KEYWORD_ONLY]
    assert positional == [*expected.split(), "debugContext"]


def test_every_operator_of_every_opset_has_a_method():
    for version in range(6, onnx.defs.onnx_opset_version() + 1):
        ops = popart.Builder(opsets={"ai.onnx": version}).aiOnnx
        names = set(dir(ops)) - {"version"}
        assert {"logical_not", "matmul"} <= names
        assert all("debugContext" in inspect.signature(getattr(ops, n)).parameters for n in names)


@pytest.mark.parametrize("opset", [7, 10, 11, 13, 18, 21])
def test_a_network_runs_with_the_shapes_that_were_inferred(opset):
    builder = popart.Builder(opsets={"ai.onnx": opset})
    ops, data = builder.aiOnnx, floats(2, 3, 6, 6)
    x = builder.addInputTensor(popart.TensorInfo(data))
    w = builder.addInitializedInputTensor(floats(4, 3, 3, 3))
    y = ops.conv([x, w], [], np.int64(1), [], np.array([1, 1, 1, 1]), (2, 2))
    y = builder.reshape_const(ops, [ops.leakyrelu([y], 1)], [2, -1])
    [kept] = ops.dropout([y], 1)
    halves = ops.split([kept], 2, axis=1)
    like = ops.reshape([y, ops.shape([ops.transpose([y])])])
    noise = ops.randomnormal([2, 5])
    outputs = [*halves, like, ops.cast([y], "FLOAT16"), ops.argmax([y], keepdims=False), noise]
    assert run(builder, outputs, {x: data})[2].shape == (36, 2)


def test_shapes_follow_from_chains_of_constants(builder, x):
    ops = builder.aiOnnx
    size = builder.addInitializedInputTensor(np.array([3]))
    for _ in range(5):
        size = ops.identity([size])
    filled = ops.constantofshape([ops.add([size, size])], np.array(7, np.int32))
    values, indices = ops.topk([x, size])
    results = run(builder, [filled, values, indices], {x: floats(1, 2, 4, 4)})
    assert results[0].tolist() == [7] * 6


@settings(max_examples=20)
@given(
    dtype=st.sampled_from(["f2", "f4", ">f4", "f8", "i1", "i4", "i8", "u4", "?"]),
    shape=st.lists(st.integers(0, 3), max_size=3),
)
def test_initializers_are_copied_from_any_layout(dtype, shape):
    array = np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype).T
    builder, expected = popart.Builder(), array.copy()
    id = builder.addInitializedInputTensor(array)
    array[...] = 0
    [tensor] = parse(builder).graph.initializer
    np.testing.assert_array_equal(onnx.numpy_helper.to_array(tensor), expected)
    assert len(tensor.float_data) == array.size * dtype.endswith("f4")
    assert builder.getTensorShape(id) == list(array.shape)
    assert builder.getTensorDtypeString(id) == array.dtype.name
    assert builder.getInputTensorIds() == [id] and builder.isInitializer(id)
    assert builder.getTrainableTensorIds() == [id] * ("f" in dtype)


def test_random_operators_leave_the_users_stream_alone(builder, x):
    with ipu_ops.VariableStore():
        expected = jax.random.key_data(ipu_ops.next_rng_key())
    with ipu_ops.VariableStore():
        assert builder.getTensorShape(builder.aiOnnx.randomuniformlike([x])) == [1, 2, 4, 4]
        np.testing.assert_array_equal(jax.random.key_data(ipu_ops.next_rng_key()), expected)


def test_branches_and_loops_read_their_parents(builder, x):
    condition = builder.addInputTensor("BOOL", [])
    then, otherwise, body = (builder.createSubgraphBuilder() for _ in range(3))
    then.addInputTensorFromParentGraph(x)
    then.addOutputTensor(then.aiOnnx.neg([x]))
    two = otherwise.addInitializedInputTensor(np.float32(2))
    otherwise.addOutputTensor(otherwise.aiOnnx.mul([x, two]))
    [picked] = builder.aiOnnx.logical_if([condition], 1, otherwise, then)
    body.addInputTensor("INT64", [])
    going, total = body.addInputTensor("BOOL", []), body.addUntypedInputTensor()
    body.addOutputTensor(body.aiOnnx.identity([going]))
    body.addOutputTensor(body.aiOnnx.add([total, picked]))
    count, true = (builder.aiOnnx.constant(np.array(value)) for value in (3, True))
    [y] = builder.aiOnnx.loop([count, true, x], 1, body)
    data = floats(1, 2, 4, 4)
    [result] = run(builder, [y], {x: data, condition: np.array(False)})
    np.testing.assert_allclose(result, 7 * data, rtol=1e-6)
    with pytest.raises(popart.popart_exception, match=r"passes 4 inputs .* takes 3"):
        builder.aiOnnx.loop([count, true, x, x], 1, body)


def test_graphcore_and_custom_nodes(builder, x):
    assert builder.getTensorShape(builder.aiGraphcore.l1loss([x], 0.1)) == []
    [y] = builder.customOp("Cube", 2, "com.acme", [x], {"power": np.int32(3)})
    assert builder.getInt64NodeAttribute("power", {y}) == 3
    opsets = {entry.domain: entry.version for entry in parse(builder).opset_import}
    assert opsets == {"": 10, "ai.graphcore": 1, "com.acme": 2}


def test_failed_inference_is_not_a_build_error(builder):
    a, b = builder.addInputTensor("FLOAT", [3]), builder.addInputTensor("FLOAT16", [2])
    y = builder.aiOnnx.relu([builder.aiOnnx.add([a, b])])
    builder.addOutputTensor(y)
    assert popart.Builder(builder.getModelProto()).getOutputTensorIds() == [y]
    with pytest.raises(popart.popart_exception, match=r"'Relu:0' is not known: Add"):
        builder.getTensorShape(y)


def test_scopes_nest_and_tag_their_nodes(builder, x):
    with builder.virtualGraph(1), builder.pipelineStage(2), builder.pingPongPhase(3):
        with builder.virtualGraph(0), builder.recomputeOutput(popart.RecomputeType.Recompute):
            inner = builder.aiOnnx.relu([x])
            [kept] = builder.checkpointOutput([inner])
        assert (builder.getVirtualGraph(), builder.getExecutionPhase()) == (1, 3)
    assert not builder.hasVirtualGraph()
    builder.pipelineStage({kept}, 5)
    tags = [{a.name: a.i for a in node.attribute} for node in parse(builder).graph.node]
    shared = {"__ipu_number": 0, "__execution_phase": 3}
    assert tags == [
        shared | {"__pipeline_stage": 2, annotations.RECOMPUTE: 2},
        shared | {"__pipeline_stage": 5, annotations.RECOMPUTE: 1},
    ]


@pytest.mark.parametrize(
    ("kind", "value"),
    {
        "Int64": 3,
        "Int64Vector": [1, 2],
        "Float": 0.5,
        "FloatVector": [0.5, 2.0],
        "String": "é",
        "StringVector": ["a", "b"],
    }.items(),
)
def test_attributes_round_trip(builder, x, kind, value):
    node = set(builder.aiOnnx.dropout([x], 2))
    builder.addNodeAttribute("note", value, node)
    assert getattr(builder, f"get{kind}NodeAttribute")("note", node) == value
    with pytest.raises(popart.popart_exception, match="already has the attribute 'note'"):
        builder.addNodeAttribute("note", value, node)
    builder.removeNodeAttribute("note", node)
    assert builder.getAllNodeAttributeNames(node) == []


def test_hints_are_stored(builder, x):
    with builder.schedulePriority(2), builder.outlineAttributes({"layer": "1"}):
        y = builder.aiOnnx.matmul([x, x])
    assert builder.getPartialsType(y) == "FLOAT"
    builder.setPartialsType(y, "HALF")
    builder.setAvailableMemoryProportion(y, 1)
    builder.setSerializeMatMul({y}, "output_channels", 2)
    builder.setInplacePreferences(y, {"AddLhsInplace": 10})
    builder.excludePatterns(y, ["InPlace"])
    assert builder.getPartialsType(y) == "HALF"
    assert builder.getFloatNodeAttribute("__available_memory", y) == 1
    assert len(builder.getAllNodeAttributeNames(y)) == 10


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda b, x: b.aiOnnx.relu(["nope"]), "'nope'.*'input', 'w'"),
        (lambda b, x: b.aiOnnx.relu(x), "a list of tensor ids"),
        (lambda b, x: b.aiOnnx.conv([x]), "Conv was given 1 inputs, but takes 2 to 3"),
        (lambda b, x: b.aiOnnx.dropout([x], 3), "3 outputs, but takes 1 to 2"),
        (lambda b, x: b.aiOnnx.conv([x, "w"], strides=[1]), "strides has the length 1.*rank 2"),
        (lambda b, x: b.aiOnnx.maxpool([x], 1, [2, 2], pads=[0, 0]), "pads has the length 2"),
        (lambda b, x: b.aiOnnx.conv([x, "w"], kernel_shape=[2, 2]), r"\[2, 2\].*\[5, 2, 3, 3\]"),
        (lambda b, x: b.aiOnnx.conv([x, "w"], dilations=[3, 1]), r"\[1, 5, -2, 2\]"),
        (lambda b, x: b.aiOnnx.softmax([x], 0.5), "'axis' takes INT"),
        (lambda b, x: b.aiOnnx.cast([x], "REAL"), "'REAL' is not a tensor type"),
        (lambda b, x: b.addInputTensor("FLOAT", [1.5]), "list of integers"),
        (lambda b, x: b.addUntypedInputTensor(), "Only a subgraph"),
        (lambda b, x: b.virtualGraph("Split:0", 0), r"\['Split:0'\]. All of a node's outputs"),
        (lambda b, x: b.getVirtualGraph("Relu:0"), "no attribute '__ipu_number'"),
        (lambda b, x: b.getFloatNodeAttribute("axis", {"Split:0", "Split:1"}), "'axis'.*INT"),
        (lambda b, x: b.getPipelineStage(), "No pipelineStage scope"),
        (lambda b, x: b.setAvailableMemoryProportion("Relu:0", 0), r"\(0,1\]"),
        (lambda b, x: popart.Builder("missing.onnx"), "path of an ONNX file, or a serialised"),
        (lambda b, x: popart.Builder(b"junk"), "path of an ONNX file, or a serialised"),
        (lambda b, x: popart.Builder(opsets={"ai.onnx": 5}), "no opset 5"),
        (lambda b, x: b.saveModelProto("no/such/m.onnx"), "no/such' does not exist"),
    ],
)
def test_mistakes_are_refused_and_change_nothing(builder, x, mistake, message):
    builder.addInitializedInputTensor(floats(5, 2, 3, 3), "w")
    builder.aiOnnx.split([builder.aiOnnx.relu([x])], 2, 1)
    before = builder.getModelProto()
    with pytest.raises(popart.popart_exception, match=message):
        mistake(builder, x)
    assert builder.getModelProto() == before


def test_a_model_has_one_opset(builder):
    assert builder.aiOnnxOpset11.version == builder.aiOnnx.version == 11
    with pytest.raises(RuntimeError, match=r"opset 9 .* opset 11"):
        _ = builder.aiOnnxOpset9


def test_a_deep_copy_grows_apart():
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [2])
    y = builder.aiOnnx.neg([x])
    other = copy.deepcopy(builder)
    z = other.aiOnnx.abs([y])
    assert [node.op_type for node in parse(builder).graph.node] == ["Neg"]
    assert [(node.op_type, *node.output) for node in parse(other).graph.node][1:] == [("Abs", z)]


def in_both_runtimes(builder, output, **inputs):
    builder.addOutputTensor(output)
    model = builder.getModelProto()
    onnx.checker.check_model(model, full_check=True)
    ours = run_session(inference(model, popart.DataFlow(1, [output])), inputs)[output]
    return ours, *onnxruntime.InferenceSession(model).run(None, inputs)


@pytest.mark.parametrize(
    ("name", "plain"),
    [
        ("ReduceSum", lambda x: x),
        ("ReduceLogSumExp", lambda x: x),
        ("ReduceL2", np.abs),
        ("ReduceSumSquare", np.square),
        ("ReduceLogSum", np.log),
    ],
)
def test_a_reduction_over_no_axes_reduces_nothing(name, plain):
    builder, x = popart.Builder(), np.float32([[2, 3 if plain is np.log else -3]])
    reduce = getattr(builder.aiOnnx, name.lower())
    y = reduce([builder.addInputTensor("FLOAT", [1, 2], "x")], axes=[], keepdims=0)
    assert y == f"{name}:0" and builder.getTensorShape(reduce(["x"], keepdims=0)) == []
    for result in in_both_runtimes(builder, y, x=x):
        np.testing.assert_allclose(result, plain(x), 1e-6, strict=True)


@pytest.mark.parametrize("name", ["ArgMax", "ArgMin"])
def test_the_position_of_an_extreme_is_int32(name):
    builder, x = popart.Builder(), np.float32([[2, 3, 1], [9, 0, 4]])
    find = getattr(builder.aiOnnx, name.lower())
    y = find([builder.addInputTensor("FLOAT", [2, 3], "x")], axis=1, keepdims=0)
    assert (y, builder.getTensorDtypeString(y)) == (f"{name}:0", "int32")
    for result in in_both_runtimes(builder, y, x=x):
        np.testing.assert_array_equal(result, getattr(x, name.lower())(1).astype("i"), strict=True)
    builder.virtualGraph(y, 1)
    assert builder.getInt64NodeAttribute("axis", {y}) == 1
    manual = {"virtualGraphMode": popart.VirtualGraphMode.Manual, "ipus": 2}
    session = inference(builder.getModelProto(), popart.DataFlow(1, [y]), **manual)
    assert session.getInfo(y).shape() == [2]
