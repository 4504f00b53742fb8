"""A lookup's gradient gives the weights of a plain dense loop, without work on the whole table."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose
from sparse_support import work_on_whole
from support import configure

import ipu_ops
from ipu_ops import Dataset, IPUInfeedQueue, Variable, extend, layers, optimizers
from ipu_ops.nn import embedding_lookup

pytestmark = pytest.mark.usefixtures("default_emitter")

ROWS, WIDTH, BATCH = 1013, 3, 6
RANDOM = np.random.default_rng(0)
TABLE = RANDOM.normal(size=(ROWS, WIDTH)).astype(np.float32)
# Few ids, so that they repeat within a batch, across replicas and across steps.
IDS = RANDOM.choice([0, 1, 5, 77, 300, 301, 640, 900, ROWS - 1], (16, BATCH)).astype(np.int32)


def loss_of(rows):
    return jnp.mean(jnp.sin(rows * 2.0))


def lazy_adam(rate):
    def update(grad, state, _):
        t, m, v = state
        used, t = (grad != 0).any(1, keepdims=True), t + 1
        m = np.where(used, 0.9 * m + 0.1 * grad, m)
        v = np.where(used, 0.999 * v + 0.001 * grad**2, v)
        step = rate * np.sqrt(1 - 0.999**t) / (1 - 0.9**t) * m / (np.sqrt(v) + 1e-8)
        return -step * used, (t, m, v)

    return optax.GradientTransformation(lambda _: (0, 0, 0), update)


def clipped(transformation):
    return optax.chain(optax.clip_by_global_norm(0.1), optax.clip(0.03), transformation)


RULES = {
    "descent": (lambda: optimizers.GradientDescentOptimizer(0.5), optax.sgd(0.5)),
    "adagrad": (lambda: optimizers.AdagradOptimizer(0.5), optax.adagrad(0.5, eps=0)),
    "lazy adam": (lambda: optimizers.LazyAdamOptimizer(0.1), lazy_adam(0.1)),
    "optax": (
        lambda: optimizers.OptaxOptimizer(clipped(optax.adagrad(0.5))),
        clipped(optax.adagrad(0.5)),
    ),
}


def plain_loop(transformation, batches_per_update=1, loss=lambda t, ids: loss_of(t[ids])):
    table, state = TABLE, transformation.init(TABLE)
    gradient = jax.jit(jax.grad(loss))
    for ids in IDS.reshape(-1, batches_per_update * BATCH):
        update, state = transformation.update(gradient(table, ids), state, table)
        table = table + update
    return table


def feed():
    return IPUInfeedQueue(Dataset.from_tensor_slices(IDS))


def run(fn):
    program = extend.Program(lambda: (fn(), ([], None))[1], [], owner=fn)
    program()
    return program


def train(step, replicas=1):
    infeed = feed()
    return run(lambda: ipu_ops.repeat(len(IDS) // replicas, step, [], infeed))


def minimizing(optimizer, table):
    return lambda ids: optimizer.minimize(loss_of(embedding_lookup(table, ids)))


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(("replicas", "devices", "window"), [(1, 1, 1), (4, 2, 2)])
def test_replicas_and_accumulation(rule, replicas, devices, window):
    configure(replicas, devices)
    table, (make, reference) = Variable(TABLE), RULES[rule]
    optimizer = optimizers.CrossReplicaOptimizer(make())
    if window > 1:
        optimizer = optimizers.GradientAccumulationOptimizerV2(
            optimizer, window, reduction_method="mean"
        )
    program = train(minimizing(optimizer, table), replicas)
    assert_allclose(table, plain_loop(reference, replicas * window), atol=2e-5)
    assert not work_on_whole(program, ROWS)


def test_wrappers_in_any_order():
    configure(2)
    table, optimizer = Variable(TABLE), optimizers.AdagradOptimizer(0.5)
    for method in ("running_mean", "mean"):
        optimizer = optimizers.GradientAccumulationOptimizerV2(
            optimizer, 2, reduction_method=method
        )
    optimizer = optimizers.LossScaleOptimizer(optimizers.CrossReplicaOptimizer(optimizer))
    program = train(minimizing(optimizer, table), 2)
    assert_allclose(table, plain_loop(optax.adagrad(0.5, eps=0), 8), atol=1e-5)
    assert not work_on_whole(program, ROWS)


@pytest.mark.parametrize("devices", [1, 4])
def test_pipeline(devices):
    configure(4, devices)
    table, infeed = Variable(TABLE), feed()
    optimizer = optimizers.CrossReplicaOptimizer(optimizers.AdagradOptimizer(0.5))
    program = run(
        lambda: ipu_ops.pipeline(
            [lambda ids: embedding_lookup(table, ids), loss_of],
            4,
            repeat_count=2,
            infeed_queue=infeed,
            optimizer_function=lambda loss: ipu_ops.OptimizerFunctionOutput(optimizer, loss),
            reduction_method="mean",
            outfeed_queue=ipu_ops.IPUOutfeedQueue(),
        )
    )
    assert_allclose(table, plain_loop(optax.adagrad(0.5, eps=0), 8), atol=1e-5)
    assert not work_on_whole(program, ROWS)


def start(*_):
    return jnp.asarray(TABLE)


@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.Embedding(ROWS, WIDTH, ipu_ops.constant_initializer(TABLE)),
        lambda: layers.Flax(nn.Embed(ROWS, WIDTH, embedding_init=start)),
        lambda: layers.Flax(nnx.Embed(ROWS, WIDTH, embedding_init=start, rngs=nnx.Rngs(0))),
    ],
    ids=["keras", "linen", "nnx"],
)
def test_layers_with_clipping_between_the_two_halves(make):
    layer, optimizer = make(), optimizers.SGD(0.5)

    def step(ids):
        # Two lookups, of different shapes.
        loss = (loss_of(layer(ids[:2])) + 2 * loss_of(layer(ids[2:].reshape(2, 2)))) / 3
        grads, variables = zip(*optimizer.compute_gradients(loss), strict=True)
        grads, _ = optimizers.clip_by_global_norm(grads, 0.1)
        grads = [jnp.clip(grad, -0.03, 0.03) for grad in grads]
        return optimizer.apply_gradients(zip(grads, variables, strict=True))

    program = train(step)
    assert_allclose(layer.variables[0], plain_loop(clipped(optax.sgd(0.5))), atol=1e-5)
    assert not work_on_whole(program, ROWS)


@pytest.mark.parametrize(
    "transformation",
    [optax.adam(0.1), optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.5))],
    ids=["adam", "decay"],
)
def test_rules_that_move_unused_rows_still_do(transformation):
    configure(2)
    table = Variable(TABLE)
    train(minimizing(optimizers.CrossReplicaOptimizer(transformation), table), 2)
    assert_allclose(table, plain_loop(transformation, 2), atol=2e-5)


@pytest.mark.parametrize(
    "loss",
    [
        lambda t, ids: loss_of(t[ids]) + 1e-3 * jnp.sum(t * t),
        lambda t, ids: loss_of(t[ids] @ t.T),
        lambda t, ids: loss_of(t[ids, 1]),
        lambda t, ids: loss_of(t[ids - ROWS]),
        lambda t, ids: loss_of(t.at[ids * 2].get(mode="clip")),
        lambda t, ids: loss_of(t.at[ids * 2].get(mode="fill", fill_value=0)),
        lambda t, ids: loss_of(jax.vmap(lambda i: t[i])(ids)),
        lambda t, ids: loss_of(jax.checkpoint(lambda t: t[ids])(t)),
        lambda t, ids: loss_of(jax.lax.map(lambda i: t[i], ids.reshape(-1, 2))),
    ],
    ids=["penalty", "tied", "column", "negative", "clip", "fill", "vmap", "checkpoint", "scan"],
)
def test_other_uses_of_a_table(loss):
    table = Variable(TABLE)
    optimizer = optimizers.GradientAccumulationOptimizerV2(optimizers.SGD(0.5), 2)
    train(lambda ids: optimizer.minimize(loss(jnp.asarray(table), ids)))

    def summed(t, ids):
        return loss(t, ids[:BATCH]) + loss(t, ids[BATCH:])

    assert_allclose(table, plain_loop(optax.sgd(0.5), 2, summed), atol=1e-5)


def test_unlike_steps_share_a_window():
    table = Variable(TABLE)
    optimizer = optimizers.GradientAccumulationOptimizerV2(optimizers.SGD(0.5), 2)
    step = minimizing(optimizer, table)
    train(lambda ids: ipu_ops.cond(ids[0] < 300, lambda: step(ids), lambda: step(ids[:2])))

    def summed(t, ids):
        halves = ids.reshape(2, BATCH)
        return sum(jnp.where(x[0] < 300, loss_of(t[x]), loss_of(t[x[:2]])) for x in halves)

    assert_allclose(table, plain_loop(optax.sgd(0.5), 2, summed), atol=1e-5)


def test_half_precision_table_keeps_small_updates():
    table = Variable(TABLE.astype(np.float16))
    before, optimizer = np.float32(table), optimizers.SGD(2e-3)
    program = train(lambda ids: optimizer.minimize(embedding_lookup(table, ids).sum()))
    total = np.float32(table) + optimizer.get_slot(table, "remainder")
    counts = np.bincount(IDS.ravel(), minlength=ROWS)
    assert_allclose(total, before - 2e-3 * counts[:, None], atol=1e-5)
    assert not work_on_whole(program, ROWS)


def test_a_step_with_a_bad_id_changes_nothing():
    table, optimizer = Variable(TABLE), optimizers.AdagradOptimizer(0.5)
    with pytest.raises(ipu_ops.errors.InvalidArgumentError, match=f"The id {ROWS} is outside"):
        ipu_ops.compile(minimizing(optimizer, table), [np.array([3, ROWS])])
    np.testing.assert_array_equal(table, TABLE)


def test_repeated_ids_of_a_half_precision_table_are_summed_in_float32():
    table, optimizer = Variable(np.zeros(5000, jnp.bfloat16)), optimizers.SGD(1.0)
    ids = np.full(1024, 7)
    ipu_ops.compile(lambda ids: optimizer.minimize(table.astype(np.float32)[ids].sum()), [ids])
    assert (table.numpy()[7], np.count_nonzero(table.numpy())) == (-1024, 1)


def test_a_penalty_on_the_gradient_of_a_float64_table():
    table, optimizer = Variable(TABLE[:, 0], dtype=np.float64), optimizers.SGD(1.0)

    def step(ids):
        (grad,) = ipu_ops.gradients(loss_of(table[ids]), table)
        return optimizer.minimize((grad**2).sum())

    ipu_ops.compile(step, [IDS[0]])
    penalty = jax.grad(lambda t: (jax.grad(lambda t: loss_of(t[IDS[0]]))(t) ** 2).sum())
    assert_allclose(table, TABLE[:, 0] - penalty(TABLE[:, 0]), atol=1e-5)
