"""Sharded state trains as a plain optax loop does, and each device holds only its part."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from support import ipu_options

import ipu_ops
from ipu_ops import optimizers
from ipu_ops.extend import Program, Snapshot, current_store

REPLICAS, ROWS = 4, 202
SHAPES = {"table": (ROWS, 8), "hidden": (8, 12), "head": (12, 3)}
_rng = np.random.default_rng(0)
START = {name: np.float32(_rng.normal(size=shape)) for name, shape in SHAPES.items()}
IDS = _rng.integers(ROWS, size=(4 * REPLICAS, 2), dtype=np.int32)


def embed(w, ids):
    return jnp.tanh(jnp.take(jnp.asarray(w["table"]), ids, axis=0) @ w["hidden"])


def head(w, hidden):
    return jnp.sin(hidden @ w["head"]).mean()


def rule():
    """The norm needs more than one device's part."""
    return optax.chain(optax.clip_by_global_norm(0.1), optax.adam(0.01, eps=1e-3))


@functools.cache
def in_plain_loop(window):
    @jax.jit
    def update(w, state, ids):
        grads = jax.grad(lambda w: window * head(w, embed(w, ids)))(w)
        updates, state = rule().update(grads, state, w)
        return optax.apply_updates(w, updates), state

    w, state = START, rule().init(START)
    for ids in IDS.reshape(-1, window * REPLICAS * 2):
        w, state = update(w, state, ids)
    return w


def configure(devices, sharded=None, ipus=REPLICAS):
    config = ipu_options(ipus, devices)
    config.shard_across_replicas = sharded
    config.configure_ipu_system()


def make_weights():
    return {name: ipu_ops.Variable(value, name=name) for name, value in START.items()}


def program_of(fn):
    return Program(lambda: (fn(), None), [], owner=fn)


def training(w, optimizer):
    infeed = ipu_ops.IPUInfeedQueue(list(IDS))

    def step(ids):
        optimizer.minimize(head(w, embed(w, ids)))

    return program_of(lambda: ipu_ops.repeat(4, step, infeed_queue=infeed) and [])


def arrays():
    return {name: x.array for name, x in Snapshot.view(current_store()).variables.items()}


