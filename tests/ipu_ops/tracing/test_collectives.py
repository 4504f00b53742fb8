import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import configure

from ipu_ops import (
    IPUInfeedQueue,
    IPUOutfeedQueue,
    Variable,
    all_gather,
    all_to_all,
    compile,
    cross_replica_mean,
    cross_replica_sum,
    errors,
    extend,
    gradients,
    reduce_scatter,
    replication_index,
)


def on_replicas(fn, inputs):
    """Gives replica r `inputs[r]`, and stacks the results."""
    infeed, outfeed = IPUInfeedQueue(list(inputs)), IPUOutfeedQueue()
    compile(lambda: outfeed.enqueue(fn(infeed._dequeue())))
    entry = next(outfeed)
    return entry if len(inputs) > 1 else jax.tree.map(lambda x: x[None], entry)


def to_each(total, k):
    return jnp.stack([total] * k)


def chunks(total, k):
    return jnp.pad(total.ravel(), (0, -total.size % k)).reshape(k, -1)


# Each op on one replica's [k, 3] matrix, and what it does to a whole group's [k, k, 3].
OPS = {
    "sum": (lambda x, k: cross_replica_sum(x, k, name="n"), lambda g, k: to_each(g.sum(0), k)),
    "mean": (lambda x, k: cross_replica_mean(x, k, name="n"), lambda g, k: to_each(g.mean(0), k)),
    "gather": (lambda x, k: all_gather(x, k, name="n"), to_each),
    "scatter": (
        lambda x, k: reduce_scatter(x.ravel()[1:], k, name="n"),
        lambda g, k: chunks(g.sum(0).ravel()[1:], k),
    ),
    "scatter_mean": (
        lambda x, k: reduce_scatter(x[0], k, "COLLECTIVE_OP_MEAN"),
        lambda g, k: chunks(g.mean(0)[0], k),
    ),
    "swap": (lambda x, k: all_to_all(x, 0, 0, k, name="n"), lambda g, k: g.swapaxes(0, 1)),
    "swap_axes": (
        lambda x, k: all_to_all(x.T, -1, 0, k),
        lambda g, k: g.swapaxes(0, 1).reshape(k, -1, 1),
    ),
}


@pytest.mark.parametrize(("replicas", "k"), [(1, 1), (4, 4), (4, 2), (8, 4), (4, 1), (12, 2)])
def test_values_and_gradients_match_the_maths_on_whole_groups(replicas, k, devices):
    configure(replicas, devices)
    data = np.random.default_rng(0).normal(size=(replicas, k, 3)).astype(np.float32)

    def program(x):
        ys = {name: op(x, k) for name, (op, _) in OPS.items()}
        scale = replication_index() + 1
        return {name: (y, gradients(scale * jnp.sin(y), x)[0]) for name, y in ys.items()}

    def expected(reference):
        def whole(xs):
            return jnp.concatenate([reference(group, k) for group in xs.reshape(-1, k, k, 3)])

        def total_loss(xs):
            return jnp.sin(whole(xs)).reshape(replicas, -1).sum(1) @ np.arange(1, replicas + 1)

        return whole(data), jax.grad(total_loss)(data)

    results = on_replicas(program, data)
    references = jax.jit(lambda: {name: expected(fn) for name, (_, fn) in OPS.items()})()
    for name in OPS:
        for actual, desired in zip(results[name], references[name], strict=True):
            assert_allclose(actual, desired, atol=2e-5, err_msg=name, strict=True)


def test_replicas_whose_batches_differ_in_shape():
    configure(2)
    found, steps = Variable(np.zeros(7, np.float32)), extend.UnevenSteps(window=1, replicas=2)

    def step(_, batch):
        x = batch.sum(0)
        swapped, gathered = all_to_all(x, 0, 0, 2), all_gather(x, 2)
        grads = gradients(swapped * jax.lax.stop_gradient(x[0]), x) + gradients(gathered**2, x)
        found.assign(jnp.concatenate([swapped, reduce_scatter(x, 2), *grads]))

    batches = [np.float32([[1, 1], [0, 1]]), np.float32([[10, 20]])]
    programs = [steps.trace(step, [], [jax.typeof(x)], owner=step) for x in batches]
    list(steps.run([[(p, [x], len(x)) for p, x in zip(programs, batches, strict=True)]], []))
    rows = extend.Snapshot.of({"found": found}).variables["found"].array
    assert rows.tolist() == [[1, 10, 11, 1, 10, 4, 8], [2, 20, 22, 1, 10, 40, 80]]


