"""The processes of a job each decode their own share, and together see what one process sees.

Threads stand in for the processes here. `devices/test_hosts.py` runs real ones.
"""

import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from input_support import consume, opened, resume

from ipu_estimator import IPURunConfig
from ipu_ops import Dataset, IPUConfig, errors
from ipu_ops.data import csv_files
from ipu_ops.devices import hosts
from ipu_ops.feeds import sharing
from ipu_ops.feeds.prefetch import Prefetcher


def in_job(count, work):
    """Returns `work(process)` of each process, or the error that it raised."""
    local, barrier, sent = threading.local(), threading.Barrier(count, timeout=30), [None] * count

    def exchange(value):
        sent[local.index] = json.dumps(value)
        barrier.wait()
        received = list(map(json.loads, sent))
        barrier.wait()
        return received

    def run(index):
        local.index = index
        return work(index)

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(count) as pool:
        patch.setattr(hosts, "count", lambda: count)
        patch.setattr(hosts, "exchange", exchange)
        patch.setattr(hosts, "highest", lambda *row: np.max(exchange(row), axis=0).tolist())
        patch.setattr(jax, "process_index", lambda: local.index)
        futures = [pool.submit(run, index) for index in range(count)]
        return [future.exception() or future.result() for future in futures]


def deal(dataset, replicas, position=0, found=None):
    """Reads as an estimator does. Returns the elements, with `None` for other processes'."""
    found, each = [] if found is None else found, replicas // hosts.count()
    with contextlib.closing(Prefetcher(dataset, entropy=1, position=position)) as reader:
        reader.share(replicas)
        while spec := reader.spec_at(0):
            size, (array,) = reader.peek(2 * replicas, spec, replicas, replicas=replicas)
            if size := size // replicas * replicas:
                is_own = np.arange(size) % replicas // each == jax.process_index()
                found += [
                    x.tolist() if own else None for x, own in zip(array, is_own, strict=False)
                ]
                reader.advance(size)
            else:
                found += consume(reader, 1)
    return found


def merged(results):
    values = [{json.dumps(x) for x in each if x is not None} for each in zip(*results, strict=True)]
    return [json.loads(value) for (value,) in values]


STEPS = [
    lambda d, n: d.shuffle(3 * n),
    lambda d, n: d.repeat(2),
    lambda d, n: d.skip(n).take(9 * n),
    lambda d, n: d.shard(2, n % 2),
    lambda d, n: d.map(lambda x: 2 * x + 1, num_parallel_calls=n),
    lambda d, n: d.batch(n).map(np.sum),
    lambda d, n: d.batch(n, drop_remainder=True).shuffle(n).map(np.sum),
    lambda d, n: d.map(lambda x: np.full(1 + x % 2, x)).padded_batch(n).map(np.sum),
    lambda d, n: d.enumerate().map(lambda i, x: i + x),
    lambda d, n: Dataset.zip(d, d.skip(n)).prefetch(n).map(np.add),
    lambda d, n: d.filter(lambda x: x % (n + 1) != 0),
    lambda d, n: d.concatenate(d.take(n)),
]


@pytest.fixture(scope="module")
def numbers(tmp_path_factory):
    path = tmp_path_factory.mktemp("shared") / "numbers.csv"
    path.write_text("n\n" + "".join(f"{n}\n" for n in range(400)))
    return path


@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    st.integers(0, 2),
    st.lists(st.tuples(st.sampled_from(STEPS), st.integers(1, 3)), max_size=3),
    st.sampled_from([(2, 2), (2, 4), (3, 3)]),
    st.integers(0, 5),
)
def test_the_order_does_not_depend_on_the_processes(numbers, source, steps, job, position):
    dataset = [
        lambda: Dataset.range(41),
        lambda: Dataset.from_generator(range, np.int64, (), args=[41]),
        lambda: Dataset.from_csv(numbers).take(41).map(lambda row: row["n"]),
    ][source]()
    for step, n in steps:
        dataset = step(dataset, n)
    dataset = dataset.batch(2).repeat(2)  # A short batch in the middle shifts the replicas.
    processes, replicas = job
    results = in_job(processes, lambda _: deal(dataset, replicas, position))
    assert merged(results) == deal(dataset, 1)[position:]


