import runpy
import sys

import pytest
from paths import ROOT

EXAMPLES = ROOT / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    def lines_from(name, *args):
        monkeypatch.setattr(sys, "argv", [name, *args])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out.splitlines()

    return lines_from


def last_numbers(lines):
    return [float(line.split()[-1]) for line in lines]


def test_the_eager_loop_learns_the_digits(run):
    first, *_, last, accuracy = last_numbers(run("eager_loop.py", "--epochs", "4"))
    assert last < first / 3
    assert accuracy > 0.93


def test_the_bare_loop_finds_the_line(run):
    *runs, line = run("infeed_outfeed.py")
    assert [" 20 steps" in text for text in runs] == [True] * 5
    assert last_numbers(runs)[-1] == pytest.approx(0.1**2, rel=0.3)  # Only the noise is left.
    assert line == "slope 3.0, intercept -1.0"
