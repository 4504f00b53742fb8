"""What a session keeps between micro-batches, runs and files, against plain loops."""

import json

import numpy as np
import onnx
import onnx.parser
import pytest
from compilations import compilations
from hypothesis import given, settings
from hypothesis import strategies as st
from popart_support import assert_trees_close, inference, run, training
from support import configure

from ipu_estimator import popart

ART = popart.AnchorReturnType
FINAL_W = popart.DataFlow(2, {"w": ART("Final")})
COMBINED, SEPARATE = popart.SGDAccumulatorAndMomentum
PIPELINED = {"virtualGraphMode": popart.VirtualGraphMode.Auto, "enablePipelining": True}


def parsed(graph, opset=11):
    header = f'<ir_version: 8, opset_import: ["": {opset}, "ai.graphcore": 1]>'
    return onnx.parser.parse_model(f"{header} g {graph}").SerializeToString()


def saved_arrays(path):
    return {t.name: onnx.numpy_helper.to_array(t) for t in onnx.load(path).graph.initializer}


BOWL = parsed(
    "() => (float loss) <float[2] w = {1, -2}> { s = Mul(w, w) loss = ReduceSum<keepdims=0>(s) }"
)


def sgd(scale, storage=COMBINED):
    values = {"defaultMomentum": 0.9, "defaultWeightDecay": 0.1}
    return popart.SGD(values | {"defaultVelocityScaling": (scale, False)}, [], storage)


def adam(scale, mode=popart.AdamMode.Adam, **types):
    return popart.Adam({"lossScaling": (scale, False)}, mode, scaled_optimizer_state=True, **types)


SCALED = {
    "combined": sgd,
    "separate": lambda scale: sgd(scale, SEPARATE),
    "Adam": adam,
    "AdaMax": lambda scale: adam(scale, popart.AdamMode.AdaMax),
}


def descent(kind, steps):
    w, m, v = np.float64([1, -2]), 0, 0
    for t in range(1, steps + 1):
        g = 2 * w
        if kind in ("combined", "separate"):
            step = m = 0.9 * m + g + 0.1 * w
        else:
            m = 0.9 * m + 0.1 * g
            v = 0.999 * v + 0.001 * g * g if kind == "Adam" else np.maximum(0.999 * v, abs(g))
            size = np.sqrt(v / (1 - 0.999**t)) if kind == "Adam" else v
            step = m / (1 - 0.9**t) / (size + 1e-6)
        w = w - 0.1 * step
    return w


@pytest.mark.parametrize("kind", SCALED)
@settings(max_examples=4)
@given(
    st.lists(st.tuples(st.sampled_from([0.25, 3, 1024]), st.integers(0, 2)), min_size=2, max_size=3)
)
def test_no_change_of_scaling_changes_the_weights(tmp_path_factory, kind, changes):
    path = tmp_path_factory.mktemp("scaled") / "m.onnx"
    session = training(BOWL, FINAL_W, SCALED[kind](8), loss="loss")
    run(session, {})
    for scale, route in changes:
        session.modelToHost(path)
        if route == 0:
            session = training(path, FINAL_W, SCALED[kind](scale), loss="loss")
        else:
            with compilations() as compiled:
                session.updateOptimizerFromHost(SCALED[kind](scale))
            assert not compiled
        if route == 2:  # The host's copy follows too.
            session.weightsFromHost()
        w = run(session, {})["w"]
    assert_trees_close(w, descent(kind, 2 + 2 * len(changes)))


@pytest.mark.parametrize(("old", "new"), [(COMBINED, SEPARATE), (SEPARATE, COMBINED)])
def test_a_velocity_resumes_in_its_other_form(old, new, tmp_path):
    session = training(BOWL, FINAL_W, sgd(4, old), loss="loss")
    run(session, {})
    session.modelToHost(tmp_path / "m.onnx")
    resumed = training(tmp_path / "m.onnx", FINAL_W, sgd(32, new), loss="loss")
    assert_trees_close(run(resumed, {})["w"], descent("combined", 4))


