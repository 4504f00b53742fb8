"""Checks that `ipu-estimator serve` holds many clients across a change of version.

Each client sends requests of its own without a pause, and checks every answer against NumPy. One
request in fifty has an id out of range, and must fail alone. The memory figures need Linux.
"""

import argparse
import asyncio
import collections
import dataclasses
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import aiohttp
import jax
import numpy as np

import ipu_ops
from ipu_estimator import ArrayType, EstimatorSpec, IPUEstimator, RunConfig

WIDTH = 64
MOST_GROWTH = 0.05  # Of the server's memory, over the last quarter of the run.


def table_of(version: int, rows: int) -> np.ndarray:
    return np.random.default_rng(version).standard_normal((rows, WIDTH), np.float32)


def export(folder: Path, version: int, table: np.ndarray) -> Path:
    def model_fn(features: dict[str, jax.Array], mode: str) -> EstimatorSpec:
        words = ipu_ops.get_variable("words", initializer=table, trainable=False)
        mean = ipu_ops.nn.embedding_lookup(words, features["ids"]).mean(1)
        tags = features["tag"]
        predictions = {"mean": mean[:, :4], "tag": tags, "version": 0 * tags + version}
        return EstimatorSpec(mode, predictions, loss=mean.sum(), train_op=words.assign(words))

    batch = {"ids": np.zeros((1, 1), int), "tag": np.zeros(1, int)}
    types = {"ids": ArrayType((None, "length"), int), "tag": ArrayType((None,), int)}
    model = IPUEstimator(model_fn, folder / f"model_{version}", RunConfig()).train(lambda: [batch])
    return Path(model.export_saved_model(folder / "waiting", lambda: types))


@dataclasses.dataclass
class Load:
    """The clients, and what they have seen."""

    url: str
    tables: dict[int, np.ndarray]
    lengths: list[int]
    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    seconds: list[float] = dataclasses.field(default_factory=list)
    is_over: bool = False

    async def client(self, session: aiohttp.ClientSession, seed: int) -> None:
        random, rows, newest = np.random.default_rng(seed), len(self.tables[1]), 1
        while not self.is_over:
            ids = random.integers(rows, size=(random.integers(1, 4), random.choice(self.lengths)))
            tags = random.integers(2**31, size=len(ids))
            if is_bad := random.random() < 0.02:
                ids[-1, -1] = rows + seed
            status, answer = await self._send(session, ids, tags)
            if is_bad:
                is_right = status == 400 and f"id {rows + seed} " in answer["error"]
                self.counts["bad ids refused" if is_right else "wrong"] += 1
            elif status != 200:
                self.counts["failed"] += 1
            else:
                outputs = answer["outputs"]
                version = outputs["version"][0]
                is_right = (
                    outputs["tag"] == tags.tolist()
                    and version >= newest
                    and np.allclose(outputs["mean"], self.tables[version][ids, :4].mean(1), 0, 1e-5)
                )
                self.counts[f"from version {version}" if is_right else "wrong"] += 1
                newest = version

    async def _send(self, session: aiohttp.ClientSession, ids: Any, tags: Any) -> tuple[int, Any]:
        request, start = {"inputs": {"ids": ids.tolist(), "tag": tags.tolist()}}, time.monotonic()
        try:
            async with session.post(f"{self.url}:predict", json=request) as response:
                return response.status, await response.json()
        except (aiohttp.ClientError, TimeoutError):
            return 0, {}
        finally:
            self.seconds.append(time.monotonic() - start)


def megabytes(pid: int) -> float:
    return int(re.findall(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1000


async def run(load: Load, clients: int, seconds: float, pid: int, publish: Any) -> list[float]:
    """Runs twelve periods, with the new version after the fourth. Returns the memory after each."""
    memory = []
    async with aiohttp.ClientSession() as session, asyncio.TaskGroup() as tasks:
        for seed in range(clients):
            tasks.create_task(load.client(session, seed))
        start = time.monotonic()
        for period in range(1, 13):
            await asyncio.sleep(seconds / 12)
            if period == 4:
                publish()
            async with asyncio.timeout(300):
                while period == 8 and not load.counts["from version 2"]:  # On a slow machine.
                    await asyncio.sleep(0.1)
            memory.append(megabytes(pid))
            print(f"{time.monotonic() - start:5.1f} s {memory[-1]:6.0f} MB  {dict(load.counts)}")
        load.is_over = True
    return memory


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--rows", type=int, default=400_000, help="of the table, 256 bytes each")
    parser.add_argument("--lengths", type=int, nargs="+", default=[4, 8, 16])
    options = parser.parse_args(argv)
    tables = {version: table_of(version, options.rows) for version in (1, 2)}
    with tempfile.TemporaryDirectory() as name:
        first, second = (export(Path(name), *pair) for pair in tables.items())
        (base := Path(name, "exports")).mkdir()
        first.rename(base / "1")
        command = [sys.executable, "-m", "ipu_estimator", "serve", base, "--rest_api_port=0"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                load = Load(server.stdout.readline().split()[-1], tables, options.lengths)
                arguments = options.clients, options.seconds, server.pid
                memory = asyncio.run(run(load, *arguments, lambda: second.rename(base / "2")))
            finally:
                server.terminate()

    median, slow = 1000 * np.percentile(load.seconds, [50, 99])
    growth, errors = memory[-1] / memory[8] - 1, load.counts["failed"] + load.counts["wrong"]
    print(
        f"{len(load.seconds)} requests, {load.counts['failed']} failed, {load.counts['wrong']} "
        f"wrong. Median {median:.0f} ms, 99th percentile {slow:.0f} ms. Memory grew by "
        f"{growth:.1%} at the end. The server's exit status was {server.returncode}."
    )
    if errors or server.returncode or growth > MOST_GROWTH:
        sys.exit("The server did not hold.")


if __name__ == "__main__":
    main()
