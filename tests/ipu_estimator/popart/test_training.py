"""Training sessions against a plain loop, under every layout."""

import jax
import numpy as np
import onnx
import onnxruntime
import optax
import pytest
from compilations import compilations
from paths import FIXTURES
from popart_support import (
    assert_trees_close,
    classifier,
    data,
    device,
    inference,
    initial_weights,
    plain_gradients,
    probabilities,
    run,
    train_in_plain_loop,
    training,
    weights_of,
)
from support import configure

from ipu_estimator import popart
from ipu_ops.execution import traffic

ART = popart.AnchorReturnType
MANUAL = {"virtualGraphMode": popart.VirtualGraphMode.Manual, "ipus": 2}
AUTO = {"virtualGraphMode": popart.VirtualGraphMode.Auto, "ipus": 2}
PIPELINED = MANUAL | {"enablePipelining": True}
RECOMPUTE = popart.RecomputationType
LAYOUTS = {
    "plain": (1, 1, {}),
    "accumulated": (6, 1, {}),
    "sharded": (6, 1, MANUAL),
    "phased": (1, 1, {"virtualGraphMode": popart.VirtualGraphMode.ExecutionPhases, "ipus": 2}),
    "replicated": (1, 2, {"ipus": 2}),
    "recomputed": (3, 2, {"ipus": 2, "autoRecomputation": RECOMPUTE.Standard}),
    "pipelined": (6, 1, PIPELINED),
    "pipelined without accumulation": (1, 1, PIPELINED),
    "automatic pipeline": (3, 1, AUTO | {"enablePipelining": True}),
    "everything": (3, 2, PIPELINED | {"ipus": 4, "autoRecomputation": RECOMPUTE.Pipeline}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_changes_neither_weights_nor_anchors(layout, devices):
    configure(1, devices)
    accumulation, replicas, options = LAYOUTS[layout]
    inputs = data(3, accumulation, replicas)
    weights, history = train_in_plain_loop(inputs)
    flow = popart.DataFlow(3, [*history, "Accum___w0"])
    session = training(classifier(), flow, accumulation=accumulation, replicas=replicas, **options)
    anchors = run(session, inputs)

    history["Accum___w0"] = history["Gradient___w0"].cumsum(1)
    if accumulation == 1:  # A weight is then read after its update.
        last = np.broadcast_to(weights["w0"], history["w0"][:1].shape)
        history["w0"] = np.concatenate([history["w0"][1:], last])
    unit = tuple(axis for axis, size in enumerate((3, accumulation, replicas)) if size == 1)
    assert_trees_close(anchors, {name: x.squeeze(unit) for name, x in history.items()})
    assert_trees_close(weights_of(session), weights)


def test_replicated_tensor_sharding_divides_the_chosen_tensors():
    configure(1, 2)
    on = popart.TensorLocation(replicatedTensorSharding=popart.ReplicatedTensorSharding.On)
    from_20 = popart.TensorLocationSettings(on, minElementsForReplicatedTensorSharding=20)
    from_25 = popart.TensorLocationSettings(on, minElementsForReplicatedTensorSharding=25)
    sharding = {
        "weightTensorLocationSettings": from_25,
        "optimizerStateTensorLocationSettings": from_20,
        "accumulatorTensorLocationSettings": from_25,
        "tensorLocationSettingsOverride": {"w0": on, "Accl___w1": popart.TensorLocation()},
    }
    optimizer = popart.SGD({"defaultLearningRate": (0.1, True), "defaultMomentum": (0.5, True)})
    session = training(
        classifier(), popart.DataFlow(1), optimizer, ipus=2, accumulation=3, replicas=2, **sharding
    )
    inputs = data(1, 3, 2)
    run(session, {name: x[0] for name, x in inputs.items()})
    assert_trees_close(weights_of(session), train_in_plain_loop(inputs)[0])
    cells = session._program.program.cells
    split = {c.label.split("'")[1] for c in cells if not c.stored.array.is_fully_replicated}
    per_replica = {c.label for c in cells if c.stored.per_replica}
    assert split == {"w0", "w1", "Accl___w0", "w1/GradientAccumulation/total"}
    assert not per_replica


@pytest.mark.parametrize("options", [{"ipus": 2}, PIPELINED | {"ipus": 4}])
def test_anchor_kinds_span_chunks(options, monkeypatch):
    monkeypatch.setattr(traffic, "BUDGET", 50_000)
    inputs = data(4, 3, 2)
    weights, history = train_in_plain_loop(inputs)
    kinds = {
        "Nll:0": ART("EveryN", 2),
        "Gradient___w0": ART("sum"),
        "Gradient___x": ART("FINAL"),
        "w0": ART("Final"),
    }
    session = training(
        classifier(), popart.DataFlow(4, kinds), accumulation=3, replicas=2, **options
    )
    expected = {
        "Nll:0": history["Nll:0"].reshape(12, 2)[1::2].reshape(2, 3, 2),
        "Gradient___w0": history["Gradient___w0"].sum((0, 1)),
        "Gradient___x": history["Gradient___x"][-1, -1],
        "w0": np.stack([weights["w0"]] * 2),
    }
    assert_trees_close(run(session, inputs), expected)


def test_a_stage_may_return_to_an_ipu(devices):
    configure(1, devices)
    model, inputs = classifier(ipus=(0, 1, 0), stages=(0, 1, 2)), data(1, 5, 1)
    flow = popart.DataFlow(1, ["Tanh:0", "Restored___Tanh:0"])
    session = training(model, flow, accumulation=5, **PIPELINED)
    anchors = run(session, inputs)
    np.testing.assert_array_equal(anchors["Tanh:0"], anchors["Restored___Tanh:0"])
    assert_trees_close(weights_of(session), train_in_plain_loop(inputs)[0])


def test_a_clipping_group_may_span_stages(devices):
    configure(1, devices)
    flow = popart.DataFlow(2, {})
    clipped = popart.Adam({}, clip_norm_settings=[popart.ClipNormSettings.clipAllWeights(0.01)])
    model = classifier(stages=(0, 1, 1))
    layouts = {}, AUTO | {"enablePipelining": True}
    sessions = [training(model, flow, clipped, accumulation=3, **options) for options in layouts]
    for session in sessions:
        run(session, data(2, 3))
    assert_trees_close(*map(weights_of, sessions))


def test_a_weight_and_an_input_may_span_ipus(devices):
    configure(1, devices)
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [1], "x")
    w = builder.addInitializedInputTensor(np.float32([2]), "w")
    with builder.virtualGraph(0):
        y = builder.aiOnnx.mul([x, w])
    with builder.virtualGraph(1):
        loss = builder.aiGraphcore.identityloss(
            [builder.aiOnnx.mul([builder.aiOnnx.add([y, x]), w])]
        )
    flow = popart.DataFlow(1, {w: ART("Final")})
    session = training(builder.getModelProto(), flow, loss=loss, accumulation=3, **PIPELINED)
    # The loss is x * (w * w + w), so its gradient is 5 * x.
    np.testing.assert_allclose(run(session, {x: np.float32([1, 2, 3])})[w], [2 - 0.1 * 5 * 6])


@pytest.mark.parametrize(("strategy", "share"), [("Post", 1), ("PostAndLoss", 0.5)])
def test_mean_reduction_and_loss_scaling(strategy, share):
    inputs = data(2, 3, 2)
    weights, history = train_in_plain_loop(inputs, rate=0.1 / 6)
    session = training(
        classifier(),
        popart.DataFlow(2, ["Gradient___x", "Gradient___Nll:0"]),
        popart.SGD({"lossScaling": (8.0, False)}),
        accumulation=3,
        replicas=2,
        ipus=2,
        accumulationAndReplicationReductionType=popart.ReductionType.Mean,
        meanAccumulationAndReplicationReductionStrategy=popart.MeanReductionStrategy[strategy],
    )
    anchors = run(session, inputs)
    assert_trees_close(anchors["Gradient___x"], 8 * share * history["Gradient___x"])
    np.testing.assert_array_equal(anchors["Gradient___Nll:0"], np.full((2, 3, 2), 8 * share))
    assert_trees_close(weights_of(session), weights)


def test_the_older_mean_is_over_accumulation_alone():
    inputs, layout = data(2, 3, 2), {"accumulation": 3, "replicas": 2, "ipus": 2}
    mean = {"accumulationReductionType": popart.ReductionType.Mean}
    session = training(classifier(), popart.DataFlow(2, []), **layout, **mean)
    run(session, inputs)
    assert_trees_close(weights_of(session), train_in_plain_loop(inputs, rate=0.1 / 3)[0])


def test_equal_tensors_have_gradients_of_their_own():
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [2])
    y = builder.aiOnnx.identity([x])
    loss = builder.aiGraphcore.identityloss([builder.aiOnnx.add([x, y])])
    ids = [popart.reservedGradientPrefix() + name for name in (x, y)]
    session = training(builder.getModelProto(), popart.DataFlow(1, ids), loss=loss)
    anchors = run(session, {x: np.ones(2, "f")})
    assert [anchors[name].tolist() for name in ids] == [[1, 1], [0.5, 0.5]]


