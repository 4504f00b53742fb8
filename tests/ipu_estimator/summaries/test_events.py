import io
import os
import shutil
import threading

import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ipu_estimator.summaries.events import event_writer, summary_iterator


def tensorboard(directory):
    return EventAccumulator(str(directory)).Reload()


def scalars(path):
    return [(e.step, v.simple_value) for e in summary_iterator(path) for v in e.summary.value]


def test_calls_share_one_file_that_tensorboard_reads(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    threads, tag = threading.active_count(), "/coût <b> (€)"
    event_writer("mon modèle").scalar(tag, jnp.array([[1.5]], jnp.bfloat16), np.int64(0))
    (tmp_path / "link").symlink_to("mon modèle")
    event_writer(tmp_path / "link").scalar(tag, 2, 7)
    assert threading.active_count() == threads
    (file,) = (tmp_path / "mon modèle").glob("events.out.tfevents.*")
    seen = [(event.step, event.value) for event in tensorboard(file.parent).Scalars(tag)]
    assert seen == scalars(file) == [(0, 1.5), (7, 2)]


def test_a_deleted_directory_gets_a_new_file(tmp_path):
    writer = event_writer(tmp_path / "run")
    writer.scalar("loss", 1, 1)
    shutil.rmtree(tmp_path / "run")
    writer.scalar("loss", 2, 2)
    (file,) = (tmp_path / "run").iterdir()
    assert next(summary_iterator(file)).file_version == "brain.Event:2"
    assert scalars(file) == [(2, 2)]


def test_another_process_gets_its_own_file(tmp_path, monkeypatch):
    event_writer(tmp_path).scalar("loss", 1, 1)
    monkeypatch.setattr(os, "getpid", lambda: -1)
    event_writer(tmp_path).scalar("loss", 2, 2)
    assert [scalars(file) for file in sorted(tmp_path.iterdir())] == [[(1, 1)], [(2, 2)]]


@pytest.mark.parametrize(
    ("values", "count"),
    [
        (np.arange(12).reshape(3, 4), 12),
        ([1, np.nan, np.inf, -np.inf, 3], 2),
        ([np.nan], 0),
        ([], 0),
        ([1e30, 1e30], 2),
        ([1, 1 + 2e-16], 2),
        ([-1e308, 1e308], 2),
    ],
)
def test_histograms_count_the_finite_values(tmp_path, values, count):
    event_writer(tmp_path).histogram("my weights", values, 3)
    (event,) = tensorboard(tmp_path).Histograms("my weights")
    assert event.histogram_value.num == sum(event.histogram_value.bucket) == count


@pytest.mark.parametrize(
    ("images", "red"),
    [
        ([[-1, 0.2], [7, np.nan]], [[0, 51], [255, 0]]),
        (np.full((1, 2, 3), 9, np.uint8), [[9, 9]]),
        (np.ones((1, 2, 4), jnp.bfloat16), [[255, 255]]),
        (np.reshape([1, 2, 300], (3, 1, 1, 1)), [[1, 2, 255]]),
    ],
)
def test_images(tmp_path, images, red):
    event_writer(tmp_path).image("my input", images, 3)
    (event,) = tensorboard(tmp_path).Images("my input")
    pixels = np.asarray(Image.open(io.BytesIO(event.encoded_image_string)))
    assert pixels[..., 0].tolist() == red


def test_wrong_shapes_name_the_tag(tmp_path):
    with pytest.raises(ValueError, match=r"'loss'.*\(2,\)"):
        event_writer(tmp_path).scalar("loss", [1, 2], 0)
    with pytest.raises(ValueError, match=r"'digits'.*\(5, 8, 8\)"):
        event_writer(tmp_path).image("digits", np.zeros((5, 8, 8)), 0)


def test_truncation_is_quiet_and_corruption_is_not(tmp_path):
    event_writer(tmp_path).scalar("loss", 1, 1)
    (file,) = tmp_path.iterdir()
    start = file.stat().st_size
    event_writer(tmp_path).scalar("loss", 2, 2)
    data = file.read_bytes()
    for i in range(start, len(data)):
        file.write_bytes(data[:i])
        assert scalars(file) == [(1, 1)]
        file.write_bytes(data[:i] + bytes([data[i] ^ 1]) + data[i + 1 :])
        with pytest.raises(ValueError, match="corrupt"):
            scalars(file)