def test_reduce_scatter_pads_with_zeros(devices):
    configure(2, devices)
    result = on_replicas(lambda x: reduce_scatter(x, 2), np.array([[1, 2, 3], [10, 20, 30]]))
    assert result.tolist() == [[11, 22], [33, 0]]


def test_a_replicated_loss_gives_k_times_the_local_gradient(devices):
    configure(4, devices)
    assert compile(lambda x: gradients(cross_replica_sum(3 * x), x), [1.0]) == [12]


def test_constants_integers_booleans_and_lists(devices):
    configure(4, devices)

    def program():
        index = replication_index()
        return {
            "sums": [cross_replica_sum(1), cross_replica_sum(1.5, 2), cross_replica_sum(index > 0)],
            "mean": cross_replica_mean(index),
            "gathered": all_gather([index, index > 1], 4),
            "constant": all_gather(7, 2),
            "scattered": reduce_scatter([jnp.ones(4), jnp.ones(8)], 4),
        }

    assert jax.tree.map(np.ndarray.tolist, compile(program)) == {
        "sums": [4, 3, 3],
        "mean": 1.5,
        "gathered": [[0, 1, 2, 3], [False, False, True, True]],
        "constant": [7, 7],
        "scattered": [[4], [4, 4]],
    }


def test_a_float16_mean_does_not_overflow_on_the_way(devices):
    configure(4, devices)
    data = np.full(4, 30_000, np.float16)
    for result in on_replicas(lambda x: (cross_replica_mean(x), cross_replica_mean(x, 4)), data):
        assert_array_equal(result, data, strict=True)


def test_collectives_inside_jax_transformations(devices):
    configure(4, devices)

    def program(x):
        return (
            jax.jit(cross_replica_sum)(x),
            jax.vmap(lambda y: all_gather(y, 4).sum())(x),
            jax.lax.scan(lambda _, y: (None, cross_replica_sum(y)), None, x)[1],
            jax.grad(lambda y: cross_replica_sum(y) @ x)(x),
            jax.lax.cond(x[0] > 1, cross_replica_sum, lambda y: cross_replica_mean(y) * 4, x),
        )

    for result in on_replicas(program, np.arange(8.0).reshape(4, 2)):
        assert result.tolist() == [[12, 16]] * 4


def test_on_the_host_there_is_one_replica():
    assert (cross_replica_sum(2), cross_replica_mean(2), replication_index()) == (2, 2, 0)


@pytest.mark.parametrize(
    ("op", "error", "message"),
    [
        (lambda x: cross_replica_sum(x, 3), errors.InvalidArgumentError, "3 replicas.*has 4"),
        (lambda x: all_gather(x, 8), errors.InvalidArgumentError, "8 replicas.*has 4"),
        (lambda x: cross_replica_mean(x, 0), ValueError, "at least 1"),
        (lambda x: reduce_scatter(x, 4), ValueError, "vector"),
        (lambda x: reduce_scatter(x[0], 4, "max"), ValueError, "COLLECTIVE_OP_ADD"),
        (lambda x: all_to_all(x, 0, 1, 4), ValueError, r"4 replicas.*\(2, 4\)"),
        (lambda x: all_to_all(x, 1, 2, 4), ValueError, "concat_dimension"),
        (
            lambda x: jax.lax.while_loop(
                lambda i: i < 9, cross_replica_sum, replication_index() + 1
            ),
            errors.UnimplementedError,
            "ipu_ops.while_loop",
        ),
    ],
)
def test_errors(op, error, message):
    configure(4)
    with pytest.raises(error, match=message):
        compile(op, [np.ones((2, 4))])
