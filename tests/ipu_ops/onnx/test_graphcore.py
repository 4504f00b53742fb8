"""Graphcore's operators, added by the Builder's calls and run on the ONNX engine."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx_support import check_gradient, one_node
from support import configure

import ipu_ops
from ipu_estimator import popart
from ipu_ops.onnx.graph import Graph, opsets_of
from ipu_ops.onnx.rewrites import fuse_softmax_losses
from ipu_ops.tracing.frames import current_frame

SUM, MEAN = popart.ReductionType.Sum, popart.ReductionType.Mean
NONE = popart.ReductionType.NoReduction


def wave(*shape, k=1):
    return np.float32(np.sin(k * np.arange(1, math.prod(shape) + 1) ** 2).reshape(shape))


def softmax(x, axis=-1):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def built(call, inputs, *args, **kwargs):
    """A model of one call on the inputs x0, x1 and so on, with the call's outputs."""
    builder = popart.Builder()
    ids = [
        "" if x is None else builder.addInputTensor(popart.TensorInfo(x), f"x{i}")
        for i, x in enumerate(inputs)
    ]
    add = call if callable(call) else lambda b, *a, **k: getattr(b.aiGraphcore, call)(*a, **k)
    outputs = add(builder, ids, *args, **kwargs)
    for name in [outputs] if isinstance(outputs, str) else outputs:
        builder.addOutputTensor(name)
    return builder


def function_of(model, training=False):
    if isinstance(model, popart.Builder):
        model = onnx.load_from_string(model.getModelProto())
    graph = Graph(model.graph, opsets_of(model.opset_import))

    def run(*inputs):
        values = graph({f"x{i}": x for i, x in enumerate(inputs)}, training=training)
        return [values[name] for name in graph.outputs]

    return run


def replaced(x, window, value):
    x = x.copy()
    x[window] = value
    return x


def grouped_statistics(groups):
    return [groups.mean(-1).ravel(), (groups.var(-1).ravel() + 1e-5) ** -0.5]


def called(builder, ids):
    callee = builder.createSubgraphBuilder()
    two = callee.addInitializedInputTensor(np.float32([2]))
    a = callee.addUntypedInputTensor()
    callee.addOutputTensor(callee.aiOnnx.mul([a, ids[1]]))
    callee.addOutputTensor(callee.aiOnnx.add([a, two]))
    return builder.aiGraphcore.call(ids[:1], 2, callee)


X, Y, CUBE = 3 * wave(3, 4), wave(3, 4, k=2), wave(2, 3, 4)
ROW, HALVES = wave(4, k=3), np.float32([-2.5, -0.5, 0.49999997, 0.5, 1.5, 2.5])
I, J = np.int32([12, -7, 5]), np.int32([10, 3, -3])  # noqa: E741
P, LABELS = softmax(X), np.int32([3, 0, 1])
NLL = -np.log(P[[0, 1, 2], LABELS])
AT, WINDOW, PATCH = np.uint32([2, 1]), np.s_[1:2, 2:4], wave(1, 2, k=5)
SPREAD = [np.float32([[-1, -2, 3], [4, 5, -6]]), np.uint32([[0, 0, 2], [1, 2, 1]])]
CTC = [np.log(softmax(wave(5, 3, 4))), np.uint32([[1, 1, 2], [3, 2, 99], [0, 0, 0]])]
CTC += [np.uint32([5, 3, 4]), np.uint32([3, 2, 0])]
NORM = [wave(1, 4, 2), wave(4, k=2), wave(4, k=3)]
LSTM = [wave(3, 1, 3), wave(4, 5, 2, k=2), wave(4, 2, k=3), wave(2, 1, 2, k=4)]
RUNS = [np.uint32([2, 1]), np.uint32([1, 0]), np.uint32([0, 3])]

