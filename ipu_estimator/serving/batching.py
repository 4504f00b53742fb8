"""Joins the requests that wait for a model into batches."""

import asyncio
import dataclasses
import functools
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeAlias

import numpy as np

from ipu_estimator.serving.versions import Version

Arrays: TypeAlias = Sequence[np.ndarray]

_THREADS = 4  # So that other requests go on while a new shape is compiled.


@dataclasses.dataclass(eq=False)
class _Job:
    version: Version
    arrays: Arrays
    results: asyncio.Future[Arrays]

    @functools.cached_property
    def kind(self) -> Hashable:
        """Jobs of one kind can share a batch."""
        return self.version, tuple(array.shape[1:] for array in self.arrays)


class Batcher:
    """Runs one batch at a time for each version and shape, oldest request first.

    No request is held back to fill a batch. A batch is whatever arrived while the last one ran.
    """

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_THREADS, "ipu-serve")
        self._waiting: list[_Job] = []
        self._running: set[Hashable] = set()

    async def run(self, version: Version, arrays: Arrays) -> Arrays:
        """Returns `version.run(arrays)`. If this is cancelled in time, the work is dropped."""
        job = _Job(version, arrays, asyncio.get_running_loop().create_future())
        self._waiting.append(job)
        self._start_batches()
        try:
            return await job.results
        finally:
            if job in self._waiting:
                self._waiting.remove(job)

    def close(self) -> None:
        self._threads.shutdown()

    def _start_batches(self) -> None:
        while len(self._running) < _THREADS and (jobs := self._next_batch()):
            self._running.add(jobs[0].kind)
            work = functools.partial(_outcomes, jobs[0].version, [job.arrays for job in jobs])
            batch = asyncio.get_running_loop().run_in_executor(self._threads, work)
            batch.add_done_callback(functools.partial(self._finish, jobs))

    def _next_batch(self) -> list[_Job]:
        first = next((job for job in self._waiting if job.kind not in self._running), None)
        if first is None:
            return []
        self._waiting.remove(first)
        if not first.version.model.independent:
            return [first]
        jobs, room = [first], first.version.max_batch_size - len(first.arrays[0])
        for job in list(self._waiting):
            if job.kind == first.kind and len(job.arrays[0]) <= room:
                self._waiting.remove(job)
                jobs.append(job)
                room -= len(job.arrays[0])
        return jobs

    def _finish(self, jobs: list[_Job], batch: asyncio.Future[list[Arrays | Exception]]) -> None:
        self._running.remove(jobs[0].kind)
        for job, outcome in zip(jobs, batch.result(), strict=True):
            if job.results.cancelled():
                continue
            if isinstance(outcome, Exception):
                job.results.set_exception(outcome)
            else:
                job.results.set_result(outcome)
        self._start_batches()


def _outcomes(version: Version, requests: Sequence[Arrays]) -> list[Arrays | Exception]:
    """Runs requests as one batch. If that fails, halves it, so that a bad request fails alone."""
    try:
        if len(requests) == 1:
            return [version.run(requests[0])]
        results = version.run([np.concatenate(parts) for parts in zip(*requests, strict=True)])
        ends = np.cumsum([len(arrays[0]) for arrays in requests[:-1]])
        return list(zip(*(np.split(result, ends) for result in results), strict=True))
    except Exception as error:
        if len(requests) == 1:
            return [error]
    half = len(requests) // 2
    return _outcomes(version, requests[:half]) + _outcomes(version, requests[half:])
