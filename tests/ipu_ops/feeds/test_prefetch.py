import gc
import itertools
import signal
import subprocess
import sys
import threading
import time
import traceback

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ipu_ops import IPUInfeedQueue, errors
from ipu_ops.data import blocks
from ipu_ops.data.dataset import Dataset
from ipu_ops.feeds.arguments import check_source
from ipu_ops.feeds.prefetch import Prefetcher
from ipu_ops.feeds.staging import ElementSpec
from ipu_ops.tracing.host import is_prefetching


def vector(size):
    return ElementSpec(jax.tree.structure(0), (jax.ShapeDtypeStruct((size,), np.int32),))


def head(prefetcher, count, **options):
    return prefetcher.peek(count, prefetcher.spec, **options)[1][0].tolist()


def threads():
    return {thread for thread in threading.enumerate() if thread.name == "ipu-prefetch"}


class Endless:
    def __init__(self):
        self.readers, self.count, self.closed = set(), 0, False

    def __iter__(self):
        try:
            for self.count in itertools.count(1):
                self.readers.add(threading.current_thread())
                yield self.count
        finally:
            self.closed = True


actions = st.tuples(st.sampled_from(["peek", "look", "restart"]), *[st.integers(0, 6)] * 2)


@settings(max_examples=100)
@given(st.integers(1, 15), st.sampled_from(["memory", "map", "list"]), st.lists(actions))
def test_matches_a_list(size, kind, script):
    dataset = Dataset.from_tensor_slices(np.arange(size)).batch(2).repeat(3)
    source = {"memory": dataset, "map": dataset.map(lambda x: x), "list": list(dataset)}[kind]
    everything = list(enumerate(x.tolist() for x in dataset))
    left, prefetcher = list(everything), Prefetcher(source)
    for action, a, b in script:
        if action == "peek":
            width = len(left[0][1]) if left and b else 2
            rows = (row for _, row in left[:a])
            expected = list(itertools.takewhile(lambda row, n=width: len(row) == n, rows))
            count, (array,) = prefetcher.peek(a, vector(width))
            assert (array.tolist(), array.shape) == (expected, (count, width))
            prefetcher.advance(min(b, count))
            del left[: min(b, count)]
        elif action == "restart":
            left = everything[prefetcher.position :]
            prefetcher = Prefetcher(source, position=prefetcher.position)
        elif a < len(left):
            assert prefetcher.spec_at(a) == vector(len(left[a][1]))
        else:
            assert prefetcher.spec_at(a) is None
            assert not prefetcher.stalled(a)
        assert prefetcher.position == (left[0][0] if left else len(everything))


@given(st.integers(0, 2**70), st.integers(0, 30), st.sampled_from([None, 1]))
def test_entropy_and_position_reproduce_a_stream(entropy, position, seed):
    dataset = Dataset.range(20).shuffle(7, seed).repeat().shuffle(5).batch(3)
    whole = head(Prefetcher(dataset, entropy=entropy), 40)
    assert (
        head(Prefetcher(dataset, entropy=entropy, position=position), 10) == whole[position:][:10]
    )
    assert head(Prefetcher(dataset, entropy=entropy + 1), 40) != whole


def test_without_entropy_each_prefetcher_is_a_new_pass():
    dataset, twin = (Dataset.range(20).shuffle(20, seed=1) for _ in range(2))
    assert [head(Prefetcher(dataset), 20) for _ in range(2)] == [list(twin), list(twin)]


def test_in_memory_data_is_gathered_once_and_not_copied(monkeypatch):
    gathered, take = [], np.take

    def spy(*args, **options):
        gathered.append(take(*args, **options))
        return gathered[-1]

    monkeypatch.setattr(blocks.np, "take", spy)
    table = np.ones((50, 3), np.float32)
    dataset = Dataset.from_tensor_slices(table).shuffle(50).repeat().batch(4)
    prefetcher = Prefetcher(dataset, position=1000)
    for turn, consumed in enumerate([10, 3, 10, 10, 10, 10, 10]):
        _, (array,) = prefetcher.peek(10, prefetcher.spec)
        if turn not in (2, 3):  # These follow the short advance.
            assert any(np.shares_memory(array, other) for other in list(gathered))
            assert array.ctypes.data % 64 == 0
        prefetcher.advance(consumed)
    prefetcher.close()
    assert sum(map(len, gathered)) <= 63 + 20


