"""Phased execution, tensor locations and the settings of transfers."""

import json

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal
from popart_support import (
    BATCH,
    SIZES,
    assert_trees_close,
    data,
    inference,
    initial_weights,
    run,
    train_in_plain_loop,
    training,
    weights_of,
)

from ipu_estimator import popart

IO, COMPUTE = popart.TileSet.IO, popart.TileSet.Compute
OFF_CHIP, SHARDED = popart.TensorStorage.OffChip, popart.ReplicatedTensorSharding.On
OVERLAP, BROADCAST = popart.ExchangeStrategy.OverlapInnerLoop, popart.ReplicatedStreamMode.Broadcast
PAIRS = popart.CommGroup(popart.CommGroupType.Consecutive, 2)


def phased_classifier():
    """The classifier of `popart_support`, a layer to a phase. Its loss has no phase."""
    builder = popart.Builder()
    y = builder.addInputTensor("FLOAT", [BATCH, SIZES[0]], popart.InputSettings(IO, OVERLAP), "x")
    label = builder.addInputTensor("INT32", [BATCH], "label")
    for phase, (name, value) in enumerate(initial_weights().items()):
        w = builder.addInitializedInputTensor(value, popart.VariableSettings(), name)
        with builder.executionPhase(phase), builder.virtualGraph(phase % 2):
            with builder.outputTensorLocation(popart.TensorLocation(OFF_CHIP)):
                y = builder.aiOnnx.matmul([y, w])
            y = builder.aiOnnx.tanh([y]) if phase < 2 else builder.aiOnnx.softmax([y])
    builder.aiGraphcore.nllloss([y, label])
    return builder.getModelProto()


def phased_options(stages):
    location = popart.TensorLocation(OFF_CHIP, IO, IO, SHARDED)
    kinds = "weight", "optimizerState", "accumulator", "activation"
    everywhere = popart.TensorLocationSettings(location, 0, 0)
    return {f"{kind}TensorLocationSettings": everywhere for kind in kinds} | {
        "virtualGraphMode": popart.VirtualGraphMode.ExecutionPhases,
        "executionPhaseSettings": popart.ExecutionPhaseSettings(
            3, stages, schedule=popart.ExecutionPhaseSchedule.BatchClusteredIO
        ),
        "tensorLocationSettingsOverride": {"w1": popart.TensorLocation(OFF_CHIP)},
        "batchSerializationFactor": 2,
        "autoRecomputation": popart.RecomputationType.Standard,
        "numIOTiles": 128,
    }


@pytest.mark.parametrize(("stages", "accumulation", "replicas"), [(2, 1, 1), (1, 2, 2), (2, 2, 2)])
def test_phases_train_the_weights_of_a_plain_loop(stages, accumulation, replicas):
    inputs = data(3, accumulation, replicas)
    flow = popart.DataFlow(3, {"Nll:0": popart.AnchorReturnType("All", IO, OVERLAP)})
    sizes = {"ipus": stages * replicas, "accumulation": accumulation, "replicas": replicas}
    session = training(phased_classifier(), flow, **sizes, **phased_options(stages))
    losses = run(session, inputs)["Nll:0"]
    weights, history = train_in_plain_loop(inputs)
    assert_trees_close((weights_of(session), losses), (weights, history["Nll:0"].squeeze()))


def test_a_node_without_a_phase_follows_its_inputs():
    flow = popart.DataFlow(1, ["Nll:0"])
    session = inference(phased_classifier(), flow, ipus=2, **phased_options(2))
    nodes = [node["attributes"] for node in json.loads(session.getSerializedGraph())["maingraph"]]
    assert "".join(node["__execution_phase"] for node in nodes) == "0011222"
    assert "".join(node["__ipu_number"] for node in nodes) == "0011000"


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ([SHARDED], {"replicatedTensorSharding": SHARDED}),
        ([OFF_CHIP, SHARDED], {"storage": OFF_CHIP, "replicatedTensorSharding": SHARDED}),
        ([OFF_CHIP, IO, COMPUTE], {"storage": OFF_CHIP, "loadTileSet": IO}),
        ([COMPUTE, IO, PAIRS], {"storageTileSet": IO, "shardingDomain": PAIRS}),
    ],
)
def test_a_location_takes_each_of_poparts_forms(values, named):
    expected = popart.TensorLocation()
    for name, value in named.items():
        setattr(expected, name, value)
    assert popart.TensorLocation(*values) == popart.TensorLocation(**named) == expected
    assert expected != popart.TensorLocation()


def test_settings_take_a_storage_for_a_location():
    assert popart.TensorLocationSettings(OFF_CHIP, 4).location == popart.TensorLocation(OFF_CHIP)