def test_each_of_four_parses_and_maps_a_quarter(numbers, monkeypatch):
    parsed, mapped, parse = [], [0] * 4, csv_files._Parser.parse

    def counting(self, rows):
        parsed.append(len(rows))
        return parse(self, rows)

    def work(process):
        def number(row):
            mapped[process] += 1
            return row["n"]

        return deal(Dataset.from_csv(numbers).map(number).shuffle(100).batch(4), 4)

    monkeypatch.setattr(csv_files._Parser, "parse", counting)
    assert sorted(np.ravel(merged(in_job(4, work)))) == list(range(400))
    assert 100 <= min(mapped) <= max(mapped) <= 112  # All decode the start, to learn the shapes.
    assert sum(parsed) == sum(mapped)


@pytest.mark.parametrize(
    ("eleventh", "error", "message"),
    [
        (lambda: int("eleven"), ValueError, "eleven"),
        (lambda: 1 / 0, (ZeroDivisionError, RuntimeError), "division by zero"),
        (lambda: {"x": 1}, ValueError, "one structure"),
    ],
)
def test_all_raise_an_error_that_one_meets_after_the_same_elements(eleventh, error, message):
    dataset = Dataset.range(30).map(lambda x: eleventh() if x == 11 else x)
    found = [[], []]
    for raised in in_job(2, lambda process: deal(dataset, 2, found=found[process])):
        assert isinstance(raised, error)
        assert message in str(raised)
    assert merged(found) == list(range(11))


def test_data_of_different_lengths_is_refused():
    for raised in in_job(2, lambda process: deal(Dataset.range(9 + 3 * process), 2)):
        assert isinstance(raised, errors.InvalidArgumentError)
        assert "ends after 9 elements in process 0" in str(raised)


def test_one_large_value_widens_every_process():
    dataset = Dataset.range(60).map(lambda x: (np.int64(2**40 if x == 5 else x), "text"))

    def work(_):
        with contextlib.closing(Prefetcher(dataset, entropy=1)) as reader:
            reader.share(2)
            return [consume(reader, 1)[0] for _ in range(20)], reader.arrived(10, reader.spec_at(0))

    assert in_job(2, work) == [([*range(5), 2**40, *range(6, 20)], 10)] * 2


def test_a_map_that_uses_a_global_generator_is_not_divided(caplog):
    calls = []
    dataset = Dataset.range(20).map(lambda x: calls.append(x) or np.random.rand())
    sharing._warn_of_random_input.cache_clear()
    in_job(2, lambda _: deal(dataset, 2))
    assert sorted(calls) == sorted([*range(20)] * 2)
    assert "global random generator" in caplog.text


@pytest.mark.parametrize("is_replayed", [False, True])
def test_a_job_resumes_on_another_number_of_processes(numbers, is_replayed):
    def make():
        rows = Dataset.from_csv(numbers)
        rows = rows.filter(lambda row: row["n"] % 7 > 0) if is_replayed else rows
        return rows.shuffle(50).repeat().batch(3).map(lambda batch: batch["n"])

    def read(place):
        options = IPUConfig()
        options.auto_select_ipus = 4
        with opened(make, place, ipu_run_config=IPURunConfig(1, options, 4)) as data:
            assert data.reader.peek(12, data.element, replicas=4)[0] == 12
            data.reader.advance(12)
            return data.place(), consume(data.reader, 17)

    place, following = in_job(4, lambda _: read(None))[0]
    assert resume(make, place) == following[:5]
    assert [rest[:5] for _, rest in in_job(2, lambda _: read(place))] == [following[12:]] * 2
