"""`ipu-estimator inspect --weights`."""

import numpy as np
import pytest
from paths import FIXTURES
from safetensors.numpy import load_file, save_file

from ipu_estimator import cli
from ipu_estimator.checkpoints.storage import read_checkpoint

RUN = FIXTURES / "checkpoint_without_a_weight"


def test_weights_are_listed_with_their_names_escaped(tmp_path, capsys):
    save_file({"a\nb": np.ones((2, 600), "f2"), "c": np.ones(())}, tmp_path / "model.safetensors")
    assert cli.main(["inspect", str(tmp_path), "--weights"]) == 0
    assert capsys.readouterr().out.splitlines() == [
        r"float16[2, 600]  a\nb",
        "float64[]        c",
        "1,201 numbers in 2 arrays",
    ]


def test_weights_are_written_without_optimizer_state(tmp_path):
    assert cli.main(["inspect", str(RUN), "--weights", str(tmp_path / "a.safetensors")]) == 0
    expected = {"net/v": read_checkpoint(RUN / "model.ckpt-3").variables["net/v"]}
    np.testing.assert_equal(load_file(tmp_path / "a.safetensors"), expected)


@pytest.mark.parametrize(("word", "message"), [("--json", "combined"), ("a.pt", ".safetensors")])
def test_a_mistake_is_one_line(word, message, capsys):
    with pytest.raises(SystemExit):
        cli.main(["inspect", str(RUN), "--weights", word])
    assert message in capsys.readouterr().err
