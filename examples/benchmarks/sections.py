"""The comparisons: who races on what, for how long, and the target that each result must meet.

The seconds given here include the starts of the processes.
"""

import dataclasses
import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import families
import jobs
import numpy as np
from operations import step_flops
from races import Contender, Race, Track
from worker import Job

OURS, PORTABLE = "IPUEstimator.train", "IPUEstimator.train, portable"
EAGER, COMPILED = "PyTorch, eager", "PyTorch, compiled"
PEERS = {
    "tf": {"tf.estimator": "tf_estimator:train"},
    "torch": {EAGER: "pytorch:train", COMPILED: "pytorch:train_compiled"},
    "portable": {PORTABLE: "ours:train"},
    "keras": {"Keras 3": "keras_jax:train", "Keras 3, steps_per_execution": "keras_jax:train_many"},
    "jit": {"jit per step": "by_hand:jit_per_step"},
    "scan": {"lax.scan": "by_hand:scan"},
    "resident": {"lax.scan, data on the device": "by_hand:scan_resident"},
}
# By default glibc gives freed tensors back to the system, which slows PyTorch by up to a half.
KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**32)}
INDUCTOR = {
    "TORCHINDUCTOR_CACHE_DIR": os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    or str(Path.home() / ".cache" / "ipu-estimator" / "inductor"),
    "TORCHINDUCTOR_COMPILE_THREADS": "1",  # Idle compiling processes would count as its memory.
    "TORCHINDUCTOR_VEC_ISA_OK": "1",  # Or each start would test the compiler for many seconds.
}
OPTIONS = {
    PORTABLE: {"environment": {"IPU_ESTIMATOR_KERNELS": "portable"}},
    EAGER: {"environment": KEEP_MEMORY},
    COMPILED: {"environment": KEEP_MEMORY | INDUCTOR, "patience": 900},
}


class Target(NamedTuple):
    """`ratios` has one for each round, and none if a contender did not run."""

    name: str
    ratios: list[float]
    limit: float
    at_least: bool = False


class Standing(NamedTuple):
    """A race with a row in the summary."""

    model: str
    sizes: str
    race: Race


Findings = Iterator[Race | Target | Standing]


@dataclasses.dataclass(frozen=True)
class Setup:
    track: Track
    scratch: Path
    peers: list[str]
    pythons: dict[str, str]
    data_dir: Path | None
    resnet: Path | None
    gpu: bool
    seeds: list[int]

    def job(self, name: str, seed: int = 0) -> Job:
        job = jobs.plan(name, seed)
        job = dataclasses.replace(job, loop=100, gpu=True) if self.gpu else job
        examples = jobs.load_examples(job, self.data_dir)
        return jobs.with_examples(job, examples, self.scratch / f"{name}.npz")

    def contenders(self, job: Job, among: Iterable[str]) -> dict[str, Contender]:
        """Ours, then those of these peers that were asked for."""
        contenders = {OURS: Contender("ours:train", job)}
        for peer in (peer for peer in among if peer in self.peers):
            python = self.pythons.get(peer, sys.executable)
            for who, entry in PEERS[peer].items():
                contenders[who] = Contender(entry, job, python, **OPTIONS.get(who, {}))
        return contenders


def against_pytorch(name: str, race: Race, lead: float) -> Findings:
    peer, ratios = race.fastest([EAGER, COMPILED])
    yield Target(f"{name}: speed over the faster PyTorch ({peer})", [*ratios], lead, True)
    yield Target(f"{name}: peak memory over that PyTorch's", race.memory_over(peer), 1.25)


def training(setup: Setup, *, name: str, lead: float, over_pytorch: float = 1.2) -> Findings:
    """A model of fixed sizes, which every peer can train."""
    job = setup.job(name)
    contenders = setup.contenders(job, PEERS)
    if name != "mlp" and not setup.gpu:
        # On a CPU, where the data is kept matters only if a step is very quick.
        contenders.pop("lax.scan, data on the device", None)
    if name == "resnet8" and not setup.gpu:
        # Convolutions in XLA's loops are slow, as the CNN's table shows. Here they take minutes.
        for who in "lax.scan", "Keras 3, steps_per_execution":
            contenders.pop(who, None)
    title, flops = f"{name}, batch {job.batch_size}", step_flops(job)
    yield (race := setup.track.race(title, contenders, flops=flops, drop=True))
    yield Standing(name, f"batch {job.batch_size}", race)
    if setup.gpu and "scan" in setup.peers:
        yield Target(f"{name}: time over lax.scan's", [*race.ratios(OURS, "lax.scan")], 1.05)
    if name == "mlp" and "tf" in setup.peers:
        ratios = race.ratios("tf.estimator", OURS)
        yield Target("mlp: speed over tf.estimator's", [*ratios], 6, at_least=True)
    if not setup.gpu:
        peer, ratios = race.fastest([who for who in contenders if who not in (OURS, PORTABLE)])
        yield Target(f"{name}: speed over the fastest peer's ({peer})", [*ratios], lead, True)
        yield from against_pytorch(name, race, over_pytorch)


