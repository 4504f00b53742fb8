"""However the host cuts a program into kernels, it does what a plain loop does."""

import itertools
import queue
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from support import configure

import ipu_ops
from ipu_ops import (
    Dataset,
    IPUInfeedQueue,
    IPUOutfeedMode,
    IPUOutfeedQueue,
    Variable,
    compile,
    cond,
    errors,
    repeat,
    while_loop,
)
from ipu_ops.execution import executable, traffic

SLOT = 2048  # What the budget charges for one small element.
PRIME = 1009


@pytest.fixture
def set_budget(monkeypatch):
    def set_budget(nbytes):
        monkeypatch.setattr(traffic, "BUDGET", nbytes)
        executable._cached_executable.cache_clear()

    yield set_budget
    executable._cached_executable.cache_clear()


def blocks(depth):
    """Lists of statements, which `Model` and `Device` both run."""
    statement = st.sampled_from(
        [("read", 0), ("read", 1), ("write", "ALL"), ("write", "LAST"), ("assign",)]
    )
    if depth:
        inner = blocks(depth - 1)
        statement = st.one_of(
            st.tuples(st.just("repeat"), st.sampled_from([3, 5, 1, 0]), inner),
            st.tuples(st.just("while_"), st.sampled_from([None, 2, 9]), inner),
            st.tuples(st.just("cond"), inner, inner),
            statement,
        )
    return st.lists(statement, min_size=1, max_size=3 if depth < 2 else 2)


def may_diverge(*sides):
    """Replicas may disagree about a condition only where the host need not enter it."""
    return all(kind in ("read", "write", "assign") for side in sides for kind, *_ in side)


class Machine:
    def run(self, block, x, site=()):
        for position, (kind, *args) in enumerate(block):
            x = getattr(self, kind)(x, (*site, position), *args)
        return x


class Model(Machine):
    """Replicas in step, as NumPy vectors."""

    def __init__(self, replicas):
        self.active = np.ones(replicas, bool)
        self.variable = np.zeros(replicas, int)
        self.steps = np.zeros(2, int)
        self.entries = {}

    def read(self, x, site, feed):
        elements = self.steps[feed] * len(x) + np.arange(len(x))
        self.steps[feed] += 1
        return (3 * x + elements + 1) % PRIME

    def write(self, x, site, mode):
        entries = self.entries.setdefault(site, [])
        kept = entries.pop() if entries and mode == "LAST" else 0
        entries.append(np.where(self.active, x, kept))
        return x

    def assign(self, x, site):
        self.variable = np.where(self.active, (2 * self.variable + x) % PRIME, self.variable)
        return (x + self.variable + 1) % PRIME

    def repeat(self, x, site, n, block):
        for _ in range(n):
            x = self.run(block, x, site)
        return x

    def while_(self, x, site, limit, block):
        count = np.minimum((x if may_diverge(block) else x.sum()) % 5, limit or 5)
        for i in range(count.max()):
            x = self.where(i < count, block, x, site)
        return x

    def cond(self, x, site, *sides):
        is_odd = (x if may_diverge(*sides) else x.sum()) % 2 == 1
        before = self.steps.copy()
        x = self.where(is_odd, sides[0], x, (*site, 0))
        after, self.steps = self.steps, before
        x = self.where(~is_odd, sides[1], x, (*site, 1))
        self.steps = np.maximum(self.steps, after)
        return x

    def where(self, flags, block, x, site):
        outer, self.active = self.active, self.active & flags
        if self.active.any():
            x = np.where(flags, self.run(block, x, site), x)
        self.active = outer
        return x


