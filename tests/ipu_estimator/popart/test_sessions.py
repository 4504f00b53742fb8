"""Inference, step IO, weights IO and the errors of sessions."""

import json
import subprocess
import sys

import jax
import numpy as np
import onnx
import pytest
from compilations import compilations
from hypothesis import given, settings
from hypothesis import strategies as st
from popart_support import (
    WEIGHTS,
    assert_trees_close,
    classifier,
    data,
    device,
    inference,
    initial_weights,
    options_of,
    probabilities,
    run,
    training,
    weights_of,
)
from support import configure

from ipu_estimator import popart

ART = popart.AnchorReturnType
MANUAL = {"virtualGraphMode": popart.VirtualGraphMode.Manual}
PIPELINED = MANUAL | {"enablePipelining": True}
OUTPUT = popart.DataFlow(1, ["Softmax:0"])


def parsed(text):
    header = '<ir_version: 10, opset_import: ["": 21]>'
    return onnx.parser.parse_model(f"{header} graph {text}").SerializeToString()


def doubler(kind="int32", size=2):
    return parsed(f"({kind}[{size}] x, float[1] unused) => ({kind}[{size}] y) {{ y = Add(x, x) }}")


@settings(max_examples=8)
@given(st.integers(1, 3), st.integers(1, 3), st.sampled_from(["All", "Final", "Sum", "EveryN"]))
def test_anchors_hold_what_their_kind_says(batches, replicas, kind):
    art = ART(kind, batches) if kind == "EveryN" else ART(kind)
    session = inference(
        doubler(), popart.DataFlow(batches, {"y": art}), ipus=replicas, replicas=replicas
    )
    x = np.arange(batches * replicas * 2).reshape(batches, replicas, 2)
    expected = 2 * {"All": x, "Sum": x.sum(0)}.get(kind, x[-1]).squeeze()
    for _ in range(2):
        np.testing.assert_array_equal(
            run(session, {"x": x.ravel()})["y"], expected.astype("i"), strict=True
        )


def test_pipelined_inference_is_plain_inference_without_dropout(devices):
    configure(1, devices)
    flow = popart.DataFlow(3, ["Softmax:0"])
    session = inference(classifier(dropout=0.5), flow, ipus=2, **PIPELINED)
    inputs = data(3)
    with compilations() as compiled:
        result = run(session, inputs)["Softmax:0"]
    assert "on_device" not in str(compiled)
    assert_trees_close(result, probabilities(initial_weights(), inputs["x"]))


@pytest.mark.parametrize(("kind", "x"), [("int64", [2**40, -1]), ("double", [1 + 1e-12, 0])])
def test_64_bit_types_stay_and_jax_is_left_alone(kind, x):
    result = run(inference(doubler(kind), popart.DataFlow(1, ["y"])), {"x": x})["y"]
    np.testing.assert_array_equal(result, 2 * np.array(x), strict=True)
    assert not jax.config.jax_enable_x64


def test_step_io_keeps_references_and_takes_any_layout():
    session = inference(doubler(), popart.DataFlow(2, ["y"]))
    x, anchors = np.zeros((2, 2), np.int64).T, session.initAnchorArrays()
    io = popart.PyStepIO({"x": x, "unused": np.zeros(5)}, anchors)
    x[...] = [[1, 2], [3, 4]]
    session.run(io)
    assert anchors["y"].tolist() == [[2, 4], [6, 8]]


def test_without_asserts_an_array_is_a_stream_that_wraps():
    session = inference(doubler(size=1), popart.DataFlow(2, ["y"]))
    outputs = np.zeros(4, np.int32)
    io = popart.PyStepIO({"x": np.int32([1, 2, 3])}, {"y": outputs})
    io.enableRuntimeAsserts(False)
    session.run(io)
    session.run(io)
    assert outputs.tolist() == [2, 4, 6, 2]


def test_callbacks_come_in_pairs_in_data_order():
    flow = popart.DataFlow(2, {"y": ART("All"), "x": ART("Final")})
    session = inference(doubler(size=1), flow, ipus=2, replicas=2)
    buffer, calls = np.zeros(1, np.int32), []

    def next_input(name, prefetch):
        buffer[0] += 1
        calls.append((name, prefetch))
        return buffer

    outputs, out = {"x": [], "y": []}, np.zeros(1, np.int32)
    session.run(
        popart.PyStepIOCallback(
            next_input, calls.append, lambda _: out, lambda name: outputs[name].append(out.item())
        )
    )
    assert calls == [("x", False), "x"] * 4
    assert outputs == {"x": [3, 4], "y": [2, 4, 6, 8]}