def parts(ending):
    """Returns into how many parts each variable whose name has this ending is divided."""
    found = (x for name, x in arrays().items() if name.endswith(ending))
    return [x.size // x.addressable_shards[0].data.size for x in found]


def collectives(program):
    text = "\n".join(executable.as_text() for executable in program.compile())
    kinds = "all-reduce|all-gather|reduce-scatter|all-to-all"
    return re.findall(rf"= \(?(\w+\[[\d,]*\]).*? ({kinds})(?:-start)?\(", text)


def assert_weights(w, expected):
    for name, variable in w.items():
        assert_allclose(variable.numpy(), expected[name], atol=2e-6, err_msg=name)


@pytest.mark.parametrize(("sharded", "devices"), [("optimizer_state", 2), ("weights", 4)])
def test_the_option_divides_the_state_and_keeps_the_result(sharded, devices):
    configure(devices, sharded)
    w = make_weights()
    program = training(w, optimizers.CrossReplicaOptimizer(rule()))
    program()
    assert_weights(w, in_plain_loop(window=1))
    own = devices if sharded == "weights" else 1
    for name in ("table", "hidden", "head"):
        assert parts(name) == [own, devices, devices]
    found = collectives(program)
    assert (f"f32[{8 // devices},12]", "reduce-scatter") in found
    assert ((f"f32[{ROWS},8]", "all-gather") in found) == (sharded != "weights")


def test_accumulators_are_sharded_even_if_they_were_per_replica():
    configure(4)
    w = make_weights()
    totals = {f"{name}/GradientAccumulation/total": x for name, x in START.items()}
    optimizer = optimizers.CrossReplicaGradientAccumulationOptimizerV2(
        rule(), 2, replicated_optimizer_state_sharding=True
    )
    program = training(w, optimizer)
    for cell in program.cells:
        if cell.label.split("'")[1] in totals:  # As an unsharded run leaves them.
            copies = np.zeros((REPLICAS, *cell.aval.shape), np.float32)
            cell.stored = ipu_ops.extend.Stored(copies, ipu_ops.extend.Distribution.PER_REPLICA)
    program()
    assert_weights(w, in_plain_loop(window=2))
    assert parts("table") == [1, 4, 4]
    assert arrays()["head/GradientAccumulation/total"].shape == SHAPES["head"]
    assert parts("head/GradientAccumulation/total") == [4]


def test_each_pipeline_stage_shards_over_its_own_devices():
    configure(4, ipus=2 * REPLICAS)
    w, optimizer = make_weights(), optimizers.CrossReplicaOptimizer(rule())
    ipu_ops.pipeline(
        [lambda ids: embed(w, ids), lambda hidden: head(w, hidden)],
        gradient_accumulation_count=2,
        repeat_count=2,
        outfeed_queue=ipu_ops.IPUOutfeedQueue(),
        infeed_queue=ipu_ops.IPUInfeedQueue(list(IDS)),
        optimizer_function=lambda loss: ipu_ops.OptimizerFunctionOutput(optimizer, loss),
        replicated_optimizer_state_sharding=True,
        replicated_weight_sharding=True,
    )
    assert_weights(w, in_plain_loop(window=2))
    assert parts("table") == parts("head") == [2, 2, 2]
    assert arrays()["table"].devices().isdisjoint(arrays()["head"].devices())


def test_a_large_variable_that_stays_whole_is_named(caplog):
    configure(4, "weights")
    table = ipu_ops.Variable(np.ones((100_001, 3), np.float32), name="table")
    assert ipu_ops.compile(lambda: table[0, 0]) == [1]
    assert parts("table") == [1]
    assert re.search(r"'table' is not sharded.*\(100001, 3\).*multiple of 4", caplog.text)


def test_an_unknown_setting_is_refused():
    with pytest.raises(ValueError, match="'optimizer_state', 'weights' or None, got 'all'"):
        configure(1, "all")


@pytest.mark.parametrize("sharded", [None, "weights"])
def test_collectives_and_their_gradients_move_only_their_own_data(sharded):
    configure(4, sharded, ipus=8)
    scale, outfeed = ipu_ops.Variable(np.ones(40, np.float32)), ipu_ops.IPUOutfeedQueue()

    def exchange():
        x = jnp.arange(40.0) * scale * ipu_ops.replication_index()
        chunk = ipu_ops.reduce_scatter(x, 8)
        swapped = ipu_ops.all_to_all(x[:24].reshape(8, 3), 0, 0, 8)
        total = ipu_ops.cross_replica_sum(x[:7], 4)
        outfeed.enqueue([chunk, swapped, total, ipu_ops.gradients(chunk @ chunk, x)[0]])
        return []

    (program := program_of(exchange))()
    x = np.arange(8.0)[:, None] * np.arange(40)
    chunk, swapped, total, gradient = next(outfeed)
    assert_allclose(chunk, x.sum(0).reshape(8, 5))
    assert_allclose(swapped, x[:, :24].reshape(8, 8, 3).swapaxes(0, 1))
    assert_allclose(total, x[:, :7].reshape(2, 4, 7).sum(1).repeat(4, axis=0))
    assert_allclose(gradient, np.tile(2 * x.sum(0), (8, 1)))
    found = {*collectives(program)} - {("f32[40]", "all-gather")}  # That is the sharded weight.
    assert {kind for _, kind in found} == {
        "reduce-scatter",
        "all-to-all",
        "all-reduce",
        "all-gather",
    }
    assert {shape for shape, kind in found if kind == "all-gather"} == {"f32[8,5]"}  # The gradient.


def on_two_shards(w, optimizer, ids):
    with ipu_ops.ipu_shard(0):
        hidden = embed(w, ids)
    with ipu_ops.ipu_shard(1):
        loss = head(w, hidden)
    optimizer.minimize(loss)
    with ipu_ops.ipu_shard(0):
        ipu_ops.extend.check((ids >= 0).all(), "A negative id.")


def test_ipu_shard_keeps_weights_and_their_state_on_its_own_devices():
    configure(4, "optimizer_state", ipus=2 * REPLICAS)
    w, optimizer = make_weights(), optimizers.CrossReplicaOptimizer(rule())
    infeed = ipu_ops.IPUInfeedQueue([*IDS, *IDS[: REPLICAS - 1], -1 - IDS[0]])

    def step(ids):
        on_two_shards(w, optimizer, ids)

    with pytest.raises(ipu_ops.errors.InvalidArgumentError, match="A negative id"):
        ipu_ops.repeat(5, step, infeed_queue=infeed)
    assert_weights(w, in_plain_loop(window=1))  # The step that failed changed neither shard.
    homes = {name: {d.id for d in x.devices()} for name, x in arrays().items()}
    for name, home in {"table": {0, 2}, "hidden": {0, 2}, "head": {1, 3}}.items():
        assert [homes[key] for key in homes if key.endswith(name)] == [home] * 3
    assert parts("head") == [1, 2, 2]


def test_a_loop_over_shards_updates_in_place_unless_the_old_value_is_needed():
    configure(2, ipus=2)
    a, b = ipu_ops.Variable(np.zeros(64, np.float32)), ipu_ops.Variable(np.zeros(64, np.float32))

    def step(_):
        old = jnp.asarray(b)
        with ipu_ops.ipu_shard(0):
            a.assign_add(np.ones(64, np.float32))
        with ipu_ops.ipu_shard(1):
            b.assign_add(a)
        return old

    program = program_of(lambda: [ipu_ops.repeat(3, step, [np.zeros(64, np.float32)])])
    program()
    before = [cell.stored.array for cell in program.cells]
    (old,) = program()
    assert (a.numpy()[0], b.numpy()[0], old.array[0]) == (6, 21, 15)
    assert sorted(x.is_deleted() for x in before) == [False, True]