def test_one_thread_reads_a_bounded_distance_ahead():
    source, before = Endless(), threads()
    prefetcher = Prefetcher(source)
    assert threads() <= before
    assert head(prefetcher, 5) == [1, 2, 3, 4, 5]
    prefetcher.spec_at(9)
    prefetcher.close()
    prefetcher.close()
    (reader,) = source.readers
    assert reader is not threading.current_thread() and not reader.is_alive()
    assert (source.count, source.closed, prefetcher.position) == (10, True, 0)
    with pytest.raises(errors.FailedPreconditionError, match="closed"):
        prefetcher.spec_at(0)


def test_a_source_can_tell_that_it_is_read_ahead():
    assert head(Prefetcher(is_prefetching() for _ in range(1)), 1) == [True]
    assert not is_prefetching()


def test_garbage_collection_closes():
    source = Endless()
    head(Prefetcher(source), 2)
    gc.collect()
    assert source.closed


def test_a_one_shot_iterator_stays_open():
    iterator = iter(Endless())
    prefetcher = Prefetcher(iterator)
    head(prefetcher, 2)
    prefetcher.close()
    assert 3 <= next(iterator) <= 5


def test_exit_closes_the_generator():
    program = """
from ipu_ops.feeds.prefetch import Prefetcher
class Source:
    def __iter__(self):
        try:
            yield from range(100)
        finally:
            print("closed")
prefetcher = Prefetcher(Source())
prefetcher.spec
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=120)
    assert (result.returncode, result.stdout.strip()) == (0, b"closed")


def test_a_source_that_waits_for_results_does_not_deadlock():
    resume = threading.Event()

    def generate():
        yield from [1, 2]
        resume.wait()
        yield 3

    prefetcher = Prefetcher(generate())
    assert head(prefetcher, 5, at_least=2) == [1, 2]
    assert (prefetcher.stalled(1), prefetcher.stalled(2)) == (False, True)
    resume.set()
    assert head(prefetcher, 5) == [1, 2, 3]


@pytest.mark.parametrize("wait", [lambda p: head(p, 2, at_least=2), lambda p: p.spec_at(1)])
def test_a_long_wait_is_explained_once(wait, monkeypatch, caplog):
    monkeypatch.setattr("ipu_ops.feeds.reader._WARN_SECONDS", 0.0)

    def generate():
        yield 1
        while not caplog.records:
            time.sleep(0.01)
        yield from (2, 3)

    prefetcher = Prefetcher(generate())
    wait(prefetcher)
    assert head(prefetcher, 4) == [1, 2, 3]
    (message,) = caplog.messages
    assert "whole iteration" in message


def test_ctrl_c_interrupts_a_wait():
    resume = threading.Event()

    def generate():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        resume.wait()
        yield [1]

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    prefetcher = Prefetcher(generate())
    try:
        with pytest.raises(KeyboardInterrupt):
            prefetcher.peek(1, vector(1))
    finally:
        signal.signal(signal.SIGINT, previous)
        resume.set()
    assert head(prefetcher, 1) == [[1]]


@pytest.mark.parametrize("error", [KeyError, SystemExit])
def test_errors_wait_their_turn(error):
    def generate():
        yield from [1, 2]
        raise error("broken")

    prefetcher = Prefetcher(generate())
    assert head(prefetcher, 5) == [1, 2]
    assert prefetcher.spec_at(1) == prefetcher.spec
    frames = []
    for offset in [2, 4]:
        with pytest.raises(error, match="broken") as caught:
            prefetcher.spec_at(offset)
        frames.append([frame.name for frame in traceback.extract_tb(caught.tb)])
    assert frames[0] == frames[1] and frames[0][-1] == "generate"


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ([1, object()], TypeError, "`element` holds other objects"),
        ([1, np.datetime64("2020")], TypeError, "Only numbers"),
        ([1, np.zeros((2, 0))], errors.InvalidArgumentError, r"\[2, 0\]"),
    ],
)
def test_elements_that_cannot_be_fed(source, error, message):
    prefetcher = Prefetcher(source)
    assert head(prefetcher, 5) == [1]
    with pytest.raises(error, match=message):
        prefetcher.spec_at(1)


def test_an_error_in_memory_keeps_the_elements_before_it():
    prefetcher = Prefetcher(Dataset.range(7).batch(2).batch(2))
    assert head(prefetcher, 5) == [[[0, 1], [2, 3]]]
    with pytest.raises(errors.InvalidArgumentError, match="Cannot batch"):
        prefetcher.spec_at(1)


def test_dtypes_follow_jax():
    data = (np.ones(2), np.ones(2, ">i8"), np.ones(2, jnp.bfloat16), np.ones(2, bool))
    for x64, names in [(False, "float32 int32"), (True, "float64 int64")]:
        with jax.enable_x64(x64):
            prefetcher = Prefetcher(Dataset.from_tensor_slices(data))
        count, arrays = prefetcher.peek(2, prefetcher.spec)
        assert count == 2 and all(array.tolist() == [1, 1] for array in arrays)
        assert [str(array.dtype) for array in arrays] == [*names.split(), "bfloat16", "bool"]


def test_spec():
    short = Dataset.range(3).batch(4)
    assert Prefetcher(short).spec == vector(4)
    assert Prefetcher(short.map(lambda x: x)).spec == vector(3)
    assert Prefetcher(short.take(0).map(lambda x: x[1:])).spec == vector(3)
    loader = [[jnp.ones((2, 3)), {"y": np.arange(2)}]]
    assert str(Prefetcher(loader).spec) == "(float32[2, 3], {'y': int32[2]})"
    assert len({Prefetcher(loader).spec, Prefetcher(loader).spec}) == 1
    for source, error in [
        ([], errors.OutOfRangeError),
        (Dataset.from_generator(list), errors.OutOfRangeError),
        (short.map(lambda x: 1 // 0), ZeroDivisionError),
        (Dataset.from_tensors(np.datetime64("2020")), TypeError),
    ]:
        with pytest.raises(error):
            _ = Prefetcher(source).spec


def test_only_elements_that_were_read_can_be_consumed():
    prefetcher = Prefetcher([1, 2])
    head(prefetcher, 5)
    with pytest.raises(ValueError, match="only 2"):
        prefetcher.advance(3)


def test_check_source():
    ragged = Dataset.from_generator(pytest.fail, np.int32, [None])
    for source in [Dataset.range(3).batch(2), ragged.map(pytest.fail), ragged.padded_batch(2, [4])]:
        check_source(source)
    for source in [3, "text", np.array(1), Endless]:
        with pytest.raises(TypeError, match="iterable"):
            check_source(source)
    for source in [ragged, ragged.padded_batch(2, drop_remainder=True)]:
        with pytest.raises(ValueError, match=r"None\].*drop_remainder=True"):
            check_source(source)


@pytest.mark.parametrize(
    ("source", "length"),
    [
        (Dataset.range(3), 3),
        (Dataset.range(3).repeat(), -1),
        (Dataset.range(3).filter(bool), None),
        (IPUInfeedQueue([1, 2]), 2),
        (itertools.cycle([1]), -1),
        (iter([1]), None),
    ],
)
def test_length_of(source, length):
    assert Prefetcher.length_of(source) == length


def test_a_saved_order_repeats_an_unseeded_shuffle():
    dataset = Dataset.range(50).shuffle(50)
    first, second = Prefetcher(dataset), Prefetcher(dataset)
    second.reorder(first.order)
    assert head(second, 50) == head(first, 50)


def test_a_queue_has_one_prefetcher_for_one_number_of_replicas():
    queue = IPUInfeedQueue(Dataset.range(4))
    assert Prefetcher.of_queue(queue, 2) is Prefetcher.of_queue(queue, 2)
    with pytest.raises(errors.FailedPreconditionError, match="2 replicas"):
        Prefetcher.of_queue(queue, 1)


@given(st.lists(st.integers(1, 40), min_size=1, max_size=20), st.integers(1, 300))
def test_small_elements_in_memory_are_read_in_bulk_but_handed_out_as_asked(counts, length):
    reader, taken = Prefetcher(Dataset.range(length)), []
    for count in counts:
        found, (numbers,) = reader.peek(count, reader.spec)
        reader.advance(found)
        taken += numbers.tolist()
    assert taken == list(range(min(length, sum(counts))))
    assert reader.position == len(taken)
    reader.close()
