import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
from popart_support import (
    assert_trees_close,
    classifier,
    data,
    initial_weights,
    options_of,
    run,
    train_in_plain_loop,
    training,
    weights_of,
)

from ipu_estimator import gcprofile, popart
from ipu_ops.profiling.report import read_report

FLOW = popart.DataFlow(3, {"Nll:0": popart.AnchorReturnType("All")})


def unprepared(model, output, device, **options):
    device = popart.DeviceManager().createIpuModelDevice(device)
    flow = popart.DataFlow(1, {output: popart.AnchorReturnType("All")})
    options = options_of(compileEngine=False, **options)
    return popart.InferenceSession(model, flow, device, userOptions=options)


def convolution(size):
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [1, 64, size, size], "x")
    w = builder.addInitializedInputTensor(np.ones((64, 64, 3, 3), "f"), "w")
    y = builder.aiOnnx.conv([x, w], pads=[1, 1, 1, 1])
    return builder.getModelProto(), y


@pytest.fixture(scope="module")
def session():
    options = options_of(
        virtualGraphMode=popart.VirtualGraphMode.Manual,
        instrumentWithHardwareCycleCounter=True,
        hardwareInstrumentations={popart.Instrumentation.Outer, popart.Instrumentation.Inner},
    )
    device = popart.DeviceManager().createIpuModelDevice({"numIPUs": 2, "tilesPerIPU": 4})
    session = popart.TrainingSession(
        classifier(), FLOW, "Nll:0", popart.ConstSGD(0.1), device, userOptions=options
    )
    session.prepareDevice()
    session.weightsFromHost()
    with pytest.raises(popart.popart_exception, match="Call `run`"):
        session.getCycleCount()
    run(session, data(3))
    return session


def test_the_graph_report_puts_each_weight_on_its_virtual_graph(session):
    report, w = json.loads(session.getGraphReport()), initial_weights()
    weights = [ipu["categories"]["weights"] for ipu in report["memory"]["byIPU"]]
    assert weights == [w["w0"].nbytes + w["w1"].nbytes, w["w2"].nbytes]
    assert len(report["memory"]["byTile"]["total"]) == 2 * 4
    assert "estimate" in session.getSummaryReport().lower()
    with pytest.raises(popart.popart_exception, match="useCbor"):
        session.getGraphReport(useCbor=True)


def test_cycle_counts_agree_with_the_execution_report(session):
    cycles = json.loads(session.getExecutionReport())["simulation"]["cycles"]
    assert session.getCycleCount() == cycles > 0
    inner = [session.getCycleCount(f"inner_ipu_{n}") for n in range(2)]
    assert min(inner) > 1 and 3 * sum(inner) == pytest.approx(cycles, abs=3)
    with pytest.raises(popart.popart_exception, match=r"'inner_ipu_2'.*inner_ipu_1"):
        session.getCycleCount("inner_ipu_2")


