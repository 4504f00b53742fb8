"""The random stream of a training session."""

import numpy as np
from popart_support import run, training

from ipu_estimator import popart


def model():
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [64], "x")
    w = builder.addInitializedInputTensor(np.ones(64, np.float32), "w")
    builder.aiGraphcore.l1loss(builder.aiOnnx.dropout([builder.aiOnnx.mul([x, w])], 1, 0.5), 1.0)
    return builder.getModelProto()


def session_of(source):
    return training(source, popart.DataFlow(1, ["Dropout:0"]), loss="L1:0")


def mask(session):
    return (run(session, {"x": np.ones(64, np.float32)})["Dropout:0"] != 0).tolist()


def test_resumed_training_draws_new_masks_unless_it_is_seeded(tmp_path):
    first = session_of(model())
    masks = [mask(first)]
    first.modelToHost(tmp_path / "trained.onnx")
    first.weightsFromHost()
    masks.append(mask(first))
    assert masks[0] != masks[1]
    assert mask(session_of(model())) == masks[0]

    resumed = session_of(tmp_path / "trained.onnx")
    assert mask(resumed) not in masks
    first.setRandomSeed(1)
    resumed.setRandomSeed(1)
    resumed.weightsFromHost()
    assert mask(first) == mask(resumed)
