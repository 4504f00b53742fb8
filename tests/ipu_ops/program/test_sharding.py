"""Which shard keeps what, and how many replicas that leaves."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import configure, variable_shards

import ipu_ops
from ipu_ops import automatic_sharding, get_variable, ipu_autoshard, ipu_shard, optimizers
from ipu_ops.partitions import balanced_cuts
from ipu_ops.program.program import Program


def shards_of(fn, ipus=4):
    """Traces a function of a batch, and gives the shard of each variable."""
    configure(ipus)
    with ipu_ops.VariableStore() as store:
        batch = jax.ShapeDtypeStruct((1, 8), np.float32)
        program = Program(lambda x: (jax.tree.leaves(fn(x)), None), [batch], owner=fn)
        return variable_shards(program, store.variables.values())


def count_replicas():
    return ipu_ops.cross_replica_sum(1)


def dense(name, x, width=8):
    with jax.named_scope(name):
        return jnp.tanh(x @ get_variable(name, (x.shape[-1], width)))


def train(loss, optimizer=None):
    (optimizer or optimizers.SGD(0.1)).minimize(loss)


@pytest.mark.parametrize(("shard", "replicas"), [(0, 8), (1, 4), (2, 2), (3, 2), (4, 1), (7, 1)])
def test_the_highest_shard_decides_the_replicas(shard, replicas):
    def program():
        before = count_replicas()
        with ipu_shard(shard):
            return before, count_replicas()

    configure(8)
    assert ipu_ops.compile(program) == [replicas, replicas]


@pytest.mark.parametrize(("mapping", "replicas"), [(None, 2), ([0, 0, 0], 8), ([1, 0, 1], 4)])
def test_a_pipelines_mapping_decides_the_replicas(mapping, replicas):
    configure(8)
    outfeed, stages = ipu_ops.IPUOutfeedQueue(), [count_replicas, jnp.abs, jnp.abs]
    ipu_ops.pipeline(stages, 1, outfeed_queue=outfeed, device_mapping=mapping)
    assert outfeed.dequeue().tolist() == [[replicas] * replicas]


def test_the_innermost_scope_wins_and_unmarked_work_follows_its_input():
    def program(x):
        with ipu_shard(1):
            with ipu_shard(3):
                x = dense("inner", x)
            x = dense("outer", x)
        return dense("after", x)

    assert shards_of(program) == {"inner": 3, "outer": 1, "after": 1}


@pytest.mark.parametrize("in_loop", [False, True])
@pytest.mark.parametrize(
    "optimizer",
    [
        optimizers.AdamOptimizer,
        lambda: optimizers.ShardedOptimizer(optimizers.MomentumOptimizer(0.1, 0.9)),
        lambda: optimizers.CrossReplicaOptimizer(
            optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1))
        ),
        lambda: optimizers.GradientAccumulationOptimizer(optimizers.AdamOptimizer(), 2, False),
        lambda: optimizers.LossScaleOptimizer(optax.adam(0.1)),
    ],
    ids=["adam", "sharded", "optax", "accumulation", "loss scale"],
)
def test_optimizer_state_follows_its_weight(optimizer, in_loop):
    def step(x):
        for shard in (2, 0, 3, 1):
            with ipu_shard(shard):
                x = dense(f"layer{shard}", x)
        train(x.sum(), optimizer())

    def loop(x):
        ipu_ops.repeat(2, lambda: step(x))

    found = {k: v for k, v in shards_of(loop if in_loop else step).items() if "layer" in k}
    assert len(found) >= 8
    assert [name for name, shard in found.items() if f"layer{shard}" not in name] == []


def chain(x, widths):
    for number, width in enumerate(widths):
        x = dense(f"w{number}", x, width)
    return x.sum()


def autoshard(num_shards, widths, **options):
    def program(x):
        loss = chain(x, widths)
        automatic_sharding(num_shards, x, loss, **options)
        train(loss)

    found = shards_of(program)
    return [found[f"w{number}"] for number in range(len(widths))]


@pytest.mark.parametrize(
    ("num_shards", "widths", "expected"),
    [
        (1, [8] * 2, [0, 0]),
        (2, [8] * 4, [0, 0, 1, 1]),
        (3, [8] * 6, [0, 0, 1, 1, 2, 2]),
        (4, [8] * 4, [0, 1, 2, 3]),
        (2, [64, 8, 8, 8, 8], [0, 1, 1, 1, 1]),
        (2, [8, 8, 8, 8, 32], [0, 0, 0, 0, 1]),
    ],
)
def test_automatic_shards_are_consecutive_and_balanced(num_shards, widths, expected):
    assert autoshard(num_shards, widths) == expected


@settings(max_examples=200)
@given(st.integers(1, 4), st.lists(st.integers(0, 99), min_size=1, max_size=8), st.data())
def test_no_other_cuts_make_the_largest_shard_smaller(shards, costs, data):
    points = [point for point in range(1, len(costs)) if data.draw(st.booleans())]
    choices = list(itertools.combinations_with_replacement([*points, len(costs)], shards - 1))

    def largest(cuts):
        return max(piece.sum() for piece in np.split(np.array(costs), cuts))

    cuts = tuple(balanced_cuts(costs, points, shards))
    assert cuts in choices
    assert largest(cuts) == min(map(largest, choices))


@pytest.mark.parametrize(("frozen", "expected"), [(True, [0, 0, 1, 1]), (False, [0, 1, 1, 1])])
def test_activations_count_unless_the_model_is_frozen(frozen, expected):
    def program(x):
        y = jnp.sin(dense("a", x) * np.ones((500, 1))).sum(0)
        y = jnp.sin(y * np.ones((500, 1))).sum(0)
        y = dense("d", dense("c", dense("b", y)))
        automatic_sharding(2, x, y, frozen_inference=frozen)
        return y

    assert list(shards_of(program).values()) == expected


def test_no_cut_parts_a_filtered_edge():
    def is_kept(edge):
        return edge[0].startswith(("w0/", "w1/"))

    assert autoshard(2, [8] * 4, edge_filter=is_kept) == [0, 0, 0, 1]


def test_no_cut_parts_the_uses_of_a_weight():
    def program(x):
        w = get_variable("tied", (8, 8))
        y = dense("last", dense("middle", x @ w) @ w.T)
        automatic_sharding(4, x, y)
        return y

    found = shards_of(program)
    assert found["tied"] == found["middle"] < found["last"]


def test_dropout_does_not_tie_layers_together():
    def program(x):
        y = x
        for name in "ab":
            y = ipu_ops.layers.Dropout(0.5)(dense(name, y), training=True)
        automatic_sharding(2, {"x": x}, y)
        return y

    assert shards_of(program) == {"a": 0, "b": 1}


def test_ipu_autoshard_limits_the_region():
    def program(x):
        y = dense("before", dense("wide", x, 64))
        with ipu_autoshard():
            y = chain(y, [8, 8])
        automatic_sharding(2, x, y)
        return y

    assert shards_of(program) == {"wide": 0, "before": 0, "w0": 0, "w1": 1}


def test_too_few_cuts_leave_shards_empty_and_keep_the_replicas():
    def program(x):
        automatic_sharding(4, x, y := x + 1)
        return y, count_replicas()

    configure(8)
    assert ipu_ops.compile(program, [1.0]) == [2, 2]
    assert autoshard(4, [8] * 3, edge_filter=lambda _: True) == [0, 0, 0]


def test_automatic_sharding_does_not_change_training(devices):
    def weights(num_shards):
        def step(x):
            loss = chain(x, [4, 4, 4])
            automatic_sharding(num_shards, [x], [loss])
            train(loss, optimizers.AdamOptimizer(0.1))
            return x

        configure(num_shards, devices)
        with ipu_ops.VariableStore():
            ipu_ops.compile(lambda x: ipu_ops.repeat(3, step, [x]), [np.ones((2, 4))])
            return [weight.numpy() for weight in ipu_ops.trainable_variables()]

    np.testing.assert_allclose(weights(4), weights(1), rtol=1e-6)


@pytest.mark.parametrize(
    ("program", "error", "message"),
    [
        (lambda x: ipu_shard(-1).__enter__(), ValueError, "negative, got -1"),
        (lambda x: ipu_shard(0.5).__enter__(), TypeError, "integer"),
        (lambda x: automatic_sharding(0, x, x + 1), ValueError, "at least 1, got 0"),
        (lambda x: automatic_sharding(2, np.ones(2), x + 1), ValueError, "`input_ts`"),
        (lambda x: automatic_sharding(2, x, 1.0), ValueError, "`loss_ts`"),
        (lambda x: automatic_sharding(8, x, x + 1), ipu_ops.errors.InternalError, "8 IPUs.*has 4"),
    ],
)
def test_mistakes(program, error, message):
    with pytest.raises(error, match=message):
        shards_of(program)


def test_automatic_sharding_needs_device_code():
    with pytest.raises(RuntimeError, match="only in device code"):
        automatic_sharding(2, 1.0, 2.0)
