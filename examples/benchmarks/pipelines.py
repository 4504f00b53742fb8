"""Times pipelines beside the same model unpipelined, with gradient accumulation.

Contenders take turns for several rounds, after one call that compiles. Each call runs whole
windows, with the infeed and the update included.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

import ipu_ops
from ipu_ops import PipelineSchedule


class Case(NamedTuple):
    """`layers` square dense layers in each stage."""

    stages: int
    devices: int
    layers: int
    width: int
    batch_size: int
    count: int = 16


CASES = {
    "4 stages, 1 device": Case(stages=4, devices=1, layers=2, width=256, batch_size=64),
    "2 stages, 2 devices": Case(stages=2, devices=2, layers=2, width=512, batch_size=128),
}
WINDOWS = 2


def make_program(case: Case, schedule: PipelineSchedule | None) -> Callable[[], None]:
    """Returns a function that trains for some windows. Without a schedule it has no pipeline."""
    config, store = ipu_ops.IPUConfig(), ipu_ops.VariableStore()
    config.auto_select_ipus = 1 if schedule is None else case.stages
    config.jax_devices = case.devices
    data = np.random.default_rng(0).normal(size=(4096, case.width)).astype(np.float32)
    batches = ipu_ops.Dataset.from_tensor_slices(data).repeat().batch(case.batch_size)
    infeed = ipu_ops.IPUInfeedQueue(batches)

    def stage(x: jax.Array) -> jax.Array:
        for _ in range(case.layers):
            x = ipu_ops.layers.Dense(case.width, "tanh")(x)
        return x

    def optimize(x: jax.Array) -> ipu_ops.OptimizerFunctionOutput:
        return ipu_ops.OptimizerFunctionOutput(optax.adam(1e-4), ((x - 0.5) ** 2).mean())

    def step(x: jax.Array) -> Any:
        for _ in range(case.stages):
            x = stage(x)
        task = optimize(x)
        optimizer = ipu_ops.optimizers.GradientAccumulationOptimizerV2(task.opt, case.count)
        return optimizer.minimize(task.loss)

    @ipu_ops.function
    def train() -> Any:
        if schedule is None:
            ipu_ops.repeat(WINDOWS * case.count, step, infeed_queue=infeed)
        else:
            ipu_ops.pipeline(
                [stage] * case.stages,
                case.count,
                repeat_count=WINDOWS,
                infeed_queue=infeed,
                optimizer_function=optimize,
                outfeed_mask=[True],
                pipeline_schedule=schedule,
            )
        return [weight.sum() for weight in ipu_ops.trainable_variables()]  # Waits for all stages.

    def run() -> None:
        config.configure_ipu_system()
        with store:
            train()

    return run


def seconds(run: Callable[[], None]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def compare(name: str, case: Case, rounds: int) -> None:
    # On one device every schedule is the same program.
    schedules = list(PipelineSchedule) if case.devices > 1 else [PipelineSchedule.Grouped]
    programs = {schedule: make_program(case, schedule) for schedule in (None, *schedules)}
    for run in programs.values():
        run()
    turns = [{s: seconds(run) for s, run in programs.items()} for _ in range(rounds)]
    for schedule in programs:
        times = [1e3 * turn[schedule] / (WINDOWS * case.count) for turn in turns]
        ratio = statistics.median(turn[schedule] / turn[None] for turn in turns)
        label = "unpipelined" if schedule is None else schedule.name
        spread = f"{min(times):.2f} to {max(times):.2f}"
        print(f"| {name} | {label} | {statistics.median(times):.2f} | {spread} | {ratio:.2f} |")


def compile_seconds(case: Case) -> float:
    """The time that JAX spends lowering and compiling for the first call."""
    durations = []

    def listen(event: str, duration: float, **_: Any) -> None:
        if event.endswith(("backend_compile_duration", "jaxpr_to_mlir_module_duration")):
            durations.append(duration)

    jax.monitoring.register_event_duration_secs_listener(listen)
    make_program(case, PipelineSchedule.Grouped)()
    jax.monitoring.unregister_event_duration_listener(listen)
    return sum(durations)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds = parser.parse_args().rounds
    jax.config.update("jax_num_cpu_devices", 2)
    print(f"JAX {jax.__version__} on {jax.device_count()} x {jax.devices()[0].device_kind}\n")
    print("| Case | Schedule | Median ms per micro-batch | Range | Relative time |")
    print("|---|---|---|---|---|")
    for name, case in CASES.items():
        compare(name, case, rounds)
    print("\n| Case | Seconds to compile, for a count of 4 | 32 | 256 |\n|---|---|---|---|")
    for name, case in CASES.items():
        # The least of three rounds. Each changes the count a little, so that nothing is reused.
        tries = [
            [compile_seconds(case._replace(count=n + i)) for n in (4, 32, 256)] for i in range(3)
        ]
        times = np.min(tries, axis=0)
        print(f"| {name} | {' | '.join(f'{duration:.2f}' for duration in times)} |")


if __name__ == "__main__":
    main()
