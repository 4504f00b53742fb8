"""`ipu-estimator inspect`, against TensorBoard's own reader."""

import json
import math
import shutil
import sys

import jax
import numpy as np
import pytest
from estimator_support import Crash, CrashAt, estimator, events, numbers, scalars, summing
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from ipu_estimator import checksums, cli, hooks
from ipu_estimator.checkpoints import storage, survey
from ipu_estimator.summaries.events import EventWriter
from ipu_estimator.summaries.history import History


@pytest.fixture
def text(capsys):
    def inspect(*arguments):
        assert cli.main(["inspect", *map(str, arguments)]) == 0
        return capsys.readouterr().out

    return inspect


@pytest.fixture
def document(text):
    return lambda directory: json.loads(text(directory, "--json"), parse_constant=pytest.fail)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run that crashed at step 5, went on from step 4 to step 6, and crashed at step 9."""
    directory = tmp_path_factory.mktemp("run é [1]")
    model = estimator(summing, directory, save_checkpoints_steps=2, save_summary_steps=1)
    with pytest.raises(Crash):
        model.train(numbers(20), hooks=[CrashAt(5)])
    model.evaluate(numbers(2))
    model.train(numbers(20), max_steps=6, hooks=[hooks.BestCheckpointHook("mean", "min")])
    model.evaluate(numbers(2), name="held_out")
    with pytest.raises(Crash):
        model.train(numbers(20), hooks=[CrashAt(9)])
    return directory


def pairs(points):
    return [(point["step"], point["value"]) for point in points]


def write(directory, values, tag="x"):
    writer = EventWriter(directory)
    for step, value in enumerate(values):
        writer.scalar(tag, value, step)
    return max(directory.glob("events.*"))


def test_a_real_run(trained, document, text):
    run = document(trained)
    assert run["format_version"] == 1
    assert run["problems"] == []
    assert pairs(run["scalars"]["loss"]) == scalars(trained, "loss")
    assert run["evaluations"] == {
        "": [{"step": 4, "metrics": {"loss": 0.5, "mean": 6.5}}],
        "held_out": [{"step": 6, "metrics": {"loss": 0.5, "mean": 15.5}}],
    }
    found = {entry["name"]: entry for entry in run["checkpoints"]}
    assert [entry["step"] for entry in found.values()] == [0, 2, 4, 6, 8, 4]
    assert [name for name in found if found[name]["latest"]] == ["model.ckpt-8"]
    assert [name for name in found if found[name]["best"]] == ["best/model.ckpt-4"]
    assert [found[f"model.ckpt-{step}"]["interrupted"] for step in (6, 8)] == [False, True]
    assert [found[f"model.ckpt-{step}"]["loss"] for step in (0, 2, 6)] == [None, 1, 5]
    assert all(entry["bytes"] > 0 and not entry["problem"] for entry in found.values())
    assert "latest, interrupted or still running" in text(trained)


def test_it_only_reads(trained, text, tmp_path, monkeypatch):
    def snapshot():
        return {path: path.stat().st_mtime_ns for path in (trained, *trained.rglob("*"))}

    before = snapshot()
    monkeypatch.setattr(storage, "open_arrays", pytest.fail)
    monkeypatch.setattr(jax, "devices", pytest.fail)
    text(trained, "--plot", tmp_path / "run.png")
    assert snapshot() == before
    with Image.open(tmp_path / "run.png") as picture:
        assert len(picture.getcolors(1 << 24)) > 10


def test_damage_is_shown(trained, tmp_path, document, text):
    copy = shutil.copytree(trained, tmp_path / "copy")
    (copy / "model.ckpt-0.index").write_text("[")
    for step, old, new in [(2, '"step": 2', '"step": 3'), (4, 'version": 2', 'version": 9')]:
        index = copy / f"model.ckpt-{step}.index"
        index.write_text(index.read_text().replace(old, new))
    shutil.rmtree(copy / "model.ckpt-6")
    (copy / "eval" / "history.json").write_text("{")
    run = document(copy)
    assert {x["name"]: x["problem"] for x in run["checkpoints"] if x["problem"]} == {
        "model.ckpt-0": "damaged index",
        "model.ckpt-2": "damaged index: wrong checksum",
        "model.ckpt-4": "format version 9: upgrade ipu-estimator",
        "model.ckpt-6": "damaged data: missing or cut short",
    }
    assert run["evaluations"][""] == document(trained)["evaluations"][""]  # From the events.
    assert "history.json is damaged" in text(copy)


def test_a_checkpoint_that_is_rotated_away_meanwhile(trained, tmp_path, document, monkeypatch):
    copy, measure = shutil.copytree(trained, tmp_path / "copy"), survey._sizes_under

    def rotate(data):
        if data.parent.name == "model.ckpt-0":
            (copy / "model.ckpt-0.index").unlink()
            shutil.rmtree(data.parent)
        return measure(data)

    monkeypatch.setattr(survey, "_sizes_under", rotate)
    assert [entry["step"] for entry in document(copy)["checkpoints"]] == [2, 4, 6, 8, 4]


def test_a_folder_that_is_deleted_during_the_search(tmp_path):
    (tmp_path / "model.ckpt-0").mkdir()
    folders = survey._folders_under(tmp_path, depth=2)
    next(folders).rmdir()
    assert list(folders) == []


@given(calls=st.lists(st.tuples(st.integers(0, 9), st.integers(1, 5), st.sampled_from("ab"))))
def test_restarts_are_applied_as_in_tensorboard(calls, tmp_path_factory, document):
    directory = tmp_path_factory.mktemp("restarts")
    for call, (start, count, tag) in enumerate(calls):
        writer = EventWriter(directory)
        writer.resume_at(start)
        for step in range(start, start + count):
            writer.scalar(tag, call, step)
    expected = {tag: scalars(directory, tag) for tag in events(directory).Tags()["scalars"]}
    found = {tag: pairs(points) for tag, points in document(directory)["scalars"].items()}
    assert found == {tag: points for tag, points in expected.items() if points}


def test_the_later_value_of_a_step_stands(tmp_path, document):
    write(tmp_path, [1, 2])
    write(tmp_path, [3])
    assert pairs(document(tmp_path)["scalars"]["x"]) == [(0, 3), (1, 2)]


@given(place=st.integers(1, 250), is_cut=st.booleans())
def test_what_precedes_a_fault_is_kept(place, is_cut, tmp_path_factory, document):
    directory = tmp_path_factory.mktemp("fault")
    path = write(directory, range(8))
    data = bytearray(path.read_bytes())
    path.write_bytes(data[:place])
    expected = scalars(directory, "x") if events(directory).Tags()["scalars"] else []
    data[place] ^= 0x10
    path.write_bytes(data[:place] if is_cut else data)
    write(directory, [7], tag="resumed")
    run = document(directory)
    assert pairs(run["scalars"].get("x", [])) == expected
    assert pairs(run["scalars"]["resumed"]) == [(0, 7)]
    assert is_cut or "is corrupt" in run["problems"][0]


def test_a_record_that_is_being_written(tmp_path, document):
    path = write(tmp_path, [1, 2])
    data = path.read_bytes()
    path.write_bytes(data[:-3])
    assert "cut short" in document(tmp_path)["problems"][0]
    path.write_bytes(data)
    assert document(tmp_path)["problems"] == []


def test_images_are_not_checksummed(tmp_path, document, monkeypatch):
    writer, sizes, crc = EventWriter(tmp_path), [], checksums.crc32c
    writer.image("noise", np.random.default_rng(0).random((32, 32)), 0)
    writer.scalar("x", 1, 0)
    monkeypatch.setattr(checksums, "crc32c", lambda x: sizes.append(len(x)) or crc(x))
    assert list(document(tmp_path)["scalars"]) == ["x"]
    assert max(sizes) < 100


def test_tables_align_and_escape(tmp_path, text):
    write(tmp_path, [math.nan, 3, -1, 2], tag="a\n\x1b[2J")
    write(tmp_path, [0.5], tag="損失")
    History(tmp_path / "eval_b\t").record(5, {"f\r": np.float32(1)})
    assert text(tmp_path).splitlines() == [
        "Scalars",
        "  tag         count  steps  first  last  lowest  highest",
        r"  a\n\x1b[2J      4   0..3    nan     2      -1        3",
        "  損失            1   0..0    0.5   0.5     0.5      0.5",
        "",
        r"Evaluations: b\t",
        r"  step  f\r",
        "     5    1",
    ]


def test_odd_values_and_tags_reach_json_and_the_plot(tmp_path, document, text):
    tag = r"$\notacommand{$"  # As mathtext, it would raise.
    write(tmp_path / "run", [math.nan, math.inf, -math.inf, 1], tag)
    values = [point["value"] for point in document(tmp_path / "run")["scalars"][tag]]
    assert values == ["nan", "inf", "-inf", 1]
    text(tmp_path / "run", "--plot", tmp_path / "odd.png")
    assert (tmp_path / "odd.png").read_bytes().startswith(b"\x89PNG")


def test_verdicts(tmp_path, document, text):
    (tmp_path / "reports").mkdir()
    report = {"format_version": 1, "target": {}, "memory": {}}
    for name, measured in [("train", {"verdict": "Input-bound: 80%"}), ("eval", None)]:
        path = tmp_path / "reports" / f"{name}.json"
        path.write_text(json.dumps(report | {"measured": measured}))
    (tmp_path / "reports" / "infer.json").write_text("{")
    run = document(tmp_path)
    assert run["verdicts"] == {"train": "Input-bound: 80%"}
    assert ["infer.json" in problem for problem in run["problems"]] == [True]
    assert "  train  Input-bound: 80%" in text(tmp_path)


@pytest.mark.parametrize("file", ["double.json", "reports/train.json"])
def test_reports_get_a_pointer_to_their_command(file, tmp_path, document, text):
    folder = tmp_path / "my run"
    (folder / "reports").mkdir(parents=True)
    (folder / "notes.json").write_text("{}")
    assert "ipu-estimator report" not in text(folder)
    (folder / file).write_text(json.dumps({"format_version": 1, "target": {}, "memory": {}}))
    assert text(folder).endswith(f"ipu-estimator report '{folder}'\n")
    assert document(folder)["problems"] == []


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["absent"], "not a directory"),
        (["run", "--plot", "a.jpg"], "must end in .png"),
        (["run", "--plot", "run/a.png"], "never writes in MODEL_DIR"),
        (["run", "--plot", "absent/a.png"], "a folder that exists"),
        (["run", "--plot", "a.png"], "nothing to plot"),
    ],
)
def test_mistakes(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run").mkdir()
    with pytest.raises(SystemExit):
        cli.main(["inspect", *arguments])
    assert message in capsys.readouterr().err


def test_without_matplotlib(trained, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delitem(sys.modules, "ipu_estimator.cli.plot", raising=False)
    assert cli.main(["inspect", str(trained)]) == 0
    with pytest.raises(SystemExit):
        cli.main(["inspect", str(trained), "--plot", str(tmp_path / "a.png")])
    assert "pip install '.[plot]'" in capsys.readouterr().err


def test_the_folder_above_a_run_points_to_it(trained, text, tmp_path):
    shutil.copytree(trained, tmp_path / "first run")
    assert text(tmp_path).endswith(f"ipu-estimator inspect '{tmp_path}/first run'\n")
