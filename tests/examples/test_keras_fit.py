import importlib
import re

import pytest
from paths import ROOT


def test_the_benchmark_gives_both_contenders_the_same_work(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples" / "benchmarks")
    benchmark = importlib.import_module("keras_fit")
    monkeypatch.setitem(benchmark.MODELS, "tiny", (benchmark.keras_models.mlp, 2, 1, 4, 3))
    benchmark.race("tiny", rounds=1)
    ours, plain = map(float, re.findall(r"with loss ([\d.]+),", capsys.readouterr().out))
    assert ours == pytest.approx(plain, abs=1e-4)
