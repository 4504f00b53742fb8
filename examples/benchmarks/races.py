"""Lets contenders take short turns, so that a drift in the machine's speed reaches all alike.

Each has a process of its own, which is stopped between its turns. None can then prefetch for free,
and no thread of one spins while another is timed.
"""

import contextlib
import dataclasses
import json
import os
import re
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from worker import Job


class Contender(NamedTuple):
    entry: str  # "module:function", in `contenders/`.
    job: Job
    python: str = sys.executable
    environment: Mapping[str, str] = {}  # What to add to this process's.
    patience: float = 180  # Seconds to wait for a reply.


@dataclasses.dataclass
class Record:
    times: list[float] = dataclasses.field(default_factory=list)  # Seconds a step, in each round.
    values: list[tuple[int, float]] = dataclasses.field(default_factory=list)  # Step and loss.
    first_loop: float = 0.0  # Seconds from the start of the process.
    memory: int = 0  # The peak so far, in bytes.
    note: str = ""  # Why it stopped, if it did.
    remark: str = ""


@dataclasses.dataclass
class Race:
    """The first record is the one that the others are compared with."""

    title: str
    records: dict[str, Record]
    flops: float = 0.0  # In the matrix products and convolutions of one step.
    peak: list[float] = dataclasses.field(default_factory=list)  # FLOP/s, in each round.

    def ratios(self, name: str, other: str) -> np.ndarray:
        """One's time over the other's, in each round that both ran."""
        pairs = zip(self.records[name].times, self.records[other].times, strict=False)
        return np.array([a / b for a, b in pairs])

    def shares(self, name: str) -> np.ndarray:
        """One's arithmetic rate over that of large matrix products, in each round."""
        pairs = zip(self.records[name].times, self.peak, strict=False)
        return np.array([self.flops / time / peak for time, peak in pairs])

    def fastest(self, peers: list[str]) -> tuple[str, np.ndarray]:
        """The fastest of those that ran, and its time over that of the first contender."""
        first = next(iter(self.records))
        ratios = {peer: self.ratios(peer, first) for peer in peers if peer in self.records}
        ran = [item for item in ratios.items() if len(item[1])]
        return min(ran, key=lambda item: np.median(item[1]), default=("none ran", np.zeros(0)))

    def memory_over(self, peer: str) -> list[float]:
        """The first contender's peak memory over that peer's, or nothing if either is unknown."""
        ours, theirs = next(iter(self.records.values())), self.records.get(peer, Record())
        return [ours.memory / theirs.memory] if ours.memory and theirs.memory else []


def peak_memory(pid: int) -> int:
    """Adds up the peak resident sizes of a process and its living descendants. Only Linux tells."""
    try:
        peak = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
        lists = [path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children")]
    except OSError:
        return 0
    children = map(int, " ".join(lists).split())
    return (1024 * int(peak[1]) if peak else 0) + sum(map(peak_memory, children))


class Runner(contextlib.AbstractContextManager):
    """A contender's process. Making one runs its first loop, and a failure becomes a note."""

    def __init__(self, contender: Contender) -> None:
        self.record, self.job, self._patience = Record(), contender.job, contender.patience
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        fields = json.dumps(dataclasses.asdict(contender.job))
        command = [contender.python, Path(__file__).with_name("worker.py"), contender.entry, fields]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._log}
        start, environment = time.perf_counter(), {**os.environ, **contender.environment}
        self._process = subprocess.Popen(command, text=True, bufsize=1, env=environment, **pipes)
        if self._receive():
            self.record.first_loop = time.perf_counter() - start
            print(f"({contender.entry} began in {self.record.first_loop:.1f} s)", file=sys.stderr)

    def turn(self, seconds: float) -> None:
        """Runs whole loops for at least that long."""
        self._process.send_signal(signal.SIGCONT)
        print(seconds, file=self._process.stdin)
        if reply := self._receive():
            self.record.times.append(reply["seconds"] / reply["steps"])

    def _receive(self) -> dict[str, Any] | None:
        ready, _, _ = select.select([self._process.stdout], [], [], self._patience)
        line = self._process.stdout.readline() if ready else ""
        self._process.send_signal(signal.SIGSTOP)
        if not line:
            self._log.seek(0)
            print(self._log.read()[-3000:], file=sys.stderr)
            self.record.note = "failed" if ready else f"gave no reply in {self._patience} s"
        elif "error" in (reply := json.loads(line)):
            self.record.note = reply["error"]
        else:
            self.record.values += reply["values"]
            self.record.remark = reply["remark"]
            self.record.memory = max(self.record.memory, peak_memory(self._process.pid))
            return reply
        return None

    def __exit__(self, *_: Any) -> None:
        self._process.kill()
        self._process.communicate()
        self._log.close()


@dataclasses.dataclass(frozen=True)
class Track:
    """`gauge` multiplies square matrices in each round, and `pace` scales every time budget."""

    gauge: Runner
    pace: float
    rounds: int = 5  # The fewest that a race has.

    def race(
        self,
        title: str,
        contenders: dict[str, Contender],
        *,
        seconds: float = 0,
        turn: float = 0.25,
        flops: float = 0.0,
        drop: bool = False,
    ) -> Race:
        """Runs rounds until `seconds` after the first process starts, and at least `rounds`."""
        deadline, rounds = time.perf_counter() + seconds * self.pace, 0
        with contextlib.ExitStack() as stack:
            runners = {name: stack.enter_context(Runner(c)) for name, c in contenders.items()}
            race = Race(title, {name: runner.record for name, runner in runners.items()}, flops)
            if flops:
                warm_up(list(runners.values()), drop, 2 * turn)
            while rounds < (self.rounds if self.pace else 1) or time.perf_counter() < deadline:
                running = [runner for runner in runners.values() if not runner.record.note]
                if not running:
                    break
                for runner in running[:: -1 if rounds % 2 else 1]:
                    runner.turn(turn)
                if flops:
                    self.gauge.turn(0.1)
                    race.peak.append(2 * self.gauge.job.size**3 / self.gauge.record.times[-1])
                if drop:
                    drop_slow_peers(list(runners.values()), turn)
                rounds += 1
        return race

    def starts(self, title: str, contenders: dict[str, Contender], *, seconds: float) -> Race:
        """A race in which each turn is a new process, timed to the end of its first loop."""
        race = Race(title, {name: Record() for name in contenders})
        deadline = time.perf_counter() + seconds * self.pace
        while True:
            for name, contender in contenders.items():
                with Runner(contender) as runner:
                    if runner.record.note:
                        race.records[name].note = runner.record.note
                        return race
                    race.records[name].times.append(runner.record.first_loop)
            if time.perf_counter() > deadline:
                return race


def warm_up(runners: list[Runner], drop: bool, seconds: float = 0.75) -> None:
    """A turn for any first checkpoint or second compilation. It counts only for the hopeless."""
    running = [runner for runner in runners if not runner.record.note]
    for runner in running:
        runner.turn(seconds)
    if drop:
        drop_slow_peers(runners, turn=1)
    for runner in running:
        if not runner.record.note:
            runner.record.times.clear()


def drop_slow_peers(runners: list[Runner], turn: float) -> None:
    """Drops any that overruns its turns and takes 4 times the best time, or 8 after one round."""
    best = min((np.median(r.record.times) for r in runners if r.record.times), default=0)
    for runner in runners[1:]:
        times = runner.record.times
        if runner.record.note or min(times) * runner.job.loop < 2 * turn:
            continue
        if min(times) > best * (8 if len(times) == 1 else 4):
            runner.record.note = "dropped as slow"