class Device(Machine):
    def __init__(self, lengths):
        self.infeeds = [IPUInfeedQueue(Dataset.range(int(n))) for n in lengths]
        self.outfeeds = {}
        self.variable = Variable(0)

    def read(self, x, site, feed):
        return (3 * x + self.infeeds[feed]._dequeue() + 1) % PRIME

    def write(self, x, site, mode):
        self.outfeeds[site] = IPUOutfeedQueue(IPUOutfeedMode[mode])
        self.outfeeds[site].enqueue(x)
        return x

    def assign(self, x, site):
        self.variable.assign((2 * self.variable + x) % PRIME)
        return (x + self.variable + 1) % PRIME

    def repeat(self, x, site, n, block):
        return repeat(n, lambda x: self.run(block, x, site), [x])

    def while_(self, x, site, limit, block):
        count = (x if may_diverge(block) else ipu_ops.cross_replica_sum(x)) % 5

        def body(i, x):
            return i + 1, self.run(block, x, site)

        return while_loop(lambda i, _: i < count, body, [0, x], maximum_iterations=limit)[1]

    def cond(self, x, site, *sides):
        is_odd = (x if may_diverge(*sides) else ipu_ops.cross_replica_sum(x)) % 2 == 1
        return cond(is_odd, *(lambda i=i: self.run(sides[i], x, (*site, i)) for i in (0, 1)))


READ, OTHER, ASSIGN = ("read", 0), ("read", 1), ("assign",)
ALL, LAST = ("write", "ALL"), ("write", "LAST")


@settings(max_examples=12)  # Each one compiles several kernels.
@given(
    block=blocks(3),
    slots=st.sampled_from([0, 3, 8, 30, 8192]),
    layout=st.sampled_from([(1, 1), (2, 1), (2, 2)]),
    spare=st.integers(0, 1),
)
@example([("repeat", 0, [READ, ALL]), READ], 8, (1, 1), 0)
@example([("repeat", 3, [READ, ("repeat", 0, [("while_", None, [OTHER])])])], 8, (1, 1), 1)
@example([("repeat", 5, [("cond", [READ], [READ, READ]), ALL])], 30, (2, 2), 1)
@example([("repeat", 5, [("cond", [ALL], [ASSIGN, ALL]), READ])], 8, (1, 1), 1)
@example([("repeat", 5, [("repeat", 0, [READ]), OTHER])], 30, (1, 1), 0)
@example([("while_", None, [READ, LAST])], 0, (2, 1), 0)
def test_any_budget_gives_what_a_plain_loop_gives(set_budget, block, slots, layout, spare):
    set_budget(slots * SLOT)
    configure(*layout)
    replicas = layout[0]
    model = Model(replicas)
    expected = model.run(block, np.arange(replicas) + 3)
    device = Device((model.steps + spare) * replicas)

    def program():
        x = device.run(block, ipu_ops.replication_index() + 3)
        return ipu_ops.all_gather([x, device.variable], replicas)

    assert_array_equal(compile(program), [expected, model.variable])
    for site, outfeed in device.outfeeds.items():
        if site in model.entries:
            assert_array_equal(outfeed.dequeue().reshape(-1, replicas), model.entries[site])
        else:
            assert not outfeed._waiting
    for infeed, steps in zip(device.infeeds, model.steps, strict=True):
        if spare:
            assert compile(infeed._dequeue) == [steps * replicas]
        else:
            with pytest.raises(errors.OutOfRangeError):
                compile(infeed._dequeue)


def test_buffers_stay_within_the_budget_however_long_the_loop(set_budget, monkeypatch):
    set_budget(1000 * SLOT)
    sizes, peek = [], ipu_ops.feeds.reader.Elements.peek
    monkeypatch.setattr(
        ipu_ops.feeds.reader.Elements,
        "peek",
        lambda self, count, at_least: sizes.append(count) or peek(self, count, at_least),
    )
    infeed, outfeed = IPUInfeedQueue(Dataset.range(10**9)), IPUOutfeedQueue()
    compile(lambda: repeat(100_001, outfeed.enqueue, [], infeed))
    assert max(sizes) == max(map(len, outfeed._waiting)) == 500 // 4
    assert_array_equal(outfeed.dequeue(), np.arange(100_001))


def test_a_huge_limit_reserves_no_memory():
    infeed = IPUInfeedQueue(Dataset.from_tensors(np.ones(2**16, np.float32)).repeat())

    def inner(total):
        return while_loop(lambda t: t < total + 3, lambda t, x: t + x[0], [total], infeed, 10**9)

    assert compile(lambda: repeat(2, inner, [0.0])) == [6]


def test_a_loop_that_never_runs_keeps_its_inputs_from_being_donated():
    w, infeed = Variable(1.0), IPUInfeedQueue(Dataset.range(5))

    def program():
        result = while_loop(lambda x: x < 0, lambda x, _: x, [w], infeed)
        w.assign_add(1.0)
        return result

    assert [compile(program), compile(program)] == [[1], [2]]


