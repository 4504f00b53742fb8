import collections
import contextlib
import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import configure, increasing

import ipu_ops
from ipu_ops import (
    Dataset,
    IPUInfeedQueue,
    IPUOutfeedMode,
    IPUOutfeedQueue,
    compile,
    errors,
    function,
    repeat,
)


def copy(infeed, steps, outfeed=None):
    """Sends elements through the device and back."""
    outfeed = outfeed or IPUOutfeedQueue()
    compile(lambda: repeat(steps, lambda: outfeed.enqueue(infeed._dequeue())))
    return outfeed.dequeue()


def test_step_t_of_replica_r_gets_element_t_times_replicas_plus_r(devices):
    configure(8, devices)
    infeed = IPUInfeedQueue(Dataset.range(200).batch(2, drop_remainder=True))
    assert_array_equal(copy(infeed, 3), np.arange(48).reshape(3, 8, 2))
    assert_array_equal(copy(infeed, 3), np.arange(48, 96).reshape(3, 8, 2))


def test_the_position_lasts_over_loops_programs_and_runs():
    infeed = IPUInfeedQueue(Dataset.range(100))
    assert not infeed.dequeued
    twice = function(lambda: [repeat(2, lambda _, x: x, [0], infeed) for _ in range(2)])
    assert [twice(), compile(infeed._dequeue), twice()] == [[1, 3], [4], [6, 8]]
    assert infeed.dequeued


def test_initializer_restarts_and_deleter_frees():
    infeed = IPUInfeedQueue(Dataset.range(100))
    with pytest.raises(errors.NotFoundError):
        _ = infeed.deleter
    take = function(infeed._dequeue)
    assert [take(), take()] == [0, 1]
    _ = infeed.initializer
    assert take() == 0
    _ = infeed.deleter
    with pytest.raises(errors.FailedPreconditionError, match="initializer"):
        take()
    _ = infeed.initializer
    assert take() == 0


def test_initializer_loses_nothing_of_a_generator_that_was_read_ahead():
    infeed = IPUInfeedQueue(n for n in range(100))
    assert infeed.number_of_tuple_elements == 1
    for expected in [0, 1], [2, 3]:
        _ = infeed.initializer
        assert copy(infeed, 2).tolist() == expected


@pytest.mark.parametrize(
    ("element", "count"), [(1, 1), ((1, 2), 2), ((1, (2, 3)), 2), ({"a": 1, "b": 2, "c": 3}, 3)]
)
def test_number_of_tuple_elements(element, count):
    assert IPUInfeedQueue(Dataset.from_tensors(element)).number_of_tuple_elements == count


