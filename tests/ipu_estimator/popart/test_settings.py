import copy
import itertools
import logging
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ipu_estimator import popart
from ipu_estimator.popart import AnchorReturnType, DataFlow, SessionOptions, VirtualGraphMode

MANAGER = popart.DeviceManager()


def test_reserved_prefixes():
    assert popart.reservedAcclToUpdatePrefix() == "AcclIntoUpdate___"
    assert popart.reservedLossScalingPrefix() == "lossScaling_"
    assert popart.reservedDefaultScaledLearningRate0Prefix() == "scaledLearningRate0___default___"


def test_data_flow_from_a_dict_or_a_list():
    flow = DataFlow(np.int64(4), {"a": AnchorReturnType("EVERYN", 2), "b": AnchorReturnType("sum")})
    assert (flow.batchesPerStep(), flow.anchors(), flow.nAnchors()) == (4, ["a", "b"], 2)
    assert (flow.art("a").id(), flow.art("a").rp()) == (popart.AnchorReturnTypeId.EveryN, 2)
    assert flow.isAnchored("b") and not flow.isAnchored("c")
    assert DataFlow(1, ["a"]).art("a").id() is popart.AnchorReturnTypeId.ALL
    assert DataFlow(1, ("a",), AnchorReturnType("Final")).art("a") == AnchorReturnType("FINAL")
    assert DataFlow(1, {}).anchors() == []


@given(st.integers(1, 12), st.integers(1, 12))
def test_a_period_must_divide_the_batches(batches, period):
    anchors = {"x": AnchorReturnType("EveryN", period)}
    if batches in range(0, 13, period):
        assert DataFlow(batches, anchors).art("x").rp() == period
    else:
        fault = "greater" if period > batches else "divide"
        with pytest.raises(popart.popart_exception, match=fault):
            DataFlow(batches, anchors)


def test_patterns_take_any_name():
    assert popart.Patterns().InPlace
    patterns = popart.Patterns(popart.PatternsLevel.NONE).enableRuntimeAsserts(False)
    patterns.Unheard = True
    copied = copy.deepcopy(patterns).enablePattern("InPlace", True)
    assert copied.isPatternEnabled("Unheard") and copied.InPlace and not patterns.InPlace


def test_a_copy_of_the_options_shares_nothing():
    options = SessionOptions()
    options.engineOptions["debug.instrument"] = "true"
    options.virtualGraphMode = VirtualGraphMode.Auto
    copied = copy.deepcopy(options)
    assert copied == options
    location = options.weightTensorLocationSettings.location
    location.replicatedTensorSharding = location.replicatedTensorSharding.On
    options.engineOptions.clear()
    assert copied.engineOptions == {"debug.instrument": "true"}
    assert copied.weightTensorLocationSettings == SessionOptions().weightTensorLocationSettings
    assert copied.weightTensorLocationSettings != options.weightTensorLocationSettings


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"enableVirtualGraphs": False}, "Off"),
        ({"enableVirtualGraphs": True}, "Manual"),
        ({"enableVirtualGraphs": True, "autoVirtualGraph": True}, "Auto"),
        ({"enableVirtualGraphs": False, "virtualGraphMode": VirtualGraphMode.Auto}, "Auto"),
        (
            {"enableVirtualGraphs": True, "virtualGraphMode": VirtualGraphMode.PingPong},
            "ExecutionPhases",
        ),
    ],
)
def test_old_placement_options_work_in_any_order(settings, expected):
    for order in itertools.permutations(settings):
        options = SessionOptions()
        for name in order:
            setattr(options, name, settings[name])
        assert options.virtualGraphMode.name == expected


def test_other_old_options():
    options = SessionOptions()
    options.ignoreData, options.pingPongPhases = True, 4
    assert options.syntheticDataMode is popart.SyntheticDataMode.Zeros
    assert options.executionPhaseSettings.phases == 4


@pytest.mark.parametrize(
    ("name", "value", "stored"),
    [
        ("accumulationFactor", np.int64(4), 4),
        ("enablePipelining", np.True_, True),
        ("outlineThreshold", -np.inf, -np.inf),
        ("cachePath", Path("é dir"), "é dir"),
        ("dotChecks", {}, set()),
        (
            "hardwareInstrumentations",
            [popart.Instrumentation.Inner],
            {popart.Instrumentation.Inner},
        ),
    ],
)
def test_options_are_stored_as_plain_values(name, value, stored):
    setattr(options := SessionOptions(), name, value)
    assert (getattr(options, name), type(getattr(options, name))) == (stored, type(stored))


@pytest.mark.parametrize(
    ("name", "value"),
    [("accumulationFactor", 2.5), ("enablePipelining", "false"), ("virtualGraphMode", "Manual")],
)
def test_an_option_of_the_wrong_type(name, value):
    with pytest.raises(TypeError, match=f"{name} must be of type"):
        setattr(SessionOptions(), name, value)