def test_variables_that_were_given_one_value_stay_apart():
    a, b, c = Variable(1), Variable(2), Variable(3)
    infeed = IPUInfeedQueue(Dataset.range(9))
    compile(lambda: (b.assign(a), c.assign(a)))
    compile(lambda: repeat(3, lambda x: (a.assign_add(x), b.assign_sub(x)), [], infeed))
    assert [int(a), int(b), int(c)] == [4, -2, 1]


def flat(step, infeed):
    return repeat(12, step, [], infeed)


def nested(step, infeed):
    return repeat(3, lambda: repeat(4, step, [], infeed))


def in_branch(step, infeed):
    return cond(jnp.array(True), lambda: flat(step, infeed), lambda: None)


def endless(step, infeed):
    return while_loop(lambda: True, step, [], infeed)


@pytest.mark.parametrize("loop", [flat, nested, in_branch, endless])
@pytest.mark.parametrize("error", [errors.OutOfRangeError, ZeroDivisionError])
def test_after_a_failure_variables_hold_what_was_consumed(set_budget, loop, error):
    def faulty_source():
        yield from range(1, 8)
        if error is ZeroDivisionError:
            yield 1 // 0

    set_budget(4 * SLOT)
    total, infeed, outfeed = Variable(0), IPUInfeedQueue(faulty_source()), IPUOutfeedQueue()
    with pytest.raises(error) as caught:
        compile(lambda: loop(lambda x: (total.assign_add(x), outfeed.enqueue(x)), infeed))
    if error is ZeroDivisionError:
        assert traceback.extract_tb(caught.value.__traceback__)[-1].name == "faulty_source"
    seen = outfeed.dequeue().tolist()
    assert seen == list(range(1, len(seen) + 1))
    assert int(total) == sum(seen) > 0
    if len(seen) < 7:
        assert compile(infeed._dequeue) == [len(seen) + 1]


def test_an_empty_infeed_that_is_not_read_does_not_starve_another():
    rare, steady = IPUInfeedQueue(Dataset.range(0)), IPUInfeedQueue(Dataset.range(1, 5))

    def body(total):
        return cond(total < 0, rare._dequeue, lambda: total) + steady._dequeue()

    assert compile(lambda: repeat(4, body, [0])) == [10]


def test_a_generator_may_wait_for_the_results_of_earlier_elements():
    replies, is_over = queue.Queue(), threading.Event()
    outfeed = IPUOutfeedQueue()

    def conversation():
        yield 1
        for _ in range(3):
            yield replies.get(timeout=20) + 1

    def listen():
        while not is_over.wait(0.005):
            for entry in outfeed:
                replies.put(int(entry))

    infeed = IPUInfeedQueue(conversation())
    with ThreadPoolExecutor(1) as pool:
        pool.submit(listen)
        try:
            result = compile(lambda: repeat(4, lambda _, x: (x, outfeed.enqueue(2 * x)), 0, infeed))
        finally:
            is_over.set()
    assert result == [15]


def test_a_generator_may_read_a_variable_that_the_loop_changes(set_budget, devices):
    set_budget(8 * SLOT)
    configure(4, devices)
    w, seen = Variable(np.zeros(100, np.float32)), []

    def watcher():
        for _ in itertools.count():
            seen.append(w.numpy())
            yield np.float32(1)

    infeed = IPUInfeedQueue(watcher())
    compile(lambda: repeat(60, w.assign_add, [], infeed))
    _ = infeed.deleter
    assert_array_equal(w, np.full(100, 60))
    assert np.all(np.ptp(seen, axis=1) == 0)
    assert np.all(np.diff(np.array(seen)[:, 0]) >= 0)
    assert seen[-1][0] > 0


def test_replicas_must_agree_on_a_condition_around_an_unbounded_loop_with_feeds():
    configure(2)
    infeed = IPUInfeedQueue(Dataset.range(100))

    def search():
        return while_loop(lambda x: x < 9, lambda _, x: x, [0], infeed)

    with pytest.raises(errors.UnimplementedError, match="maximum_iterations"):
        compile(lambda: cond(ipu_ops.replication_index() == 0, search, lambda: 0))