# PyTorch 2.13 computed these, in float64.
CTC_LOSSES = np.float32([5.68788997, 2.29507167, 4.55357265])
NORMED = np.float32(
    [1.304296, -1.051198, 0.040536, -1.081974, 0.804749, 1.634168, -1.23899, 0.088828]
)
HIDDEN = np.float32([[[-0.608826, 0.182776]], [[-0.744148, 0.050415]], [[-0.476803, 0.241549]]])
CELL = np.float32([[-0.662004, 0.411846]])

# The call, its inputs, its other arguments, and the results.
SMOOTH = [
    ("identityloss", [X], [], X.mean()),
    ("identityloss", [X], [NONE], X),
    ("l1loss", [X], [0.5], abs(X).mean() / 2),
    ("l1loss", [X], [2, SUM], 2 * abs(X).sum()),
    ("nllloss", [P, LABELS], [], NLL.mean()),
    ("nllloss", [P[None], np.uint32([LABELS])], [NONE, -1], NLL[None]),
    ("nllloss", [P, np.int32([3, -5, 1])], [MEAN, -5], NLL[::2].mean()),
    ("nllloss", [P, np.int32([2, 2, 2])], [MEAN, 2], np.float32(0)),
    ("nllloss", [np.log(P), LABELS], [SUM, None, True], NLL.sum()),
    ("ctcloss", CTC, [NONE], CTC_LOSSES),
    (
        "ctcloss",
        [CTC[0], np.int32([[1, 1, 2], [0, 2, 0], [0] * 3]), *CTC[2:]],
        [MEAN, 3],
        np.float32(3.910987),
    ),
    ("gelu", [X], [], X / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (X + 0.044715 * X**3)))),
    ("geluerf", [X], [], X / 2 * (1 + np.float32(np.vectorize(math.erf)(X / 2**0.5)))),
    (
        "groupnormalization",
        NORM,
        [2],
        [NORMED.reshape(1, 4, 2), *grouped_statistics(NORM[0].reshape(2, 4))],
    ),
    ("lstm", LSTM, [], [HIDDEN, CELL]),
    ("scatterreduce", SPREAD, [3], np.float32([[-3, 0, 3], [0, -2, 5]])),
    ("scatterreduce", SPREAD, [3, 0], np.float32([[-1, -2, 0], [4, 0, -6], [0, 5, 3]])),
    (
        "scatterreduce",
        SPREAD,
        [3, 1, popart.ScatterReduction.Max],
        np.float32([[-1, 0, 3], [0, 4, 5]]),
    ),
    (
        "scatterreduce",
        SPREAD,
        [3, 1, popart.ScatterReduction.Min],
        np.float32([[-2, 0, 3], [0, -6, 5]]),
    ),
    (
        "scatterreduce",
        SPREAD,
        [3, 1, popart.ScatterReduction.Mul],
        np.float32([[2, 1, 3], [1, -24, 5]]),
    ),
    (lambda b, ids: b.aiGraphcore.reshape(ids[0], [2, -1]), [X], [], X.reshape(2, 6)),
    ("scale", [X], [3], 3 * X),
    ("scaledadd", [X, ROW], [2, -3], 2 * X - 3 * ROW),
    ("scaledadd", [X, Y, None, ROW[:1]], [2], 2 * X + ROW[0] * Y),
    ("swish", [X], [], X / (1 + np.exp(-X))),
    ("expm1", [X], [], np.expm1(X)),
    ("log1p", [P], [], np.log1p(P)),
    ("atan2", [X, ROW], [], np.arctan2(X, ROW)),
    ("fmod", [X, Y], [], np.fmod(X, Y)),
    ("remainder", [X, Y], [], X % Y),
    ("nop", [X], [], X),
    ("printtensor", [X], [], X),
    ("subsample", [X], [[2, 3]], X[::2, ::3]),
    ("reverse", [CUBE], [[0, -1]], CUBE[::-1, :, ::-1]),
    ("depthtospace", [ROW.reshape(1, 4, 1, 1)], [2, "CRD"], ROW.reshape(1, 1, 2, 2)),
    ("dynamicslice", [X, AT], [[1, 0], [2, 1]], X[WINDOW]),
    ("dynamicupdate", [X, AT, PATCH], [[1, 0], [2, 1]], replaced(X, WINDOW, PATCH)),
    ("dynamicadd", [X, AT, PATCH], [[1, 0], [2, 1]], replaced(X, WINDOW, X[WINDOW] + PATCH)),
    ("dynamiczero", [X, AT], [[1, 0], [2, 1]], replaced(X, WINDOW, 0)),
    ("sequenceslice", [X, wave(4, 4), *RUNS], [], replaced(wave(4, 4), [0, 1, 3], X[[1, 2, 0]])),
    ("reducemedian", [X], [[-1], 0], [np.sort(X)[:, 1], np.int32(np.argsort(X)[:, 1])]),
    ("shapeddropout", [X], [[3, 1]], X),
    (called, [X, Y], [], [X * Y, X + 2]),
    ("replicatedallreduce", [X], [], X),
    ("copyvarupdate", [X, Y], [], Y),
    (
        lambda b, ids: b.aiGraphcore.multiconv([ids, ids[:2]], strides=[[1], [2]]),
        [CUBE, Y[:2, :3, None], ROW[:2]],
        [],
        [Y[:2, :3] @ CUBE + ROW[:2, None], Y[:2, :3] @ CUBE[..., ::2]],
    ),
]
OTHERS = [
    ("round", [HALVES], [], np.float32([-3, -1, 0, 1, 2, 3])),
    ("detach", [X], [], X),
    ("fmod", [I, J], [], np.fmod(I, J)),
    ("remainder", [I, J], [], I % J),
    ("bitwiseand", [I, J], [], I & J),
    ("bitwiseor", [I, J], [], I | J),
    ("bitwisexor", [I, J], [], I ^ J),
    ("bitwisexnor", [I, J], [], ~(I ^ J)),
    ("bitwisenot", [I], [], ~I),
    ("identityloss", [np.full(1000, 100, np.float16)], [], np.float16(100)),
    ("nllloss", [np.float16([0, 1]), np.array(0, np.int32)], [], np.float16(-math.log(6.104e-5))),
    ("ctcloss", [*CTC[:2], np.uint32([3, 3, 4]), CTC[3]], [NONE], replaced(CTC_LOSSES, 0, np.inf)),
    ("ctcloss", CTC, [MEAN, 0, "FLOAT16"], np.float16(2.532357)),
    ("reducemedian", [np.float32([[5, 1], [2, 9]])], [], [np.float32([[2]]), np.int32([[2]])]),
    ("sequenceslice", [I, np.int32([1] * 4), *RUNS], [1], np.int32([-7, 5, 0, 12])),
    (
        lambda b, _: b.aiGraphcore.init([2], popart.DataType.INT32, popart.InitType.Zero),
        [],
        [],
        np.int32([0, 0]),
    ),
]