def family(setup: Setup, *, name: str, share: float = 0) -> Findings:
    """A model for each seed. `share` is the part of the matrix-product rate that it must reach."""
    for seed in setup.seeds:
        job, title = setup.job(name, seed), f"{name}, seed {seed}"
        contenders = setup.contenders(job, ["torch", "portable"])
        yield (race := setup.track.race(title, contenders, flops=step_flops(job), drop=True))
        yield Standing(title, str(families.draw(name, seed)), race)
        if not setup.gpu:
            yield from against_pytorch(title, race, 1.2)
        if share and not setup.gpu:
            yield Target(f"{title}: share of the product rate", [*race.shares(OURS)], share, True)


def replicas(setup: Setup) -> Findings:
    for name, count in ("mlp", 4), ("mlp", 16), ("cnn", 4), ("cnn", 16):
        job = setup.job(name)
        job = dataclasses.replace(job, replicas=count, loop=max(2, job.loop * 2 // count))
        whole = dataclasses.replace(job, replicas=1, batch_size=count * job.batch_size)
        contenders = {
            OURS: Contender("ours:train", job),
            "one replica, whole batch": Contender("ours:train", whole),
            "shard_map": Contender("by_hand:jit_per_step", job),
        }
        if name == "mlp":  # A scan only slows convolutions, as the CNN's own table shows.
            contenders["shard_map and lax.scan"] = Contender("by_hand:scan", job)
        title, flops = f"{name}, {count} replicas", step_flops(job)
        yield (race := setup.track.race(title, contenders, seconds=27, flops=flops, drop=True))
        ratios = race.ratios(OURS, "one replica, whole batch")
        yield Target(f"{title}: time over one replica's", [*ratios], 1.25)
        _, ratios = race.fastest(list(contenders)[2:])
        yield Target(f"{title}: speed over shard_map's", [*ratios], 1, at_least=True)


def click_job(setup: Setup, batch_size: int, fields: int, rows: int) -> Job:
    sizes = {"rows": rows, "fields": fields, "width": 16, "hidden": [256, 128]}
    job = Job("click", batch_size=batch_size, loop=25_600 // batch_size, sizes=sizes)
    examples = jobs.load_examples(job, setup.data_dir)
    return jobs.with_examples(job, examples, setup.scratch / f"clicks_{rows}.npz")


def tables(setup: Setup) -> Findings:
    small, large = 10_000, 10_000_000
    for batch_size, fields in (256, 8), (1024, 26):
        sized = {rows: click_job(setup, batch_size, fields, rows) for rows in (small, large)}
        replicated = dataclasses.replace(sized[large], replicas=4, batch_size=batch_size // 4)
        contenders = {
            OURS: Contender("ours:train", sized[large]),
            "10 thousand rows": Contender("ours:train", sized[small]),
            "4 replicas": Contender("ours:train", replicated),
            "PyTorch": Contender(
                "pytorch:train", sized[large], setup.pythons["torch"], KEEP_MEMORY
            ),
        }
        title = f"clicks, batch {batch_size}, {fields} fields"
        yield (race := setup.track.race(f"{title}, 10 million rows", contenders, seconds=45))
        ratios = race.ratios(OURS, "10 thousand rows")
        yield Target(f"{title}: time over that with 10 thousand rows", [*ratios], 1.2)
        yield Target(f"{title}: speed over PyTorch's", [*race.ratios("PyTorch", OURS)], 1.5, True)
        for name in OURS, "4 replicas":
            extra = race.records[name].memory - race.records["10 thousand rows"].memory
            copies = extra / (2 * (large - small) * sized[large].sizes["width"] * 4)
            yield Target(f"{title}, {name}: peak copies of the table and its slot", [copies], 1.1)


def onnx(setup: Setup) -> Findings:
    try:
        import onnx_models as models
    except ModuleNotFoundError as error:
        yield Target(f"ONNX models, which need {error.name}", [], 1.1)
        return

    def resnet() -> Path:
        return setup.resnet or models.export_resnet(setup.scratch / "resnet18.onnx")

    token_flops = 6 * 2 * (4 * 384**2 + 2 * 384 * 1536 + 2 * 128 * 384)
    for title, find, inputs, flops in (
        ("ResNet-18, batch 4", resnet, models.images(1), 4 * 3.63e9),
        ("MiniLM, 8 x 128 tokens", models.fetch_minilm, models.sentences(1), 1024 * token_flops),
    ):
        try:
            job = Job(str(find()), str(setup.scratch / "inputs.npz"))
        except (ModuleNotFoundError, OSError) as error:
            yield Target(f"{title}, which is not at hand ({type(error).__name__})", [], 1.1)
            continue
        np.savez(job.data, *inputs)
        contenders = {
            "InferenceSession": Contender("onnx_ours:infer", job),
            "onnxruntime": Contender("onnx_runtime:infer", job),
        }
        yield (race := setup.track.race(title, contenders, seconds=18, flops=flops))
        yield Target(f"{title}: time over onnxruntime's", [*race.ratios(*contenders)], 1.1)


def calls(setup: Setup) -> Findings:
    job = dataclasses.replace(setup.job("mlp"), loop=10)
    entries = {
        "jax.jit": "jit_step",
        "function": "function",
        "strategy.run": "strategy_run",
        "session.run": "session_run",
        "session.run with a new PyStepIO": "session_run_with_new_io",
    }
    contenders = {name: Contender(f"calls:{entry}", job) for name, entry in entries.items()}
    yield (race := setup.track.race("A tiny step", contenders, seconds=9, turn=0.05))
    for name in "function", "strategy.run", "session.run":
        yield Target(f"{name}: time over jax.jit's", [*race.ratios(name, "jax.jit")], 2)

    entries = {"jax.jit": "jit_model", "predict": "predict"}
    contenders = {name: Contender(f"calls:{entry}", job) for name, entry in entries.items()}
    yield (race := setup.track.race("mlp on one example", contenders, seconds=9, turn=0.05))
    times = zip(*(record.times for record in race.records.values()), strict=False)
    ratios = [ours / (5 * bare + 1e-3) for bare, ours in times]
    yield Target("A second predict: time over 5 jax.jit calls plus 1 ms", ratios, 1)


def startup(setup: Setup) -> Findings:
    for name, fixed in jobs.FIXED.items():
        job = dataclasses.replace(setup.job(name), loop=fixed.accumulation)
        contenders = {
            OURS: Contender("ours:train", job),
            "Flax and optax": Contender("by_hand:jit_per_step", job),
        }
        title = f"{name}, from process start to the first update"
        yield (race := setup.track.starts(title, contenders, seconds=12))
        ratios = race.ratios(*contenders)
        yield Target(f"{name}: time to first step over Flax and optax's", [*ratios], 1.5)


def scaling(setup: Setup) -> Findings:
    for part, size in ("layers", 10), ("variables", 20), ("nodes", 50):
        sizes = size, 10 * size
        contenders = {f"{n} {part}": Contender(f"tracing:{part}", Job(size=n)) for n in sizes}
        label = part.replace("nodes", "ONNX nodes")
        yield (race := setup.track.race(f"Tracing and lowering {label}", contenders, seconds=9))
        ratios = race.ratios(*reversed(contenders))
        yield Target(f"Ten times the {label}: time to trace and lower", [*ratios], 12)


SECTIONS: dict[str, Callable[[Setup], Findings]] = {
    "mlp": functools.partial(training, name="mlp", lead=1.2),
    "cnn": functools.partial(training, name="cnn", lead=1.5),
    "resnet8": functools.partial(training, name="resnet8", lead=1, over_pytorch=1.3),
    "transformer": functools.partial(training, name="transformer", lead=1),
    "residual": functools.partial(family, name="residual", share=0.65),
    "separable": functools.partial(family, name="separable", share=0.65),
    "conv1d": functools.partial(family, name="conv1d", share=0.65),
    "lstm": functools.partial(family, name="lstm"),
    "decoder": functools.partial(family, name="decoder", share=0.65),
    "click": functools.partial(family, name="click"),
    "replicas": replicas,
    "tables": tables,
    "onnx": onnx,
    "calls": calls,
    "startup": startup,
    "scaling": scaling,
}
