"""Embeds sentences with a downloaded ONNX model in a PopART session, and prints their similarities.

By default it downloads all-MiniLM-L6-v2 (90 MB) from Hugging Face. It needs the `onnx` extra and
`pip install huggingface_hub 'tokenizers>=1'`.
"""

import argparse
from pathlib import Path

import numpy as np
from tokenizers import Padding, Tokenizer, Truncation

from ipu_estimator import popart

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
MAX_TOKENS = 256
SENTENCES = [
    "A cat is sleeping on the sofa.",
    "The kitten naps on the couch.",
    "The central bank raised interest rates.",
    "Borrowing money has become more expensive.",
]


def download() -> tuple[Path, Path]:
    from huggingface_hub import hf_hub_download

    model, tokenizer = (
        hf_hub_download(REPOSITORY, f) for f in ("onnx/model.onnx", "tokenizer.json")
    )
    return Path(model), Path(tokenizer)


def tokenize(path: Path, sentences: list[str]) -> dict[str, np.ndarray]:
    tokenizer = Tokenizer.from_file(path).compile()
    encodings = tokenizer.encode_batch(
        sentences, padding=Padding(), truncation=Truncation(max_length=MAX_TOKENS)
    )
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    return {
        name: np.array([getattr(encoding, field) for encoding in encodings], np.int64)
        for name, field in fields.items()
    }


def run(path: Path, tokens: dict[str, np.ndarray]) -> np.ndarray:
    """The model's first output."""
    builder = popart.Builder(path)
    output = builder.getOutputTensorIds()[0]
    inputs = {name: tokens[name] for name in builder.getInputTensorIds() if name in tokens}
    shapes = popart.InputShapeInfo()  # The file leaves the batch size and the length open.
    for name, array in inputs.items():
        shapes.add(name, popart.TensorInfo(array))
    device = popart.DeviceManager().createCpuDevice()
    session = popart.InferenceSession(path, popart.DataFlow(1, [output]), device, shapes)
    session.prepareDevice()
    anchors = session.initAnchorArrays()
    session.run(popart.PyStepIO(inputs, anchors))
    return anchors[output]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", type=Path, help="the ONNX file of a text encoder")
    parser.add_argument("--tokenizer", type=Path, help="its tokenizer.json (default: near it)")
    parser.add_argument("--sentences", nargs="+", default=SENTENCES)
    args = parser.parse_args()
    if args.model:
        nearby = (folder / "tokenizer.json" for folder in args.model.absolute().parents[:2])
        model, tokenizer = args.model, next(filter(Path.is_file, nearby), None)
    else:
        model, tokenizer = download()
    tokenizer = args.tokenizer or tokenizer
    if not model.is_file():
        parser.error(f"{model} is not a file.")
    if not (tokenizer and tokenizer.is_file()):
        parser.error(f"Found no tokenizer for {model}. Pass its tokenizer.json as --tokenizer.")

    tokens = tokenize(tokenizer, args.sentences)
    vectors = run(model, tokens)
    if vectors.ndim == 3:  # One for each token, so pool those that are not padding.
        vectors = (vectors * tokens["attention_mask"][..., None]).sum(1)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)

    print("cosine similarities:")
    for row, sentence in zip(vectors @ vectors.T, args.sentences, strict=True):
        print(*(f"{value:6.3f}" for value in row), "", sentence)


if __name__ == "__main__":
    main()