def call_name(value):
    return value if isinstance(value, str) else ""


@pytest.mark.parametrize(("call", "inputs", "args", "wanted"), SMOOTH + OTHERS, ids=call_name)
def test_values_types_and_shapes(call, inputs, args, wanted):
    builder, wanted = built(call, inputs, *args), wanted if isinstance(wanted, list) else [wanted]
    with jax.enable_x64(True), jax.numpy_rank_promotion("raise"):
        results = jax.jit(function_of(builder))(*inputs)
    for name, result, value in zip(builder.getOutputTensorIds(), results, wanted, strict=True):
        assert_allclose(np.asarray(result), value, rtol=1e-5, atol=2e-6, strict=True)
        assert builder.getTensorShape(name) == list(value.shape)
        assert builder.getTensorDtypeString(name) == value.dtype.name


def check_gradients(run, inputs):
    floats = {
        i: np.float64(x) for i, x in enumerate(inputs) if x is not None and x.dtype.kind == "f"
    }
    check_gradient(lambda moved: run(*(moved.get(i, x) for i, x in enumerate(inputs))), floats)


DIFFERENTIABLE = {case[0]: case[:3] for case in reversed(SMOOTH) if case[0] is not called}
EXTREMES = [("scatterreduce", SPREAD, [3, 1, popart.ScatterReduction.Max])]