def test_the_location_of_outputs_is_recorded():
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [2])
    location = popart.TensorLocation(OFF_CHIP, IO, SHARDED, PAIRS)
    with builder.outputTensorLocation(value=location):
        inside = builder.aiOnnx.neg([x])
    tagged, plain = builder.aiOnnx.neg([x]), builder.aiOnnx.neg([x])
    builder.outputTensorLocation(tagged, location)
    for id in inside, tagged:
        stored = builder.getInt64VectorNodeAttribute("__output_tensor_location", id)
        assert stored == [1, 1, 0, 1, 1, 2]
    assert builder.getAllNodeAttributeNames(plain) == []


def test_transfers_report_their_settings():
    anchor = popart.AnchorReturnType("EveryN", 2, IO, exchangeStrategy=OVERLAP)
    for settings in anchor, popart.InputSettings(exchangeStrategy=OVERLAP, tileSet=IO):
        assert (settings.tileSet(), settings.exchangeStrategy()) == (IO, OVERLAP)
    assert anchor.rp() == 2


def broadcasting_session(batches):
    builder, info = popart.Builder(), popart.TensorInfo("FLOAT", [2])
    shared = builder.addInputTensor(info, popart.InputSettings(BROADCAST), "shared")
    y = builder.aiOnnx.add([shared, builder.addInputTensor(info, "own")])
    builder.addOutputTensor(y)
    model = popart.GraphTransformer(builder.getModelProto()).getModelProto()
    onnx.checker.check_model(model)
    return inference(model, popart.DataFlow(batches, [y]), ipus=2, replicas=2)


@pytest.mark.parametrize("batches", [1, 3])
def test_all_replicas_get_a_broadcast_input(batches):
    session, rng = broadcasting_session(batches), np.random.default_rng(0)
    shared, own = (rng.random((batches, replicas, 2), np.float32) for replicas in (1, 2))
    result = run(session, {"shared": shared, "own": own})["Add:0"]
    assert_array_equal(result, (shared + own).reshape(result.shape))
    with pytest.raises(popart.popart_exception, match=f"input 'shared' needs {2 * batches} "):
        run(session, {"shared": own, "own": own})

    sources = {"shared": iter(shared), "own": iter(own.reshape(-1, 2))}
    filled = np.zeros_like(own)
    targets = iter(filled.reshape(-1, 2))
    read, write = lambda id, prefetch: next(sources[id]), lambda id: next(targets)
    session.run(popart.PyStepIOCallback(read, lambda id: None, write, lambda id: None))
    assert_array_equal(filled, shared + own)


def with_override(value):
    flow = popart.DataFlow(1, ["Nll:0"])
    return inference(phased_classifier(), flow, tensorLocationSettingsOverride={"Tanh:0": value})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: popart.TensorLocation(OFF_CHIP, OFF_CHIP), "no parameter left for .*OffChip"),
        (lambda: popart.TensorLocation(tileSet=IO), "no parameter 'tileSet'"),
        (lambda: popart.TensorLocation(storage="OffChip"), "must be of type TensorStorage"),
        (lambda: popart.CommGroup("All"), "must be of type CommGroupType"),
        (lambda: popart.InputSettings(OFF_CHIP), r"InputSettings\(tileSet: TileSet, "),
        (lambda: popart.AnchorReturnType("All", IO, 2), "no parameter left for 2"),
        (lambda: popart.Builder().addInputTensor("FLOAT", [1], IO), "then InputSettings"),
        (lambda: with_override(OFF_CHIP), r"Override\['Tanh:0'\] must be of type TensorLocation"),
    ],
)
def test_values_of_the_wrong_type_are_refused(call, message):
    with pytest.raises(TypeError, match=message):
        call()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: popart.ExecutionPhaseSettings(stages=0), "stages must be at least 1, got 0"),
        (lambda: popart.SessionOptions(numIOTiles=-1), "numIOTiles must be at least 0"),
        (lambda: popart.BatchSerializationSettings(-2), "factor must be at least 0"),
        (lambda: popart.Builder().outputTensorLocation(OFF_CHIP), "of type TensorLocation"),
        (lambda: popart.VariableSettings(PAIRS), "not CommGroupType.Consecutive"),
        (
            lambda: popart.VariableSettings(popart.VariableRetrievalMode.AllReplicas),
            "and VariableRetrievalMode.AllReplicas",
        ),
    ],
)
def test_values_that_cannot_be_honoured_are_refused(call, message):
    with pytest.raises(popart.popart_exception, match=message):
        call()
