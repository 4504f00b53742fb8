"""The fine-tuning example, on a tiny BERT whose logits `transformers` has computed."""

import importlib
import json
import re
import sys

import numpy as np
import pytest
from paths import ROOT
from safetensors.numpy import load_file

from ipu_estimator import IPUEstimator, RunConfig, WarmStartSettings, weights

MODEL = ROOT / "tests" / "fixtures" / "tiny_bert"


@pytest.fixture
def sentiment(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples" / "fine_tuning")
    yield importlib.import_module("sentiment")
    del sys.modules["sentiment"], sys.modules["bert"]


def test_the_first_logits_are_those_of_transformers(sentiment, tmp_path):
    expected = json.loads((MODEL / "expected.json").read_text())
    everything = WarmStartSettings(MODEL, var_name_to_prev_var_name=sentiment.bert.NAMES)
    params = {"bert": sentiment.bert.Config.read(MODEL / "config.json"), "frozen": 0}
    estimator = IPUEstimator(sentiment.model_fn, tmp_path, RunConfig(), params, everything)
    logits = sentiment.predict(estimator, [(np.array(ids), 0) for ids in expected["ids"]])
    np.testing.assert_allclose(logits, expected["logits"], atol=1e-5)
    assert estimator.warm_start_report.unused == []


def test_it_trains_the_upper_layers_and_serves_them(sentiment, tmp_path, monkeypatch, capsys):
    for suffix, word in (("pos", "good"), ("neg", "bad")):
        (tmp_path / f"rt-polarity.{suffix}").write_text(f"[CLS] a {word} film\n" * 160)
    paths = ["--data-dir", tmp_path, "--model", MODEL, "--folder", tmp_path / "run"]
    monkeypatch.setattr(sys, "argv", ["sentiment.py", "--steps=20", "--frozen=1", *map(str, paths)])
    sentiment.main()
    assert float(re.search(r"within (\S+) of", capsys.readouterr().out)[1]) < 1e-5
    before = load_file(MODEL / "model.safetensors")
    after = weights.load(tmp_path / "run", names=sentiment.bert.NAMES)
    assert after.keys() == before.keys()
    changed = {name for name in before if not np.array_equal(before[name], after[name])}
    assert changed == {name for name in before if not re.match(r"embeddings|.*layer\.0", name)}