@pytest.mark.parametrize("is_constant", [True, False])
def test_a_file_that_lists_no_scales_resumes(is_constant, tmp_path):
    """There, Adam's state is scaled only if the loss scaling is a constant."""
    values = {"lossScaling": (16, is_constant)}
    session = training(
        BOWL, FINAL_W, popart.Adam(values, scaled_optimizer_state=is_constant), loss="loss"
    )
    run(session, {})
    session.modelToHost(tmp_path / "m.onnx")
    model = onnx.load(tmp_path / "m.onnx")
    model.metadata_props[0].value = json.dumps({"format_version": 1, "optimizer": "Adam"})
    scaled = popart.Adam(values, scaled_optimizer_state=True)
    resumed = training(model.SerializeToString(), FINAL_W, scaled, loss="loss")
    assert_trees_close(run(resumed, {})["w"], descent("Adam", 4))


def test_another_algorithm_starts_afresh(tmp_path):
    session = training(BOWL, FINAL_W, adam(1), loss="loss")
    start = run(session, {})["w"]
    session.modelToHost(tmp_path / "m.onnx")
    other = training(BOWL, popart.DataFlow(1, ["w"]), SCALED["AdaMax"](1), loss="loss")
    run(other, {})
    other.weightsToHost()
    other.resetHostWeights(tmp_path / "m.onnx")
    other.weightsFromHost()
    assert_trees_close(run(other, {})["w"], start - 0.1 * np.sign(start))


def test_a_scaling_that_would_overflow_the_state_changes_nothing():
    session = training(BOWL, FINAL_W, adam(1, accl2_type="FLOAT16"), loss="loss")
    run(session, {})
    with pytest.raises(popart.popart_exception, match=r"'Accl2___w'.*does not fit in float16"):
        session.updateOptimizerFromHost(adam(2**14, accl2_type="FLOAT16"))
    np.testing.assert_allclose(run(session, {})["w"], descent("Adam", 4), 1e-3)


def half_slope(size):
    """A float16 model whose loss has the gradient `x` for each of its weights."""
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT16", [], "x")
    w = builder.addInitializedInputTensor(np.ones(size, np.float16), "w")
    builder.aiGraphcore.identityloss([builder.aiOnnx.mul([w, x])], popart.ReductionType.Sum)
    return builder.getModelProto()


def half_training(size, batches, optimizer, **options):
    flow = popart.DataFlow(batches, {"w": ART("Final")})
    return training(half_slope(size), flow, optimizer, loss="IdentityLoss:0", **options)


@pytest.mark.parametrize(
    "layout", [{"accumulation": 4096}, {"replicas": 4, "ipus": 4}], ids=["accumulated", "replicas"]
)
def test_half_precision_gradients_neither_stall_nor_overflow(layout):
    mean = {"accumulationAndReplicationReductionType": popart.ReductionType.Mean}
    session = half_training(1, 1, popart.ConstSGD(2**-16), **layout, **mean)
    x = np.full(layout.get("accumulation", 4), 2**15, np.float16)
    assert set(run(session, {"x": x})["w"].flat) == {0.5}


def test_a_loss_scaling_must_fit_the_loss():
    with pytest.raises(popart.popart_exception, match=r"`lossScaling`.*float16"):
        half_training(1, 1, popart.ConstSGD(0.1, loss_scaling=2**16))
    session = half_training(1, 1, popart.SGD({"lossScaling": (8, False)}))
    with pytest.raises(popart.popart_exception, match=r"`lossScaling`.*float16"):
        session.updateOptimizerFromHost(popart.SGD({"lossScaling": (2**16, False)}))


def test_stochastic_rounding_keeps_small_updates_on_average(devices):
    configure(1, devices)

    def trained(seed, accumulation=1, replicas=1, **options):
        rate = popart.ConstSGD(1e-4 / accumulation / replicas)
        options |= {"accumulation": accumulation, "replicas": replicas}
        session = half_training(1000, 50, rate, ipus=2 * replicas, **options)
        session.setRandomSeed(seed)
        return run(session, {"x": np.ones(50 * accumulation * replicas, np.float16)})["w"]

    assert set(trained(0)) == {1}
    w = trained(0, enableStochasticRounding=True)
    assert w.mean(dtype=float) == pytest.approx(1 - 50e-4, abs=2e-4)
    assert not np.array_equal(trained(1, enableStochasticRounding=True), w)
    spread = trained(0, 4, 2, enableStochasticRounding=True, **PIPELINED)
    np.testing.assert_array_equal(spread, [w, w])