@pytest.mark.parametrize(
    ("call", "inputs", "args"), [*DIFFERENTIABLE.values(), *EXTREMES], ids=call_name
)
def test_gradients_match_finite_differences(call, inputs, args):
    check_gradients(function_of(built(call, inputs, *args)), inputs)


def gradient(model, x, *others):
    run = function_of(model)
    return jax.jit(jax.grad(lambda x: run(x, *others)[0].sum()))(x)


def test_gradients_that_are_not_derivatives():
    x, label = np.float32([0, 1e-9, -2]), np.int32([0, 0, 0])
    assert_array_equal(gradient(built("detach", [x]), x), [0, 0, 0])
    assert_array_equal(gradient(built("l1loss", [x], 2, SUM), x), [0, 2, -2])
    p = abs(x)[:, None]
    slopes = gradient(built("nllloss", [p, label], SUM), p, label)
    assert_allclose(slopes.ravel(), [-1e10, -1e9, -0.5], rtol=1e-6)


def test_a_call_is_differentiable_through_what_it_captures():
    assert_allclose(gradient(built(called, [X, Y]), X, Y), Y)


def with_attribute(builder, name, value):
    model = onnx.load_from_string(builder.getModelProto())
    kept = [a for a in model.graph.node[-1].attribute if a.name != name]
    model.graph.node[-1].ClearField("attribute")
    model.graph.node[-1].attribute.extend([*kept, onnx.helper.make_attribute(name, value)])
    return function_of(model)


def test_a_loss_for_each_sample():
    l1 = with_attribute(built("l1loss", [CUBE], 1), "reduction", "Sample")
    assert_allclose(jax.jit(l1)(CUBE)[0], abs(CUBE).sum((1, 2)), rtol=1e-6)
    inputs = [P[None], LABELS[None]]
    nll = with_attribute(built("nllloss", inputs), "reduction", "Sample")
    assert_allclose(jax.jit(nll)(*inputs)[0], NLL[None], rtol=1e-6)


def test_strided_groups_interleave_the_channels():
    inputs = [wave(3, 4), np.ones(4, np.float32), np.zeros(4, np.float32)]
    run = with_attribute(built("groupnormalization", inputs, 2), "strided_channel_grouping", 1)
    y, mean, inverse = jax.jit(run)(*inputs)
    groups = np.stack([inputs[0][:, ::2], inputs[0][:, 1::2]], 1)
    assert_allclose([mean, inverse], grouped_statistics(groups), rtol=1e-4)
    centred = inputs[0] - np.tile(mean.reshape(3, 2), 2)
    assert_allclose(y, centred * np.tile(inverse.reshape(3, 2), 2), rtol=1e-4)


def test_an_lstm_stops_at_each_length_and_starts_from_zero():
    def run(*inputs, full=1):
        return jax.jit(function_of(built("lstm", inputs, full)))(*inputs)

    x, w, bias, state = LSTM
    assert_allclose(run(*LSTM, np.uint32([2]))[0], replaced(HIDDEN, 2, 0), atol=1e-6)
    last, cell = run(x, w, None, None, np.int32([2]), full=0)
    steps, wanted = run(x[:2], w, 0 * bias, 0 * state)
    assert_allclose([last, cell], [steps[-1], wanted], atol=1e-6)


def softmax_loss(logits, labels, axis, opset=10, keep=frozenset()):
    def add(builder, ids):
        return builder.aiGraphcore.nllloss([builder.aiOnnx.softmax(ids[:1], axis), ids[1]], SUM, 9)

    model = onnx.load_from_string(built(add, [logits, labels]).getModelProto())
    next(entry for entry in model.opset_import if entry.domain != "ai.graphcore").version = opset
    fuse_softmax_losses(model.graph, opset, keep)
    return model


