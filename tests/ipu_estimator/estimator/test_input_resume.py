"""Coming back to a place in the input: exactly, cheaply, and only if it is the same input."""

import contextlib
import itertools
import threading

import jax
import numpy as np
import pytest
from estimator_support import Crash, CrashAt, estimator, summing
from hypothesis import given, settings
from hypothesis import strategies as st
from input_support import Counter, consume, interrupt, opened, resume

from ipu_ops import Dataset, IPUInfeedQueue
from ipu_ops.feeds.prefetch import Prefetcher


def digest(*parts):
    values = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(parts)])
    return values @ np.arange(1, len(values) + 1) % 10007


STAGES = {
    "shuffle": lambda d, n: d.shuffle(n),
    "shuffle all": lambda d, n: d.shuffle(1000, seed=n),
    "shuffle once": lambda d, n: d.shuffle(n, reshuffle_each_iteration=False),
    "repeat": lambda d, n: d.repeat(n),
    "forever": lambda d, n: d.repeat(),
    "batch": lambda d, n: d.batch(n).map(digest),
    "full batch": lambda d, n: d.batch(n, drop_remainder=True).map(digest),
    "padded": lambda d, n: d.padded_batch(n).map(digest),
    "rebatch": lambda d, n: d.batch(n, drop_remainder=True).unbatch(),
    "map": lambda d, n: d.map(lambda x: x + n),
    "take": lambda d, n: d.take(3 * n),
    "skip": lambda d, n: d.skip(n),
    "shard": lambda d, n: d.shard(n, n // 2),
    "cache": lambda d, n: d.cache(),
    "frozen": lambda d, n: d.shuffle(n).cache(),
    "zip": lambda d, n: Dataset.zip(d, d.skip(n - 1)).map(digest),
    "enumerate": lambda d, n: d.enumerate(n).map(digest),
    "concatenate": lambda d, n: d.concatenate(d.take(n)),
    "filter": lambda d, n: d.filter(lambda x: x % 7 != n),
}


@settings(max_examples=150, deadline=None)
@given(
    st.sampled_from([Dataset.range, lambda n: Dataset.from_tensor_slices(np.arange(n))]),
    st.integers(0, 25),
    st.lists(st.tuples(st.sampled_from(list(STAGES)), st.integers(1, 4)), max_size=5),
    st.lists(st.integers(1, 40), min_size=1, max_size=3),
)
def test_resuming_anywhere_gives_the_unbroken_stream(source, length, stages, positions):
    def read(position):
        dataset = source(length)
        for name, n in stages:
            dataset = STAGES[name](dataset, n)
        with contextlib.closing(Prefetcher(dataset, entropy=3, position=position)) as reader:
            return consume(reader, 50 - position)

    whole = read(0)
    for position in positions:
        assert read(position) == whole[position:]


@pytest.mark.parametrize("size", [7, 3000, 50_000])
def test_a_shuffle_buffer_is_rebuilt_far_into_the_data(size):
    def make():
        return Dataset.range(9001).shuffle(500).repeat().shuffle(size).batch(100).shuffle(9)

    place, expected = interrupt(make, 2345)
    assert resume(make, place) == expected


@pytest.mark.parametrize(
    ("build", "most"),
    [
        (lambda d: d.repeat().batch(4), 4),
        (lambda d: d.repeat().shuffle(10).batch(4), 14),
        (lambda d: d.shuffle(10).repeat().skip(77).shard(2, 1).take(10**14), 11),
        (lambda d: Dataset.zip(d.cache().repeat(), d.repeat()), 2),
        (lambda d: d.shuffle(10).cache().repeat(), 100),
    ],
)
def test_map_is_not_called_for_what_is_skipped(build, most):
    calls = []
    dataset = build(Dataset.range(100).map(lambda x: calls.append(x) or x))
    with contextlib.closing(Prefetcher(dataset, entropy=0, position=10**12 + 3)) as reader:
        assert reader.spec_at(0)
    assert 0 < len(calls) <= most


def test_a_place_with_only_entropy_and_position_resumes():
    def make():
        return Dataset.range(20).shuffle(20).repeat()

    place, expected = interrupt(make, 33)
    assert resume(make, {"entropy": place["entropy"], "position": 33}) == expected


class Loader:
    def __init__(self, iterator):
        self.iterator = iterator

    def __iter__(self):
        return self.iterator


@pytest.mark.parametrize("wrap", [iter, Loader, IPUInfeedQueue])
@pytest.mark.parametrize("codec", [(), (lambda s: b"\xff" * s["next"], lambda b: {"next": len(b)})])
def test_an_iterator_is_asked_for_the_state_of_what_was_consumed(wrap, codec):
    place, _ = interrupt(lambda: wrap(Counter(*codec)), 100)
    counter = Counter(*codec)
    with opened(lambda: wrap(counter), place) as data:
        assert data.place() == place
        assert consume(data.reader, 3) == [100, 101, 102]
        later = data.place()
    assert counter.reads < 15
    assert resume(lambda: wrap(Counter(*codec)), later, 1) == [103]


@pytest.mark.parametrize("encode", [lambda s: object(), lambda s: {1: 2}, lambda s: 1 / 0])
def test_a_state_that_cannot_be_stored_is_replayed(encode):
    with pytest.warns(UserWarning, match="bytes or JSON"):
        place, expected = interrupt(lambda: Counter(encode), 20)
    assert resume(lambda: Counter(encode), place) == expected


def test_an_iterator_that_refuses_its_state_starts_over():
    place, _ = interrupt(lambda: Counter(str), 20)
    with pytest.warns(UserWarning, match="refuses the saved state"):
        assert resume(Counter, place, 2) == [0, 1]


def pipeline(length=40, offset=0, batch=2, seed=1, dtype="i4"):
    data = np.arange(length, dtype=dtype) + offset
    return Dataset.from_tensor_slices(data).shuffle(9, seed).repeat().batch(batch)


@pytest.mark.parametrize(
    "change", [{"length": 41}, {"offset": 1}, {"batch": 4}, {"seed": 2}, {"dtype": "f4"}]
)
def test_a_changed_input_starts_over(change):
    place, _ = interrupt(pipeline, 7)
    with pytest.warns(UserWarning, match="has changed"):
        assert resume(lambda: pipeline(**change), place) == resume(lambda: pipeline(**change), None)


@pytest.mark.parametrize(("other", "why"), [(range(1, 21), "arrays"), (range(30), "20 and is now")])
def test_a_changed_list_starts_over(other, why):
    place, _ = interrupt(lambda: list(range(20)), 7)
    with pytest.warns(UserWarning, match=why):
        assert resume(lambda: list(other), place) == list(other[:5])


def test_randomness_is_not_a_change():
    noise = np.random.default_rng().random
    for make in (
        lambda: Dataset.range(50).map(lambda x: (x, noise())),
        lambda: ((x, noise()) for x in itertools.count()),
    ):
        assert resume(make, interrupt(make, 7)[0], 2) == [7, 8]


@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize("used", [0, 3])
def test_a_running_queue_resumes_in_the_same_order(seed, used):
    def make():
        queue = IPUInfeedQueue(Dataset.range(50).shuffle(50, seed).repeat())
        _ = queue.initializer, queue.initializer
        consume(queue._reader(), used)
        return queue

    place, expected = interrupt(make, 60)
    queue = make()
    assert resume(lambda: queue, place) == expected
    assert resume(lambda: queue, place) == expected  # This time it has to go back.


def test_training_resumes_under_another_replica_count(tmp_path):
    def input_fn():
        return Dataset.range(24, output_type=np.float32).shuffle(24).map(np.square).batch(2)

    with pytest.raises(Crash):
        estimator(summing, tmp_path, save_checkpoints_steps=1).train(input_fn, [CrashAt(4)])
    model = estimator(summing, tmp_path, replicas=2).train(input_fn)
    assert model.get_variable_value("total") == sum(x * x for x in range(24))


def test_a_stalled_source_can_be_given_up_and_loses_nothing(monkeypatch):
    monkeypatch.setattr("ipu_ops.feeds.reader._GIVE_UP_SECONDS", 0.05)
    gate = threading.Event()

    def generate():
        yield 0
        gate.wait()
        yield from (1, 2)

    queue = IPUInfeedQueue(generate())
    with opened(lambda: queue) as data:
        data.stop_waiting()
        assert data.reader.peek(3, data.element)[0] == 1
        assert (data.reader.spec_at(1), data.reader.stalled(1)) == (None, False)
    assert queue._reader().stalled(1)
    gate.set()
    assert consume(queue._reader(), 5) == [0, 1, 2]