def test_dropout_follows_the_seed_and_not_the_layout(devices):
    configure(1, devices)

    def trained(seed, **options):
        flow = popart.DataFlow(1, ["Dropout:0"])
        session = training(classifier(dropout=0.5), flow, accumulation=3, **options)
        session.setRandomSeed(seed)
        masks = [run(session, data(3))["Dropout:0"] != 0 for _ in range(2)]
        return masks, weights_of(session)

    masks, weights = trained(1)
    assert len({mask.tobytes() for step in masks for mask in step}) == 6
    same = trained(1, autoRecomputation=RECOMPUTE.RecomputeAll, **PIPELINED)
    assert_trees_close(same, (masks, weights))
    assert not np.array_equal(trained(2)[0], masks)


def test_batch_statistics_are_stored_but_not_trained():
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [4, 2, 3], "x")
    names = ["scale", "bias", "mean", "var"]
    parameters = [builder.addInitializedInputTensor(np.ones(2, "f"), name) for name in names]
    y, *_ = builder.aiOnnx.batchnormalization([x, *parameters], 5, momentum=0.9)
    loss = builder.aiGraphcore.l1loss([y], 1.0)
    session = training(builder.getModelProto(), popart.DataFlow(1, ["mean", "var"]), loss=loss)
    values = np.random.default_rng(0).normal(size=(4, 2, 3)).astype("f")
    expected = {"mean": 0.9 + 0.1 * values.mean((0, 2)), "var": 0.9 + 0.1 * values.var((0, 2))}
    assert_trees_close(run(session, {x: values}), expected)


