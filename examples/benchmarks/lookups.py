"""Measures how fast lookups turn strings into ids, and the memory that a large export needs.

The strings are synthetic. Each memory figure comes from a new process, and needs Linux.
"""

import argparse
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import ipu_ops
from ipu_estimator import EstimatorSpec, IPUEstimator, ModeKeys, RunConfig, load_exported

COUNT = 1_000_000
WIDTH = 16
SAMPLE = {"user": np.array(["ada", "grace"])}


def time_lookups() -> None:
    numbers = np.random.default_rng(0).integers(COUNT, size=COUNT)
    words = np.array([f"user-{n:011}" for n in numbers], object)
    columns = {
        "16 characters": words,
        "16 characters, a tenth missing": np.where(numbers % 10, words, None),
        "96 characters": words * 6,
        "int64": numbers * 2**40,
    }
    print("Millions of values a second on the host, best of 5, in processor time")
    for name, column in columns.items():
        vocabulary = ipu_ops.VocabularyLookup.from_data(column, max_size=100_000)
        rates = [rate(lookup, column) for lookup in (ipu_ops.HashLookup(10**7), vocabulary)]
        print(f"  {name:32} hash {rates[0]:5.1f}   vocabulary of 100,000 {rates[1]:5.1f}")


def rate(lookup: Callable[[Any], Any], column: np.ndarray) -> float:
    def seconds() -> float:
        start = time.process_time()
        lookup(column)
        return time.process_time() - start

    return len(column) / min(seconds() for _ in range(5)) / 1e6


def estimator(folder: Path, rows: int) -> IPUEstimator:
    def model_fn(features: dict[str, Any], mode: str) -> EstimatorSpec:
        y = ipu_ops.layers.Embedding(rows, WIDTH)(ipu_ops.HashLookup(rows)(features["user"]))
        if mode == ModeKeys.PREDICT:
            return EstimatorSpec(mode, predictions=y)
        optimizer = ipu_ops.optimizers.AdagradOptimizer(0.1)
        return EstimatorSpec(mode, loss=y.sum(), train_op=optimizer.minimize(y.sum()))

    return IPUEstimator(model_fn, folder / "model", RunConfig())


def train(folder: Path, rows: int) -> list[Any]:
    return list(estimator(folder, rows).train(lambda: [SAMPLE]).predict(lambda: [SAMPLE]))


def export(folder: Path, rows: int) -> None:
    estimator(folder, rows).export_saved_model(folder / "exports", lambda: SAMPLE)


def serve(folder: Path, rows: int) -> Any:
    return load_exported(folder / "exports")(SAMPLE)


def with_peak(work: Callable[..., Any], *args: Any) -> tuple[Any, int]:
    result, status = work(*args), Path("/proc/self/status").read_text()
    return result, 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0])


def peaks(rows: int) -> np.ndarray:
    """Returns the peak memory of a process that exports, and of one that loads and calls."""
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool,
    ):
        (predicted, _), (_, writing), (served, loading) = (
            pool.submit(with_peak, work, Path(folder), rows).result()
            for work in (train, export, serve)
        )
    np.testing.assert_array_equal(served, predicted)
    return np.array([writing, loading])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="*", default=[10_000_000], help="of the tables")
    args = parser.parse_args()
    time_lookups()
    if args.rows:
        print("Peak memory beyond that with a table of 1,000 rows, in copies of the table")
        baseline = peaks(1000)
    for rows in args.rows:
        size = rows * WIDTH * 4
        writing, loading = (peaks(rows) - baseline) / size
        print(f"  {size / 1e6:6,.0f} MB: export {writing:.2f}, load and call {loading:.2f}")


if __name__ == "__main__":
    main()
