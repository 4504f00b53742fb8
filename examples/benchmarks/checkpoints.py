"""Measures the memory that saving and restoring a checkpoint takes, and who writes its bytes.

The state is an embedding table and one slot of the same size, so a copy of a single variable would
add half of it. Each measurement has its own process, on the CPU, and needs Linux. "Added" is the
peak resident memory, less the state and what the process held before it had any state.
"Written" counts the bytes that go to local files.
"""

import argparse
import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import ipu_ops
from ipu_estimator import EstimatorSpec, IPUEstimator, IPURunConfig, RunConfig, Saver, hooks

SCRIPT = Path(__file__).resolve()
WIDTH = 16
IDS = np.arange(0, 256, 2, dtype=np.int32)
Figures = dict[str, Any]


def process_figure(file: str, name: str) -> int:
    match = re.search(rf"{name}:\s+(\d+)", Path("/proc/self", file).read_text("ascii"))
    assert match is not None
    return int(match[1])


def resident(kind: str = "VmRSS") -> int:
    return 1024 * process_figure("status", kind)


def system(replicas: int, sharded: bool) -> ipu_ops.IPUConfig:
    config = ipu_ops.IPUConfig()
    config.auto_select_ipus = replicas
    config.shard_across_replicas = "weights" if sharded else None
    return config


def state(rows: int) -> list[ipu_ops.Variable]:
    normal, ones = jax.nn.initializers.truncated_normal(), jax.nn.initializers.ones
    return [
        ipu_ops.get_variable("table", [rows, WIDTH], initializer=normal),
        ipu_ops.get_variable("slot", [rows, WIDTH], initializer=ones),
    ]


def step(rows: int) -> tuple[jax.Array, Any]:
    """Changes every element in place, so that the step itself needs no memory."""
    return jnp.float32(0), [
        variable.assign_add(jnp.ones(variable.shape)) for variable in state(rows)
    ]


def samples(rows: int) -> np.ndarray:
    """Returns some rows of each variable, from all over it."""
    ids = np.arange(0, rows, 997)
    return np.stack(ipu_ops.compile(lambda: [variable[ids] for variable in state(rows)]))


class Meter:
    """Measures from its creation, after a small run has loaded and warmed up the libraries."""

    def __init__(self, rows: int, warm_up: Callable[[str], Any]) -> None:
        with tempfile.TemporaryDirectory() as folder, ipu_ops.VariableStore():
            warm_up(folder)
        self.size, self.empty = 2 * rows * WIDTH * 4, resident()
        self.restart()

    def restart(self) -> None:
        Path("/proc/self/clear_refs").write_text("5", "ascii")
        self.written, self.start = process_figure("io", "wchar"), time.perf_counter()

    def read(self, held: float = 1) -> Figures:
        """`held` is the fraction of the state that this process's devices hold."""
        figures = {
            "added": (resident("VmHWM") - self.empty) / self.size - held,
            "written": (process_figure("io", "wchar") - self.written) / self.size,
            "seconds": time.perf_counter() - self.start,
        }
        self.restart()
        return figures


def run_program(rows: int) -> None:
    ipu_ops.compile(lambda: step(rows))


def with_saver(rows: int, folder: str, replicas: int, sharded: bool, restores: bool) -> Figures:
    system(replicas, sharded).configure_ipu_system()
    meter = Meter(rows, lambda _: run_program(1024))
    held = 1 / jax.process_count() if sharded else 1
    if restores:
        Saver().restore(None, f"{folder}/net")
        run_program(rows)
        figures = {"restore": meter.read(held)}
        np.testing.assert_array_equal(samples(rows), np.load("expected.npy"))
        return figures
    run_program(rows)
    figures = {"initialise": meter.read(held)}
    Saver().save(None, f"{folder}/net")
    figures["save"] = meter.read(held)
    run_program(rows)
    expected = samples(rows)
    if jax.process_index() == 0:
        np.save("expected.npy", expected)
    return figures


def with_estimator(rows: int, folder: str) -> Figures:
    def model_fn(features: jax.Array, mode: str, params: dict[str, int]) -> EstimatorSpec:
        if mode != "train":
            return EstimatorSpec(mode, loss=sum(v[features].sum() for v in state(params["rows"])))
        loss, updates = step(params["rows"])
        return EstimatorSpec(mode, loss=loss, train_op=updates)

    def estimator(rows: int, folder: str, interval: int) -> IPUEstimator:
        config = RunConfig(IPURunConfig(1), save_checkpoints_steps=interval, keep_checkpoint_max=1)
        return IPUEstimator(model_fn, folder, config, {"rows": rows})

    class ReadBeforeTheLastSave(hooks.SessionRunHook):
        def end(self, session: Any) -> None:
            model.latest_checkpoint()  # It waits for the background write.
            figures["train, with a background save"] = meter.read()

    def data() -> list[np.ndarray]:
        return [IDS] * 3

    meter = Meter(rows, lambda folder: estimator(1024, folder, 2).train(data).evaluate(data))
    model, figures = estimator(rows, folder, 100), {}
    model.train(data)
    figures["train, with a first and a last save"] = meter.read()
    model.evaluate(data)
    figures["then evaluate"] = meter.read()
    model.train(data)
    figures["then resume"] = meter.read()
    model = estimator(rows, folder, 2)
    model.train(data, [ReadBeforeTheLastSave()])
    return figures


def measure(label: str, *task: Any, processes: int = 1, devices: int = 1) -> None:
    """Runs a function of this file in new processes, which print their figures."""
    launcher = ["-m", "ipu_estimator", "launch", "-n", str(processes)] if processes > 1 else []
    command = [sys.executable, *launcher, SCRIPT, "--task", json.dumps([label, *task])]
    settings = {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
    subprocess.run(command, env=os.environ | settings, check=True)


def run_task(label: str, name: str, *args: Any) -> None:
    task: Any = with_saver if name == "saver" else with_estimator
    label += f", process {jax.process_index()}" if jax.process_count() > 1 else ""
    for action, x in task(*args).items():
        cells = f"{x['added']:.2f}x | {x['written']:.2f}x | {x['seconds']:.1f}"
        print(f"| {label} | {action} | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=2, help="the size of the state")
    parser.add_argument("--url", help="where to save, in place of a temporary folder")
    parser.add_argument("--task", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.task:
        return run_task(*args.task)
    rows = 8 * round(args.gigabytes * 1e9 / (8 * 2 * WIDTH * 4))
    print(
        "| Layout | Action | Added memory | Written | Seconds |\n|---|---|---|---|---|", flush=True
    )
    with tempfile.TemporaryDirectory() as temporary, contextlib.chdir(temporary):
        folder = args.url or temporary
        saver = "saver", rows, f"{folder}/saver"
        measure("1 device", *saver, 1, False, False)
        measure("1 device", *saver, 1, False, True)
        measure("8 devices, sharded", *saver, 8, True, True, devices=8)
        measure("Replicated", *saver, 2, False, False, processes=2)
        measure("1 device, from 2 processes", *saver, 1, False, True)
        measure("Sharded", *saver, 2, True, False, processes=2)
        measure("1 device, from 2 processes", *saver, 1, False, True)
        measure("Sharded", *saver, 2, True, True, processes=2)
        measure("Estimator", "estimator", rows, f"{folder}/estimator")
    return None


if __name__ == "__main__":
    main()