def test_a_new_learning_rate_compiles_nothing_and_waits_for_its_call():
    def sgd(rate):
        return popart.SGD({"defaultLearningRate": (rate, False)})

    name = "scaledLearningRate0___default___FLOAT"
    session = training(classifier(), popart.DataFlow(1, [name]), sgd(0.5))
    with compilations() as compiled:
        rates = [run(session, data())[name]]
        session.updateOptimizer(sgd(0.25))
        with pytest.raises(popart.popart_runtime_error, match="Call `optimizerFromHost`"):
            run(session, data())
        session.optimizerFromHost()
        rates.append(run(session, data())[name])
        session.updateOptimizerFromHost(sgd(0.125))
        rates.append(run(session, data())[name])
    assert rates == [0.5, 0.25, 0.125]
    assert not compiled


@pytest.mark.parametrize("then", ["weightsFromHost", "weightsToHost"])
@pytest.mark.parametrize("change", ["writeWeights", "resetHostWeights"])
def test_weights_left_on_the_host_stop_a_run_and_a_save(change, then, tmp_path):
    session = inference(classifier(), popart.DataFlow(1, ["Nll:0"]), constantWeights=False)
    weights = popart.PyWeightsIO(initial_weights()) if change == "writeWeights" else classifier()
    getattr(session, change)(weights)
    for call in (lambda: run(session, data()), lambda: session.modelToHost(tmp_path / "m.onnx")):
        with pytest.raises(popart.popart_runtime_error, match="Call `weightsFromHost`"):
            call()
    getattr(session, then)()
    expected, _ = plain_gradients(initial_weights(), *data().values())
    assert_trees_close(run(session, data())["Nll:0"], expected)


@pytest.mark.parametrize(
    "optimizer",
    [
        popart.Adam({"defaultLearningRate": (0.01, True)}),
        popart.SGD({"defaultMomentum": (0.9, True), "defaultWeightDecay": (0.1, True)}),
    ],
)
def test_a_saved_model_resumes_and_loads_in_onnxruntime(optimizer, tmp_path):
    flow, path = popart.DataFlow(2, {}), tmp_path / "modèle 1.onnx"
    losses = [popart.NllLoss("Softmax:0", "label", "nll")]  # So that the file is plain ONNX.
    unbroken = training(classifier(with_loss=False), flow, optimizer, loss=losses)
    run(unbroken, data(2))
    unbroken.modelToHost(path)
    saved = weights_of(unbroken)
    resumed = training(str(path), flow, optimizer, loss=losses)
    for session in (unbroken, resumed):
        run(session, data(2, seed=2))
    jax.tree.map(np.testing.assert_array_equal, weights_of(resumed), weights_of(unbroken))

    (result,) = onnxruntime.InferenceSession(path).run(None, data())
    assert_trees_close(result, probabilities(saved, data()["x"]))
    validation = inference(classifier(), popart.DataFlow(1, ["Softmax:0"]), constantWeights=False)
    validation.resetHostWeights(path)
    validation.weightsFromHost()
    assert_trees_close(run(validation, data())["Softmax:0"], result)


