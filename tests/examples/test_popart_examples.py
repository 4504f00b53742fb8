import re
import runpy
import sys

import numpy as np
import onnx
import onnxruntime
from paths import ROOT

EXAMPLES = ROOT / "examples"


def test_cnn_learns_the_digits(monkeypatch, capsys, tmp_path):
    folder = tmp_path / "new modèl"
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", ["popart_cnn.py", "--model-dir", str(folder), "--steps", "40"])
    example = runpy.run_path(str(EXAMPLES / "popart_cnn.py"), run_name="__main__")
    correct = int(re.search(r"correct: (\d+) of 360", capsys.readouterr().out)[1])
    assert correct > 0.85 * 360

    # Without its loss, the saved model is standard ONNX.
    model = onnx.load(folder / "cnn.onnx")
    del model.graph.node[-1], model.graph.value_info[:]
    options = onnxruntime.SessionOptions()  # Its fused operators refuse PopART's attributes.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    reference = onnxruntime.InferenceSession(model.SerializeToString(), options)
    _, test = example["load_digits"]()
    batches = np.resize(test.images.astype("f"), (23, 16, 1, 8, 8))
    labels = np.zeros(16, np.int32)
    scores = [reference.run(None, {"images": x, "labels": labels})[0] for x in batches]
    assert correct == (np.concatenate(scores)[:360].argmax(1) == test.labels).sum()