@pytest.mark.parametrize("ipus", [1, 2])
def test_dtypes_survive_and_64_bits_are_narrowed(ipus):
    configure(ipus, ipus)
    kept = ["bool", "int8", "uint8", "int32", "float16", "float32"]
    dtypes = dict(zip(kept, kept, strict=True)) | {"int64": "int32", "float64": "float32"}
    data = {name: np.arange(24).reshape(4, 6).astype(name)[:, ::2] for name in dtypes}
    result = copy(IPUInfeedQueue(Dataset.from_tensor_slices(data)), 4 // ipus)
    for name, dtype in dtypes.items():
        assert_array_equal(result[name].reshape(4, 3), data[name].astype(dtype), strict=True)


def test_running_out_tells_how_many_were_needed_and_available():
    configure(2)
    with pytest.raises(errors.OutOfRangeError, match=r"needs 10 elements, and 7 were"):
        copy(IPUInfeedQueue(Dataset.range(7)), 5)


def test_a_short_batch_is_refused_only_when_it_is_met():
    infeed = IPUInfeedQueue(Dataset.range(5).batch(2))
    assert_array_equal(copy(infeed, 2), [[0, 1], [2, 3]])
    with pytest.raises(ValueError, match=r"int32\[1\].*drop_remainder=True"):
        copy(infeed, 1)


def test_data_that_cannot_be_fed():
    ragged = Dataset.from_generator(lambda: [[1.0]], np.float32, [None])
    with pytest.raises(ValueError, match="drop_remainder=True"):
        IPUInfeedQueue(ragged)
    with pytest.raises(errors.InvalidArgumentError, match="zero-sized"):
        copy(IPUInfeedQueue(Dataset.from_tensors(np.zeros((2, 0)))), 1)


def test_an_infeed_serves_one_replica_count():
    infeed = IPUInfeedQueue(increasing(4))
    copy(infeed, 1)
    configure(2)
    with pytest.raises(errors.FailedPreconditionError, match=r"1 replicas.*2"):
        copy(infeed, 1)


def test_a_replication_factor_must_be_the_programs():
    configure(2)
    right = IPUInfeedQueue(increasing(4), "in", 0, 2), IPUOutfeedQueue("out", None, None, 0, 2)
    assert_array_equal(copy(right[0], 1, right[1]), [[0, 1]])
    with pytest.raises(errors.FailedPreconditionError, match=r"=4.* 2 replicas"):
        copy(IPUInfeedQueue(increasing(4), feed_name="in", replication_factor=4), 1)
    with pytest.raises(errors.FailedPreconditionError, match=r"=1.* 2 replicas"):
        copy(right[0], 1, IPUOutfeedQueue("out", replication_factor=1))


@pytest.mark.parametrize(
    ("make", "word"),
    [
        (lambda: IPUInfeedQueue([1], prefetch_depth=-1), "prefetch_depth"),
        (lambda: IPUInfeedQueue([1], 0, 256), "prefetch_depth"),
        (lambda: IPUInfeedQueue([1], "in", 0, 0), "replication_factor"),
        (lambda: IPUInfeedQueue([1], -1), "device_ordinal"),
        (lambda: IPUInfeedQueue([1], "in", 0.5), "device_ordinal"),
        (lambda: IPUInfeedQueue([1]).get_next(), "infeed_queue"),
        (lambda: IPUOutfeedQueue(buffer_depth=0), "buffer_depth"),
        (lambda: IPUOutfeedQueue("out", replication_factor=0), "replication_factor"),
        (lambda: IPUOutfeedQueue(None, "0"), "device_ordinal"),
        (lambda: IPUOutfeedQueue("out", "all"), "outfeed_mode"),
        (lambda: IPUOutfeedQueue(True), "outfeed_mode"),
        (lambda: IPUOutfeedQueue().dequeue(), "enqueue"),
    ],
)
def test_bad_arguments(make, word):
    with pytest.raises(ValueError, match=word):
        make()


@pytest.mark.parametrize(("ipus", "axes"), [(1, ()), (4, (4,))])
def test_outfeed_shapes(ipus, axes, devices):
    configure(ipus, devices)
    every, last = IPUOutfeedQueue(), IPUOutfeedQueue("last", outfeed_all=False)

    def body(x):
        entry = jnp.full(2, 10 * x + ipu_ops.replication_index())
        return x + 1, every.enqueue(entry), last.enqueue(entry)

    assert not every.enqueued
    compile(lambda: repeat(3, body, [0]))
    assert every.enqueued
    expected = np.add.outer([0, 10, 20], np.arange(ipus)).repeat(2).reshape(3, *axes, 2)
    assert_array_equal(every.dequeue(), expected.astype(np.int32), strict=True)
    assert_array_equal(last.dequeue(), expected[-1].astype(np.int32), strict=True)
    assert every.dequeue(wait_for_completion=True).shape == (0, *axes, 2)
    with pytest.raises(errors.FailedPreconditionError):
        last.dequeue()


def test_entries_keep_their_nest_and_gather_across_runs():
    Pair = collections.namedtuple("Pair", "a b")
    outfeed = IPUOutfeedQueue()
    send = function(lambda x: outfeed.enqueue({"pair": Pair(x, [2 * x]), "constant": 7}))
    send(1), send(2)
    result = outfeed.dequeue()
    assert result["constant"].tolist() == [7, 7]
    assert (result["pair"].a.tolist(), result["pair"].b[0].tolist()) == ([1, 2], [2, 4])
    send(3)
    _ = outfeed.deleter
    assert outfeed.dequeue()["constant"].tolist() == []


def test_entries_of_another_shape_wait_for_the_next_dequeue():
    outfeed = IPUOutfeedQueue()
    for value in ([1, 2], [3, 4], [5]):
        compile(outfeed.enqueue, [value])
    assert [outfeed.dequeue().tolist() for _ in range(2)] == [[[1, 2], [3, 4]], [[5]]]


def test_last_keeps_only_the_newest_of_several_runs():
    outfeed = IPUOutfeedQueue(IPUOutfeedMode.LAST)
    for value in ([1, 2], [3], [4]):
        compile(outfeed.enqueue, [value])
    assert outfeed.dequeue().tolist() == [4]


def test_iterating_takes_one_entry_at_a_time():
    outfeed = IPUOutfeedQueue()
    compile(lambda: repeat(3, lambda x: (x + 1, outfeed.enqueue((x, -x))), [1]))
    assert next(outfeed) == (1, -1)
    assert list(outfeed) == [(2, -2), (3, -3)]
    assert list(outfeed) == []
    with pytest.raises(RuntimeError, match="ALL"):
        iter(IPUOutfeedQueue(IPUOutfeedMode.LAST))


def test_misuse_of_an_outfeed():
    outfeed = IPUOutfeedQueue()
    with pytest.raises(ValueError, match="two places"):
        compile(lambda: (outfeed.enqueue(1), outfeed.enqueue(2)))
    with pytest.raises(errors.InvalidArgumentError, match=r"\(0,\)"):
        compile(lambda: outfeed.enqueue(jnp.zeros(0)))
    with pytest.raises(RuntimeError, match="device code"):
        outfeed.enqueue(1)
    with pytest.raises(RuntimeError, match="host"):
        compile(outfeed.dequeue)


@pytest.mark.parametrize("enters", [False, True])
def test_a_generator_runs_in_the_store_that_it_feeds(enters, request):
    policy = ipu_ops.layers.Dense(1, name=f"policy_{request.node.callspec.id}")

    def rollouts():
        while True:
            with store if enters else contextlib.nullcontext():
                action = policy(np.zeros((1, 3)))
            yield action

    with ipu_ops.VariableStore() as store:
        policy(np.zeros((1, 3)))
        policy.variables[1].assign([100.0])
        assert copy(IPUInfeedQueue(rollouts()), 1).item() == 100


def test_a_generator_cannot_get_new_weights_for_a_variable_of_the_default_store():
    def rollouts():
        yield ipu_ops.get_variable("target_network", initializer=1.0).numpy()

    contextvars.Context().run(list, rollouts())
    with pytest.raises(errors.FailedPreconditionError, match=r"'target_network'.*default store"):
        copy(IPUInfeedQueue(rollouts()), 1)


@pytest.mark.parametrize(
    ("elements", "remedy"),
    [([0, 0.5], "Cast each element"), ([{"a": 0}, {"b": 0}], "the same structure")],
)
def test_an_unlike_element_gets_the_remedy_for_its_difference(elements, remedy):
    with pytest.raises(ValueError, match=remedy):
        copy(IPUInfeedQueue(iter(elements)), 2)


@pytest.mark.parametrize("run", [lambda fn: fn, function], ids=["on_host", "compiled"])
@pytest.mark.parametrize("shared", ["variable 'count'", "the random stream", None])
def test_a_generator_that_changes_what_its_loop_changes_is_refused(shared, run):
    def assign():
        count.assign_add(1)

    def read():
        return count + 0

    def draw():
        return jax.random.uniform(ipu_ops.next_rng_key())

    def rollouts():
        while True:
            with store:
                act()
            yield 1

    with ipu_ops.VariableStore() as store:
        count = ipu_ops.Variable(0, name="count")
        act = run({"variable 'count'": assign, "the random stream": draw}.get(shared, read))
        refused = pytest.raises(errors.FailedPreconditionError, match=f"generator changes {shared}")
        with refused if shared else contextlib.nullcontext():
            repeat(4, lambda *_: (assign(), draw())[1], [0.0], IPUInfeedQueue(rollouts()))
        assert shared or count.numpy() == 4


class Frame(list):
    """Like pandas', whose items are its columns' labels."""

    columns = shape = property(len)


@pytest.mark.parametrize("table", [{0: np.ones(2)}, Frame([0, 1])])
def test_a_table_is_not_fed_by_its_keys(table):
    with pytest.raises(TypeError, match="from_tensor_slices"):
        IPUInfeedQueue(table)


def test_a_dequeue_can_wait_for_the_running_program():
    outfeed, is_halfway, may_go_on = IPUOutfeedQueue(), threading.Event(), threading.Event()

    def generate():
        yield from map(np.float32, (0, 1))
        while not outfeed.enqueued or not outfeed.dequeue().size:
            may_go_on.wait(0.01)
        with pytest.raises(RuntimeError, match="generator cannot wait"):
            outfeed.dequeue(wait_for_completion=True)
        is_halfway.set()
        may_go_on.wait()
        yield from map(np.float32, (2, 3))

    infeed = IPUInfeedQueue(generate())
    with ThreadPoolExecutor() as pool:
        run = pool.submit(compile, lambda: repeat(4, outfeed.enqueue, infeed_queue=infeed))
        assert is_halfway.wait(60), run.exception(0)
        threading.Timer(0.1, may_go_on.set).start()
        assert outfeed.dequeue(wait_for_completion=True).tolist()[-2:] == [2, 3]