@pytest.mark.parametrize(("name", "ipu"), [("w0", 0), ("w2", 1)])
def test_the_tile_map_holds_each_element_once(session, name, ipu):
    tiles = session.getTensorTileMap()[name]
    elements = [i for tile in tiles for span in tile for i in range(*span)]
    assert elements == list(range(initial_weights()[name].size))
    assert {n // 4 for n, tile in enumerate(tiles) if tile} == {ipu}


def test_saving_a_report(session, tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("GC_PROFILE_LOG_DIR", raising=False)
    assert gcprofile.save_popart_report(session) is None
    assert "GC_PROFILE_LOG_DIR" in capsys.readouterr().out
    monkeypatch.setenv("GC_PROFILE_LOG_DIR", str(folder := tmp_path / "new é"))
    saved = gcprofile.save_popart_report(session)
    assert saved == {"graph": session.getGraphReport(), "execution": session.getExecutionReport()}
    stems = {"framework", "graph", "execution", "serialized_graph", "ptile_mapping"}
    assert {file.stem for file in folder.iterdir()} == stems
    assert read_report(folder / "graph.json") == json.loads(saved["graph"])
    with pytest.raises(TypeError, match="PopART session"):
        gcprofile.save_popart_report(None)


def test_reports_need_a_prepared_session_and_cycle_counts_their_option():
    session = unprepared(classifier(), "Nll:0", {})
    for name in "GraphReport", "ExecutionReport", "SummaryReport", "SerializedGraph":
        with pytest.raises(popart.popart_exception, match=f"prepareDevice.*get{name}"):
            getattr(session, f"get{name}")()
    with pytest.raises(popart.popart_exception, match="instrumentWithHardwareCycleCounter"):
        session.getCycleCount()


def test_a_convolution_is_counted_in_its_plain_form_and_named_by_its_output():
    model, y = convolution(32)
    session = unprepared(model, y, {})
    session.prepareDevice()
    report = json.loads(session.getGraphReport())
    assert report["simulation"]["flops"] == pytest.approx(2 * 32**2 * 64**2 * 9, rel=0.06)
    assert any(y in tensor["name"] for tensor in report["memory"]["largestTensors"])


def test_a_model_that_does_not_fit_is_refused_only_on_request(tmp_path, monkeypatch):
    model, tiny = convolution(64), {"tilesPerIPU": 1}
    strict = tiny | {"enforceMemory": "true"}
    allowed = {"debug.allowOutOfMemory": "true"}
    for session in unprepared(*model, tiny), unprepared(*model, strict, engineOptions=allowed):
        session.prepareDevice()
        assert not json.loads(session.getGraphReport())["memory"]["fits"]
    unprepared(*model, {"enforceMemory": True}).prepareDevice()

    with pytest.raises(popart.OutOfMemoryException, match="IPU 0 needs") as caught:
        unprepared(*model, strict).prepareDevice()
    error = caught.value
    saved = gcprofile.save_popart_report(None, tmp_path, exception=error)
    assert saved == {"graph": session.getGraphReport(), "execution": None}
    assert (tmp_path / "summary.log").read_text("utf-8") == session.getSummaryReport()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert Path(error.getProfilePath()).read_bytes() == saved["graph"]


def test_advice_offers_no_other_schedule():
    builder = popart.Builder()
    y = builder.addInputTensor("FLOAT", [4096, 16])
    for ipu in range(2):
        with builder.virtualGraph(ipu):
            w = builder.addInitializedInputTensor(np.ones((16, 16), "f"))
            y = builder.aiOnnx.tanh([builder.aiOnnx.matmul([y, w])])
            loss = builder.aiGraphcore.identityloss([y])
    manual = popart.VirtualGraphMode.Manual
    options = options_of(3, enablePipelining=True, virtualGraphMode=manual, compileEngine=False)
    device = popart.DeviceManager().createIpuModelDevice({"numIPUs": 2, "tilesPerIPU": 1})
    model, flow = builder.getModelProto(), popart.DataFlow(1, {})
    session = popart.TrainingSession(model, flow, loss, popart.SGD(), device, userOptions=options)
    session.prepareDevice()
    advice = " ".join(json.loads(session.getGraphReport())["advice"])
    assert "does not fit" in advice and "Interleaved" not in advice


def test_a_report_on_a_replicated_pipeline_does_not_disturb_its_training():
    session = training(
        classifier(),
        FLOW,
        ipus=4,
        accumulation=4,
        replicas=2,
        enablePipelining=True,
        virtualGraphMode=popart.VirtualGraphMode.Manual,
    )
    report = json.loads(session.getGraphReport())
    assert [stage["ipu"] for stage in report["pipeline"]["stages"]] == [0, 1]
    assert len(session.getTensorTileMap()["w2"]) == report["target"]["numTiles"] == 4 * 1472
    run(session, inputs := data(3, 4, 2))
    assert_trees_close(weights_of(session), train_in_plain_loop(inputs)[0])
