"""The comparisons: who races on what, for how long, and the target that each result must meet.

The seconds given here include the starts of the processes, and add up to the length of a run.
"""

import dataclasses
import functools
import math
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jobs
import numpy as np
from races import Contender, Race, Track
from worker import Job
from workloads import WORKLOADS

OURS = "IPUEstimator.train"
PEERS = {
    "tf": {"tf.estimator": "tf_estimator:train"},
    "torch": {"PyTorch, eager": "pytorch:train"},
    "keras": {"Keras 3": "keras_jax:train", "Keras 3, steps_per_execution": "keras_jax:train_many"},
    "jit": {"jit per step": "by_hand:jit_per_step"},
    "scan": {"lax.scan": "by_hand:scan"},
    "resident": {"lax.scan, data on the device": "by_hand:scan_resident"},
}


class Target(NamedTuple):
    """`ratios` has one for each round, and none if a contender did not run."""

    name: str
    ratios: list[float]
    limit: float
    at_least: bool = False


Findings = Iterator[Race | Target]


@dataclasses.dataclass(frozen=True)
class Setup:
    track: Track
    scratch: Path
    peers: list[str]
    pythons: dict[str, str]
    data_dir: Path | None
    resnet: Path | None
    gpu: bool

    def job(self, name: str) -> Job:
        job = jobs.plan(name)
        job = dataclasses.replace(job, loop=100, gpu=True) if self.gpu else job
        examples = jobs.load_examples(job, self.data_dir)
        return jobs.with_examples(job, examples, self.scratch / f"{name}.npz")


def product_flops(jaxpr: Any) -> float:
    total = 0.0
    for eqn in jaxpr.eqns:
        total += sum(product_flops(p) for p in eqn.params.values() if hasattr(p, "eqns"))
        if eqn.primitive.name == "dot_general":
            (axes, _), _ = eqn.params["dimension_numbers"]
            depth = math.prod(eqn.invars[0].aval.shape[axis] for axis in axes)
            total += 2 * depth * eqn.outvars[0].aval.size
        elif eqn.primitive.name == "conv_general_dilated":
            kernel, axis = eqn.invars[1].aval, eqn.params["dimension_numbers"].rhs_spec[0]
            depth = kernel.size / kernel.shape[axis] / math.prod(eqn.params["lhs_dilation"])
            total += 2 * depth * eqn.outvars[0].aval.size
    return total


def step_flops(job: Job) -> float:
    """The operations in the products and convolutions of one training step."""
    model = WORKLOADS[job.model].model
    x, y = (array[: job.batch_size] for array in job.arrays())
    variables = jax.eval_shape(model.init, jax.random.key(0), x)
    gradient = jax.grad(lambda v: WORKLOADS[job.model].loss(model.apply(v, x, mutable=True)[0], y))
    return job.replicas * product_flops(jax.make_jaxpr(gradient)(variables))


def against_fastest(race: Race, peers: list[str]) -> tuple[str, np.ndarray]:
    """The fastest of those peers, and its time over that of the first contender."""
    ratios = {peer: race.ratios(peer, next(iter(race.records))) for peer in peers}
    ran = [item for item in ratios.items() if len(item[1])]
    return min(ran, key=lambda item: np.median(item[1]), default=("none ran", np.zeros(0)))


