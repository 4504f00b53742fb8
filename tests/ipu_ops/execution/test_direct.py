"""A repeated call goes straight to its kernel, and still notices whatever has changed."""

import contextlib
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from support import configure

import ipu_ops
from ipu_estimator import IPUStrategy
from ipu_ops.execution import loading
from ipu_ops.execution.executable import Executable
from ipu_ops.execution.stopwatch import Stopwatch

X = np.arange(3, dtype=np.float32)


@pytest.fixture
def planned(monkeypatch):
    """A list that gains an item for each run that goes through its plan."""
    runs, original = [], Executable.__call__
    monkeypatch.setattr(Executable, "__call__", lambda *a: runs.append(1) or original(*a))
    return runs


def warmed(fn, *args, **kwargs):
    compiled = ipu_ops.function(fn)
    for _ in range(3):
        compiled(*args, **kwargs)
    return compiled


ARGUMENTS = {
    "array": lambda: X,
    "strided": lambda: np.arange(6, dtype=np.float32)[::2],
    "jax": lambda: jnp.asarray(X),
    "weak": lambda: jnp.full(3, 2.0),
    "elsewhere": lambda: jax.device_put(X, jax.devices()[-1]),
    "float64": lambda: X.astype(float),
    "swapped": lambda: X.astype(">f4"),
    "int": lambda: np.arange(3, dtype=np.int32),
    "list": lambda: [1.0, 2.0, 3.0],
    "scalar": lambda: np.float32(2),
    "number": lambda: 2.0,
}
CONTEXTS = {
    "none": contextlib.nullcontext,
    "timed": lambda: Stopwatch().running(),
    "scope": lambda: ipu_ops.variable_scope("scope"),
}


@given(st.lists(st.sampled_from([*ARGUMENTS, *CONTEXTS, "assign", "other", "rate"]), max_size=12))
def test_calls_among_any_changes_agree_with_numpy(events):
    w, settings, expected = ipu_ops.Variable(X), {"rate": 1.0}, X.copy()
    constant = jnp.asarray(X)

    @ipu_ops.function
    def step(x):
        w.assign_add(settings["rate"] * x + constant)
        return {"w": w, "twice": 2 * w}

    other = ipu_ops.function(lambda: w.assign_sub(np.ones_like(X)))
    argument, context, results = ARGUMENTS["array"], CONTEXTS["none"], []
    for event in ["array", *events]:
        argument, context = ARGUMENTS.get(event, argument), CONTEXTS.get(event, context)
        if event == "assign":
            w.assign(expected := X + 1)
        elif event == "other":
            other()
            expected = expected - 1
        elif event == "rate":
            settings["rate"] *= -1
        for _ in range(3):
            expected = expected + settings["rate"] * np.asarray(argument()) + X
            with context():
                results.append((step(argument()), expected))
    for result, value in results:  # No later call has overwritten an earlier one's results.
        assert_array_equal(result["w"], value)
        assert_array_equal(result["twice"], 2 * value)


def test_only_the_first_call_after_a_change_goes_through_the_plan(planned):
    w = ipu_ops.Variable(X)

    def step(batch, *, negate):
        w.assign_add(-batch["x"] if negate else batch["x"])
        return w

    compiled = warmed(step, {"x": X}, negate=False)
    planned.clear()
    result = compiled({"x": X}, negate=False)
    assert_array_equal(compiled({"x": result}, negate=False), 10 * X)
    assert not planned
    w.assign(X)
    for times in 0, -1, -2:
        assert_array_equal(compiled({"x": X}, negate=True), times * X)
    assert len(planned) == 1
    with pytest.raises(KeyError):
        compiled({"y": X}, negate=True)


def test_a_number_is_narrowed_only_if_that_is_safe():
    same = warmed(lambda x: x + 0, 3)
    for number, dtype in (2**24, "int32"), (2**40, "int64"), (0.5, "float32"), (1e-60, "float64"):
        for _ in range(3):
            assert_array_equal(same(number), np.array(number, dtype), strict=True)


def test_a_result_is_a_copy_that_can_be_changed():
    w = ipu_ops.Variable(X)
    step = warmed(lambda: (w.assign_add(X), w)[1])
    step()[:] = -1
    assert_array_equal(w.numpy(), 5 * X)


def test_a_repeated_call_is_timed_and_knows_where_it_is_called():
    double = warmed(lambda x: 2 * x, X)
    with Stopwatch().running() as watch:
        double(X)
    assert watch.runs == 1
    with pytest.raises(ValueError, match="one of JAX's own transformations"):
        jax.jit(lambda: double(X))()
    total = ipu_ops.Variable(X)
    add = warmed(lambda x: total.assign_add(x), X)
    ipu_ops.compile(lambda: ipu_ops.repeat(4, lambda: add(X)))
    assert_array_equal(total.numpy(), 8 * X)


def test_a_repeated_call_follows_the_configuration_and_jaxs_settings():
    count = warmed(lambda x: ipu_ops.cross_replica_sum(x) + jnp.ones((1, 3)), X)
    with jax.numpy_rank_promotion("raise"), pytest.raises(ValueError, match="rank_promotion"):
        count(X)
    configure(4)
    for _ in range(3):
        assert_array_equal(count(X), [4 * X + 1])


def test_replicas_keep_their_own_values_in_repeated_calls(devices, planned):
    configure(4, devices=devices)
    strategy, total = IPUStrategy(), ipu_ops.Variable(0)

    def step():
        total.assign_add(ipu_ops.replication_index())
        return total

    sums = [int(strategy.reduce("sum", strategy.run(step))) for _ in range(4)]
    assert (sums, len(planned)) == ([6, 12, 18, 24], 1)


def test_keys_pass_in_and_out_of_repeated_calls():
    key, split = jax.random.key(0), ipu_ops.function(lambda key: jax.random.split(key)[0])
    draw = warmed(lambda key: jax.random.uniform(key), key)
    for _ in range(3):
        key, expected = split(key), jax.random.split(key)[0]
        assert draw(key) == jax.random.uniform(expected)


def test_threads_never_see_a_buffer_that_another_has_donated():
    w, seen = ipu_ops.Variable(np.zeros(3, np.float32)), []
    add = warmed(lambda: w.assign_add(np.ones_like(X)))
    outfeed = ipu_ops.IPUOutfeedQueue()
    send = warmed(lambda: outfeed.enqueue(w))
    readers = [send, w.numpy, warmed(lambda: w + 0)]

    def repeat(fn):
        seen.extend(fn() for _ in range(300))

    threads = [threading.Thread(target=repeat, args=[fn]) for fn in (add, *readers)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(seen) == 1200
    assert_array_equal(w.numpy(), [303] * 3)
    assert (np.diff(outfeed.dequeue(), axis=0) >= 0).all()


def test_a_table_asks_for_huge_pages_each_time_that_it_is_loaded(monkeypatch):
    monkeypatch.setattr(loading, "use_huge_pages", lambda array: asked.append(array.shape))
    table, asked = ipu_ops.Variable(np.ones((64, 2), np.float32)), []
    optimizer = ipu_ops.optimizers.SGD(0.5)
    warmed(lambda: table.assign_add(table))
    table.assign(np.ones((64, 2)))
    step = warmed(lambda: optimizer.minimize(ipu_ops.nn.embedding_lookup(table, [3]).sum()))
    assert asked.count((64, 2)) == 1
    table.assign(np.ones((64, 2)))
    step()
    assert asked.count((64, 2)) == 2
