"""What `popart.torch` does without PyTorch."""

import importlib
import sys

import pytest

from ipu_estimator import popart


def test_a_missing_pytorch_is_explained(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ModuleNotFoundError, match="pip install torch"):
        popart.torch.InferenceSession(None, None, None, None, None)


def test_the_classes_are_the_same_under_the_name_popart(monkeypatch):
    writer, torch = popart.writer, popart.torch
    monkeypatch.setattr(popart, "writer", writer)  # Importing them again rebinds these.
    monkeypatch.setattr(popart, "torch", torch)
    sys.modules["popart"] = popart
    try:
        again = importlib.import_module("popart.torch.torchwriter")
        assert again.PytorchNetWriter is torch.torchwriter.PytorchNetWriter
        assert popart.torch.TrainingSession is torch.TrainingSession
        assert importlib.import_module("popart.writer").NetWriter is writer.NetWriter
    finally:
        for name in [name for name in sys.modules if name.split(".")[0] == "popart"]:
            del sys.modules[name]