def training(setup: Setup, *, name: str, seconds: float, lead: float) -> Findings:
    job = setup.job(name)
    contenders = {OURS: Contender("ours:train", job)}
    for peer in setup.peers:
        # On a CPU, where the data is kept matters only if a step is very quick.
        if peer != "resident" or name == "mlp" or setup.gpu:
            python = setup.pythons.get(peer, sys.executable)
            contenders |= {who: Contender(entry, job, python) for who, entry in PEERS[peer].items()}
    if name == "resnet8" and not setup.gpu:
        # Convolutions in XLA's loops are slow, as the CNN's table shows. Here they take minutes.
        for who in "lax.scan", "Keras 3, steps_per_execution":
            contenders.pop(who, None)
    title, flops = f"{name}, batch {job.batch_size}", step_flops(job)
    yield (race := setup.track.race(title, contenders, seconds=seconds, flops=flops, drop=True))
    if setup.gpu and "scan" in setup.peers:
        yield Target(f"{name}: time over lax.scan's", [*race.ratios(OURS, "lax.scan")], 1.05)
    if name == "mlp" and "tf" in setup.peers:
        ratios = race.ratios("tf.estimator", OURS)
        yield Target("mlp: speed over tf.estimator's", [*ratios], 6, at_least=True)
    if not setup.gpu:
        peer, ratios = against_fastest(race, list(contenders)[1:])
        yield Target(f"{name}: speed over the fastest peer's ({peer})", [*ratios], lead, True)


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
        _, ratios = against_fastest(race, list(contenders)[2:])
        yield Target(f"{title}: speed over shard_map's", [*ratios], 1, at_least=True)


def tables(setup: Setup) -> Findings:
    small, large = 10_000, 10_000_000
    for batch_size, fields in (256, 8), (1024, 26):
        jobs = {}
        for rows in small, large:
            np.savez(
                path := setup.scratch / f"clicks_{rows}.npz", *clicks.synthetic_log(rows, fields)
            )
            jobs[rows] = Job(
                data=str(path), batch_size=batch_size, loop=25_600 // batch_size, size=rows
            )
        replicated = dataclasses.replace(jobs[large], replicas=4, batch_size=batch_size // 4)
        contenders = {
            OURS: Contender("clicks_ours:train", jobs[large]),
            "10 thousand rows": Contender("clicks_ours:train", jobs[small]),
            "4 replicas": Contender("clicks_ours:train", replicated),
            "PyTorch": Contender("clicks_pytorch:train", jobs[large], setup.pythons["torch"]),
        }
        title = f"clicks, batch {batch_size}, {fields} fields"
        yield (race := setup.track.race(f"{title}, 10 million rows", contenders, seconds=45))
        ratios = race.ratios(OURS, "10 thousand rows")
        yield Target(f"{title}: time over that with 10 thousand rows", [*ratios], 1.2)
        yield Target(f"{title}: speed over PyTorch's", [*race.ratios("PyTorch", OURS)], 1.5, True)
        for name in OURS, "4 replicas":
            extra = race.records[name].memory - race.records["10 thousand rows"].memory
            copies = extra / clicks.state_bytes(large - small)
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
    entries = {"jax.jit": "jit_step", "function": "function", "strategy.run": "strategy_run"}
    contenders = {name: Contender(f"calls:{entry}", job) for name, entry in entries.items()}
    yield (race := setup.track.race("A tiny step", contenders, seconds=9, turn=0.05))
    for name in "function", "strategy.run":
        yield Target(f"{name}: time over jax.jit's", [*race.ratios(name, "jax.jit")], 3)

    entries = {"jax.jit": "jit_model", "predict": "predict"}
    contenders = {name: Contender(f"calls:{entry}", job) for name, entry in entries.items()}
    yield (race := setup.track.race("mlp on one example", contenders, seconds=9, turn=0.05))
    times = zip(*(record.times for record in race.records.values()), strict=False)
    ratios = [ours / (5 * bare + 1e-3) for bare, ours in times]
    yield Target("A second predict: time over 5 jax.jit calls plus 1 ms", ratios, 1)


def startup(setup: Setup) -> Findings:
    for name in WORKLOADS:
        job = dataclasses.replace(setup.job(name), loop=WORKLOADS[name].accumulation)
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
    "mlp": functools.partial(training, name="mlp", seconds=50, lead=1.2),
    "cnn": functools.partial(training, name="cnn", seconds=65, lead=1.5),
    "resnet8": functools.partial(training, name="resnet8", seconds=75, lead=1),
    "transformer": functools.partial(training, name="transformer", seconds=70, lead=1),
    "replicas": replicas,
    "tables": tables,
    "onnx": onnx,
    "calls": calls,
    "startup": startup,
    "scaling": scaling,
}
