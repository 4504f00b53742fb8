"""GraphTransformer, NumericsReport and the files that models are saved in."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.numpy_helper import to_array
from popart_support import inference
from popart_support import run as run_session

import ipu_ops
from ipu_estimator import popart
from ipu_estimator.popart.models import files, snapshots


def holding(**arrays):
    builder = popart.Builder()
    for name, array in arrays.items():
        builder.addInitializedInputTensor(array, name)
    return builder


def parse(source):
    return onnx.load_from_string(source.getModelProto())


def run(source, **feeds):
    onnx.checker.check_model(source.getModelProto(), full_check=True)
    return onnxruntime.InferenceSession(source.getModelProto()).run(None, feeds)


def values(source):
    model = files.completed(*files.read_model(source))
    return {tensor.name: to_array(tensor).tolist() for tensor in model.graph.initializer}


def from_text(graph, opset=17):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> {graph}')
    return popart.GraphTransformer(model.SerializeToString())


@pytest.mark.parametrize(
    ("method", "old", "new", "field"),
    [
        ("FloatsToHalfs", "float32", "float16", "raw_data"),
        ("DoublesToFloats", "float64", "float32", "float_data"),
        ("DoublesToHalfs", "float64", "float16", "raw_data"),
        ("BFloats16ToFloat32", "bfloat16", "float32", "float_data"),
        *(
            (f"{kind.upper()}ToINT32", kind, "int32", "int32_data")
            for kind in ("uint8", "uint16", "int8", "int16", "int64")
        ),
    ],
)
def test_conversions_keep_values_and_shapes(method, old, new, field):
    array = np.arange(6).reshape(2, 3)
    builder = holding(w=array.astype(old), flag=np.array(True))
    builder.addOutputTensor(builder.aiOnnx.identity(["w"]))
    transformer = popart.GraphTransformer(builder.getModelProto())
    getattr(transformer, f"convert{method}")()
    np.testing.assert_array_equal(run(transformer)[0], array.astype(new), strict=True)
    w, flag = parse(transformer).graph.initializer
    assert getattr(w, field) and to_array(flag).dtype == bool


def test_narrowing_casts_what_can_only_be_int64_where_it_meets_int32():
    builder = popart.Builder()
    ops = builder.aiOnnx
    x, labels = builder.addInputTensor("FLOAT", [2, 3, 2]), builder.addInputTensor("INT64", [2])
    with builder.virtualGraph(0):
        rows = ops.gather([ops.shape([x]), ops.constant(np.int64([0]))])
        flat = ops.reshape([x, ops.concat([rows, ops.constant(np.int64([-1]))], 0)])
        is_right = ops.equal([ops.argmax([flat], 1, 0), labels])
    transformer = popart.GraphTransformer(builder.getModelProto())
    transformer.convertINT64ToINT32()
    assert [node.op_type for node in parse(transformer).graph.node].count("Cast") == 2
    flow, manual = popart.DataFlow(1, [is_right]), popart.VirtualGraphMode.Manual
    session = inference(transformer.getModelProto(), flow, virtualGraphMode=manual)
    inputs = {x: np.arange(12, dtype="f"), labels: np.int32([5, 0])}
    assert run_session(session, inputs)[is_right].tolist() == [True, False]


def test_narrowing_keeps_a_loop_counter_usable():
    transformer = from_text("""g (int64 x) => (int64 y) <int64 n = {4}> {
        y = Loop(n, , x) <body = b (int64 i, bool c, int64 a) => (bool c, int64 sum) {
            sum = Add(a, i) }> }""")
    transformer.convertINT64ToINT32()
    session = inference(transformer.getModelProto(), popart.DataFlow(1, ["y"]))
    assert run_session(session, {"x": np.int32(10)})["y"] == 16


def test_conversion_reaches_subgraphs_casts_and_implied_types():
    transformer = from_text("""g (bool c, int32[2] n) => (float[2] y) {
        size = Shape(n)
        zeros = ConstantOfShape(size)
        y = If(c) <
            then_branch = t () => (float[2] a) {
                half = Constant<value_float = 0.5>()
                cast = Cast<to = 1>(n)
                a = Sum(cast, half, zeros)
            },
            else_branch = e () => (float[2] b) { b = Constant<value = float[2] {1, 2}>() }
        >
    }""")
    transformer.convertFloatsToHalfs()
    [y] = run(transformer, c=np.array(True), n=np.int32([1, 2]))
    assert (y.tolist(), y.dtype) == ([1.5, 2.5], np.float16)


def test_conversion_reaches_a_default_type():
    transformer = from_text("g () => (float[2] y) { y = RandomNormal<shape = [2]>() }")
    transformer.convertFloatsToHalfs()
    assert popart.Builder(transformer.getModelProto()).getTensorDtypeString("y") == "float16"


def test_int64_overflow_is_refused_or_clipped():
    model = holding(small=np.array(1), big=np.array([-(2**40), 5, 2**40])).getModelProto()
    transformer = popart.GraphTransformer(model)
    with pytest.raises(popart.popart_exception, match=r"'big'.*clip=True"):
        transformer.convertINT64ToINT32()
    assert transformer.getModelProto() == model
    transformer.convertINT64ToINT32(clip=True)
    assert values(transformer.getModelProto())["big"] == [-(2**31), 5, 2**31 - 1]


def test_initializers_become_constants_and_unused_inputs_go():
    builder = holding(w=np.float32([1, 2]), shape=np.array([2, 1]), spare=np.float32(0))
    builder.addInputTensor("FLOAT", [1])
    builder.addOutputTensor(builder.aiOnnx.reshape(["w", "shape"]))
    transformer = popart.GraphTransformer(builder.getModelProto())
    transformer.convertAllFixedPointInitializersToConstants()
    transformer.removeUnusedInputs()
    graph = parse(transformer).graph
    assert [v.name for v in graph.input] == [t.name for t in graph.initializer] == ["w"]
    assert (graph.node[0].op_type, graph.node[0].output) == ("Constant", ["shape"])
    assert run(transformer)[0].tolist() == [[1], [2]]
    with pytest.raises(popart.popart_exception, match="'shape' is not an initializer"):
        transformer.convertInitializersToConstants(["w", "shape"])


def test_an_input_that_only_a_subgraph_reads_is_kept():
    transformer = from_text("""g (bool c, float x, float z, float unused) => (float y, float z) {
        y = If(c) <then_branch = t () => (float a) { a = Neg(x) },
                   else_branch = e () => (float b) { b = Abs(x) }>
    }""")
    transformer.removeUnusedInputs()
    assert [value.name for value in parse(transformer).graph.input] == ["c", "x", "z"]


@pytest.mark.parametrize(("opset", "outputs"), [(10, 5), (15, 3)])
def test_batch_normalization_is_prepared_for_training(opset, outputs):
    transformer = from_text(
        """g (float[2,1] x) => (float[2,1] y)
        <float[1] s = {1}, float[1] b = {0}, float[1] m = {0}, float[1] v = {1}>
        { y = BatchNormalization(x, s, b, m, v) }""",
        opset,
    )
    transformer.prepareNodesForTraining()
    assert len(set(parse(transformer).graph.node[0].output)) == outputs
    onnx.checker.check_model(transformer.getModelProto(), full_check=True)
    with ipu_ops.VariableStore():
        y = ipu_ops.layers.Onnx(transformer.getModelProto())(np.float32([[3], [5]]))
    np.testing.assert_allclose(y, [[-1], [1]], 1e-4)


@pytest.fixture
def external(tmp_path, monkeypatch):
    """A builder whose `a` and `b` are in a file of the working directory."""
    monkeypatch.chdir(tmp_path)
    Path("other é").mkdir()
    builder = holding(a=np.float32([1, 2]), b=np.float16([3]), c=np.float32([4]), d=np.float16(5))
    builder.saveInitializersExternally(["b", "a"], "weights.bin")
    return builder


STORED = {"a": [1, 2], "b": [3], "c": [4], "d": 5}


def test_external_data_is_packed_in_the_order_given(external):
    assert (
        Path("weights.bin").read_bytes() == np.float16(3).tobytes() + np.float32([1, 2]).tobytes()
    )
    a = parse(external).graph.initializer[0]
    entries = {entry.key: entry.value for entry in a.external_data}
    assert entries == {"location": "weights.bin", "offset": "2", "length": "8"}
    assert not a.float_data
    external.saveModelProto("m.onnx")
    assert to_array(onnx.load("m.onnx").graph.initializer[0]).tolist() == [1, 2]


def test_external_data_is_found_from_anywhere(external, tmp_path, monkeypatch):
    assert values(external.getModelProto()) == STORED
    external.saveModelProto("m.onnx")
    external.saveModelProto("other é/m.onnx")
    monkeypatch.chdir("other é")
    assert values("m.onnx") == STORED
    transformer = popart.GraphTransformer(tmp_path / "m.onnx")
    transformer.saveInitializersExternally(["c"], "more.bin")
    transformer.convertFloatsToHalfs()
    assert values(transformer.getModelProto()) == STORED


@pytest.mark.parametrize(
    ("ids", "file", "message"),
    [
        (["x"], "new.bin", "'x' is not an initializer"),
        (["a"], "new.bin", "'a' is already external"),
        (["c"], "nowhere/new.bin", "nowhere' does not exist"),
        (["c"], "weights.bin", "would lose the initializer 'a'"),
        (["c"], "other é", "not a regular file"),
    ],
)
def test_bad_external_saves_change_nothing(external, ids, file, message):
    with pytest.raises(popart.popart_exception, match=message):
        external.saveInitializersExternally(ids, file)
    assert values(external.getModelProto()) == STORED


def test_a_missing_external_file_is_named(external):
    Path("weights.bin").unlink()
    with pytest.raises(popart.popart_exception, match=r"weights\.bin"):
        popart.GraphTransformer(external.getModelProto()).convertFloatsToHalfs()


def test_new_values_keep_their_order_and_leave_the_old_data(external):
    proto = parse(external)
    new = {"step": np.float32(1), "d": np.array(9.0), "c": np.float32([8])}
    new["a"] = np.array([6, 7], external.getTensorDtypeString("a"))
    snapshots.save_snapshot(proto, Path.cwd(), new, "other é/m.onnx")
    assert proto == parse(external) and values(external.getModelProto()) == STORED
    Path("weights.bin").unlink()
    assert values("other é/m.onnx") == {"a": [6, 7], "b": [3], "c": [8], "d": 9, "step": 1}
    _, _, c, d, step = onnx.load("other é/m.onnx").graph.initializer
    assert c.float_data and d.raw_data and step.name == "step"
    assert [path.name for path in Path().rglob("*.*")] == ["m.onnx"]


def test_a_large_model_replaces_only_its_own_data(external, monkeypatch):
    monkeypatch.setattr(snapshots, "_MOST_INLINE_BYTES", 0)

    def save(c):
        snapshots.save_snapshot(parse(external), Path.cwd(), {"c": np.float32([c])}, "m.onnx")

    save(1)
    Path("m.onnx").rename("best.onnx")
    save(2)
    save(3)
    assert [values(name)["c"] for name in ("best.onnx", "m.onnx")] == [[1], [3]]
    assert len(list(Path().glob("*.data"))) == 2 and values(external.getModelProto()) == STORED


def test_an_interrupted_save_keeps_the_old_files(external, monkeypatch):
    def fail(*_):
        raise OSError(28, "No space left on device")

    external.saveModelProto("m.onnx")
    monkeypatch.setattr(snapshots, "_MOST_INLINE_BYTES", 0)
    monkeypatch.setattr(Path, "write_bytes", fail)
    with pytest.raises(popart.popart_exception, match="No space"):
        snapshots.save_snapshot(parse(external), Path.cwd(), {"c": np.float32([0])}, "m.onnx")
    assert values("m.onnx") == STORED
    assert not list(Path().glob("*.tmp"))


def test_a_session_saves_over_neither_a_url_nor_its_data(external):
    Path("s3:/bucket").mkdir(parents=True)
    session = inference(external.getModelProto(), popart.DataFlow(1, ["c"]))
    saves = session.modelToHost, external.saveModelProto
    for save in (*saves, lambda path: external.saveInitializersExternally(["c"], path)):
        with pytest.raises(popart.popart_exception, match="is the URL"):
            save("s3://bucket/m.onnx")
    for save in saves:
        with pytest.raises(popart.popart_exception, match="holds the model's external data"):
            save("weights.bin")
    assert not list(Path("s3:/bucket").iterdir()) and values(external.getModelProto()) == STORED


def test_saving_over_a_link_spares_the_file_that_it_leads_to(external):
    external.saveModelProto("pretrained.onnx")
    Path("m.onnx").symlink_to("pretrained.onnx")
    holding(w=np.float32(1)).saveModelProto("m.onnx")
    assert values("m.onnx") == {"w": 1} and values("pretrained.onnx") == STORED


def test_a_float_that_would_become_infinite_is_refused_or_clipped():
    transformer = popart.GraphTransformer(holding(mask=np.float32([-1e9, np.inf])).getModelProto())
    with pytest.raises(popart.popart_exception, match=r"'mask'.*float16.*clip=True"):
        transformer.convertFloatsToHalfs()
    transformer.convertFloatsToHalfs(clip=True)
    assert values(transformer.getModelProto()) == {"mask": [-65504, np.inf]}


def test_numerics_report():
    def model(w, **extra):
        return holding(w=np.float32(w), n=np.array(1), **extra).getModelProto()

    start, a, b = model([1, 1]), model([4, 5], state=np.float32(1)), model([1, 3])
    report = popart.NumericsReport(start, a, start, b)
    assert report.getRelativeErrors() == {"w": pytest.approx((9 + 4) / (5 * 2))}
    assert "= 1.3," in report.report("w") and report.fullReport().startswith("w: ")
    with pytest.raises(popart.popart_exception, match="no report on 'n'"):
        report.report("n")
    with pytest.raises(popart.popart_exception, match=r"B1 has no float initializer 'w'"):
        popart.NumericsReport(start, a, start, model([1]))


@pytest.mark.parametrize(
    ("constants", "scales"),
    [
        ("<float[2] s = {0.8, 1.1}>", ""),
        ("", "s = Constant<value_floats = [0.8, 1.1]>()"),
        ("<float[2] t = {0.8125, 1.125}>", "s = Abs(t)"),
    ],
)
def test_halving_keeps_the_scales_of_a_resize_in_float32(constants, scales):
    nodes = f'{scales} y = Resize(x, "", s)'
    transformer = from_text(f"g (float[10, 10] x) => (float[a, b] y) {constants} {{ {nodes} }}")
    transformer.convertFloatsToHalfs()
    x = np.ones((10, 10), np.float16)
    assert run(transformer, x=x)[0].shape == (8, 11)
    session = inference(transformer.getModelProto(), popart.DataFlow(1, ["y"]))
    assert run_session(session, {"x": x})["y"].shape == (8, 11)
