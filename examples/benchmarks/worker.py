"""Runs one contender, a turn at a time. It needs only NumPy, so any interpreter can run it.

A contender is a function of a `Job` and a `Clock`. It works for ever, and calls `Clock.tick` at the
end of each loop. When the turn is over, `tick` reports to the parent and waits for the next one.
"""

import dataclasses
import importlib
import json
import os
import sys
import time
from collections.abc import Iterator
from typing import Any, TextIO

import numpy as np


@dataclasses.dataclass(frozen=True)
class Job:
    """What to run. `batch_size` is for each replica, and `loop` steps make one tick."""

    model: str = ""
    data: str = ""  # An .npz file, or the folder of Fashion-MNIST for a TensorFlow program.
    batch_size: int = 1
    loop: int = 1
    accumulation: int = 1
    replicas: int = 1
    size: int = 0
    gpu: bool = False
    sizes: dict[str, Any] = dataclasses.field(default_factory=dict)  # The network's arguments.

    def arrays(self) -> list[np.ndarray]:
        with np.load(self.data) as file:
            return list(file.values())

    def examples(self) -> tuple[Any, np.ndarray]:
        """The features, as a tuple if there are several, and the labels."""
        *features, labels = self.arrays()
        return tuple(features) if len(features) > 1 else features[0], labels


class Clock:
    def __init__(self, job: Job, replies: TextIO) -> None:
        self._job, self._replies = job, replies
        self._total = 0
        self.remark = ""  # For the report.
        self._begin(length=0)

    def tick(self, value: Any, steps: int | None = None) -> None:
        """Ends a loop. `value` is its loss, or some other figure that the contenders share."""
        value = float(value)  # Waits for the device.
        seconds, steps = time.perf_counter() - self._start, steps or self._job.loop
        self._total += steps
        self._steps += steps
        self._values.append((self._total, value))
        if self._settling:
            self._settling, self._steps, self._start = False, 0, time.perf_counter()
        elif seconds >= self._length:
            seconds -= self._excluded
            self.reply(seconds=seconds, steps=self._steps, values=self._values, remark=self.remark)
            self._begin(length=float(sys.stdin.readline() or os._exit(0)))

    def exclude(self, seconds: float) -> None:
        self._excluded += seconds

    def reply(self, **fields: Any) -> None:
        print(json.dumps(fields), file=self._replies, flush=True)

    def _begin(self, length: float) -> None:
        # A GPU finishes its queue while the process is stopped, so the next loop does not count.
        self._settling = self._job.gpu and length > 0
        self._length, self._steps, self._values, self._excluded = length, 0, [], 0.0
        self._start = time.perf_counter()


def shuffled_rows(count: int, *shape: int) -> Iterator[np.ndarray]:
    """Arrays of row numbers with that shape, in a new order for each epoch."""
    random, size, rows = np.random.default_rng(0), int(np.prod(shape)), np.zeros(0, np.int32)
    while True:
        while len(rows) < size:
            rows = np.concatenate([rows, random.permutation(count).astype(np.int32)])
        yield rows[:size].reshape(shape)
        rows = rows[size:]


def shuffled_batches(arrays: list[np.ndarray], *shape: int) -> Iterator[tuple[np.ndarray, ...]]:
    for rows in shuffled_rows(len(arrays[0]), *shape):
        yield tuple(array.take(rows, axis=0) for array in arrays)


def main(entry: str, fields: str) -> None:
    job, (module, function) = Job(**json.loads(fields)), entry.split(":")
    clock = Clock(job, os.fdopen(os.dup(1), "w"))
    os.dup2(2, 1)  # Whatever a framework prints goes to the log.
    try:
        contender = importlib.import_module(f"contenders.{module}")
    except ModuleNotFoundError as error:
        clock.reply(error=f"skipped, as {error.name} is not installed")
    else:
        getattr(contender, function)(job, clock)


if __name__ == "__main__":
    main(*sys.argv[1:])
