"""Values that enter and leave a session keep their size, and callbacks may wait for outputs."""

import numpy as np
import pytest
from popart_support import (
    assert_trees_close,
    classifier,
    data,
    inference,
    run,
    train_in_plain_loop,
    training,
    weights_of,
)
from support import configure

from ipu_estimator import popart

ART = popart.AnchorReturnType
PIPELINED = {"virtualGraphMode": popart.VirtualGraphMode.Auto, "enablePipelining": True}


def affine(dtype):
    """A model of `y = (x + w) * w`, whose `w` is 2."""
    builder = popart.Builder()
    x = builder.addInputTensor(dtype, [], "x")
    w = builder.addInitializedInputTensor(np.array(2, dtype), "w")
    return builder, builder.aiOnnx.mul([builder.aiOnnx.add([x, w]), w])


def summing(dtype, count):
    flow = popart.DataFlow(count, {"x": ART("Sum")})
    return inference(affine(dtype)[0].getModelProto(), flow)


@pytest.mark.parametrize(("dtype", "value"), [(np.float16, 1), (np.float32, 0.1), (np.int32, 7)])
def test_a_long_sum_is_rounded_once(dtype, value):
    x = np.full(20_000, value, dtype)
    total = run(summing(dtype, len(x)), {"x": x})["x"]
    np.testing.assert_array_equal(total, x.sum(dtype=float).astype(dtype), strict=True)


@pytest.mark.parametrize(("dtype", "value"), [(np.float16, 6e4), (np.int32, 2**30), (np.uint8, 99)])
def test_a_sum_that_does_not_fit_is_refused(dtype, value):
    with pytest.raises(popart.popart_exception, match=r"The sum of 'x'.*does not fit"):
        run(summing(dtype, 3), {"x": np.full(3, value, dtype)})


@pytest.mark.parametrize("constant", [True, False])
@pytest.mark.parametrize("x", [np.int64([2**53 + 1, -(2**60)]), np.float64([1.7e9 + 0.25, 1e200])])
def test_64_bit_values_pass_whole(x, constant):
    builder, y = affine(x.dtype)
    session = inference(builder.getModelProto(), popart.DataFlow(2, [y]), constantWeights=constant)
    np.testing.assert_array_equal(run(session, {"x": x})[y], (x + 2) * 2, strict=True)
    session.writeWeights(popart.PyWeightsIO({"w": x[0]}))
    session.weightsFromHost()
    session.weightsToHost()
    session.readWeights(popart.PyWeightsIO({"w": (w := np.zeros((), x.dtype))}))
    assert w == x[0]


def test_masked_elements_are_refused():
    masked = np.ma.masked_equal(np.float32([1, -9999]), -9999)
    with pytest.raises(popart.popart_exception, match=r"'x' cannot be a tensor.*mask"):
        run(summing(np.float32, 2), {"x": masked})
    with pytest.raises(popart.popart_exception, match="mask"):
        popart.Builder().addInitializedInputTensor(masked)


@pytest.mark.parametrize("options", [{}, PIPELINED | {"ipus": 2}], ids=["plain", "pipelined"])
def test_an_input_callback_may_use_the_last_output(options, devices):
    configure(1, devices)
    builder, y = affine(np.float32)
    session = inference(builder.getModelProto(), popart.DataFlow(4, [y]), **options)
    out, seen = np.zeros((), "f"), []
    io = lambda *_: out, lambda _: None, lambda _: out, lambda _: seen.append(out.item())
    session.run(popart.PyStepIOCallback(*io))
    assert seen == [4, 12, 28, 60]


