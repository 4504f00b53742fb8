"""Chooses the batch size and the data of each model, and writes the data for the contenders."""

import dataclasses
import sys
from pathlib import Path

import families
import numpy as np
import synthetic
from networks import CHARACTERS, CONTEXT
from worker import Job

sys.path.append(str(Path(__file__).parents[1]))

Examples = tuple[np.ndarray, ...]  # Features, then labels.

FIXED = {
    "mlp": Job("mlp", batch_size=32, loop=100),
    "cnn": Job("cnn", batch_size=64, loop=25),
    "resnet8": Job("resnet8", batch_size=64, loop=4),
    "transformer": Job("transformer", batch_size=16, loop=8, accumulation=4),
}
MODELS = [*FIXED, *families.FAMILIES]


def load_images(directory: Path | None) -> Examples:
    """Fashion-MNIST, or without a directory scikit-learn's digits, enlarged to 28x28."""
    import train_classifier

    if directory:
        images, labels = train_classifier.load_idx_split(directory, "train")
    else:
        (digits, labels), _ = train_classifier.load_digits()
        pixels = np.arange(28) * 8 // 28
        images, labels = (
            np.tile(digits[:, pixels][:, :, pixels], (16, 1, 1, 1)),
            np.tile(labels, 16),
        )
    return images.astype(np.float32), labels.astype(np.int32)


def load_colour_images(directory: Path | None) -> Examples:
    """The first 16,384 images, padded to 32x32 and repeated to three channels."""
    images, labels = (array[:16_384] for array in load_images(directory))
    return np.pad(images, ((0, 0), (2, 2), (2, 2), (0, 0))).repeat(3, axis=-1), labels


def load_passages() -> Examples:
    """Passages of Python's docstrings, and the character after each of their characters."""
    import pipelined_transformer

    text, _ = pipelined_transformer.load_text()
    rows = np.lib.stride_tricks.sliding_window_view(text, CONTEXT + 1)[::16]
    return rows[:, :-1].astype(np.int32), rows[:, 1:].astype(np.int32)


def load_examples(job: Job, directory: Path | None) -> Examples:
    """Real data for the models that have some, and made-up data for the others."""
    match job.model:
        case "mlp" | "cnn":
            return load_images(directory)
        case "resnet8" | "residual" | "separable":
            return load_colour_images(directory)
        case "transformer":
            return load_passages()
    return make_up_examples(job, count=2**18 if job.model == "click" else 2**12)


def make_up_examples(job: Job, count: int) -> Examples:
    match job.model:
        case "mlp" | "cnn":
            return synthetic.images(count, 28, 1)
        case "resnet8" | "residual" | "separable":
            return synthetic.images(count, 32, 3)
        case "conv1d":
            return synthetic.signals(count, job.size, job.sizes["channels"])
        case "transformer":
            return synthetic.passages(count, CONTEXT, CHARACTERS)
        case "lstm" | "decoder":
            return synthetic.passages(count, job.size, job.sizes["vocabulary"])
        case "click":
            return synthetic.clicks(count, job.sizes["rows"], job.sizes["fields"])
    raise ValueError(f"The models are {', '.join(MODELS)}, and {job.model!r} is not one of them.")


def plan(model: str, seed: int = 0) -> Job:
    """A job without its data. The seed matters only to a family."""
    if model in FIXED:
        return FIXED[model]
    drawn = families.draw(model, seed)
    return Job(model, batch_size=drawn.batch_size, loop=4, size=drawn.length, sizes=drawn.sizes)


def with_examples(job: Job, examples: Examples, path: Path) -> Job:
    np.savez(path, *examples)
    return dataclasses.replace(job, data=str(path))
