import re
import runpy
import sys

import flax.linen as nn
import numpy as np
import pytest
from estimator_support import scalars
from paths import ROOT

EXAMPLES = ROOT / "examples"


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    def run_example(name, *args, **constants):
        monkeypatch.setattr(sys, "argv", [name, "--model-dir", str(tmp_path), *map(str, args)])
        main = runpy.run_path(str(EXAMPLES / name))["main"]
        main.__globals__.update(constants)
        main()
        return capsys.readouterr().out

    return run_example


def test_all_together_learns_and_prints_what_tensorboard_reads(run, tmp_path):
    output = run("all_together.py")
    assert "outfeed: 400 steps of 2 replicas" in output
    for tag in ("loss", "active_units"):
        printed = re.findall(rf"step (\d+): {tag} = (.*)", output)
        np.testing.assert_allclose(np.array(printed, float), scalars(tmp_path, tag), atol=1e-4)
    steps, losses = zip(*scalars(tmp_path, "loss"), strict=True)
    assert steps == (0, 100, 200, 300)
    assert losses[-1] < losses[0] / 5


def test_the_transformer_beats_the_unigram_entropy(run):
    smaller = {"WIDTH": 16, "HEADS": 1, "MODULES": "argparse json logging threading"}
    output = run("pipelined_transformer.py", "--steps", 360, "--sample", 5, **smaller)
    entropy, loss = map(float, re.findall(r"(\S+) nats per character", output))
    assert 3 < entropy < 3.4
    assert 1.5 < loss < entropy - 0.1  # The text, and so the gap, depends on Python's version.
    assert re.search(r"^sample: Return the name of the file\. If [ -~]{5}$", output, re.M)


def test_the_transformer_wants_whole_windows(run, capsys):
    with pytest.raises(SystemExit):
        run("pipelined_transformer.py", "--steps", 6)
    assert "multiple of 4, got 6" in capsys.readouterr().err


def test_bert_learns_hidden_words_through_its_tied_embedding(tmp_path):
    bert = runpy.run_path(str(EXAMPLES / "pipelined_bert.py"))["main"].__globals__
    # Attention is slow to compile. A mean over the sentence shows its topic as well.
    bert["Block"] = lambda: nn.Sequential([lambda x: x + x.mean(1, keepdims=True)])
    estimator = bert["make_estimator"](tmp_path, "words")
    estimator.train(lambda: bert["word_task"](1024, seed=0).repeat(), steps=200)
    assert scalars(tmp_path / "words", "loss")[-1][1] < np.log(bert["WORDS"]) - 0.7
