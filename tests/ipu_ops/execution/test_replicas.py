import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import configure, need_devices

from ipu_ops import (
    Dataset,
    IPUInfeedQueue,
    IPUOutfeedMode,
    IPUOutfeedQueue,
    Variable,
    VariableStore,
    all_gather,
    compile,
    cond,
    cross_replica_sum,
    errors,
    function,
    next_rng_key,
    repeat,
    replication_index,
    while_loop,
)
from ipu_ops.devices.layout import Layout, count_replicas


def copies(variable, replicas=4):
    return compile(lambda: all_gather(variable, replicas))[0].tolist()


@pytest.mark.parametrize(("ipus", "shards", "replicas"), [(8, 1, 8), (8, 3, 2), (4, 4, 1)])
def test_replica_count(ipus, shards, replicas):
    assert count_replicas(ipus=ipus, shards=shards) == replicas


def test_too_few_ipus():
    with pytest.raises(errors.InternalError, match=r"takes 4 IPUs.*has 2"):
        count_replicas(ipus=2, shards=3)


@pytest.mark.parametrize(("replicas", "available", "used"), [(16, 8, 8), (2, 8, 2), (8, 3, 2)])
def test_each_device_gets_equally_many_replicas(replicas, available, used):
    need_devices(available)
    assert len(Layout.fit(replicas, tuple(jax.devices()[:available])).devices) == used


def test_four_devices_hold_two_replicas_each():
    configure(8, 4)
    own, shared = Variable(0), Variable(0)
    compile(lambda: (own.assign(replication_index()), shared.assign(cross_replica_sum(own))))

    def by_device(variable):
        return {s.device: s.data.tolist() for s in variable._cell.stored.array.addressable_shards}

    devices = jax.devices()[:4]
    assert by_device(own) == dict(zip(devices, [[0, 1], [2, 3], [4, 5], [6, 7]], strict=True))
    assert by_device(shared) == dict.fromkeys(devices, 28)


def test_replicas_drift_apart_and_the_host_sees_the_first(devices):
    configure(4, devices)
    w = Variable(10)
    step = function(lambda: (w.assign_add(replication_index() + 1), jnp.asarray(w))[1])
    assert [step(), step(), int(w)] == [11, 12, 12]
    assert copies(w) == [12, 14, 16, 18]
    w.assign(1)
    assert copies(w) == [1] * 4


def test_copies_survive_a_change_of_devices_but_not_of_replicas():
    configure(4, 4)
    w = Variable(0)
    compile(lambda: w.assign(replication_index() + 5))
    configure(4, 2)
    compile(lambda: w.assign_add(1))
    assert copies(w) == [6, 7, 8, 9]
    configure(2, 1)
    assert copies(w, 2) == [6, 6]


def test_cond_that_differs_between_replicas(devices):
    configure(4, devices)
    infeed, outfeed, w = IPUInfeedQueue(Dataset.range(100)), IPUOutfeedQueue(), Variable(0)

    def body(i):
        def chosen():
            x = infeed._dequeue()
            w.assign_add(x)
            return outfeed.enqueue(cross_replica_sum(x))

        return i + 1, cond(replication_index() > i, chosen, lambda: w.assign_sub(100))

    compile(lambda: repeat(5, body, [0]))
    assert outfeed.dequeue().tolist() == [[0, 6, 6, 6], [0, 0, 22, 22], [0, 0, 0, 38]]
    assert copies(w) == [-500, 1 - 400, 2 + 6 - 300, 3 + 7 + 11 - 200]
    assert compile(infeed._dequeue) == [12]


def test_both_sides_of_a_cond_read_the_same_step(devices):
    configure(4, devices)
    infeed, outfeed = IPUInfeedQueue(Dataset.range(8)), IPUOutfeedQueue()

    def body():
        x = cond(replication_index() < 2, infeed._dequeue, lambda: -infeed._dequeue())
        return outfeed.enqueue(x)

    compile(lambda: repeat(2, body))
    assert outfeed.dequeue().tolist() == [[0, 1, -2, -3], [4, 5, -6, -7]]


def test_while_loop_whose_length_differs_between_replicas(devices):
    configure(4, devices)
    infeed, w = IPUInfeedQueue(Dataset.range(100)), Variable(0)
    every, last = IPUOutfeedQueue(), IPUOutfeedQueue(IPUOutfeedMode.LAST)

    def body(i, x):
        return i + 1, w.assign_add(cross_replica_sum(x)), every.enqueue(x), last.enqueue(x)

    def program():
        return all_gather(while_loop(lambda i: i < replication_index(), body, [0], infeed), 4)

    assert compile(program)[0].tolist() == [0, 1, 2, 3]
    assert every.dequeue().tolist() == [[0, 1, 2, 3], [0, 0, 6, 7], [0, 0, 0, 11]]
    assert last.dequeue().tolist() == [0, 1, 6, 11]
    assert copies(w) == [0, 6, 6 + 22, 6 + 22 + 38]
    assert compile(infeed._dequeue) == [12]


def test_a_loop_ends_once_the_replicas_that_entered_it_are_done(devices):
    configure(4, devices)

    def program():
        index = replication_index()

        def climb():  # Replica 0 would never get there.
            return while_loop(lambda x: x < 5, lambda x: x + index, [0])

        return all_gather(cond(index > 0, climb, lambda: -1), 4)

    assert compile(program)[0].tolist() == [-1, 5, 6, 6]


def test_random_keys_differ_by_replica_but_not_by_layout():
    def program():
        key = cond(replication_index() % 2 == 0, next_rng_key, next_rng_key)
        key = repeat(replication_index(), lambda key: key, [key])
        return all_gather(jax.random.key_data(key)[0], 4)

    draws = []
    for devices in (1, 4):
        configure(4, devices)
        with VariableStore():
            draws.append(compile(program)[0].tolist())
    assert draws[0] == draws[1]
    assert len(np.unique(draws)) == 4
