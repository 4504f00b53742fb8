"""Two processes write one checkpoint, and neither waits for the other after it has failed."""

import json
import re

import checkpoints_worker as worker
import jax
import pytest
from numpy.testing import assert_array_equal

from ipu_estimator import cli
from ipu_estimator.checkpoints.storage import read_checkpoint

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="The workers use the CPU.")


def test_two_processes_share_the_writing_and_its_failures(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "2")
    assert cli.main(["launch", "-n", "2", worker.__file__, str(tmp_path)]) == 0
    chief, other = found = [json.loads((tmp_path / f"{i}.json").read_text()) for i in range(2)]

    assert {"table/c.0.0", "table/c.0.1"} < chief["written"].keys()
    assert {"table/c.0.2", "table/c.0.3"} < other["written"].keys()
    assert not chief["written"].keys() & other["written"].keys()
    assert abs(sum(chief["written"].values()) - sum(other["written"].values())) <= 8
    for step in range(5):
        saved = read_checkpoint(tmp_path / f"run/model.ckpt-{step}").variables
        assert_array_equal(saved["table"], worker.TABLE - step)
        assert_array_equal(saved["odd"], worker.ODD - step)
    alone = worker.train(tmp_path / "run", 5, sharded=False)
    assert_array_equal(alone.get_variable_value("table"), worker.TABLE - 5)

    for process in found:
        assert re.search(r"^OSError.*ckpt-4: .*No space left.*/c[.0-9]*'", process["full disk"])
        assert re.search(r"^OSError.*No space left", process["unreadable"])
        assert "All processes must share the folder" in process["not shared"]
        assert "cannot read variable 'table'" in process["numpy"]
        assert process["gathered"] == (worker.TABLE - 3).tolist()
    assert not [name for name in chief["left"] if "ckpt-4" in name]
    assert "needs data from the others" in chief["chief's hook"]

    saved = read_checkpoint(tmp_path / "saver/net").variables
    assert_array_equal(saved["own"], worker.ODD)
    assert_array_equal(saved["same"], worker.ODD)
    assert len(list((tmp_path / "saver/net").iterdir())) == 1