def test_logits_learn_from_a_probability_that_underflows():
    logits, labels = np.float32([[200, 0, -np.inf], [1, 2, 3]]), np.int32([1, 9])
    fused = softmax_loss(logits, labels, 1)
    assert_allclose(jax.jit(function_of(fused))(logits, labels)[0], -math.log(1e-7), rtol=1e-6)
    assert_array_equal(gradient(fused, logits, labels), [[1, -1, 0], [0, 0, 0]])
    assert not gradient(softmax_loss(logits, labels, 1, keep={"Softmax:0"}), logits, labels).any()


@pytest.mark.parametrize(("axis", "opset"), [(1, 10), (2, 10), (1, 13)])
def test_fusing_is_right_for_any_axis(axis, opset):
    labels = np.int32([[0, 3, 9], [1, 1, 2]])
    check_gradients(function_of(softmax_loss(CUBE, labels, axis, opset)), [CUBE, labels])


def test_shaped_dropout_shares_its_mask_with_the_gradient():
    x = np.ones((200, 3), np.float32)
    run = function_of(built("shapeddropout", [x], [200, 1], 0.75), training=True)
    y, slope = ipu_ops.compile(lambda x: (y := run(x)[0], *ipu_ops.gradients(y.sum(), x)), [x])
    assert {tuple(row) for row in y} == {(0, 0, 0), (4, 4, 4)}
    assert 25 < np.count_nonzero(y[:, 0]) < 75
    assert_array_equal(slope, y)


@pytest.mark.parametrize(
    ("args", "printed"),
    [([], "x0: [1. 2.]\nx0_gradient: [3. 3.]\n"), ([0, "", "seen"], "seen: [1. 2.]\n")],
)
def test_printing_both_passes_to_standard_error(args, printed, capsys):
    x = np.float32([1, 2])
    run = function_of(built("printtensor", [x], *args))
    ipu_ops.compile(lambda x: ipu_ops.gradients(3 * run(x)[0].sum(), x), [x])
    assert capsys.readouterr() == ("", printed)


@pytest.mark.parametrize(
    ("kind", "sums"),
    [
        ("All", [15, 15, 15, 15]),
        ("Consecutive", [3, 3, 12, 12]),
        ("Orthogonal", [5, 10, 5, 10]),
        ("Ungrouped", [1, 2, 4, 8]),
    ],
)
def test_sums_over_groups_of_replicas(kind, sums):
    configure(4)
    group = popart.CommGroup(popart.CommGroupType[kind], 2)
    run, outfeed = function_of(built("replicatedallreduce", [I], group)), ipu_ops.IPUOutfeedQueue()

    def program():
        current_frame().tracing.replicas = 4
        outfeed.enqueue(run(jnp.int32(1) << ipu_ops.replication_index())[0])

    ipu_ops.compile(program)
    assert next(outfeed).tolist() == sums


def test_abort_has_no_outputs():
    builder = popart.Builder()
    assert builder.aiGraphcore.abort([], debugPrefix="stop") is None
    (node,) = onnx.load_from_string(builder.getModelProto()).graph.node
    assert (node.domain, node.op_type, node.output) == ("ai.graphcore", "Abort", [])
    assert node.name == "stop"


@pytest.mark.parametrize(
    ("call", "inputs", "args", "message"),
    [
        ("gelu", [X, X], [], "Gelu was given 2 inputs, but takes 1"),
        ("lstm", [X], [], "LSTM was given 1 inputs, but takes 2 to 5"),
        ("l1loss", [X], [1, "Sum"], "must be of type ReductionType, got 'Sum'"),
        ("ctcloss", CTC, [SUM, 0, "REAL"], "'REAL' is not a tensor type"),
        ("subsample", [X], [[1, 0]], r"must be positive, but got \[1, 0\]"),
        (lambda b, ids: b.aiGraphcore.gelu(ids[0]), [X], [], r"list of tensor ids. Pass \['x0'\]"),
        (
            lambda b, ids: b.aiGraphcore.call(ids, 0, b.createSubgraphBuilder()),
            [X],
            [],
            "1 inputs, but takes 0",
        ),
        (
            lambda b, ids: b.aiGraphcore.call([], 2, b.createSubgraphBuilder()),
            [],
            [],
            "=2, but the callee has 0",
        ),
    ],
    ids=call_name,
)
def test_bad_calls_are_refused_by_the_builder(call, inputs, args, message):
    with pytest.raises(popart.popart_exception, match=message):
        built(call, inputs, *args)


