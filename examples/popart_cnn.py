"""Trains a small CNN with PopART, on two replicas of a two-stage pipeline, then saves and tests it.

By default it uses the 8x8 handwritten digits that ship with scikit-learn. `--data-dir` reads a set
in MNIST's format, such as Fashion-MNIST.
"""

import argparse
import math
import tempfile
from pathlib import Path

import numpy as np
from train_classifier import Split, load_digits, load_idx_split

from ipu_estimator import popart

REPLICAS = 2
STAGES = 2
BATCH_SIZE = 16  # In each micro-batch.
ACCUMULATION = 4  # At least the 2 * STAGES - 1 forward and backward stages.
UPDATES_PER_RUN = 10
EXAMPLES_PER_UPDATE = ACCUMULATION * REPLICAS * BATCH_SIZE


def build(height: int, width: int, classes: int) -> tuple[bytes, str, str]:
    """Returns the model, and the ids of its probabilities and its loss."""
    builder, rng = popart.Builder(), np.random.default_rng(0)
    ops = builder.aiOnnx

    def weights(outputs: int, *inputs: int) -> list[str]:
        kernel = rng.normal(0, math.sqrt(2 / math.prod(inputs)), (outputs, *inputs))
        arrays = kernel.astype(np.float32), np.zeros(outputs, np.float32)
        return [builder.addInitializedInputTensor(array) for array in arrays]

    def dense(x: str, units: int) -> str:
        return ops.gemm([x, *weights(units, builder.getTensorShape(x)[1])], transB=1)

    x = builder.addInputTensor("FLOAT", [BATCH_SIZE, 1, height, width], "images")
    labels = builder.addInputTensor("INT32", [BATCH_SIZE], "labels")
    with builder.virtualGraph(0), builder.pipelineStage(0):
        for channels in (16, 32):
            x = ops.conv([x, *weights(channels, builder.getTensorShape(x)[1], 3, 3)], pads=[1] * 4)
            x = ops.relu(ops.maxpool([x], 1, kernel_shape=[2, 2], strides=[2, 2]))
    with builder.virtualGraph(1), builder.pipelineStage(1):
        x = ops.relu([dense(ops.flatten([x]), 128)])
        (x,) = ops.dropout([x], 1, ratio=0.2)
        probabilities = ops.softmax([dense(x, classes)])
        loss = builder.aiGraphcore.nllloss([probabilities, labels])
    builder.addOutputTensor(probabilities)
    return builder.getModelProto(), probabilities, loss


def adamw(progress: float) -> popart.Adam:
    """The learning rate is not constant, so a new one needs no compilation."""
    rate = 5e-3 * (1 + math.cos(math.pi * progress)) / 2
    return popart.Adam({"defaultLearningRate": (rate, False), "defaultWeightDecay": (0.05, True)})


def train(model: bytes, loss: str, data: Split, updates: int, path: Path) -> None:
    options = popart.SessionOptions()
    options.enableReplicatedGraphs, options.replicatedGraphCount = True, REPLICAS
    options.enableGradientAccumulation, options.accumulationFactor = True, ACCUMULATION
    options.accumulationAndReplicationReductionType = popart.ReductionType.Mean
    options.enablePipelining, options.virtualGraphMode = True, popart.VirtualGraphMode.Manual
    device = popart.DeviceManager().createIpuModelDevice({"numIPUs": REPLICAS * STAGES})
    flow = popart.DataFlow(UPDATES_PER_RUN, [loss])
    session = popart.TrainingSession(model, flow, loss, adamw(0), device, userOptions=options)
    session.prepareDevice()
    session.setRandomSeed(0)
    session.weightsFromHost()

    anchors, rng = session.initAnchorArrays(), np.random.default_rng(0)
    for done in range(0, updates, UPDATES_PER_RUN):
        session.updateOptimizerFromHost(adamw(done / updates))
        rows = rng.integers(len(data.labels), size=UPDATES_PER_RUN * EXAMPLES_PER_UPDATE)
        images, labels = data.images[rows].astype(np.float32), data.labels[rows].astype(np.int32)
        session.run(popart.PyStepIO({"images": images, "labels": labels}, anchors))
        if done % 100 == 0:
            print(f"step {done + UPDATES_PER_RUN}: loss {anchors[loss].mean():.4f}")
    session.modelToHost(path)


def predict(path: Path, probabilities: str, images: np.ndarray) -> np.ndarray:
    """A session takes whole batches, so the last is padded, and the padding's results dropped."""
    batches = math.ceil(len(images) / BATCH_SIZE)
    device = popart.DeviceManager().createCpuDevice()
    session = popart.InferenceSession(path, popart.DataFlow(batches, [probabilities]), device)
    session.prepareDevice()
    padded = np.resize(images.astype(np.float32), (batches * BATCH_SIZE, *images.shape[1:]))
    anchors = session.initAnchorArrays()
    session.run(popart.PyStepIO({"images": padded}, anchors))
    return anchors[probabilities].argmax(-1).reshape(-1)[: len(images)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, help="a folder of IDX files, gzipped or not")
    parser.add_argument("--model-dir", type=Path, help="for the model (default: a new folder)")
    parser.add_argument("--steps", type=int, help="the number of updates (default: by the data)")
    args = parser.parse_args()
    try:
        if args.data_dir:
            data, test = (load_idx_split(args.data_dir, prefix) for prefix in ("train", "t10k"))
        else:
            data, test = load_digits()
        path = Path(args.model_dir or tempfile.mkdtemp(prefix="popart-cnn-")) / "cnn.onnx"
        path.parent.mkdir(parents=True, exist_ok=True)
    except (OSError, EOFError, ValueError) as error:
        parser.error(str(error))
    steps = args.steps
    if steps is None:  # Six passes over the data, and more if it is small.
        steps = max(500, int(round(6 * len(data.labels) / EXAMPLES_PER_UPDATE, -2)))
    if steps < 1 or steps % UPDATES_PER_RUN:
        parser.error(f"--steps must be a positive multiple of {UPDATES_PER_RUN}, got {steps}.")

    model, probabilities, loss = build(*data.images.shape[1:3], int(data.labels.max()) + 1)
    train(model, loss, data, steps, path)
    correct = predict(path, probabilities, test.images) == test.labels

    print(f"model: {path}")
    print(f"correct: {correct.sum()} of {len(correct)} test images")
    print(f"test accuracy: {correct.mean():.4f}")


if __name__ == "__main__":
    main()