def test_optimizer_state_can_be_left_out_of_the_file(tmp_path):
    session = training(BOWL, FINAL_W, adam(1), loss="loss", disableOptimizerStateTensorStreams=True)
    session.modelToHost(tmp_path / "m.onnx")
    assert list(saved_arrays(tmp_path / "m.onnx")) == ["w"]


def norm(x, y, mean="mean", var="var"):
    outputs = f"{y}, {y}_m, {y}_v, {y}_bm, {y}_bv"
    return f"{outputs} = BatchNormalization<momentum=0.5>({x}, scale, bias, {mean}, {var})"


def normalized(nodes, more=""):
    weights = "float[1] scale = {1}, float[1] bias = {0}, float[1] mean = {0}, float[1] var = {1}"
    return parsed(
        f"(float[2, 3, 1] xs) => (float loss) <{weights}, int64 first = {{0}}, "
        f"int64 second = {{1}}, int64 trips = {{2}}{more}> {{"
        f"a = Gather(xs, first) b = Gather(xs, second) {nodes} loss = ReduceSum<keepdims=0>(y) }}"
    )


CALLEE = (
    "f (float[3, 1] p, float[1] m, float[1] v) => (float[3, 1] q) {"
    + norm("p", "q", "m", "v")
    + "}"
)
SIDES = [f"{x}_side () => (float[3, 1] q) {{ {norm(x, 'q')} }}" for x in "ab"]
# Each normalizes the two rows of `xs` in turn, with the same statistics.
NESTINGS = {
    "main graph": f"{norm('a', 'z')} {norm('b', 'y')}",
    "call": f"z = ai.graphcore.Call<callee = {CALLEE}>(a, mean, var)"
    f"y = ai.graphcore.Call<callee = {CALLEE}>(b, mean, var)",
    "scan": "y = Scan<num_scan_inputs = 1, body = f (float[3, 1] p) => (float[3, 1] q) {"
    + norm("p", "q")
    + "}>(xs)",
    "branches in a loop": "y = Loop<body = f (int64 i, bool c) => (bool d, float[3, 1] r) {"
    "d = Identity(c) is_first = Equal(i, first)"
    f"r = If<then_branch = {SIDES[0]}, else_branch = {SIDES[1]}>(is_first) }}>(trips)",
}


def moved(rows):
    mean, var = 0, 1
    for row in rows.reshape(-1, 3):
        mean, var = (mean + row.mean()) / 2, (var + row.var()) / 2
    return np.float32([mean, var])


@pytest.mark.parametrize("nesting", NESTINGS)
def test_statistics_follow_every_batch_of_every_replica(nesting, tmp_path):
    xs = np.random.default_rng(0).normal(size=(3, 2, 2, 3, 1)).astype("f")
    flow = popart.DataFlow(3, {})
    session = training(normalized(NESTINGS[nesting]), flow, loss="loss", replicas=2, ipus=2)
    run(session, {"xs": xs})
    session.modelToHost(tmp_path / "m.onnx")
    saved = saved_arrays(tmp_path / "m.onnx")
    expected = (moved(xs[:, 0]) + moved(xs[:, 1])) / 2
    assert_trees_close(np.concatenate([saved["mean"], saved["var"]]), expected)


def test_statistics_that_a_callee_only_reads_are_not_trained():
    callee = (
        "f (float[3, 1] p, float[1] m, float[1] v) => (float[3, 1] q)"
        "{ q = BatchNormalization(p, scale, bias, m, v) }"
    )
    model = normalized(f"y = ai.graphcore.Call<callee = {callee}>(a, mean, var)")
    session = training(model, popart.DataFlow(1, ["mean", "bias"]), loss="loss")
    anchors = run(session, {"xs": np.ones(6, "f")})
    assert_trees_close(anchors, {"mean": np.zeros(1), "bias": np.full(1, -0.3)})