@pytest.mark.parametrize(
    ("call", "inputs", "args", "message"),
    [
        ("nllloss", [P, LABELS[:2]], [], r"must have the shape \[3\], not \[2\]"),
        ("nllloss", [P, NLL], [], "labels must be integers, not float32"),
        ("ctcloss", CTC, [SUM, 4], r"blank must be in \[0, 4\)"),
        ("scatterreduce", SPREAD, [3, 2], r"axis must be in \[-2, 1\], but got 2"),
        ("scatterreduce", SPREAD, [0], "axis_size must be at least 1"),
        ("scatterreduce", [X, I], [3], r"shape \[3, 4\], not \[3\]"),
        ("shapeddropout", [X], [[1], 1], r"ratio must be in \[0, 1\)"),
        ("shapeddropout", [X], [[3]], r"\[3\] does not broadcast to \[3, 4\]"),
        ("groupnormalization", NORM, [3], "does not divide into 3 groups"),
        ("lstm", [CUBE, LSTM[1]], [], r"weights must have the shape \[4, 6, 2\], not \[4, 5, 2\]"),
        ("dynamicslice", [X, AT], [[0], [1]], "2 offsets"),
        ("dynamicadd", [X, AT, Y], [[1, 0], [2, 1]], r"\[1, 2\], but the update has \[3, 4\]"),
        ("copyvarupdate", [X, ROW], [], r"float32\[3, 4\] cannot store a float32\[4\]"),
        ("atan2", [X, I], [], "float32.*int32"),
    ],
    ids=call_name,
)
def test_bad_nodes_build_and_are_refused_when_traced(call, inputs, args, message):
    run = function_of(built(call, inputs, *args))
    with pytest.raises(ipu_ops.errors.InvalidArgumentError, match=message):
        jax.eval_shape(run, *inputs)


U = np.uint32([[2, 0, 1, 1]])
RUNNING = [ROW, Y[0], Y[1], abs(Y[2])]


@pytest.mark.parametrize(
    ("op_type", "opset", "inputs", "wanted"),
    [
        ("Reshape", 10, [X, np.int32([0, 2, -1])], X.reshape(3, 2, 2)),
        ("Slice", 10, [X, *np.int32([[1], [2**31 - 1], [1], [2]])], X[:, 1::2]),
        ("Tile", 10, [X, np.int32([2, 1])], np.tile(X, (2, 1))),
        ("Expand", 10, [ROW, np.int32([2, 1])], np.tile(ROW, (2, 1))),
        ("Resize", 10, [ROW, np.int32([2])], ROW.repeat(2)),
        ("Resize", 10, [ROW, np.float32([1.7])], ROW[[0, 0, 1, 1, 2, 2]]),
        ("Resize", 10, [ROW, np.float32([0.6])], ROW[[0, 2]]),
        ("CumSum", 11, [X, np.array(1, np.int32)], X.cumsum(1)),
        ("TopK", 10, [X, np.int32([2])], -np.sort(-X)[:, :2]),
        ("OneHot", 10, [U, np.array(3, np.uint32), ROW[:2]], ROW[np.eye(3, dtype=int)[U]]),
        ("Gather", 10, [X, U], X[U]),
        ("Scatter", 10, [X, U, ROW[None]], replaced(X, (U[0], range(4)), ROW)),
        ("Pow", 10, [P, ROW], P**ROW),
        ("Sign", 10, [X], np.sign(X)),
    ],
    ids=call_name,
)
def test_what_popart_adds_to_onnx(op_type, opset, inputs, wanted):
    model = one_node(op_type, inputs, opset)
    static, run = Graph(model.graph, {"": opset}).static_values(), function_of(model)

    def traced(*given):
        return run(
            *(inputs[i] if f"x{i}" in static else jnp.asarray(x) for i, x in enumerate(given))
        )

    with jax.enable_x64(True):
        assert_allclose(np.asarray(jax.jit(traced)(*inputs)[0]), wanted, rtol=1e-5, strict=True)
    if op_type in ("OneHot", "Scatter", "Pow", "Sign"):
        check_gradients(traced, inputs)


