"""64-bit values through every part of a program, with JAX's settings and defaults left alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import configure

import ipu_ops
from ipu_estimator import (
    EstimatorSpec,
    IPUEstimator,
    IPUStrategy,
    RunConfig,
    load_exported,
    metrics,
)
from ipu_ops import (
    Dataset,
    IPUInfeedQueue,
    IPUOutfeedQueue,
    Variable,
    compile,
    exact_dtypes,
    function,
    repeat,
)

IDS = 2**40 + np.arange(1, 9)
TIMES = 1.7e9 + np.arange(8) * 0.37
THIRDS = np.arange(1, 9) / 3


def assert_same(actual, expected):
    np.testing.assert_array_equal(np.asarray(actual), expected, strict=True)


@pytest.mark.parametrize(
    "fn",
    [
        lambda xp, i, t: i % 1000 + i // 7,
        lambda xp, i, t: i.sum() - i[0],
        lambda xp, i, t: xp.sort(-i),
        lambda xp, i, t: xp.cumsum(i),
        lambda xp, i, t: (t - 1700000000.1) * 0.1,
        lambda xp, i, t: xp.where(t > 1700000001.0, t, 0.1),
        lambda xp, i, t: (t * 1000).astype(np.int64),
        lambda xp, i, t: t - xp.asarray(TIMES[::-1], np.float64),
        lambda xp, i, t: t.max() - t.min(),
    ],
)
def test_arithmetic_is_numpys(fn):
    assert_same(function(lambda i, t: fn(jnp, i, t))(IDS, TIMES), fn(np, IDS, TIMES))


def test_defaults_and_settings_stay():
    def fn(t):
        made = jnp.zeros(1), jnp.arange(2), jnp.asarray(THIRDS), jnp.ones(1, float), t.argmax()
        return t, *made, jax.random.normal(ipu_ops.next_rng_key())

    before = jax.config.values
    with exact_dtypes():
        dtypes = [str(x.dtype) for x in compile(fn, [THIRDS])]
    assert dtypes == ["float64", "float32", "int32", "float32", "float32", "int32", "float32"]
    assert jax.config.values == before


def test_a_function_follows_the_context_and_the_values():
    same = function(lambda x: x)
    assert same(THIRDS).dtype == np.float32
    with exact_dtypes():
        assert_same(same(THIRDS), THIRDS)
        assert (same(np.arange(2)).dtype, same([1, 2]).dtype) == (np.int64, np.int32)
    assert_same(same(TIMES), TIMES)
    assert_same(same(2**40 + 1), np.int64(2**40 + 1))
    assert_same(same(np.uint64(2**63 + 1)), np.uint64(2**63 + 1))
    assert_same(IPUStrategy().run(lambda x: x, [TIMES]), TIMES)
    assert IPUStrategy().run(lambda x: x, [THIRDS]).dtype == np.float32


def test_an_error_about_64_bits_says_what_to_do():
    with pytest.raises(OverflowError, match="enable_x64"):
        compile(lambda i: i == 2**40 + 1, [IDS])

    def compare(i):
        with jax.enable_x64():
            return i == 2**40 + 1, i.max()

    matches, highest = compile(compare, [IDS])
    assert_same(matches, IDS == 2**40 + 1)
    assert highest == IDS.max()


def test_variables():
    count, time = Variable(0, dtype=np.int64), Variable(TIMES)
    slot = ipu_ops.get_variable("slot", [8], np.float64, ipu_ops.constant_initializer(0.1))
    count.assign_add(2**40)
    time.assign_add(0.001)
    compile(lambda: repeat(3, lambda: (count.assign_add(2**33 + 1), slot.assign_add(time))))
    assert_same(count.numpy(), np.int64(2**40 + 3 * (2**33 + 1)))
    assert_same(slot.numpy(), 0.1 + (TIMES + 0.001) + (TIMES + 0.001) + (TIMES + 0.001))
    assert ipu_ops.get_variable("slot").dtype == np.float64
    assert Variable(0, dtype=int).dtype == np.int32


def test_a_variable_made_in_device_code():
    def fn():
        return Variable(jnp.full(2, 2**20, jnp.int64) ** 2 + 1) + 0, Variable(IDS) + 0

    made, given = compile(fn)
    assert_same(made, np.full(2, 2**40 + 1))
    assert_same(given, IDS)


def test_a_narrow_variable_refuses_what_it_would_destroy():
    with pytest.raises(TypeError, match=r"dtype=np\.int64"):
        compile(lambda i: Variable(0).assign(i[0]), [IDS])


def test_feeds_carries_and_collectives(devices):
    configure(4, devices=devices)
    infeed = IPUInfeedQueue(Dataset.from_tensor_slices((IDS, TIMES)))
    outfeed = IPUOutfeedQueue()

    def body(total, i, t):
        latest = ipu_ops.cond(i % 2 == 0, lambda: t, lambda: -t)
        outfeed.enqueue((ipu_ops.all_gather(i, 4), ipu_ops.cross_replica_mean(t), latest))
        return total + ipu_ops.cross_replica_sum(i)

    (total,) = compile(lambda: repeat(2, body, [jnp.int64(0)], infeed))
    gathered, means, latest = outfeed.dequeue()
    assert_same(total, IDS.sum())
    assert_same(gathered[:, 3], IDS.reshape(2, 4))
    np.testing.assert_allclose(means[:, 0], TIMES.reshape(2, 4).mean(1), rtol=1e-15)
    assert_same(latest.ravel(), np.where(IDS % 2, -TIMES, TIMES))


def test_the_mean_of_large_integers_is_float64():
    configure(2)
    (mean,) = compile(
        lambda i: ipu_ops.cross_replica_mean(i + ipu_ops.replication_index()), [2**40]
    )
    assert_same(mean, np.float64(2**40 + 0.5))


def test_a_carry_takes_the_width_of_what_the_body_gives_it():
    infeed, outfeed = IPUInfeedQueue(Dataset.from_tensor_slices((IDS, TIMES))), IPUOutfeedQueue()

    def body(total, previous, latest, i, t):
        ipu_ops.get_variable("w", initializer=1.0)
        return total + i, latest, t, outfeed.enqueue(t)

    total, previous, latest = compile(lambda: repeat(4, body, [0, 0.0, 0.0], infeed))
    assert (total, previous, latest) == (IDS[:4].sum(), TIMES[2], TIMES[3])
    assert_same(outfeed.dequeue(), TIMES[:4])
    (last,) = compile(lambda i: ipu_ops.while_loop(lambda x: x < 5, lambda x: x + i, [0]), [2**40])
    assert last == 2**40


def test_the_sides_of_a_cond_take_the_wider_type():
    choose = function(lambda flag, t: ipu_ops.cond(flag > 0, lambda: t[1], lambda: 0.5))
    assert (choose(1, TIMES), choose(0, TIMES)) == (TIMES[1], 0.5)


def test_a_print_shows_every_digit(capsys):
    compile(lambda i: ipu_ops.print_tensor(i[0]), [IDS])
    assert str(IDS[0]) in capsys.readouterr().out


def loss_of(w, x):
    hidden = jax.nn.relu(jnp.tanh(x[:, None] * w) @ jnp.outer(w, w))
    return jnp.mean(jax.nn.log_softmax(hidden)[:, 0] ** 2) + jnp.abs(w).max()


def test_gradients():
    def fn(w, x):
        halved = repeat(2, lambda w: jnp.sin(w) / 2, [w])
        return ipu_ops.gradients(loss_of(halved, x), [w])

    with exact_dtypes():
        (gradient,) = compile(fn, [THIRDS[:3], THIRDS])
    with jax.enable_x64():
        expected = jax.grad(lambda w: loss_of(jnp.sin(jnp.sin(w) / 2) / 2, THIRDS))(THIRDS[:3])
    np.testing.assert_allclose(gradient, np.asarray(expected), rtol=1e-12)


def test_a_pipeline(devices):
    configure(2, devices=devices)
    outfeed = IPUOutfeedQueue()
    with exact_dtypes():
        a, b = Variable(THIRDS[:3]), Variable(THIRDS[3:6])
        stages = [lambda x, i: (x * a, i + 1), lambda x, i: (jnp.sum(jnp.sin(x * b)), i)]

        def optimize(loss, _):
            return ipu_ops.OptimizerFunctionOutput(ipu_ops.optimizers.SGD(0.125), loss)

        infeed = IPUInfeedQueue(Dataset.from_tensor_slices((THIRDS, IDS)))
        queues = {"infeed_queue": infeed, "outfeed_queue": outfeed}
        compile(lambda: ipu_ops.pipeline(stages, 8, optimizer_function=optimize, **queues))
    product = THIRDS[:, None] * THIRDS[:3] * THIRDS[3:6]
    gradient = (np.cos(product) * product / THIRDS[:3]).sum(0)
    np.testing.assert_allclose(a.numpy(), THIRDS[:3] - 0.125 * gradient, rtol=1e-12)
    assert_same(outfeed.dequeue()[1], IDS + 1)


def model_fn(features, mode):
    w = ipu_ops.get_variable("w", initializer=1.0)
    seen = ipu_ops.get_variable("seen", [], np.int64, trainable=False)
    gap = features["end"] - features["start"]
    loss = jnp.mean(ipu_ops.layers.Dense(1)(gap[:, None] * w) ** 2)
    if mode == "train":
        seen.assign_add(features["id"].sum())
    predictions = {"id": features["id"], "gap": gap, "seen": seen + features["id"] * 0}
    train_op = ipu_ops.optimizers.AdamOptimizer(0.1).minimize(loss) if mode == "train" else None
    return EstimatorSpec(mode, predictions, loss, train_op, {"gap": metrics.mean(gap)})


def test_an_estimator_with_its_checkpoints_and_export(tmp_path):
    columns = {"id": IDS, "start": TIMES, "end": TIMES + 59}

    def input_fn():
        return Dataset.from_tensor_slices(columns).batch(2)

    for _ in range(2):
        estimator = IPUEstimator(model_fn, tmp_path / "model", RunConfig())
        estimator.train(input_fn)
    assert estimator.evaluate(input_fn)["gap"] == 59
    assert [row["id"] for row in estimator.predict(input_fn)] == IDS.tolist()
    served = load_exported(estimator.export_saved_model(tmp_path / "export", lambda: columns))
    results = served({name: column[:3] for name, column in columns.items()})
    assert_same(results["id"], IDS[:3])
    assert_same(results["gap"], np.full(3, 59.0))
    assert_same(results["seen"], np.full(3, 2 * IDS.sum()))


def test_a_float32_export_refuses_what_it_would_destroy(tmp_path):
    def small():
        return {"id": np.arange(2), "start": THIRDS[:2], "end": THIRDS[:2]}

    estimator = IPUEstimator(model_fn, tmp_path / "model", RunConfig())
    estimator.train(lambda: [small()])
    served = load_exported(estimator.export_saved_model(tmp_path / "export", small))
    assert served(small())["gap"].dtype == np.float32
    with pytest.raises(ValueError, match=r"'start'.*1700000000\.37"):
        served(small() | {"start": TIMES[:2]})
