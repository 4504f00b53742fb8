"""Measures how fast the host can supply data, without running a program."""

import functools
import json
import math
from collections.abc import Callable, Iterable, Iterator
from time import perf_counter
from typing import Any, TypeAlias

import jax
import numpy as np

from ipu_ops import arguments, errors
from ipu_ops.data.dataset import iterating_with
from ipu_ops.execution import traffic
from ipu_ops.feeds.infeed import IPUInfeedQueue
from ipu_ops.feeds.prefetch import Prefetcher

_Read: TypeAlias = Callable[[int], tuple[int, int]]
"""Consumes up to a given number of elements. Returns how many (0 at the end) and their bytes."""

_END = object()


def dataset_benchmark(
    dataset: Iterable[Any],
    number_of_epochs: int,
    elements_per_epochs: int,
    print_stats: bool = True,
) -> str:
    """Times the reading of a dataset, one element at a time, and returns JSON.

    An epoch here is just `elements_per_epochs` elements, and starts where the last one stopped.

    >>> from ipu_ops import Dataset
    >>> report = dataset_benchmark(Dataset.range(100), 2, 10, print_stats=False)
    >>> [epoch["total_bytes_processed"] for epoch in json.loads(report)["epochs"]]
    [80, 80]

    Args:
        dataset: A `Dataset`, or any iterable of nests of arrays.
        print_stats: Also print a line after each epoch.

    Returns:
        The JSON text `{"epochs": [...]}`. Each epoch has `elements_processed`, `time_elapsed` in
        seconds, `total_bytes_processed`, `elements_per_second`, and `bandwidth` in GB/s.
    """
    if isinstance(dataset, IPUInfeedQueue):
        raise TypeError("Expected a dataset, but got an infeed. Use `infeed_benchmark` for that.")
    with iterating_with(None):  # In a strategy's scope, `iter` would make an infeed.
        read = functools.partial(_read_element, iter(dataset))
        return _benchmark(read, number_of_epochs, elements_per_epochs, print_stats)


def infeed_benchmark(
    infeed_queue: IPUInfeedQueue,
    number_of_epochs: int,
    elements_per_epochs: int,
    print_stats: bool = True,
) -> str:
    """Like `dataset_benchmark`, but includes the queue's prefetching, stacking and casting.

    It reads the queue's dataset separately, so the queue keeps its position, unless the dataset is
    an iterator that can be read only once.
    """
    if not isinstance(infeed_queue, IPUInfeedQueue):
        raise TypeError(
            f"Expected an IPUInfeedQueue, but got a {type(infeed_queue).__name__}. Wrap it in one, "
            "or use `dataset_benchmark`."
        )
    prefetcher = Prefetcher.of(infeed_queue._dataset)
    try:
        read = functools.partial(_read_chunk, prefetcher)
        return _benchmark(read, number_of_epochs, elements_per_epochs, print_stats)
    finally:
        prefetcher.release()


def _read_element(elements: Iterator[Any], _limit: int) -> tuple[int, int]:
    element = next(elements, _END)
    if element is _END:
        return 0, 0
    return 1, sum(np.asarray(leaf).nbytes for leaf in jax.tree.leaves(element))


def _read_chunk(prefetcher: Prefetcher, limit: int) -> tuple[int, int]:
    if prefetcher.spec_at(0) is None:
        return 0, 0
    spec = prefetcher.spec
    prefetcher.elements(spec).require(0, needed=1, consumed=0)
    size = sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in spec.leaves)
    count, _ = prefetcher.peek(min(limit, max(1, traffic.BUDGET // max(1, size))), spec)
    prefetcher.advance(count)
    return count, count * size


def _benchmark(read: _Read, epochs: int, length: int, print_stats: bool) -> str:
    epochs = arguments.count("number_of_epochs", epochs)
    length = arguments.count("elements_per_epochs", length)
    results = []
    for epoch in range(epochs):
        stats = _time_epoch(read, length)
        if stats["elements_processed"] < length:
            available = epoch * length + stats["elements_processed"]
            raise errors.OutOfRangeError(
                f"The data ran out: the benchmark needs {epochs * length} elements, and "
                f"{available} were available. Repeat the dataset, or ask for fewer."
            )
        if print_stats:
            rate, bandwidth = stats["elements_per_second"], stats["bandwidth"]
            print(f"Epoch {epoch + 1}/{epochs}: {rate:,.1f} elements/s, {bandwidth:.3g} GB/s")
        results.append(stats)
    return json.dumps({"epochs": results})


def _time_epoch(read: _Read, length: int) -> dict[str, float]:
    elements, total_bytes, began = 0, 0, perf_counter()
    while elements < length:
        count, size = read(length - elements)
        if not count:
            break
        elements, total_bytes = elements + count, total_bytes + size
    seconds = max(perf_counter() - began, 1e-9)  # A coarse clock may not have moved.
    return {
        "elements_processed": elements,
        "total_bytes_processed": total_bytes,
        "time_elapsed": seconds,
        "elements_per_second": elements / seconds,
        "bandwidth": total_bytes / seconds / 1e9,
    }
