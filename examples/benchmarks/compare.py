"""Times the library beside its peers, each in its own process, and checks the speed targets.

All train the same models on the same data, input pipeline included, and take short turns. A ratio
is the median of those within each round. A peer that is not installed is skipped. On two cores a
model takes under a minute, and longer if `torch.compile` has not seen it before. It needs Linux or
macOS, a C++ compiler for `torch.compile`, and matplotlib for the chart.
"""

import argparse
import contextlib
import dataclasses
import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import jax
import jobs
import report
from races import Contender, Race, Runner, Track
from sections import PEERS, SECTIONS, Findings, Setup, Standing
from worker import Job

VERSIONS = """
import importlib.metadata, sys
for name in sys.argv[1:]:
    for found in list(importlib.metadata.distributions(name=name))[:1]:
        print(name, found.version)
"""


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data-dir", type=Path, help="Fashion-MNIST (default: scikit-learn's digits, enlarged)")
    sections = {"choices": [*SECTIONS, "models"], "default": list(SECTIONS)}
    add("--only", nargs="+", **sections, help="the sections to run (models: all ten models)")
    add("--seeds", nargs="+", type=int, default=[1], help="each draws a model of every family")
    add("--rounds", type=int, default=5, help="the fewest timed turns for each contender")
    add("--peers", nargs="*", choices=PEERS, default=list(PEERS), help="who else trains")
    add("--tf-python", default=sys.executable, help="an interpreter with TensorFlow 2.15")
    add("--torch-python", default=sys.executable, help="an interpreter with PyTorch")
    add("--resnet", type=Path, help="a ResNet-18 in ONNX (default: export one with PyTorch)")
    add("--gpu", action="store_true", help="train on an NVIDIA GPU, with TF32 products")
    add("--quick", action="store_true", help="run one round, only to see that all works")
    add("--output", type=Path, help="a folder for results.md, results.json and speed.png")
    args = parser.parse_args()
    args.only = [x for name in args.only for x in (jobs.MODELS if name == "models" else [name])]
    if args.rounds < 1 or min(args.seeds) < 0:
        parser.error("--rounds must be at least 1, and --seeds at least 0.")
    if args.gpu:  # The native kernels are for the CPU.
        args.peers = [peer for peer in args.peers if peer != "portable"]
    for python in args.tf_python, args.torch_python:
        if not shutil.which(python):
            parser.error(f"{python} is not an interpreter that can be run.")
    for path in args.data_dir, args.resnet:
        if path and not path.exists():
            parser.error(f"{path} does not exist.")
    if args.gpu and {"replicas", "tables", "onnx"} & set(args.only):
        parser.error(
            "replicas, tables and onnx are for the CPU. Choose other sections with --only."
        )
    return args


def set_environment(gpu: bool) -> None:
    """Sets it for the contenders. This process only counts operations, on the CPU."""
    jax.config.update("jax_platforms", "cpu")
    os.environ |= {"KERAS_BACKEND": "jax", "JAX_PLATFORMS": "cuda,cpu" if gpu else "cpu"}
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each start would compile its imports.
    if gpu:
        os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "tensorfloat32"
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The contenders share its memory.


def describe_machine(packages: list[tuple[str, str]], images: str, gpu: bool = False) -> str:
    """`packages` pairs each interpreter with the names, between spaces, whose versions matter."""

    def lines(*command: str) -> list[str]:
        return subprocess.check_output(command, text=True).splitlines()

    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    hardware = [f"{os.cpu_count()} cores of {model[1] if model else platform.machine()}"]
    if gpu:
        hardware += lines("nvidia-smi", "--query-gpu=name", "--format=csv,noheader")[:1]
    versions = [f"Python {platform.python_version()}"]
    for python, names in packages:
        versions += lines(python, "-c", VERSIONS, *names.split())
    return (
        f"Hardware: {' and '.join(hardware)}. Images: {images}.\nVersions: {', '.join(versions)}."
    )


@contextlib.contextmanager
def fastest_gauge(gpu: bool, torch_python: str) -> Iterator[Runner]:
    """The process, JAX's, NumPy's or PyTorch's, that multiplies matrices fastest."""
    job = Job(size=8192, loop=4, gpu=True) if gpu else Job(size=1024)
    contenders = {"JAX": Contender("products:with_jax", job)}
    if not gpu:
        contenders["NumPy"] = Contender("products:with_numpy", job)
        contenders["PyTorch"] = Contender("products_pytorch:multiply", job, torch_python)
    with contextlib.ExitStack() as stack:
        gauges = {name: stack.enter_context(Runner(c)) for name, c in contenders.items()}
        if gauges["JAX"].record.note:
            sys.exit("JAX could not multiply matrices on this device. Its message is above.")
        names = [name for name, gauge in gauges.items() if not gauge.record.note]
        for name in 4 * names:
            gauges[name].turn(0.1)
        fastest = min(names, key=lambda name: min(gauges[name].record.times))
        print(f"({fastest} multiplies matrices fastest)", file=sys.stderr)
        yield gauges[fastest]


def measure(args: argparse.Namespace) -> Findings:
    pythons = {"tf": args.tf_python, "torch": args.torch_python}
    with (
        tempfile.TemporaryDirectory() as scratch,
        fastest_gauge(args.gpu, args.torch_python) as gauge,
    ):
        track = Track(gauge, pace=0 if args.quick else 1, rounds=args.rounds)
        sources = args.data_dir, args.resnet
        setup = Setup(track, Path(scratch), args.peers, pythons, *sources, args.gpu, args.seeds)
        for name in args.only:
            start = time.perf_counter()
            yield from SECTIONS[name](setup)
            print(f"({name} took {time.perf_counter() - start:.0f} s)\n", file=sys.stderr)


def main() -> None:
    args = parse_arguments()
    set_environment(args.gpu)
    if args.output:
        args.output.mkdir(parents=True, exist_ok=True)
    packages = [(sys.executable, "jax flax optax keras onnxruntime"), (args.torch_python, "torch")]
    packages.append((args.tf_python, "tensorflow-cpu tensorflow"))
    images = "Fashion-MNIST" if args.data_dir else "scikit-learn's digits, enlarged"
    machine, races, targets, standings = describe_machine(packages, images, args.gpu), [], [], []
    print(machine, end="\n\n", flush=True)
    for finding in measure(args):
        if isinstance(finding, Race):
            races.append(finding)
            print(report.race_table(finding), end="\n\n", flush=True)
        else:
            (standings if isinstance(finding, Standing) else targets).append(finding)
    closing = [report.target_table(targets)] if targets else []
    closing += [report.summary_table(standings)] if standings else []
    print(*closing, sep="\n\n")
    if args.output:
        raw = {
            "command": shlex.join(sys.argv),
            "machine": machine,
            "races": [dataclasses.asdict(race) for race in races],
            "targets": [target._asdict() for target in targets],
        }
        (args.output / "results.json").write_text(json.dumps(raw))
        page = [machine, *map(report.race_table, races), *closing]
        (args.output / "results.md").write_text("\n\n".join(page) + "\n", encoding="utf-8")
        if charted := [r for r in races if r.flops and next(iter(r.records.values())).times]:
            report.draw(charted, args.output / "speed.png")


if __name__ == "__main__":
    main()
