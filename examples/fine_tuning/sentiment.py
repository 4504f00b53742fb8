"""Fine-tunes a pretrained BERT to tell good film reviews from bad, then exports and serves it.

The model comes from Hugging Face, as safetensors. The data is the sentence polarity dataset of Bo
Pang and Lillian Lee (ACL 2005, CC BY 4.0): 10,662 sentences from Rotten Tomatoes, labelled by the
verdicts of their reviews. To get it, run `python -m nltk.downloader sentence_polarity`.

It needs `pip install ".[examples,serve]"`.
"""

import argparse
import json
import re
import urllib.request
from pathlib import Path
from typing import Any

import bert
import huggingface_hub
import jax
import numpy as np
import optax
import tokenizers

import ipu_estimator
import ipu_ops
from ipu_estimator import EstimatorSpec, IPUEstimator, IPURunConfig, ModeKeys, RunConfig, metrics
from ipu_ops.optimizers import MovingAverageOptimizer

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BUCKETS = [24, 40, 64]  # A sentence is padded to the first of these lengths that holds it.
BATCH_SIZE = 32

Examples = list[tuple[np.ndarray, int]]


def find_model(name: str) -> Path:
    """Returns the folder `name`, or else downloads the model of that name."""
    if Path(name).is_dir():
        return Path(name)
    files = ["config.json", "model.safetensors", "tokenizer.json"]
    return Path(huggingface_hub.snapshot_download(name, allow_patterns=files))


def read_examples(data: Path, model: Path) -> tuple[Examples, Examples]:
    """Returns nine tenths of the sentences for training and the rest for testing, as token ids."""
    tokenizer = tokenizers.Tokenizer.from_file(str(model / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(BUCKETS[-1])
    examples = [
        (np.array(tokenizer.encode(line).ids), label)
        for label, suffix in enumerate(["neg", "pos"])
        for line in (data / f"rt-polarity.{suffix}").read_text(encoding="utf-8").splitlines()
    ]
    return [x for i, x in enumerate(examples) if i % 10], examples[::10]


def batches(examples: Examples, *, training: bool = False) -> ipu_ops.Dataset:
    data = ipu_ops.Dataset.from_generator(lambda: (({"ids": x}, y) for x, y in examples))
    return (data.shuffle(len(examples)).repeat() if training else data).bucket_by_sequence_length(
        lambda features, _: len(features["ids"]),
        [length + 1 for length in BUCKETS],
        [BATCH_SIZE] * (len(BUCKETS) + 1),
        pad_to_bucket_boundary=True,
    )


def model_fn(features: dict[str, Any], labels: jax.Array, mode: str, params: dict[str, Any]) -> Any:
    def trains(path: str) -> bool:
        layer = re.match(r"layer_(\d+)", path)
        return int(layer[1]) >= params["frozen"] if layer else "embedding" not in path

    model = ipu_ops.layers.Flax(bert.Classifier(params["bert"], 2), name="bert", trainable=trains)
    logits = model(features["ids"], training=mode == ModeKeys.TRAIN)
    if mode == ModeKeys.PREDICT:
        return EstimatorSpec(mode, predictions={"logits": logits})

    loss = ipu_ops.losses.sparse_softmax_cross_entropy(labels, logits)
    if mode == ModeKeys.EVAL:
        accuracy = metrics.accuracy(labels, logits.argmax(-1))
        return EstimatorSpec(mode, loss=loss, eval_metric_ops={"accuracy": accuracy})

    steps = params["steps"]
    rate = optax.warmup_cosine_decay_schedule(0, 2e-4, steps // 10, steps, end_value=2e-5)
    adamw = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate, weight_decay=0.01))
    optimizer = MovingAverageOptimizer(adamw, decay=0.99)
    return EstimatorSpec(mode, loss=loss, train_op=optimizer.minimize(loss))


def make_estimator(model: Path, folder: Path, *, steps: int, frozen: int) -> IPUEstimator:
    pretrained = ipu_estimator.WarmStartSettings(
        model / "model.safetensors",
        vars_to_warm_start="bert/(?!classifier)",
        var_name_to_prev_var_name=bert.NAMES,
    )
    params = {"bert": bert.Config.read(model / "config.json"), "steps": steps, "frozen": frozen}
    config = RunConfig(IPURunConfig(iterations_per_loop=20), tf_random_seed=0)
    return IPUEstimator(model_fn, folder, config, params, warm_start_from=pretrained)


def predict(estimator: IPUEstimator, examples: Examples) -> np.ndarray:
    """Returns the logits in the order of `examples`, which buckets would change."""
    ids = ipu_ops.Dataset.from_generator(lambda: ({"ids": x} for x, _ in examples))
    padded = ids.padded_batch(BATCH_SIZE, {"ids": BUCKETS[-1:]})
    return np.array([item["logits"] for item in estimator.predict(lambda: padded)])


def ask(url: str, ids: np.ndarray) -> list[float]:
    """Returns a server's logits for one sentence, which needs no padding."""
    body = json.dumps({"instances": [{"ids": ids.tolist()}]}).encode()
    with urllib.request.urlopen(f"{url}:predict", body) as response:
        return json.load(response)["predictions"][0]


def parse_arguments(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    data = Path.home() / "nltk_data" / "corpora" / "sentence_polarity"
    parser.add_argument("--data-dir", type=Path, default=data, help="with rt-polarity.pos and .neg")
    parser.add_argument("--model", default=MODEL, help="a folder, or a name on Hugging Face")
    parser.add_argument("--folder", type=Path, default=Path("runs/sentiment"), help="for results")
    parser.add_argument("--steps", type=int, default=600, help="the step to stop at")
    parser.add_argument("--frozen", type=int, default=2, help="layers, besides the embeddings")
    args = parser.parse_args()
    if not (args.data_dir / "rt-polarity.pos").exists():
        parser.error(
            f"{args.data_dir} has no rt-polarity.pos. Pass --data-dir, or run "
            "`python -m nltk.downloader sentence_polarity`."
        )
    if args.steps < 2:
        parser.error("--steps must be at least 2.")
    return args


def main() -> None:
    args = parse_arguments(__doc__)
    model = find_model(args.model)
    train, test = read_examples(args.data_dir, model)
    estimator = make_estimator(model, args.folder, steps=args.steps, frozen=args.frozen)
    estimator.train(lambda: batches(train, training=True), max_steps=args.steps)
    print(f"test accuracy: {estimator.evaluate(lambda: batches(test))['accuracy']:.4f}")

    exports, sample = args.folder / "exports", test[:: max(1, len(test) // 16)]
    ids = ipu_estimator.ArrayType((None, ipu_estimator.Axis("length", max=BUCKETS[-1])), "int32")
    estimator.export_saved_model(exports, lambda: {"ids": ids})
    with ipu_estimator.serve(exports, port=0) as url:
        served = np.array([ask(url, ids) for ids, _ in sample])
    gap = np.abs(served - predict(estimator, sample)).max()
    print(f"on {len(sample)} sentences, the server's logits are within {gap:.1e} of predict's")
    print(f"from a shell: ipu-estimator serve {exports}")


if __name__ == "__main__":
    main()