def test_synthetic_data_trains_and_leaves_the_anchors():
    mode = popart.SyntheticDataMode.RandomNormal
    session = training(classifier(), popart.DataFlow(2, ["Nll:0"]), syntheticDataMode=mode)
    assert not run(session, {})["Nll:0"].any()
    assert not np.array_equal(weights_of(session)["w0"], initial_weights()["w0"])


@pytest.mark.parametrize("constant", [True, False])
def test_written_weights_wait_for_the_upload(constant):
    session = inference(classifier(), OUTPUT, constantWeights=constant)
    weights, x = initial_weights(), data()["x"]
    session.writeWeights(popart.PyWeightsIO({"w1": 2 * weights["w1"].ravel()}))
    with pytest.raises(popart.popart_runtime_error, match="Call `weightsFromHost`"):
        run(session, {"x": x})
    session.weightsFromHost()
    weights["w1"] *= 2
    assert_trees_close(run(session, {"x": x})["Softmax:0"], probabilities(weights, x))
    assert_trees_close(weights_of(session), weights)


def test_the_oldest_session_takes_its_device_later_and_shapes_from_outside():
    shapes = popart.InputShapeInfo()
    shapes.add("x", popart.TensorInfo("INT32", [3]))
    session = popart.Session(
        doubler(size="N"), dataFeed=popart.DataFlow(1, ["y"]), inputShapeInfo=shapes
    )
    assert session.getInfo("y").shape() == [3]
    session.setDevice(device())
    session.prepareDevice()
    assert run(session, {"x": [1, 2, 3]})["y"].tolist() == [2, 4, 6]


def test_side_effects_run_without_an_anchor():
    builder = popart.Builder()
    x = builder.addInputTensor("INT32", [1], "x")
    total = builder.addInitializedInputTensor(np.int32([0]), "total")
    builder.aiGraphcore.copyvarupdate([total, builder.aiOnnx.add([total, x])])
    builder.aiGraphcore.abort([builder.aiOnnx.equal([x, builder.aiOnnx.constant(np.int32([13]))])])
    session = inference(builder.getModelProto(), popart.DataFlow(2, {total: ART("Final")}))
    assert [run(session, {x: [1, 2]})[total].item() for _ in range(2)] == [3, 6]
    with pytest.raises(popart.poplar_runtime_error, match="abort"):
        run(session, {x: [1, 13]})


def test_floating_point_checks_name_the_first_tensor():
    model = parsed("(float[1] x) => (float[1] z) { y = Log(x) z = Neg(y) }")
    session = inference(model, popart.DataFlow(1, ["z"]), enableFloatingPointChecks=True)
    assert run(session, {"x": np.float32([1])})["z"] == 0
    with pytest.raises(popart.poplar_runtime_error, match="'y'"):
        run(session, {"x": np.float32([-1])})


def test_the_ir_lists_needed_nodes_with_enabled_placements():
    def operations(**options):
        session = popart.InferenceSession(
            classifier(),
            popart.DataFlow(2, ["MatMul:0/2"]),
            device(2),
            userOptions=options_of(**options),
        )
        return json.loads(session._serializeIr(popart.IrSerializationFormat.JSON))["maingraph"]

    plain, placed = operations(), operations(**PIPELINED)
    assert [op["type"] for op in plain] == ["MatMul", "Tanh"] * 2 + ["MatMul"]
    assert plain[0]["inputs"][1] == {"name": "w0", "shape": "[4 6]", "type": "FLOAT", "index": "1"}
    assert plain[-1]["attributes"] == {}
    assert placed[-1]["attributes"] == {"__ipu_number": "1", "__pipeline_stage": "1"}


