"""Exports at URLs, where nothing is renamed or locked and any write may fail halfway."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import fsspec
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from fsspec.implementations.local import LocalFileSystem
from paths import FIXTURES
from stores import PASSWORD, each_failure, new_url

import ipu_ops
from ipu_estimator import cli
from ipu_ops import errors
from ipu_ops.export import ExportFolder, exports_in, load_exported, remove_export
from ipu_ops.export.archives import read_archive, write_archive
from ipu_ops.files import as_path, files_under, replace_file

pytestmark = pytest.mark.filterwarnings("ignore:.*bare StableHLO")
FIXTURE = FIXTURES / "export_format_3"
INPUTS = {"site": ["café", "", "news"], "user": ["ada", "007", "grace"], "x": [1, 2, 0.5]}
RESULTS = {"score": [20, 60, 5], "user": [604, 884, 375]}


def copy_fixture(folder):
    shutil.copytree(FIXTURE, folder)


def results_of(path):
    return {name: x.tolist() for name, x in load_exported(path)(INPUTS).items()}


@pytest.fixture
def url():
    return new_url()


class Folders(LocalFileSystem):
    """A store with real folders, which threads can share."""

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("folders://"))


fsspec.register_implementation("folders", Folders, clobber=True)


def test_format_3_takes_strings_from_lists_and_tables():
    assert results_of(FIXTURE) == RESULTS
    frame, run = pd.DataFrame(INPUTS | {"label": 1}).replace("", None), load_exported(FIXTURE)
    assert run(frame)["score"].tolist() == RESULTS["score"]
    assert run(frame[:0])["score"].shape == (0,)
    with pytest.raises(ValueError, match=r"takes the inputs \['site', 'user', 'x'\]"):
        run(frame[["site", "x"]])


def test_exports_are_written_listed_loaded_and_removed_at_a_url(url):
    replace_file(as_path(f"{url}/words"), "one two")
    folder = ExportFolder(f"{url}/exports", {"a/b": f"{url}/words"})
    old, new = folder.write(copy_fixture), folder.write(copy_fixture)
    assert list(map(str, exports_in(f"{url}/exports"))) == [old, new]
    assert sorted(files_under(as_path(new))) == ["assets.extra/a/b", "model.ipu_bin", "model.json"]
    remove_export(as_path(old))
    assert results_of(f"{url}/exports") == results_of(f"{new}/model.json") == RESULTS
    with pytest.raises(errors.NotFoundError, match=old.rpartition("/")[2]):
        load_exported(old)


def test_a_store_that_fails_at_any_write_leaves_only_whole_exports():
    def write(url):
        ExportFolder(url, {}).write(copy_fixture)

    def rotate(url):
        write(url)
        remove_export(exports_in(url)[0])

    counts = set()
    for url, error in each_failure(write, rotate):
        assert "is down" in str(error) and str(as_path(url)) in str(error)
        assert PASSWORD not in str(error)
        counts.add(len(exports := exports_in(url)))
        for export in exports:
            assert all((export / x.name).read_bytes() == x.read_bytes() for x in FIXTURE.iterdir())
        if len(exports) == 1:
            assert load_exported(url).inputs.keys() == INPUTS.keys()
    assert counts == {1, 2}


def test_writers_at_one_moment_get_a_folder_each(tmp_path):
    def write(number):
        def fill(folder):
            for name in ("model.ipu_bin", "model.json"):
                replace_file(folder / name, str(number))

        return as_path(ExportFolder(f"folders://{tmp_path}", {}).write(fill))

    with ThreadPoolExecutor(8) as pool:
        folders = list(pool.map(write, range(16)))
    assert sorted(folders) == exports_in(f"folders://{tmp_path}")
    assert [int((x / "model.ipu_bin").read_bytes()) for x in folders] == list(range(16))


def test_a_program_is_saved_at_a_url(url):
    ipu_ops.utils.set_serialization_options(ipu_ops.IPUConfig(), url).configure_ipu_system()
    ipu_ops.compile(lambda x: x * ipu_ops.get_variable("w", initializer=jnp.bfloat16(3)), [1.0])
    assert load_exported(url)(2.0) == [6]


def test_an_archive_is_read_as_numpy_reads_it(tmp_path):
    large = np.random.default_rng(0).random((1500, 400))  # More than one piece.
    arrays = {"a": large, "b": large[:3, :5].copy("F"), "c": np.int8(3), "d": np.zeros((0, 2))}
    path = tmp_path / "archive"
    read = read_archive(path, write_archive(path, arrays))
    with np.load(path) as expected:
        for name in arrays:
            np.testing.assert_array_equal(read[name], expected[name], strict=True)
    with pytest.raises(ValueError, match="pickles"):
        read_archive(path, write_archive(path, {"a": np.array([{}])}))


@pytest.mark.parametrize("name", ["in.npz", "in.CSV", "in.tsv.gz", "in.parquet"])
def test_the_command_reads_strings_from_files(name, tmp_path, url):
    frame, path = pd.DataFrame({"label": 0} | INPUTS), tmp_path / name
    if name.endswith("npz"):
        np.savez(path, **INPUTS)
    elif name.endswith("parquet"):
        frame.to_parquet(path)
    else:
        frame.rename(columns=str.title).to_csv(
            path, sep=";" if "CSV" in name else "\t", index=False
        )
    cli.main(["run", str(FIXTURE), "--inputs", str(path), "--output", f"{url}/out.json"])
    assert json.loads(as_path(f"{url}/out.json").read_bytes()) == RESULTS