@pytest.mark.parametrize(
    "options", [{"ipus": 2}, PIPELINED | {"ipus": 4}], ids=["plain", "pipelined"]
)
def test_callbacks_and_arrays_train_alike(options):
    inputs = data(2, 3, 2)
    kinds = {
        "Accum___w0": ART("All"),
        "Nll:0": ART("Sum"),
        "x": ART("EveryN", 2),
        "w0": ART("Final"),
    }
    flow = popart.DataFlow(2, kinds)
    by_arrays, session = (
        training(classifier(), flow, accumulation=3, replicas=2, **options) for _ in range(2)
    )
    anchors = session.initAnchorArrays()
    rows = {id: iter(x.reshape(-1, session.getInfo(id).nelms())) for id, x in inputs.items()}
    places = {id: iter(x.reshape(-1, session.getInfo(id).nelms())) for id, x in anchors.items()}
    io = lambda id, _: next(rows[id]), lambda _: None, lambda id: next(places[id]), lambda _: None
    session.run(popart.PyStepIOCallback(*io))
    assert_trees_close(anchors, run(by_arrays, inputs))
    assert_trees_close(weights_of(session), train_in_plain_loop(inputs)[0])


def test_progress_is_reported_to_the_callers_own_logger():
    class Bar(list):
        def __call__(self, done, total):
            self.append((done, total))

    bar = Bar()
    inference(classifier(), popart.DataFlow(1, ["x"]), compilationProgressLogger=bar)
    assert bar == [(0, 100), (100, 100)]


@pytest.mark.parametrize("options", [{}, PIPELINED | {"ipus": 2}], ids=["plain", "pipelined"])
@pytest.mark.parametrize(
    ("id", "value", "error", "message"),
    [
        ("label", 3, popart.popart_exception, "label 3"),
        ("x", np.nan, popart.poplar_runtime_error, "NaN or an infinity in 'x'"),
    ],
)
def test_a_bad_input_stops_the_run_before_its_update(id, value, error, message, options, devices):
    configure(1, devices)
    flow, inputs, bad = popart.DataFlow(3, {}), data(3, 3, 1), data(3, 3, 1)
    checks = {"enableFloatingPointChecks": id == "x"}
    session = training(classifier(), flow, accumulation=3, **checks, **options)
    bad[id][1, 1, 0, 0] = value
    with pytest.raises(error, match=message):
        run(session, bad)
    run(session, inputs)
    applied = {name: np.concatenate([x[:1], x]) for name, x in inputs.items()}
    assert_trees_close(weights_of(session), train_in_plain_loop(applied)[0])


@pytest.mark.parametrize("kind", ["plain", "strided", "int64"])
def test_a_reused_step_io_reads_the_current_contents_of_its_arrays(kind):
    builder, y = affine(np.int32)
    x = np.zeros(4, np.int64 if kind == "int64" else np.int32)
    x = x[:1] if kind == "plain" else x[::4]
    session = inference(builder.getModelProto(), popart.DataFlow(1, [y, "x"]))
    other = inference(affine(np.float32)[0].getModelProto(), popart.DataFlow(1, [y, "x"]))
    io = popart.PyStepIO({"x": x}, anchors := session.initAnchorArrays())
    for value in range(4):
        x[0] = value
        session.run(io)
        assert anchors == {y: (value + 2) * 2, "x": value}
    with pytest.raises(popart.popart_runtime_error, match="is float32 in the model"):
        other.run(io)


def test_an_output_may_overwrite_the_array_of_an_input_that_is_an_output_too():
    builder, y = affine(np.float32)
    session = inference(builder.getModelProto(), popart.DataFlow(1, [y, "x"]))
    x, before = np.zeros((), np.float32), np.zeros((), np.float32)
    io = popart.PyStepIO({"x": x}, {y: x, "x": before})
    for expected in (0, 4), (4, 12), (12, 28):
        session.run(io)
        assert (before, x) == expected


def test_single_steps_train_as_a_plain_loop_does_and_notice_new_weights():
    inputs, session = data(4, 1, 1), training(classifier(), popart.DataFlow(1, ["Nll:0", "w0"]))
    expected, history = train_in_plain_loop(inputs)
    start = popart.PyWeightsIO(weights_of(session))
    for _ in range(2):
        for step in range(4):
            anchors = run(session, {name: array[step] for name, array in inputs.items()})
            assert_trees_close(anchors["Nll:0"], history["Nll:0"][step, 0, 0])
        assert_trees_close(weights_of(session), expected)
        assert_trees_close(anchors["w0"], expected["w0"])
        session.writeWeights(start)
        with pytest.raises(popart.popart_runtime_error, match="Call `weightsFromHost`"):
            run(session, data())
        session.weightsFromHost()