def test_a_cast_between_floats_has_a_gradient():
    assert_array_equal(
        gradient(one_node("Cast", [X], 10, to=onnx.TensorProto.FLOAT16), X), X * 0 + 1
    )


def test_batch_normalization_with_five_outputs_uses_the_biased_variance():
    run = function_of(one_node("BatchNormalization", [X, *RUNNING], 10, 5, momentum=0.75))
    (scale, bias, *old), batch = RUNNING, np.stack([X.mean(0), X.var(0)])
    y, *statistics = jax.jit(run)(X, *RUNNING)
    assert_allclose(y, (X - batch[0]) / np.sqrt(batch[1] + 1e-5) * scale + bias, atol=1e-5)
    assert_allclose(statistics, [*(0.75 * np.stack(old) + 0.25 * batch), *batch], atol=1e-5)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "message"),
    [
        ("Add", [X, Y[:2]], {}, r"Add.*\[3, 4\].*\[2, 4\]"),
        ("Add", [X, np.float16(X)], {}, "Add.*float16.*float32"),
        ("Concat", [X, np.float16(X)], {"axis": 0}, "Concat.*float16.*float32"),
        ("MatMul", [X, Y], {}, r"MatMul.*'x0' float32\[3, 4\], 'x1' float32\[3, 4\]"),
        ("MatMul", [X, np.array(1, np.float32)], {}, "MatMul.*is a scalar"),
        ("BatchNormalization", [CUBE, *RUNNING], {}, r"shape \(3,\), not \(4,\)"),
        ("Dropout", [X], {"ratio": 1.0}, r"ratio must be in \[0, 1\), but got 1"),
        ("Reshape", [X, I], {}, "'x1' computed at run time"),
    ],
    ids=call_name,
)
def test_errors_of_onnx_operators_state_the_facts(op_type, inputs, attributes, message):
    with pytest.raises(ipu_ops.errors.OpError, match=message):
        jax.eval_shape(function_of(one_node(op_type, inputs, 10, **attributes)), *inputs)


@pytest.mark.parametrize(
    ("call", "inputs", "arguments", "message"),
    [
        ("nllloss", [X, np.int32([0, -1, 4])], [], "label -1 is not one of the 4 classes"),
        ("ctcloss", [*CTC[:3], np.uint32([3, 3, 0])], [], "label 99 "),
        ("ctcloss", [*CTC[:2], np.uint32([6, 3, 4]), CTC[3]], [], "length 6 is not from 0 to 5"),
        ("dynamicslice", [X, np.uint32([3])], [[1], [2]], "window of 2 at 3 overhangs axis 1"),
        ("dynamiczero", [X, np.uint32([2**32 - 1])], [[0], [1]], "at 4294967295 overhangs"),
        ("scatterreduce", [X[0], np.int32([0, 1, 2, 1])], [2], "index 2 "),
        ("sequenceslice", [X[:2], X, *RUNS], [], r"2 rows at 1 overhangs \[2, 4\]"),
    ],
)
def test_what_is_out_of_range_at_run_time_is_refused(call, inputs, arguments, message):
    with pytest.raises(ipu_ops.errors.InvalidArgumentError, match=message):
        ipu_ops.function(function_of(built(call, inputs, *arguments)))(*inputs)
