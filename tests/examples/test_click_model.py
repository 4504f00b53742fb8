import re
import runpy
import sys

import pandas as pd
from paths import ROOT
from sklearn.metrics import roc_auc_score

from ipu_estimator import load_exported


def test_the_click_model_learns_and_its_export_takes_strings(tmp_path, monkeypatch, capsys):
    options = ["--rows", "1000", "--examples", "5120", "--steps", "40", "--folder", str(tmp_path)]
    monkeypatch.setattr(sys, "argv", ["click_model.py", *options])
    runpy.run_path(str(ROOT / "examples" / "click_model.py"), run_name="__main__")
    auc = float(re.search(r"synthetic logs: (0\.\d+)", capsys.readouterr().out)[1])
    logs = pd.read_csv(tmp_path / "synthetic_logs" / "test.csv")
    served = load_exported(tmp_path / "exports")(logs)["probability"]
    assert auc > 0.7
    assert abs(roc_auc_score(logs.clicked, served) - auc) < 1e-3
