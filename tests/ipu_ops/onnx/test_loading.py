import os

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.parser import parse_model

from ipu_ops import errors
from ipu_ops.layers import Onnx
from ipu_ops.onnx.loading import load_model

HEADER = '<ir_version: 10, opset_import: ["": 18, "local": 1]>'
LOCAL = '<domain: "local", opset_import: ["": 18, "local": 1]>'
WEIGHTS = np.float32([1, 2, 3])


def scaling():
    model = parse_model(HEADER + "g (float[3] x) => (float[3] y) { y = Mul(x, w) }")
    model.graph.initializer.append(numpy_helper.from_array(WEIGHTS, "w"))
    return model


def make_external(tensor, **entries):
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))


def external(**entries):
    model = scaling()
    make_external(model.graph.initializer[0], **entries)
    return model


def saved(model, folder):
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


@pytest.fixture
def folder(tmp_path):
    """A model's folder, with a copy of the weights inside and another outside."""
    folder = tmp_path / "mon modèle"
    folder.mkdir()
    for parent in (tmp_path, folder):
        (parent / "w.bin").write_bytes(WEIGHTS.tobytes())
    return folder


def test_every_kind_of_source_gives_the_same_model(folder):
    model, path = scaling(), saved(scaling(), folder)
    for source in (model, model.SerializeToString(), path, str(path)):
        assert load_model(source) == model
        assert load_model(source) is not model


def test_what_is_not_a_file_is_refused(folder):
    for path in (folder / "absent.onnx", folder):
        with pytest.raises(errors.NotFoundError, match="no ONNX file at"):
            load_model(path)
    with pytest.raises(TypeError, match="bytes, a path or"):
        load_model(scaling().graph)


@pytest.mark.parametrize("data", [b"", b"hello, world\n", b"PK\x03\x04" + bytes(40)])
def test_other_files_are_refused(folder, data):
    (folder / "model.onnx").write_bytes(data)
    with pytest.raises(errors.InvalidArgumentError, match=r"model\.onnx' is not an ONNX model"):
        load_model(folder / "model.onnx")


def test_a_model_cut_at_any_byte_is_refused():
    model = scaling()
    del model.opset_import[1]
    data = model.SerializeToString()
    for length in range(len(data)):
        with pytest.raises(errors.InvalidArgumentError, match="cut short"):
            load_model(data[:length])


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Add(x, lost)",
        "y = If(x) <then_branch = a () => (z) { z = Not(lost) }, else_branch = b () => (x) {}>",
    ],
)
def test_a_value_that_nothing_produces_is_named(nodes):
    with pytest.raises(errors.InvalidArgumentError, match="produces 'lost', which is an input"):
        load_model(parse_model(f"{HEADER} g (bool x) => (bool y) {{ {nodes} }}"))


def test_an_output_that_nothing_produces_is_named():
    with pytest.raises(errors.InvalidArgumentError, match="produces 'y', which is an output"):
        load_model(parse_model(HEADER + "g (bool x) => (bool y) { z = Not(x) }"))


def test_data_that_does_not_fill_its_shape_is_refused():
    model = scaling()
    model.graph.initializer[0].dims[0] = 4
    with pytest.raises(errors.InvalidArgumentError, match=r"'w' of shape \[4\] is damaged"):
        load_model(model)


def test_external_data_as_onnx_saves_it(folder):
    model = scaling()
    value = numpy_helper.from_array(WEIGHTS * 2)
    model.graph.node.append(onnx.helper.make_node("Constant", [], ["c"], value=value))
    wanted = load_model(model)
    options = {"location": "all.bin", "size_threshold": 0, "convert_attribute": True}
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, **options)
    assert (folder / "all.bin").stat().st_size >= 24
    assert load_model(folder / "model.onnx") == wanted


def test_links_that_stay_inside_the_folder_are_followed(folder):
    (folder / "link.bin").symlink_to("w.bin")
    (folder.parent / "alias").symlink_to(folder)
    assert load_model(saved(external(location="link.bin"), folder.parent / "alias")) == scaling()


def test_an_absolute_location_needs_no_folder_and_the_message_is_not_changed(folder):
    model = external(location=folder.parent / "w.bin")
    before = model.SerializeToString()
    assert load_model(model) == scaling()
    assert model.SerializeToString() == before


def test_a_relative_location_needs_a_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)
    with pytest.raises(errors.InvalidArgumentError, match="Pass the path"):
        load_model(external(location="w.bin"))


@pytest.mark.parametrize("location", ["../w.bin", "link.bin", "up/w.bin"])
def test_external_data_stays_inside_the_folder(folder, location):
    (folder / "link.bin").symlink_to(folder.parent / "w.bin")
    (folder / "up").symlink_to(folder.parent)
    with pytest.raises(errors.InvalidArgumentError, match="outside the model's folder"):
        load_model(saved(external(location=location), folder))


def test_external_data_must_be_a_regular_file(folder):
    os.mkfifo(folder / "pipe")
    for location in ("absent.bin", "", "pipe", folder / "pipe", folder):
        with pytest.raises(errors.NotFoundError, match=r"'w' keeps its data in .* no regular file"):
            load_model(saved(external(location=location), folder))


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"offset": 4}, "needs 12 bytes from offset 4"),
        ({"offset": -1}, "from offset -1"),
        ({"length": 2**60}, "which has 12"),
        ({"length": 8}, "damaged"),
        ({"length": "all"}, "damaged"),
    ],
)
def test_external_data_must_be_whole(folder, entries, message):
    with pytest.raises(errors.InvalidArgumentError, match=message):
        load_model(saved(external(location="w.bin", **entries), folder))


def test_nested_local_functions_are_inlined_with_their_attributes():
    model = parse_model(f"""{HEADER}
        g (float[3] x) => (float[3] y) {{ a = local.Outer<slope = 0.5>(x) y = local.Outer(a) }}
        {LOCAL} Outer <slope> (x) => (y) {{ a = local.Inner<slope: float = @slope>(x) y = Neg(a) }}
        {LOCAL} Inner <slope: float = 0.25> (x) => (y) {{ y = LeakyRelu<alpha: float = @slope>(x) }}
    """)
    x = np.float32([-4, 0, 8])
    assert [node.domain for node in load_model(model).graph.node] == [""] * 4
    assert len(model.functions) == 2
    np.testing.assert_array_equal(Onnx(model)(x), [-2, 0, 2])


def test_a_function_may_have_another_opset_than_the_model():
    model = parse_model(f"""{HEADER} g (float[2] x) => (float[1, 2] y) {{ y = local.F(x) }}
        <domain: "local", opset_import: ["": 11]> F (x) => (y) {{ y = Unsqueeze<axes = [0]>(x) }}
    """)
    assert Onnx(model)([1, 2]).tolist() == [[1, 2]]


def test_a_recursive_function_is_refused():
    model = parse_model(f"""{HEADER} g (float x) => (float y) {{ y = local.F(x) }}
        {LOCAL} F (x) => (y) {{ y = local.F(x) }}""")
    with pytest.raises(errors.InvalidArgumentError, match="cannot be inlined"):
        load_model(model)
