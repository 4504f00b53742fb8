"""Times ONNX models in `popart.InferenceSession` beside onnxruntime, on the CPU.

The two take turns on the same batches, and the first turn is not timed. It needs `onnxruntime`,
`huggingface_hub` to fetch MiniLM, and `torch` to export ResNet-18 unless `--resnet` gives a file.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import onnxruntime

from ipu_estimator import popart

Inputs = dict[str, np.ndarray]  # Each is `[batches per step, batch size, ...]`.


def export_resnet(path: Path) -> Path:
    """Writes a ResNet-18 with random weights, and with statistics from a few random batches."""
    import torch
    from torch import nn

    def normalized(inputs: int, outputs: int, size: int, stride: int) -> Any:
        conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
        return nn.Sequential(conv, nn.BatchNorm2d(outputs))

    class Block(nn.Module):
        def __init__(self, inputs: int, outputs: int) -> None:
            super().__init__()
            stride = outputs // inputs
            self.first = normalized(inputs, outputs, 3, stride)
            self.second = normalized(outputs, outputs, 3, 1)
            self.shortcut = nn.Identity() if stride == 1 else normalized(inputs, outputs, 1, stride)

        def forward(self, x: Any) -> Any:
            return torch.relu(self.second(torch.relu(self.first(x))) + self.shortcut(x))

    torch.manual_seed(0)
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = normalized(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)
    model = nn.Sequential(*stem, *map(Block, widths, widths[1:]), *head)
    for _ in range(20):
        model(torch.randn(2, 3, 64, 64))
    example = (torch.randn(1, 3, 224, 224),)
    options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}, "dynamo": False}
    torch.onnx.export(model.eval(), example, path, **options)
    return path


def fetch_minilm() -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))


def images(batches: int) -> list[np.ndarray]:
    return [np.random.default_rng(0).standard_normal((batches, 4, 3, 224, 224), np.float32)]


def sentences(batches: int) -> list[np.ndarray]:
    """Token ids, the attention mask and token types."""
    ids = np.random.default_rng(0).integers(1000, 20_000, (batches, 8, 128))
    return [ids, np.ones_like(ids), np.zeros_like(ids)]


def popart_step(path: Path, inputs: Inputs, output: str, batches: int) -> Callable[[], np.ndarray]:
    shapes = popart.InputShapeInfo()
    for name, array in inputs.items():
        shapes.add(name, popart.TensorInfo(array.dtype, array.shape[1:]))
    device = popart.DeviceManager().createCpuDevice()
    flow = popart.DataFlow(batches, [output])
    session = popart.InferenceSession(str(path), flow, device, inputShapeInfo=shapes)
    anchors = session.initAnchorArrays()
    session.prepareDevice()
    feeds = {name: array if batches > 1 else array[0] for name, array in inputs.items()}

    def step() -> np.ndarray:
        session.run(popart.PyStepIO(feeds, anchors))
        return anchors[output]

    return step


def seconds(step: Callable[[], Any]) -> float:
    time.sleep(0.1)  # Until the other contender's threads have stopped spinning.
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def compare(name: str, path: Path, arrays: list[np.ndarray], rounds: int) -> None:
    """Prints a row, with the median of the ratios of the two times in each round."""
    reference = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    inputs = dict(zip([value.name for value in reference.get_inputs()], arrays, strict=True))
    output, batches = reference.get_outputs()[0].name, len(arrays[0])

    def theirs() -> list[np.ndarray]:
        feeds = ({key: array[i] for key, array in inputs.items()} for i in range(batches))
        return [reference.run([output], feed)[0] for feed in feeds]

    ours = popart_step(path, inputs, output, batches)
    difference = np.abs(np.ravel(ours()) - np.ravel(theirs())).max()
    times = np.array([(seconds(ours), seconds(theirs)) for _ in range(rounds)])
    our_ms, their_ms = np.median(times, axis=0) * 1e3 / batches
    ratio = np.median(times[:, 0] / times[:, 1])
    print(
        f"| {name} | {batches} | {our_ms:.0f} | {their_ms:.0f} | {ratio:.2f} | {difference:.0e} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--resnet", type=Path, help="a ResNet-18 that is already exported")
    parser.add_argument("--rounds", type=int, default=21)
    args = parser.parse_args()
    print(f"JAX {jax.__version__} and onnxruntime {onnxruntime.__version__}\n")
    print("| Model | Batches per step | ms per batch | onnxruntime | Ratio | Largest difference |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        resnet = args.resnet or export_resnet(Path(directory, "resnet18.onnx"))
        for name, path, make in (
            ("ResNet-18", resnet, images),
            ("MiniLM", fetch_minilm(), sentences),
        ):
            for batches in 1, 4:
                compare(name, path, make(batches), args.rounds)


if __name__ == "__main__":
    main()
