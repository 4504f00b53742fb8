import gzip
import re
import runpy
import sys

import numpy as np
import pytest
from paths import ROOT
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ipu_estimator import latest_checkpoint

EXAMPLES = ROOT / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    def run_example(name, *args):
        monkeypatch.setattr(sys, "argv", [name, *map(str, args)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run_example


def write_idx(path, array):
    data = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)


def test_classifier_learns_the_digits(run, tmp_path):
    output = run("train_classifier.py", "--model-dir", tmp_path, "--steps", 300)
    accuracy = re.fullmatch(r"test accuracy: (0\.\d{4})", output.splitlines()[-1])[1]
    correct = re.search(r"correct: (\d+) of 360", output)[1]
    assert float(accuracy) > 0.95
    assert accuracy == f"{int(correct) / 360:.4f}"
    assert latest_checkpoint(tmp_path).endswith("model.ckpt-300")
    tags = EventAccumulator(str(tmp_path)).Reload().Tags()
    assert {"loss", "batch_accuracy"} <= set(tags["scalars"])
    assert (tags["histograms"], tags["images"]) == (["logits"], ["inputs"])


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_classifier_reads_idx_files(tmp_path, suffix):
    images = np.arange(3 * 4 * 5, dtype=np.uint8).reshape(3, 4, 5)
    write_idx(tmp_path / f"t10k-images-idx3-ubyte{suffix}", images)
    write_idx(tmp_path / f"t10k-labels-idx1-ubyte{suffix}", np.uint8([2, 0, 1]))
    split = runpy.run_path(str(EXAMPLES / "train_classifier.py"))["load_idx_split"](
        tmp_path, "t10k"
    )
    np.testing.assert_allclose(split.images[..., 0], images / 255, rtol=1e-6)
    assert split.labels.tolist() == [2, 0, 1]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (None, "has no train-images"),
        (b"text", "not an IDX"),
        (b"\0\0\x08\x03" + b"\1" * 13, "holds 1"),
    ],
)
def test_classifier_names_a_bad_file(run, tmp_path, capsys, contents, message):
    if contents:
        (tmp_path / "train-images-idx3-ubyte").write_bytes(contents)
    with pytest.raises(SystemExit):
        run("train_classifier.py", "--data-dir", tmp_path)
    assert message in capsys.readouterr().err


def test_classifier_says_how_to_get_the_digits(run, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "sklearn.datasets", None)
    with pytest.raises(SystemExit):
        run("train_classifier.py")
    assert "pip install scikit-learn" in capsys.readouterr().err


def test_nnx_learns_from_grain(run, monkeypatch, tmp_path):
    pytest.importorskip("grain")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    output = run("nnx_with_grain.py")
    assert float(re.search(r"step 200: accuracy (.*)", output)[1]) > 0.9
    assert output.endswith("[1 0]\n")
