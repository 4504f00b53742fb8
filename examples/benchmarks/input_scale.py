"""Measures how a job's processes divide the input, and how memory grows with the rows.

`share` trains, evaluates and predicts from files with one process and with several, and counts the
rows that each process parses and maps. `memory` trains on files of two sizes, in new processes.
`speed` reads shuffled batches without a model.

    python examples/benchmarks/input_scale.py share memory speed
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

import ipu_ops
from ipu_estimator import EstimatorSpec, IPUEstimator, IPURunConfig, ModeKeys, RunConfig
from ipu_ops import Dataset
from ipu_ops.extend import Prefetcher

BATCH_SIZE, REPLICAS, SHUFFLE, GROUP_ROWS = 256, 4, 50_000, 100_000
READERS = {"csv": Dataset.from_csv, "parquet": Dataset.from_parquet}


def write(folder: Path, kind: str, rows: int) -> Path:
    """Writes a file with a label, four numbers and three strings in each row."""
    path, rng = folder / f"{rows}.{kind}", np.random.default_rng(0)

    def group(size: int) -> Any:
        numbers = {f"x{i}": rng.normal(size=size).round(4) for i in range(4)}
        words = {f"s{i}": np.char.add("w", rng.zipf(1.3, size).astype(str)) for i in range(3)}
        return pa.table({"label": rng.integers(0, 2, size), **numbers, **words})

    make_writer = pq.ParquetWriter if kind == "parquet" else pyarrow.csv.CSVWriter
    with make_writer(path, group(1).schema) as writer:
        for start in range(0, rows, GROUP_ROWS):
            writer.write_table(group(min(GROUP_ROWS, rows - start)))
    return path


def model_fn(features: jax.Array, labels: jax.Array, mode: str) -> EstimatorSpec:
    guesses = ipu_ops.layers.Dense(1)(features)[:, 0]
    if mode == ModeKeys.PREDICT:
        return EstimatorSpec(mode, predictions=guesses)
    loss = ipu_ops.losses.mean_squared_error(labels, guesses)
    optimizer = ipu_ops.optimizers.CrossReplicaOptimizer(ipu_ops.optimizers.SGD(0.01))
    return EstimatorSpec(mode, loss=loss, train_op=optimizer.minimize(loss))


def work(path: Path, folder: Path, modes: str) -> None:
    """Runs in each process of a job, and writes what it counted to `folder`."""
    counts: Counter[str] = Counter()
    parse = pyarrow.csv.read_csv

    def counting_parse(*args: Any) -> Any:
        table = parse(*args)
        counts["parsed"] += len(table) * (table.num_columns > 1)  # Else it is a check of `label`.
        return table

    def prepare(batch: dict[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        counts["mapped"] += len(batch["label"])
        lengths = np.fromiter(map(len, batch["s0"]), float) / 10
        return np.stack([*(batch[f"x{i}"] for i in range(4)), lengths], 1), batch["label"]

    def count(run: Callable[[], Any]) -> dict[str, Any]:
        counts.clear()
        return {"result": run(), **counts}

    def train() -> list[float]:
        model.train(lambda: rows.shuffle(SHUFFLE).batch(BATCH_SIZE).map(prepare))
        return model.get_variable_value("dense/kernel").ravel().tolist()

    pyarrow.csv.read_csv = counting_parse
    ipus = ipu_ops.IPUConfig()
    ipus.auto_select_ipus = REPLICAS
    config = RunConfig(IPURunConfig(20, ipus, REPLICAS), tf_random_seed=0, save_summary_steps=0)
    model, rows = IPUEstimator(model_fn, folder / "model", config), READERS[path.suffix[1:]](path)
    in_order = rows.batch(BATCH_SIZE).map(prepare)
    runs = {
        "train": train,
        "evaluate": lambda: [float(model.evaluate(lambda: in_order)["loss"])],
        "predict": lambda: list(map(float, model.predict(lambda: in_order))),
    }
    report: dict[str, Any] = {mode: count(runs[mode]) for mode in modes.split(",")}
    report["peak"] = peak_bytes()
    (folder / f"{jax.process_index()}.json").write_text(json.dumps(report))


def peak_bytes() -> int:
    if (status := Path("/proc/self/status")).exists():  # Linux's `ru_maxrss` counts the parent's.
        return 1024 * int(status.read_text().split("VmHWM:")[1].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def run_job(path: Path, processes: int, modes: str) -> list[dict[str, Any]]:
    launcher = ["-m", "ipu_estimator", "launch", "-n", str(processes)] if processes > 1 else []
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, *launcher, __file__, "--work", str(path), folder, modes]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return [json.loads(Path(folder, f"{i}.json").read_text()) for i in range(processes)]


def share(folder: Path, kind: str, rows: int) -> None:
    path, modes = write(folder, kind, rows), "train,evaluate,predict"
    (alone,), job = run_job(path, 1, modes), run_job(path, 4, modes)
    for mode in modes.split(","):
        difference = max(
            np.abs(np.subtract(x[mode]["result"], alone[mode]["result"])).max() for x in job
        )
        shares = (
            f"{step} {' '.join(f'{x[mode][step] / rows:.3f}' for x in job)}"
            for step in ("parsed", "mapped")
            if step in alone[mode]
        )
        print(f"{kind} {mode}: {', '.join(shares)}; differs from one process by {difference:.1g}")


def memory(folder: Path, kind: str, rows: int) -> None:
    peaks = []
    for size in (2 * rows, 20 * rows):
        path = write(folder, kind, size)
        peaks.append(run_job(path, 1, "train")[0]["peak"])
        megabytes = path.stat().st_size / 1e6
        print(f"{kind}, {size:,} rows in {megabytes:.0f} MB: peak memory {peaks[-1] / 1e6:.0f} MB")
        path.unlink()
    print(f"{kind}: {peaks[1] / peaks[0]:.2f}x the memory for 10x the rows")


def speed(folder: Path, kind: str, rows: int) -> None:
    batches = READERS[kind](write(folder, kind, rows)).shuffle(SHUFFLE).batch(BATCH_SIZE)
    began = time.process_time()
    read = sum(len(batch["label"]) for batch in batches)
    print(f"{kind}: reads {read / (time.process_time() - began):,.0f} rows per second of CPU time")
    if kind == "csv":  # Every process of a job does this for every row, as does a resumed run.
        began = time.process_time()
        Prefetcher(batches, position=rows // BATCH_SIZE).spec_at(0)
        print(f"{kind}: skips {read / (time.process_time() - began):,.0f} rows per second")


def main() -> None:
    measures = {measure.__name__: measure for measure in (share, memory, speed)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("measures", nargs="+", choices=measures)
    parser.add_argument("--rows", type=int, default=500_003, help="`memory` takes 2x and 20x this")
    parser.add_argument("--formats", nargs="+", choices=READERS, default=list(READERS))
    options = parser.parse_args()
    for name in options.measures:
        for kind in options.formats:
            with tempfile.TemporaryDirectory() as folder:
                measures[name](Path(folder), kind, options.rows)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--work"]:
        work(Path(sys.argv[2]), Path(sys.argv[3]), sys.argv[4])
    else:
        main()
