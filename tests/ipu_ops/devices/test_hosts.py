import hosts_worker
import jax
import numpy as np
import pytest
from estimator_support import scalars

import ipu_ops
from ipu_estimator import cli, latest_checkpoint


def launch(*args):
    return cli.main(["launch", "-n", "2", hosts_worker.__file__, *map(str, args)])


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="The workers run on the CPU.")
def test_two_processes_survive_a_kill_and_match_one(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "2")
    two = tmp_path / "two wörkers"
    assert launch(two, "--fault") == 1
    assert "Worker 1 was ended by signal 9" in capsys.readouterr().err
    assert latest_checkpoint(two / "network").endswith(("ckpt-4", "ckpt-8"))

    assert launch(two) == 0
    with ipu_ops.VariableStore():
        expected = hosts_worker.results(tmp_path / "one")
        expected |= hosts_worker.from_file(tmp_path / "one")[0]
    with np.load(two / "0.npz") as chief, np.load(two / "1.npz") as other:
        for name, value in expected.items():
            np.testing.assert_allclose(chief[name], value, rtol=1e-6, atol=1e-6, err_msg=name)
        for name in chief:
            np.testing.assert_array_equal(other[name], chief[name], err_msg=name)
        assert len(chief["predictions"]) == 39
        assert chief["id is named"]
        assert chief["part"].tolist() == [18, 3]
        np.testing.assert_allclose(chief["table"], [-0.01, -0.01, -0.02], rtol=1e-6)
        assert "3 replicas cannot be shared equally among 2 processes" in str(chief["refusal"])

    assert len(list((two / "pipeline").glob("events.*"))) == 1
    np.testing.assert_allclose(
        scalars(two / "pipeline", "loss"), scalars(tmp_path / "one/pipeline", "loss"), rtol=1e-6
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-n 0", "at least 1"),
        ("-n 2 missing.py", "no script 'missing.py'"),
        ("-n 2 --process-id 0", "both --coordinator and --process-id"),
        ("-n 2 --process-id 0 --coordinator 127.0.0.1", "HOST:PORT"),
        ("-n 2 --process-id 2 --coordinator 127.0.0.1:8476", "from 0 to 1"),
    ],
)
def test_launch_names_a_mistake(options, message, capsys):
    with pytest.raises(SystemExit):
        cli.main(["launch", *options.split(), hosts_worker.__file__])
    assert message in capsys.readouterr().err