def test_an_unknown_option_is_refused():
    options = SessionOptions()
    with pytest.raises(AttributeError, match="Did you mean 'enablePipelining'"):
        options.enablePipelinning = True
    with pytest.raises(AttributeError, match="Did you mean 'virtualGraphMode'"):
        options.virtualGraphmode = popart.VirtualGraphMode.Auto
    with pytest.raises(AttributeError, match="Did you mean 'phases'"):
        options.executionPhaseSettings.phase = 2
    with pytest.raises(AttributeError, match="starts with a capital"):
        popart.Patterns().inPlace = False
    assert options == SessionOptions()


def test_hints_of_every_release_are_stored():
    options = SessionOptions()
    options.defaultPrefetchBufferingDepth = 3
    options.timeLimitScheduler = 30
    options.batchSerializationSettings.method = popart.BatchSerializationMethod.Loop
    options.weightTensorLocationSettings.location.loadTileSet = popart.TileSet.IO
    options.tensorLocationSettingsOverride["w"] = popart.TensorLocation()
    options.enableDistributedReplicatedGraphs = False
    options.enableExplicitIR(True)
    assert copy.deepcopy(options) == options != SessionOptions()
    assert options.useHostCopyOps and not SessionOptions().tensorLocationSettingsOverride


@pytest.mark.parametrize(
    "name", ["enableDistributedReplicatedGraphs", "hostAllReduce", "enableLoadAndOffloadRNGState"]
)
def test_an_option_that_sessions_lack_is_refused(name):
    with pytest.raises(popart.popart_exception, match=f"`{name}` is not supported"):
        setattr(SessionOptions(), name, True)


def test_automatic_loss_scaling_is_refused():
    with pytest.raises(popart.popart_exception, match="Set the optimizer's `lossScaling`"):
        SessionOptions().automaticLossScalingSettings.enabled = True


def test_created_devices():
    assert popart.DeviceManager() is MANAGER
    assert MANAGER.createCpuDevice().type is popart.DeviceType.Cpu
    model = MANAGER.createIpuModelDevice(
        {"numIPUs": "3", "tilesPerIPU": 4, "compileIPUCode": False}
    )
    assert (model.numIpus, model.tilesPerIPU, model.tilesPerIpu) == (3, 4, 4)
    assert MANAGER.createSimDevice({"numIpus": 2, "tilesPerIPU": None}).tilesPerIPU == 1472
    offline = MANAGER.createOfflineIPUDevice({"ipuVersion": "ipu1"})
    assert offline.version == "ipu1" and not offline.attach()
    assert offline.tilesPerIPU == 1216


@pytest.mark.parametrize("count", [1, 2, 16, 64])
def test_acquired_devices(count):
    with MANAGER.acquireAvailableDevice(count) as device:
        assert device.isAttached and MANAGER.acquireAvailableDevice(count).isAttached
    assert not device.isAttached
    on_demand = popart.DeviceConnectionType.OnDemand
    listed = MANAGER.enumerateDevices(numIpus=count)[-1]
    device = MANAGER.acquireDeviceById(listed.id, connectionType=on_demand)
    assert (device.numIpus, device.isAttached, device.attach()) == (count, False, True)


def test_a_log_level_reaches_pythons_logger():
    logger = logging.getLogger("ipu_estimator.popart.session")
    try:
        popart.getLogger("session").setLevel("trace")
        assert logger.isEnabledFor(logging.DEBUG)
        popart.getLogger("session").setLevel("OFF")
        assert not logger.isEnabledFor(logging.CRITICAL)
    finally:
        logger.setLevel(logging.NOTSET)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: DataFlow(0), "batchesPerStep must be positive, got 0"),
        (lambda: DataFlow(1, ["a"]).art("b"), r"'b'.*\['a'\]"),
        (lambda: AnchorReturnType("Some"), "'Some'"),
        (lambda: AnchorReturnType("EveryN"), "needs a return period"),
        (lambda: AnchorReturnType("EveryN", 0), "period must be positive"),
        (lambda: AnchorReturnType("All", 2), "Only 'EveryN'"),
        (lambda: SessionOptions(accumulationFactor=0), "accumulationFactor.*0"),
        (
            lambda: SessionOptions(
                accumulationAndReplicationReductionType=popart.ReductionType.NoReduction
            ),
            "Sum or Mean",
        ),
        (lambda: MANAGER.acquireAvailableDevice(3), "3 IPUs.*power of two"),
        (
            lambda: MANAGER.acquireAvailableDevice(
                connectionType=popart.DeviceConnectionType.Never
            ),
            "Never",
        ),
        (lambda: MANAGER.acquireDeviceById(-1), "id -1"),
        (lambda: MANAGER.createIpuModelDevice({"numIPUs": "two"}), "numIPUs.*'two'"),
        (lambda: popart.getLogger().setLevel("LOUD"), "'LOUD'.*'TRACE'"),
    ],
)
def test_bad_settings(call, message):
    with pytest.raises(popart.popart_exception, match=message):
        call()
