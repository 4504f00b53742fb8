"""Trains one of the benchmark's models, and shows where the time of a step goes on a CPU.

It prints the median step time, and then the time of each XLA operation from a profile of further
steps. Operations can run side by side, so their sum can exceed the step.
"""

import argparse
import collections
import contextlib
import re
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import families
import jax
import jobs
import numpy as np
from contenders import ours
from worker import Job

INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%?([\w.-]+) = (\(.*?\)|\S+) ([\w-]+)\((.*)", re.MULTILINE)
SCOPES = re.compile(r"jit\(on_device\)/|while/body/|closed_call/")  # They tell nothing.
CONTAINERS = {"while", "call", "conditional"}  # Their time is that of the operations inside.


class Operation(NamedTuple):
    kind: str
    shape: str = ""
    source: str = ""  # The name that JAX gave it.


class Finished(Exception):
    """Ends the training."""


class ProfilingClock:
    """Stands in for `worker.Clock`. It times loops for `seconds`, then profiles as many more."""

    def __init__(self, job: Job, seconds: float, folder: Path) -> None:
        self.times: list[float] = []
        self.first_loop, self.profiled_steps = 0.0, 0
        self.modules: dict[str, str] = {}
        self._phases = self._run(job, seconds, folder, time.perf_counter())

    def tick(self, loss: Any) -> None:
        self.loss = float(loss)
        next(self._phases)

    def _run(self, job: Job, seconds: float, folder: Path, start: float) -> Iterator[None]:
        self.first_loop = time.perf_counter() - start
        yield  # The second loop can still compile or save.
        while len(self.times) < 3 or sum(self.times) * job.loop < seconds:
            start = time.perf_counter()
            yield
            self.times.append((time.perf_counter() - start) / job.loop)
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0
        with jax.profiler.trace(folder, profiler_options=options):
            for _ in self.times:
                yield
                self.profiled_steps += job.loop
        for executable in jax.devices()[0].client.live_executables():
            for module in executable.hlo_modules():
                self.modules[module.name] = self.modules.get(module.name, "") + module.to_string()
        raise Finished


def parse_module(text: str) -> dict[str, Operation]:
    """The instructions of a compiled module, by name."""
    operations = {}
    for name, shape, kind, rest in INSTRUCTION.findall(text):
        if target := re.search(r'custom_call_target="(.*?)"', rest):
            kind = target[1]
        elif kind == "fusion":  # It is named after what it holds.
            kind = "fusion" if "kind=kLoop" in rest else re.sub(r"\.\d+|\.clone", "", name)
        source = re.search(r'op_name="(.*?)"', rest)
        shape = re.sub(r"\{.*?\}|/\*.*?\*/| ", "", shape)
        operations[name] = Operation(kind, shape, SCOPES.sub("", source[1]) if source else "")
    return operations


def operation_times(folder: Path) -> Iterator[tuple[str, str, float]]:
    """The module, name and seconds of each operation that ran.

    One that hands its work to the thread pool has a second event, which marks its end.
    """
    (path,) = folder.rglob("*.xplane.pb")
    planes = jax.profiler.ProfileData.from_file(str(path)).planes
    events = [event for plane in planes for line in plane.lines for event in line.events]
    running = {}
    for event in sorted(events, key=lambda event: event.start_ns):
        stats = dict(event.stats)
        if "hlo_op" in stats:
            running[event.name] = stats["hlo_module"], event.end_ns
            yield stats["hlo_module"], event.name, event.duration_ns / 1e9
        elif (name := event.name.removeprefix("end: ")) != event.name and name in running:
            module, end_ns = running.pop(name)
            yield module, name, max(0, event.start_ns - end_ns) / 1e9


def profile(clock: ProfilingClock, folder: Path) -> list[tuple[float, str, Operation]]:
    """The seconds in a step, name and description of each operation, the slowest first."""
    totals: dict[tuple[str, str], float] = collections.defaultdict(float)
    for module, name, seconds in operation_times(folder):
        totals[module, name] += seconds / clock.profiled_steps
    modules = {module: parse_module(clock.modules.get(module, "")) for module in dict(list(totals))}
    rows = [
        (seconds, name, modules[module].get(name, Operation("unknown")))
        for (module, name), seconds in totals.items()
    ]
    return sorted((row for row in rows if row[2].kind not in CONTAINERS), reverse=True)


def print_profile(rows: list[tuple[float, str, Operation]], top: int) -> None:
    total = sum(seconds for seconds, _, _ in rows)

    def cost(seconds: float) -> str:
        return f"{seconds * 1e3:8.3f} ms {seconds / total:5.1%}"

    for seconds, name, (_, shape, source) in rows[:top]:
        print(f"{cost(seconds)}  {name:34.34} {shape:28} {source[-80:]}")
    kinds = collections.defaultdict(list)
    for seconds, _, operation in rows:
        kinds[operation.kind].append(seconds)
    print(f"\nBy kind, {total * 1e3:.2f} ms in all:")
    for kind, times in sorted(kinds.items(), key=lambda item: -sum(item[1])):
        print(f"{cost(sum(times))}  {len(times):4} x {kind}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", choices=jobs.MODELS)
    add("--seed", type=int, default=0, help="draws the sizes of a family")
    add("--seconds", type=float, default=0.7, help="how long to time, and then to profile")
    add("--top", type=int, default=40, help="how many operations to list")
    add("--hlo", type=Path, help="a file for the text of the compiled modules")
    args = parser.parse_args()
    job = jobs.plan(args.model, args.seed)
    if args.model in families.FAMILIES:
        print(families.draw(args.model, args.seed))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        examples = jobs.make_up_examples(job, count=32 * job.batch_size)
        job = jobs.with_examples(job, examples, folder / "examples.npz")
        clock = ProfilingClock(job, args.seconds, folder)
        with contextlib.suppress(Finished):
            ours.train(job, clock)
        rows = profile(clock, folder)
    if args.hlo:
        args.hlo.write_text("\n".join(clock.modules.values()))
    best, median = np.percentile(clock.times, [0, 50]) * 1e3
    print(f"A step takes {median:.3g} ms, and at best {best:.3g}.", end=" ")
    print(f"The first loop took {clock.first_loop:.1f} s, and the loss is {clock.loss:.3f}.\n")
    print_profile(rows, args.top)


if __name__ == "__main__":
    main()
