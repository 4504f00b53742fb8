"""Times pipelines on two devices, beside the same pipeline on one device that may use every core.

Contenders take turns for several rounds, after one call that compiles. Each call runs whole
windows, with the infeed and the update included.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

import ipu_ops
from ipu_ops import PipelineSchedule


class Case(NamedTuple):
    """Two stages of `layers` square layers each: dense, or with `steps` an LSTM over that many."""

    layers: int
    width: int
    batch_size: int
    steps: int | None = None
    count: int = 16


class Layout(NamedTuple):
    """Without a schedule there is no pipeline, but only gradient accumulation."""

    devices: int
    schedule: PipelineSchedule | None


CASES = {
    "wide": Case(layers=2, width=512, batch_size=128),
    "deep": Case(layers=12, width=192, batch_size=64),
    "recurrent": Case(layers=1, width=96, batch_size=4, steps=100),
}
LAYOUTS = {
    "1 device": Layout(1, PipelineSchedule.Grouped),  # There every schedule is the same program.
    "1 device, unpipelined": Layout(1, None),
    **{f"2 devices, {schedule.name}": Layout(2, schedule) for schedule in PipelineSchedule},
}
STAGES, WINDOWS = 2, 2


def make_program(case: Case, layout: Layout) -> Callable[[], None]:
    """Returns a function that trains for some windows."""
    config, store, schedule = ipu_ops.IPUConfig(), ipu_ops.VariableStore(), layout.schedule
    config.auto_select_ipus = 1 if schedule is None else STAGES
    config.jax_devices = layout.devices
    shape = (case.steps, case.width) if case.steps else (case.width,)
    data = np.random.default_rng(0).normal(size=(32 * case.batch_size, *shape)).astype(np.float32)
    batches = ipu_ops.Dataset.from_tensor_slices(data).repeat().batch(case.batch_size)
    infeed = ipu_ops.IPUInfeedQueue(batches)

    def stage(x: jax.Array) -> jax.Array:
        for _ in range(case.layers):
            if case.steps:
                x = ipu_ops.layers.LSTM(case.width, return_sequences=True)(x)
            else:
                x = ipu_ops.layers.Dense(case.width, "tanh")(x)
        return x

    def optimize(x: jax.Array) -> ipu_ops.OptimizerFunctionOutput:
        return ipu_ops.OptimizerFunctionOutput(optax.adam(1e-4), ((x - 0.5) ** 2).mean())

    def step(x: jax.Array) -> Any:
        for _ in range(STAGES):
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
                [stage] * STAGES,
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


def milliseconds(run: Callable[[], None], case: Case) -> tuple[float, float]:
    """Returns the time of a micro-batch, and the processor time that it takes on this thread."""
    start = np.array([time.perf_counter(), time.thread_time()])
    run()
    wall, host = 1e3 * ([time.perf_counter(), time.thread_time()] - start) / (WINDOWS * case.count)
    return wall, host


def compare(name: str, case: Case, rounds: int) -> None:
    programs = [make_program(case, layout) for layout in LAYOUTS.values()]
    for run in programs:
        run()
    turns = np.array([[milliseconds(run, case) for run in programs] for _ in range(rounds)])
    for layout, (times, host) in zip(LAYOUTS, turns.transpose(1, 2, 0), strict=True):
        low, ratio, high = np.percentile(times / turns[:, 0, 0], [25, 50, 75])
        print(
            f"| {name} | {layout} | {np.median(times):.2f} | {np.median(host):.2f} | {ratio:.2f} "
            f"| {low:.2f} to {high:.2f} |"
        )


def compile_seconds(case: Case, layout: Layout) -> float:
    """The time that JAX spends lowering and compiling for the first call."""
    durations = []

    def listen(event: str, duration: float, **_: Any) -> None:
        if event.endswith(("backend_compile_duration", "jaxpr_to_mlir_module_duration")):
            durations.append(duration)

    jax.monitoring.register_event_duration_secs_listener(listen)
    make_program(case, layout)()
    jax.monitoring.unregister_event_duration_listener(listen)
    return sum(durations)


def print_compile_times(case: Case) -> None:
    print("| Layout | Seconds to compile, for a count of 4 | 32 | 256 |\n|---|---|---|---|")
    for name in "1 device", "2 devices, Grouped":
        # The least of three rounds. Each changes the count a little, so that nothing is reused.
        counts = [[case._replace(count=n + i) for n in (4, 32, 256)] for i in range(3)]
        times = np.min([[compile_seconds(x, LAYOUTS[name]) for x in row] for row in counts], axis=0)
        print(f"| {name} | {' | '.join(f'{duration:.2f}' for duration in times)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument(
        "--only", nargs="+", choices=[*CASES, "compile"], default=[*CASES, "compile"]
    )
    args = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 2)
    print(f"JAX {jax.__version__} on {jax.device_count()} x {jax.devices()[0].device_kind}\n")
    print("| Case | Layout | Median ms per micro-batch | Host ms | Relative time | Quartiles |")
    print("|---|---|---|---|---|---|")
    for name, case in CASES.items():
        if name in args.only:
            compare(name, case, args.rounds)
    if "compile" in args.only:
        print()
        print_compile_times(CASES["wide"])


if __name__ == "__main__":
    main()
