"""Trains a click model on CSV files with string columns, and exports it to take those strings.

The click logs are synthetic. The script writes them from a fixed seed, so the AUC shows that the
model learns and says nothing about real traffic. It needs `pip install ".[data]"`.
"""

import argparse
import csv
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import ipu_ops
from ipu_estimator import (
    EstimatorSpec,
    IPUEstimator,
    IPURunConfig,
    ModeKeys,
    RunConfig,
    load_exported,
    metrics,
)
from ipu_ops import Dataset, HashLookup, VocabularyLookup, layers

BATCH_SIZE = 256
WIDTH = 16
TYPES = {"user": str, "ad": str, "site": str, "price": np.float32, "clicked": np.float32}
SITES = ["news.example", "café.example", "東京.example", "shop, outlet", ""]  # "" is unknown.


def write_synthetic_logs(folder: Path, examples: int) -> None:
    """Writes four training files and a test file. Each user, ad and site has a hidden effect."""
    random = np.random.default_rng(0)
    names = {
        "user": np.array([f"user-{n:016x}" for n in random.integers(2**63, size=100_000)]),
        "ad": np.array([f"ad-{n}" for n in range(5000)]),
        "site": np.array([*SITES, *(f"blog{n}.example" for n in range(300))]),
    }
    effects = {column: random.normal(size=len(values)) for column, values in names.items()}
    for name in ("train-0", "train-1", "train-2", "train-3", "test"):
        count = examples // 5
        picks = {key: (random.zipf(1.3, count) - 1) % len(values) for key, values in names.items()}
        price = random.lognormal(size=count).round(2)
        logits = sum(effects[key][picks[key]] for key in names) - np.log1p(price)
        clicked = (random.logistic(size=count) < logits).astype(int)
        with (folder / f"{name}.csv").open("w", encoding="utf-8", newline="") as file:
            rows = zip(*(names[key][picks[key]] for key in names), price, clicked, strict=True)
            csv.writer(file).writerows([list(TYPES), *rows])


def input_fn(files: Path, *, is_training: bool = False) -> Callable[[], Dataset]:
    def split(columns: dict[str, np.ndarray]) -> tuple[dict[str, np.ndarray], np.ndarray]:
        return {key: x for key, x in columns.items() if key != "clicked"}, columns["clicked"]

    def read() -> Dataset:
        rows = Dataset.from_csv(files, types=TYPES)
        return (rows.shuffle(10_000).repeat() if is_training else rows).batch(BATCH_SIZE).map(split)

    return read


def model_fn(features: dict[str, Any], labels: jax.Array, mode: str, params: dict[str, Any]) -> Any:
    # The lookups are part of the model, so every mode and the export use the same ones.
    sites, hashed = params["sites"], params["hashed"]
    ids = jnp.stack([hashed(features["user"]), hashed(features["ad"])], axis=1)
    parts = [
        layers.Embedding(hashed.size, WIDTH, name="users_and_ads")(ids).reshape(-1, 2 * WIDTH),
        layers.Embedding(sites.size, WIDTH, name="sites")(sites(features["site"])),
        jnp.log1p(features["price"])[:, None],
    ]
    hidden = layers.Dense(64, activation="relu")(jnp.concatenate(parts, axis=1))
    logits = layers.Dense(1)(hidden)[:, 0]
    probability = jax.nn.sigmoid(logits)
    if mode == ModeKeys.PREDICT:
        return EstimatorSpec(mode, predictions={"probability": probability})

    loss = optax.sigmoid_binary_cross_entropy(logits, labels).mean()
    if mode == ModeKeys.EVAL:
        auc = metrics.auc(labels, probability)
        return EstimatorSpec(mode, loss=loss, eval_metric_ops={"auc": auc})

    # A step updates only the rows that it has looked up, however large the table is.
    optimizer = ipu_ops.optimizers.AdagradOptimizer(0.05, initial_accumulator_value=1e-4)
    return EstimatorSpec(mode, loss=loss, train_op=optimizer.minimize(loss))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000, help="of the hashed table")
    parser.add_argument("--examples", type=int, default=200_000, help="in the synthetic logs")
    parser.add_argument("--steps", type=int, default=1000, help="the step to stop at")
    parser.add_argument("--folder", type=Path, help="for logs, model and export (default: new)")
    args = parser.parse_args()
    if min(args.rows, args.steps) < 1 or args.examples < 100:
        parser.error("--rows and --steps must be positive, and --examples at least 100.")

    folder = args.folder or Path(tempfile.mkdtemp(prefix="clicks-"))
    logs = folder / "synthetic_logs"
    logs.mkdir(parents=True, exist_ok=True)
    write_synthetic_logs(logs, args.examples)
    training_files, test_data = logs / "train-*.csv", input_fn(logs / "test.csv")

    sites = Dataset.from_csv(training_files, ["site"], types={"site": str})
    lookups = {
        "sites": VocabularyLookup.from_data(sites, "site", max_size=200, num_oov_buckets=4),
        "hashed": HashLookup(args.rows),
    }
    config = RunConfig(IPURunConfig(iterations_per_loop=100), tf_random_seed=0)
    estimator = IPUEstimator(model_fn, folder / "model", config, lookups)
    estimator.train(input_fn(training_files, is_training=True), max_steps=args.steps)
    results = estimator.evaluate(test_data)

    path = estimator.export_saved_model(folder / "exports", lambda: next(iter(test_data()))[0])
    export = load_exported(path)
    served = np.concatenate([export(features)["probability"] for features, _ in test_data()])
    predicted = [item["probability"] for item in estimator.predict(test_data)]
    np.testing.assert_allclose(served, predicted, atol=1e-5)
    answer = export(user=["never seen"], ad=["ad-0"], site=["café.example"], price=[1.5])

    print(f"test AUC on synthetic logs: {results['auc']:.4f} at step {results['global_step']}")
    print(export)
    print(f"the export agrees with predict on {len(served)} rows of raw strings")
    print(f"a new user on café.example clicks with probability {answer['probability'][0]:.3f}")
    print(f"from a shell: ipu-estimator run {path} --inputs {logs / 'test.csv'}")


if __name__ == "__main__":
    main()