# What trained each saved model for two steps, from w = [1, -2] on the loss sum(w * w).
SAVED = {
    "SGD": (
        popart.SGD({"defaultMomentum": (0.9, True), "defaultWeightDecay": (0.1, True)}),
        optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.1, momentum=0.9)),
    ),
    "Adam": (popart.Adam({}), optax.adam(0.1, eps=1e-6)),
    "Adaptive": (
        popart.Adaptive({"defaultMomentum": (0.9, True)}),
        optax.rmsprop(0.01, decay=0.99, eps=1e-6, eps_in_sqrt=False, momentum=0.9),
    ),
}


@pytest.mark.parametrize("kind", SAVED)
def test_state_of_format_1_resumes(kind):
    path = FIXTURES / "optimizer_state_format_1" / f"{kind}.onnx"
    optimizer, reference = SAVED[kind]
    w = np.float32([1, -2])
    state, history = reference.init(w), []
    for _ in range(4):
        step, state = reference.update(2 * w, state, w)
        history.append(w := w + step)
    session = training(path, popart.DataFlow(2, ["w"]), optimizer, loss="IdentityLoss:0")
    assert_trees_close(run(session, {})["w"], np.stack(history[2:]))


def test_state_has_a_type_and_a_value_before_it_is_anchored_or_trained():
    sgd = popart.SGD({"defaultMomentum": (0.9, True), "defaultWeightDecay": (0.5, True)})
    session = popart.TrainingSession(classifier(), popart.DataFlow(1, {}), "Nll:0", sgd, device())
    state = np.zeros(session.getInfo("Accl___w0").shape(), "f")
    session.readWeights(popart.PyWeightsIO({"Accl___w0": state}))
    assert_trees_close(state, 0.5 * initial_weights()["w0"])


def test_state_keeps_its_type_and_its_meaning(tmp_path):
    path, flow = tmp_path / "adam.onnx", popart.DataFlow(1, ["Accl2___w0"])
    session = training(classifier(), flow, popart.Adam({}))
    state = run(session, data())["Accl2___w0"]
    session.modelToHost(path)
    transformer = popart.GraphTransformer(path)
    transformer.convertFloatsToHalfs()
    narrow = popart.Adam({}, accl1_type=popart.DataType.FLOAT16)
    training(transformer.getModelProto(), flow, narrow).modelToHost(tmp_path / "half.onnx")
    saved = saved_arrays(tmp_path / "half.onnx")
    np.testing.assert_array_equal(saved["Accl2___w0"], state, strict=True)
    assert saved["w0"].dtype == saved["Accl1___w0"].dtype == np.float16

    session = training(path, popart.DataFlow(1, {}), popart.Adaptive({}))
    session.modelToHost(path)
    assert not saved_arrays(path)["Accl1___w0"].any()
    assert "Step___w0" not in saved_arrays(path)


def saved_arrays(path):
    return {t.name: onnx.numpy_helper.to_array(t) for t in onnx.load(path).graph.initializer}


def test_a_failed_run_leaves_no_half_window(monkeypatch):
    monkeypatch.setattr(traffic, "BUDGET", 1)
    session, inputs = training(classifier(), popart.DataFlow(1, {}), accumulation=2), data(1, 2, 1)
    served = iter(data().values())
    failing = popart.PyStepIOCallback(lambda *_: next(served), print, print, print)
    with pytest.raises(StopIteration):
        session.run(failing)
    run(session, inputs)
    assert_trees_close(weights_of(session), train_in_plain_loop(inputs)[0])


def test_old_loss_objects_are_not_reduced():
    losses = [
        popart.NllLoss("Softmax:0", "label", "nll", reduction=popart.ReductionType.Mean),
        popart.L1Loss("x", "l1", 0.5),
    ]
    flow = popart.DataFlow(1, ["nll", "l1", "Gradient___x"])
    session = popart.TrainingSession(
        fnModel=classifier(),
        dataFeed=flow,
        losses=losses,
        optimizer=popart.ConstSGD(0.1),
        passes=popart.Patterns(popart.PatternsLevel.NONE),
        deviceInfo=device(),
    )
    session.prepareDevice()
    session.optimizerFromHost()
    session.weightsFromHost()
    x, label = data().values()
    _, (_, dx) = plain_gradients(initial_weights(), x, label)
    expected = {
        "nll": -np.log(probabilities(initial_weights(), x))[[0, 1], label],
        "l1": 0.5 * abs(x).sum(1),
        "Gradient___x": dx + 0.5 * np.sign(x),
    }
    assert_trees_close(run(session, data()), expected)