def test_it_works_under_the_name_popart():
    script = """
import sys
from ipu_estimator import popart as ours
sys.modules["popart"] = ours
import popart.builder, popart.session, popart.tensorinfo, popart.writer
assert popart.session.InferenceSession is ours.InferenceSession
assert popart.session.PrepareDeviceException is ours.OutOfMemoryException
assert popart.builder.Builder is ours.Builder and "torch" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def unprepared(model=None, flow=OUTPUT, ipus=1, **options):
    model = model or classifier()
    return popart.InferenceSession(model, flow, device(ipus), userOptions=options_of(**options))


def train(flow=OUTPUT, model=None, **options):
    return training(model or classifier(), flow, **options)


def after_reset():
    session = train()
    session.resetHostWeights(classifier())
    run(session, data())


def reset_with(text):
    train().resetHostWeights(parsed(f"() => () <{text}> {{}}"))


def with_shape(shape):
    shapes = popart.InputShapeInfo()
    shapes.add("x", popart.TensorInfo("FLOAT", shape))
    popart.InferenceSession(classifier(), OUTPUT, device(), shapes)


MISTAKES = {
    "DeviceInfo, got None": lambda: popart.InferenceSession(classifier(), OUTPUT, None),
    "needs an anchor": lambda: unprepared(flow=popart.DataFlow(1, {})),
    "is for training": lambda: unprepared(accumulation=2),
    "'nope' is not a tensor": lambda: unprepared(flow=popart.DataFlow(1, ["nope"])),
    "needs training": lambda: unprepared(flow=popart.DataFlow(1, ["Gradient___x"])),
    "'label' to the loss": lambda: train(popart.DataFlow(1, ["Gradient___label"])),
    "loss 'nope' is not": lambda: train(loss="nope"),
    "'Tanh:0' must be a float scalar": lambda: train(loss="Tanh:0"),
    "reads 'nope'": lambda: train(loss=[popart.IdentityLoss("nope", "loss")]),
    "'l1' of a loss is taken": lambda: train(loss=[popart.L1Loss(w, "l1", 1) for w in WEIGHTS]),
    "'Tanh:0' of a loss is taken": lambda: train(loss=[popart.L1Loss("w0", "Tanh:0", 1)]),
    r"gives 'x' the shape \[-1, 4\]": lambda: with_shape([-1, 4]),
    r"dimension 0 \(N\) of the input 'x'.*InputShapeInfo": lambda: unprepared(
        doubler(size="N"), popart.DataFlow(1, ["y"])
    ),
    "ai.onnx.Nope, version 21": lambda: unprepared(
        parsed("(float[1] x) => (float[1] y) { y = Nope(x) }"), popart.DataFlow(1, ["y"])
    ),
    "not an ONNX model": lambda: unprepared(classifier()[:40]),
    r"`virtualGraph` on every node.*\['y'\]": lambda: unprepared(
        doubler(), popart.DataFlow(1, ["y"]), **MANUAL
    ),
    "more than one IPU": lambda: unprepared(ipus=2, enablePipelining=True),
    "stage 0 is split over the IPUs 0 and 1": lambda: unprepared(
        classifier(stages=(0, 0, 0)), ipus=2, **PIPELINED
    ),
    "stage 1 has no nodes": lambda: unprepared(classifier(stages=(0, 0, 2)), ipus=2, **PIPELINED),
    "from stage 1": lambda: unprepared(classifier(ipus=(0, 1, 0)), ipus=2, **PIPELINED),
    "`accumulationFactor` must be at least 3": lambda: train(ipus=2, accumulation=2, **PIPELINED),
    "`batchesPerStep` must be at least 2": lambda: unprepared(ipus=2, **PIPELINED),
    "3 IPUs, which do not divide among 2": lambda: unprepared(ipus=3, replicas=2),
    "virtual graph 1, but a replica has only 1": lambda: unprepared(**MANUAL).prepareDevice(),
    "`enableReplicatedGraphs` is False": lambda: unprepared(replicatedGraphCount=2).prepareDevice(),
    "`prepareDevice` before `run`": lambda: run(unprepared(), data()),
    "`weightsFromHost` before `run`": after_reset,
    "'x' needs 8 elements for 1 batches.*got 16": lambda: run(train(), data(2)),
    "'x' is float32 in the model, but its array is float64": lambda: run(
        train(), data() | {"x": np.zeros(8)}
    ),
    "does not fit in int32": lambda: run(train(), data() | {"label": [0, 2**40]}),
    "no array for the input 'label'": lambda: run(train(), {"x": data()["x"]}),
    "'w0' is not an input": lambda: run(train(), data() | initial_weights()),
    "of kind All, needs 6": lambda: train().run(
        popart.PyStepIO(data(), {"Softmax:0": np.zeros(5, "f")})
    ),
    "C-contiguous": lambda: popart.PyStepIO({}, {"y": np.zeros(4)[::2]}),
    r"'w0' has shape \[4, 6\], but": lambda: unprepared().writeWeights(
        popart.PyWeightsIO({"w0": initial_weights()["w0"].T})
    ),
    "`constantWeights`": lambda: unprepared().resetHostWeights(classifier()),
    "initializer 'other'": lambda: reset_with("float[1] other = {1}"),
    r"'w0' is float32\[4, 6\]": lambda: reset_with("float[1] w0 = {1}"),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises(popart.popart_exception, match=message):
        MISTAKES[message]()
