"""Our serialization against TensorBoard's classes, and against what tensorboardX would write."""

import io
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboardX import record_writer, summary

from ipu_estimator.checksums import masked_crc32c
from ipu_estimator.summaries import messages
from ipu_estimator.summaries.events import EventWriter, summary_iterator


def only_value(directory):
    (file,) = directory.iterdir()
    (value,) = (value for event in summary_iterator(file) for value in event.summary.value)
    return value


def pixels_of(image):
    return np.asarray(Image.open(io.BytesIO(image.encoded_image_string)))


@pytest.mark.parametrize("size", [0, 1, 8, 1000])
def test_checksums(size):
    data = np.random.default_rng(size).bytes(size)
    assert masked_crc32c(data) == record_writer.masked_crc32c(data).to_bytes(4, "little")


@pytest.mark.parametrize("step", [0, 127, 128, 2**40, -1])
def test_events(step):
    value, graph = {"tag": "é" * 100, "simple_value": 1.5}, bytes(20_000)
    scalar = messages.summary_event(step, messages.scalar("é" * 100, 1.5))
    for data, fields in [
        (messages.version_event(), {"file_version": "brain.Event:2"}),
        (messages.graph_event(graph), {"graph_def": graph}),
        (messages.restart_event(step), {"step": step, "session_log": {"status": "START"}}),
        (scalar, {"step": step, "summary": {"value": [value]}}),
    ]:
        event = Event.FromString(data)
        assert event.wall_time > 1e9
        assert event == Event(wall_time=event.wall_time, **fields)


@pytest.mark.parametrize("number", [0.0, -0.1, 1e-60, 1e300, -np.inf])
def test_scalars(number):
    expected = Summary(value=[{"tag": "x", "simple_value": number}])
    assert messages.scalar("x", number) == expected.SerializeToString()


def test_text():
    tensor = {"dtype": "DT_STRING", "tensor_shape": {}, "string_val": [b"words"]}
    value = {"tag": "x", "tensor": tensor, "metadata": {"plugin_data": {"plugin_name": "text"}}}
    assert Summary.FromString(messages.text("x", b"words")) == Summary(value=[value])


@pytest.mark.parametrize("values", [np.random.default_rng(0).normal(size=99), np.full(3, -2.0)])
def test_histograms(tmp_path, values):
    EventWriter(tmp_path).histogram("x", values, 0)
    edges = np.linspace(values.min(), values.max(), 31)
    assert only_value(tmp_path).histo == summary.make_histogram(values, edges)


@pytest.mark.parametrize("shape", [(1, 2, 3, 1), (8, 1, 1, 3), (11, 3, 2, 1), (17, 2, 5, 4)])
def test_grids_of_images(tmp_path, shape):
    batch = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    EventWriter(tmp_path).image("x", batch, 0)
    found = only_value(tmp_path).image
    expected = summary.image("x", batch, dataformats="NHWC").value[0].image
    np.testing.assert_array_equal(pixels_of(found), pixels_of(expected), strict=True)
    assert (found.height, found.width, found.colorspace) == pixels_of(expected).shape


def test_writing_imports_no_other_framework(tmp_path):
    script = """
import sys
from ipu_estimator.summaries.events import event_writer
writer = event_writer(sys.argv[1])
for write in writer.scalar, writer.histogram, writer.image:
    write("x", [[1.0]], 0)
print(*{"boto3", "tensorboardX", "tensorflow", "torch"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path]).split() == []
