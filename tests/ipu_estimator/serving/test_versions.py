"""The server joins requests into batches only where that is safe, and follows new versions."""

import asyncio
import shutil
import uuid
import weakref
from pathlib import Path

import numpy as np
import pytest
from compilations import compilations
from serving_support import TABLE, call, export, export_scorer, wait_until

from ipu_estimator import load_exported, serve
from ipu_estimator.serving.batching import Batcher
from ipu_estimator.serving.versions import Version, Versions
from ipu_ops import errors
from ipu_ops.files import as_path, copy_file

REQUEST = {"inputs": {"ids": [[0, 4]], "x": [0]}}


@pytest.fixture(scope="module")
def scorers(tmp_path_factory):
    return {scale: Path(export_scorer(tmp_path_factory.mktemp("m"), scale)) for scale in (1, 10)}


def run_together(jobs):
    """Submits (version, arrays) pairs at one moment, and returns each outcome."""

    async def main():
        batcher = Batcher()
        try:
            return await asyncio.gather(*(batcher.run(*x) for x in jobs), return_exceptions=True)
        finally:
            batcher.close()

    return asyncio.run(main())


def test_each_request_in_a_batch_gets_its_own_answer_or_error(scorers, monkeypatch):
    versions = {scale: Version(scale, load_exported(path), 4) for scale, path in scorers.items()}
    random, jobs, sizes = np.random.default_rng(0), [], []
    for index in range(60):
        ids = random.integers(5, size=(random.choice([1, 1, 1, 2, 7]), random.integers(1, 3)))
        ids[-1, 0] += 5 * (index == 40)
        version = versions[random.choice([1, 10])]
        jobs.append((version, version.model.convert({"ids": ids, "x": np.full(len(ids), index)})))
    for model in (version.model for version in versions.values()):
        monkeypatch.setattr(model, "run", lambda x, f=model.run: sizes.append(len(x[0])) or f(x))

    for index, ((version, (ids, x)), outcome) in enumerate(
        zip(jobs, run_together(jobs), strict=True)
    ):
        if index == 40:
            assert isinstance(outcome, errors.InvalidArgumentError)
        else:
            np.testing.assert_array_equal(outcome, [version.number * TABLE[ids].sum(1), 2 * x])
    assert set(sizes) <= {1, 2, 4}
    assert len(sizes) < len(jobs)


def test_examples_that_affect_each_other_are_neither_joined_nor_padded(tmp_path):
    model = load_exported(export(lambda x: x - x.mean(), np.zeros(1), np.zeros(1), tmp_path))
    version = Version(1, model, 32)
    outcomes = run_together([(version, [np.array([0, n, 2 * n], "f4")]) for n in range(4)])
    assert [x[0].tolist() for x in outcomes] == [[-n, 0, n] for n in range(4)]


def test_a_new_version_is_warm_and_the_old_one_is_freed(scorers, tmp_path, caplog):
    caplog.set_level("INFO", "ipu_estimator")
    shutil.copytree(scorers[1], tmp_path / "1")
    versions, arrays = Versions(tmp_path, 4), [np.ones((3, 5), "i4"), np.ones(3, "f4")]
    versions.refresh()
    assert versions.current.run(arrays)[0].tolist() == [10] * 3
    old = weakref.ref(versions.current.model)
    shutil.copytree(scorers[10], tmp_path / "2")
    versions.refresh()
    with compilations() as compiled:
        assert versions.current.run(arrays)[0].tolist() == [100] * 3
    assert not compiled
    versions.refresh()
    assert old() is None


def test_a_server_waits_skips_damage_and_goes_back_when_a_version_is_deleted(
    scorers, tmp_path, caplog
):
    def score():
        return call(f"{url}:predict", REQUEST)[1].get("outputs", {}).get("score")

    def states():
        return {x["version"]: x["state"] for x in call(url)[1]["model_version_status"]}

    with serve(tmp_path, port=0, poll_seconds=0.01) as url:
        assert call(url)[0] == 404
        shutil.copytree(scorers[1], tmp_path / "9")
        wait_until(lambda: score() == [6])

        damaged = shutil.copytree(scorers[10], tmp_path / "next")
        (damaged / "model.ipu_bin").write_bytes(b"half")
        damaged.rename(tmp_path / "10")
        wait_until(lambda: states() == {"10": "END", "9": "AVAILABLE"})
        assert score() == [6]
        assert len([x for x in caplog.messages if x.startswith("Skipping version 10")]) == 1

        shutil.copy(scorers[10] / "model.ipu_bin", tmp_path / "10")
        wait_until(lambda: states() == {"10": "AVAILABLE"})
        assert score() == [60]
        shutil.rmtree(tmp_path / "10")
        wait_until(lambda: score() == [6])


def test_exports_at_a_url_are_served(scorers):
    base = f"memory://{uuid.uuid4().hex}/scorer"
    for file in scorers[10].iterdir():
        copy_file(file, as_path(base) / "3" / file.name)
    with serve(base, port=0) as url:
        assert url.endswith("/scorer")
        assert call(f"{url}/versions/3:predict", REQUEST)[1]["outputs"]["score"] == [60]


def test_a_model_dir_is_refused_rather_than_waited_on(tmp_path):
    (tmp_path / "export" / "best").mkdir(parents=True)
    with pytest.raises(ValueError, match="model_dir"), serve(tmp_path, port=0):
        pass
