"""A check that fails on the device is raised on the host, and its step leaves nothing behind."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from estimator_support import estimator, variables
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from support import configure

import ipu_ops
from ipu_estimator import EstimatorSpec
from ipu_ops import errors, losses, nn, optimizers
from ipu_ops.execution import traffic
from ipu_ops.tracing.checks import check, checked

TABLE = np.arange(8, dtype=np.float32).reshape(4, 2)


def refused(id):
    return pytest.raises(errors.InvalidArgumentError, match=f"id {id} is outside .* of 4 rows")


def row_sum(ids, table=TABLE):
    return nn.embedding_lookup(table, ids).sum()


def infeed(values):
    return ipu_ops.IPUInfeedQueue(ipu_ops.Dataset.from_tensor_slices(np.int32(values)))


def _in_while(ids):
    def step(state):
        return state[0] + 1, state[1] + row_sum(ids[state[0]])

    return lax.while_loop(lambda state: state[0] < len(ids), step, (0, 0.0))[1]


def _in_condition(ids):
    def goes_on(i):
        return (row_sum(ids[i]) != -1) & (i < len(ids) - 1)

    return lax.while_loop(goes_on, lambda i: i + 1, 0) * 0 + jnp.asarray(TABLE)[ids].sum()


def _in_batched_while(ids):
    def one(id):
        return lax.while_loop(lambda total: total <= 0 * id, lambda x: x + row_sum(id), 0.0)

    return jax.vmap(one)(ids).sum()


def _in_backward_rule(ids):
    identity = jax.custom_vjp(lambda x, ids: x)
    identity.defvjp(lambda x, ids: (x, ids), lambda ids, g: (g * row_sum(ids), None))
    return jax.grad(identity)(1.0, ids)


def _in_custom_jvp(ids):
    scaled = jax.custom_jvp(lambda x, ids: x * row_sum(ids))
    scaled.defjvp(lambda primals, tangents: (scaled(*primals), tangents[0]))
    return scaled(1.0, ids)


def _in_scan(ids):
    return lax.scan(lambda total, id: (total + row_sum(id), id), 0.0, ids)[0]


def _differentiated(fn):
    return lambda ids: jax.grad(lambda x: x * fn(ids))(1.0)


WAYS = {
    "plain": row_sum,
    "jit": jax.jit(row_sum),
    "vmap": lambda ids: jax.vmap(row_sum)(ids).sum(),
    "scan": _in_scan,
    "while": _in_while,
    "while's condition": _in_condition,
    "vmap of while": _in_batched_while,
    "cond": lambda ids: lax.cond(ids[0] >= 0, row_sum, lambda _: 0.0, ids),
    "grad": lambda ids: (jax.grad(row_sum, 1)(ids, TABLE) * TABLE).sum(),
    "grad of scan": _differentiated(_in_scan),
    "grad of remat": lambda ids: jax.grad(jax.checkpoint(lambda x: x * row_sum(ids)))(1.0),
    "custom_jvp": _in_custom_jvp,
    "custom_vjp": _in_backward_rule,
}


@pytest.mark.parametrize("way", WAYS)
def test_the_first_bad_id_is_named_under_each_transformation(way):
    run = ipu_ops.function(WAYS[way])
    with refused(7):
        run(np.int32([1, 7, -2]))
    assert run(np.int32([1, 3, 3])) == TABLE[[1, 3, 3]].sum()


@pytest.mark.parametrize("way", ["plain", "vmap", "grad"])
def test_the_host_raises_at_once(way):
    with refused(7):
        WAYS[way](jnp.int32([1, 7, -2]))


@pytest.mark.parametrize("way", ["plain", "vmap", "scan"])
def test_plain_jit_fails_with_the_message(way):
    run = jax.jit(WAYS[way])
    assert run(np.int32([1, 2])) == TABLE[1:3].sum()
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="id 7 is outside"):
        run(np.int32([1, 7])).block_until_ready()


def test_plain_jax_export_gives_nan():
    exported = jax.export.export(jax.jit(row_sum))(np.int32([0]))
    assert exported.call(np.int32([1])) == 5
    assert np.isnan(exported.call(np.int32([4])))


def test_a_result_that_nothing_uses_is_not_checked():
    def run(ids):
        row_sum(ids)
        return ids + 1

    assert ipu_ops.function(run)(9) == 10


def test_a_check_with_no_value_is_kept_and_chooses_its_error():
    def run(x):
        check(x < 2, "{x} at {place} is too big", error=OverflowError, x=x, place=np.arange(3))
        return x

    with pytest.raises(OverflowError, match=r"^2\.5 at 1 is too big$"):
        ipu_ops.compile(run, [np.float16([1, 2.5, 3])])


@pytest.mark.parametrize(
    ("dtype", "value"), [("uint32", 2**32 - 1), ("int8", -128), ("int64", 2**40 + 1)]
)
def test_an_id_is_named_exactly(dtype, value):
    ids = np.array([0, value], dtype)
    for run in row_sum, ipu_ops.function(row_sum):
        with refused(value):
            run(ids)
    with pytest.raises(errors.InvalidArgumentError, match=f"label {value} "):
        nn.sparse_softmax_cross_entropy_with_logits(ids, TABLE[:2])


def test_the_earlier_of_two_checks_is_raised():
    def run(x):
        return checked(checked(x, x < 5, "first: {x}", x=x), x < 3, "second")

    run = ipu_ops.function(run)
    for value, message in (6, "first: 6"), (4, "second"):
        with pytest.raises(errors.InvalidArgumentError, match=f"^{message}$"):
            run(value)


GUARDS = {
    "cond": lambda id: ipu_ops.cond(id < 4, lambda: row_sum(id), lambda: 0.0),
    "scan in cond": lambda id: ipu_ops.cond(id < 4, lambda: _in_scan(id[None]), lambda: 0.0),
    "remat in cond": lambda id: ipu_ops.cond(
        id < 4, lambda: jax.checkpoint(jax.jit(row_sum))(id), lambda: 0.0
    ),
    "while_loop": lambda id: ipu_ops.while_loop(
        lambda total: (id < 4) & (total == 0), lambda total: total + row_sum(id), [0.0]
    ),
}


@pytest.mark.parametrize("guard", [*GUARDS, "lax.cond"])
def test_replicas_that_skip_a_check_do_not_fail_it(guard, devices):
    configure(4, devices)
    guarded = GUARDS.get(guard, lambda id: lax.cond(id < 4, row_sum, lambda _: 0.0, id))
    run = ipu_ops.function(
        lambda ids: ipu_ops.cross_replica_sum(guarded(ids[ipu_ops.replication_index()]))
    )
    assert run(np.int32([9, 1, 4, 2])) == TABLE[1:3].sum()
    with refused(-3):
        run(np.int32([9, 1, -3, -2]))


@pytest.mark.parametrize("guard", GUARDS)
def test_elements_that_skip_a_check_under_vmap_do_not_fail_it(guard):
    run = ipu_ops.function(jax.vmap(GUARDS[guard]))
    assert run(np.int32([9, 1])).tolist() == [0, 5]
    with refused(-3):
        run(np.int32([9, -3]))


def test_a_loop_that_waits_for_a_failed_step_ends():
    def run(queue):
        return ipu_ops.while_loop(lambda x: x != 1, lambda x, id: x + row_sum(id), [2.0], queue)

    with refused(5):
        ipu_ops.compile(run, [infeed([1, 5] + [1] * 200)])


def test_jaxs_own_loop_ends_too_and_keeps_its_results_uniform(devices):
    configure(4, devices)

    def run(id):
        own = row_sum(ipu_ops.replication_index())
        return own, lax.while_loop(lambda x: x != 10, lambda x: x + row_sum(id), 0.0)

    run = ipu_ops.function(run)
    assert run(1) == (1, 10)
    with refused(5):
        run(5)


def training_step(table, outfeed=None):
    def step(id):
        logged = [outfeed.enqueue(id)] if outfeed else []
        optimizer = optimizers.CrossReplicaOptimizer(optimizers.SGD(1.0))
        return optimizer.minimize(row_sum(id, table)), *logged

    return step


def trained_on(ids, replicas=1):
    counts = np.bincount(np.int32(ids), minlength=4)
    return TABLE - counts[:, None] / replicas


@pytest.mark.parametrize("replicas", [1, 4])
def test_a_loop_keeps_exactly_the_steps_before_the_failure(replicas, devices, monkeypatch):
    configure(replicas, devices)
    monkeypatch.setattr(traffic, "BUDGET", 8 * 4096 * replicas)  # Chunks of two steps.
    table = ipu_ops.get_variable("table", initializer=TABLE)

    @given(st.lists(st.integers(0, 3), min_size=48, max_size=48), st.integers(0, 12 * replicas - 1))
    def holds(ids, position):
        table.assign(TABLE)
        ids[position], ids[position + 1 :: 5] = 11, [-1] * len(ids[position + 1 :: 5])
        outfeed = ipu_ops.IPUOutfeedQueue()
        with refused(11) as caught:
            ipu_ops.repeat(12, training_step(table, outfeed), infeed_queue=infeed(ids))
        good = ids[: position - position % replicas]
        assert "'table'" in str(caught.value)
        np.testing.assert_array_equal(table.numpy(), trained_on(good, replicas))
        assert np.ravel(outfeed.dequeue()).tolist() == good

    holds()


def test_an_outfeed_of_the_last_value_has_that_of_the_last_good_step():
    table = ipu_ops.get_variable("table", initializer=TABLE)
    outfeed = ipu_ops.IPUOutfeedQueue(outfeed_mode=ipu_ops.IPUOutfeedMode.LAST)
    with refused(8):
        ipu_ops.repeat(4, training_step(table, outfeed), infeed_queue=infeed([1, 2, 8, 3]))
    assert outfeed.dequeue() == 2


def test_a_failed_call_changes_no_variable():
    table = ipu_ops.get_variable("table", initializer=TABLE)
    last = ipu_ops.get_variable("last", initializer=0, trainable=False)
    step = ipu_ops.function(lambda id: (last.assign(id), training_step(table)(id)))
    step(1)
    with refused(4):
        step(4)
    assert last.numpy() == 1
    step(2)
    np.testing.assert_array_equal(table.numpy(), trained_on([1, 2]))


def test_a_print_before_the_failed_check_is_shown(capsys):
    table = ipu_ops.get_variable("table", initializer=TABLE)
    with refused(6):
        ipu_ops.compile(lambda id: (ipu_ops.print_tensor(id, "id"), training_step(table)(id)), [6])
    assert capsys.readouterr().out == "id: 6\n"


@pytest.mark.parametrize("training", [False, True])
def test_a_pipeline_stops_at_a_bad_id(training, devices):
    configure(2, devices)
    table = ipu_ops.get_variable("table", initializer=TABLE)
    outfeed, ids = ipu_ops.IPUOutfeedQueue(), [0, 1, 2, 3, 1, 1, 9, 2, 0, 0, 0, 0]

    def optimize(loss):
        return ipu_ops.OptimizerFunctionOutput(optimizers.SGD(1.0), loss)

    with refused(9):
        ipu_ops.compile(
            lambda: ipu_ops.pipeline(
                [lambda id: nn.embedding_lookup(table, id), jnp.sum],
                gradient_accumulation_count=4,
                repeat_count=3,
                infeed_queue=infeed(ids),
                outfeed_queue=outfeed,
                optimizer_function=optimize if training else None,
            )
        )
    np.testing.assert_array_equal(table.numpy(), trained_on(ids[: 4 * training]))
    sums = np.ravel(outfeed.dequeue())
    assert 4 <= len(sums) <= 6
    np.testing.assert_array_equal(sums[:4], TABLE.sum(1))


def classifier(features, mode):
    logits = nn.embedding_lookup(ipu_ops.get_variable("table", initializer=TABLE), features["id"])
    loss = losses.sparse_softmax_cross_entropy(features["label"], logits)
    optimizer = optimizers.CrossReplicaOptimizer(optimizers.SGD(1.0))
    return EstimatorSpec(mode, logits.argmax(-1), loss, optimizer.minimize(loss))


def examples(ids, label=0):
    columns = {"id": np.int32(ids), "label": np.full(len(ids), label)}
    return lambda: ipu_ops.Dataset.from_tensor_slices(columns).batch(1)


def test_an_estimator_saves_scores_and_predicts_nothing_from_a_failed_step(tmp_path):
    model = estimator(classifier, tmp_path, loop=2, replicas=2).train(examples([0, 1, 2, 3]))
    before, bad = variables(model), examples([0, 1, 2, 99])
    for call in model.train, model.evaluate, lambda data: next(model.predict(data)):
        with refused(99):
            call(bad)
    np.testing.assert_equal(variables(model), before)
    with pytest.raises(errors.InvalidArgumentError, match="label -1 is not one of the 2 classes"):
        model.evaluate(examples([0, 1], label=-1))
    unlabelled = model.predict(examples([0, 1], label=-1))
    assert list(unlabelled) == before["table"][:2].argmax(-1).tolist()