def test_statistics_that_an_exporter_shared_move_apart(tmp_path):
    model = normalized(f"m = Identity(bias) v = Identity(scale) {norm('a', 'y', 'm', 'v')}")
    session, xs = training(model, popart.DataFlow(1, {}), loss="loss"), np.arange(6, dtype="f")
    run(session, {"xs": xs})
    session.modelToHost(tmp_path / "m.onnx")
    onnx.checker.check_model(tmp_path / "m.onnx")
    saved = saved_arrays(tmp_path / "m.onnx")
    assert_trees_close(np.concatenate([saved["m"], saved["v"]]), moved(xs[:3]))
    assert_trees_close(saved["bias"], np.full(1, -0.3))
    validation = inference(model, popart.DataFlow(1, ["m"]), constantWeights=False)
    validation.resetHostWeights(tmp_path / "m.onnx")
    validation.weightsFromHost()
    assert run(validation, {})["m"] == saved["m"]


def test_statistics_that_are_a_subgraphs_constants_are_refused():
    callee = f"f () => (float[3, 1] q) <float[1] m = {{0}}> {{ {norm('a', 'q', 'm')} }}"
    with pytest.raises(popart.popart_exception, match="'m' is an initializer of a subgraph"):
        training(normalized(f"y = ai.graphcore.Call<callee = {callee}>()"), FINAL_W, loss="loss")


def test_a_branch_updates_and_aborts_only_when_it_is_taken():
    builder = popart.Builder()
    taken, x = builder.addInputTensor("BOOL", [], "taken"), builder.addInputTensor("INT32", [], "x")
    total = builder.addInitializedInputTensor(np.int32(0), "total")
    then, otherwise = builder.createSubgraphBuilder(), builder.createSubgraphBuilder()
    then.aiGraphcore.copyvarupdate([total, then.aiOnnx.add([total, x])])
    then.aiGraphcore.abort([then.aiOnnx.less([x, then.aiOnnx.constant(np.int32(0))])])
    for side in (then, otherwise):
        side.addOutputTensor(side.aiOnnx.identity([x]))
    builder.aiOnnx.logical_if([taken], 1, otherwise, then)
    session = inference(builder.getModelProto(), popart.DataFlow(3, {total: ART("Final")}))
    inputs = {x: np.int32([2, -7, 3]), taken: np.array([True, False, True])}
    assert run(session, inputs)[total] == 5
    with pytest.raises(popart.poplar_runtime_error, match="`abort` on 'Less:0'"):
        run(session, inputs | {taken: np.ones(3, bool)})


def test_a_mean_with_ignored_labels_covers_its_own_micro_batch():
    builder = popart.Builder()
    labels = builder.addInputTensor("INT32", [3], "labels")
    w = builder.addInitializedInputTensor(np.zeros((3, 2), "f"), "w")
    loss = builder.aiGraphcore.nllloss([w, labels], ignoreIndex=9, inputIsLogProbability=True)
    mean = {"accumulationAndReplicationReductionType": popart.ReductionType.Mean}
    layout = {"accumulation": 2, "replicas": 2, "ipus": 2}
    flow, rate = popart.DataFlow(1, {w: ART("Final")}), popart.ConstSGD(1)
    session = training(builder.getModelProto(), flow, rate, loss=loss, **layout, **mean)
    given = np.int32([[0, 1, 1], [9, 9, 0], [9, 9, 9], [1, 9, 0]])
    gradients = [(row[:, None] == [0, 1]) / max((row != 9).sum(), 1) for row in given]
    assert_trees_close(run(session, {labels: given})[w][0], np.mean(gradients, 0))


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Scan<num_scan_inputs = 1, body = f (float[64] p) => (float[64] q)"
        "{ q = Dropout(p) }>(w)",
        "y = Loop<body = f (int64 i, bool c) => (bool d, float[64] q)"
        "{ d = Identity(c) p = Gather(w, i) q = Dropout(p) }>(trips, true)",
    ],
    ids=["scan", "loop"],
)
def test_dropout_draws_anew_on_each_trip_and_its_gradient_follows(nodes):
    model = parsed(
        "(float[3, 64] w) => (float loss) <int64 trips = {3}, bool true = {1}>"
        f"{{ {nodes} loss = ReduceSum<keepdims=0>(y) }}"
    )
    session = training(model, popart.DataFlow(2, ["y", "Gradient___w"]), loss="loss")
    anchors = run(session, {"w": np.ones((2, 3, 64), "f")})
    assert len({mask.tobytes() for mask in anchors["y"].reshape(6, 64)}) == 6
    assert set(anchors["y"].flat) == {0, 2}
    np.testing.assert_array_equal(anchors["Gradient___w"], anchors["y"])
