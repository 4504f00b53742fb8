"""`num_parallel_calls` and `prefetch` work ahead on threads, and change nothing else."""

import contextlib
import itertools
import queue
import threading

import jax
import numpy as np
import pytest
from input_support import interrupt, resume

from ipu_ops import Dataset

STAGES = {
    "map": lambda d, n: d.map(lambda x: 2 * x, num_parallel_calls=n),
    "batch": lambda d, n: d.batch(1, num_parallel_calls=n).unbatch(),
    "prefetch": lambda d, n: d.prefetch(n or 0),
    "interleave": lambda d, n: d.interleave(
        lambda x: Dataset.range(x % 4).map(lambda y: x + y), 3, 2, num_parallel_calls=n
    ),
}
each_stage = pytest.mark.parametrize("stage", STAGES.values(), ids=STAGES)


@pytest.fixture(autouse=True)
def no_thread_is_left():
    before = set(threading.enumerate())
    yield
    assert [x for x in set(threading.enumerate()) - before if "ipu-dataset" in x.name] == []


def until_error(dataset):
    found = []
    with pytest.raises(ZeroDivisionError):
        found.extend(map(int, dataset))
    return found


@each_stage
@pytest.mark.parametrize("threads", [3, -1])
def test_the_order_is_kept(stage, threads):
    source = Dataset.range(40).map(int).shuffle(9, seed=0, reshuffle_each_iteration=False)
    assert list(stage(source, threads)) == list(stage(source, None))


@each_stage
def test_an_error_comes_after_the_elements_before_it(stage):
    source = Dataset.range(40).map(lambda x: x + 0 // (int(x) - 21))
    assert until_error(stage(source, 3)) == until_error(stage(source, None)) != []


def test_an_error_of_a_dataset_that_was_opened_early_waits_for_its_turn():
    def make(threads):
        return Dataset.range(5).interleave(
            lambda x: Dataset.range(3).map(lambda y: y + 0 // (int(x) - 3)), 2, 1, threads
        )

    assert until_error(make(4)) == until_error(make(None)) != []


@each_stage
def test_stopping_early_closes_the_source(stage):
    closed = []

    def numbers():
        try:
            yield from itertools.count()
        finally:
            closed.append(True)

    assert len(list(stage(Dataset.from_generator(numbers), 3).take(5))) == 5
    assert closed


@each_stage
def test_resuming_is_exact(stage):
    def make():
        return stage(Dataset.range(50).map(int).shuffle(20).repeat(), 3)

    place, following = interrupt(make, 33)
    assert resume(make, place) == following


def test_calls_overlap():
    barrier = threading.Barrier(3, timeout=30)

    def meet(x):
        barrier.wait()
        return x

    six = Dataset.range(6)
    assert list(six.map(meet, num_parallel_calls=3)) == list(six)
    assert list(six.interleave(lambda x: Dataset.from_tensors(x).map(meet), 3, 1, 3)) == list(six)


def test_prefetch_reads_as_far_ahead_as_asked():
    read = queue.SimpleQueue()
    with contextlib.closing(
        iter(Dataset.range(99).map(lambda x: read.put(x) or x).prefetch(4))
    ) as it:
        next(it)
        assert [read.get(timeout=30) for _ in range(5)] == [0, 1, 2, 3, 4]
    assert read.empty()


@each_stage
def test_a_source_that_waits_for_a_result_gets_it(stage):
    requests = queue.SimpleQueue()
    source = Dataset.from_generator(lambda: iter(lambda: requests.get(timeout=30), None))
    results = iter(stage(source, 3))
    requests.put(1)
    assert next(results) == next(iter(stage(Dataset.from_tensors(1), None)))
    requests.put(None)
    assert list(results) == []


def test_threads_see_the_callers_settings():
    dataset = Dataset.range(2).map(lambda _: jax.numpy.zeros(()), num_parallel_calls=2).prefetch(1)
    with jax.enable_x64():
        assert next(iter(dataset)).dtype == np.float64


@pytest.mark.parametrize("stage", [STAGES["map"], STAGES["prefetch"]])
def test_a_negative_number_is_refused(stage):
    with pytest.raises(ValueError, match="at least"):
        stage(Dataset.range(3), -2)
