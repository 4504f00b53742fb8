"""Optax transformations that ask for the loss, against a plain optax loop on the whole batch."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from support import configure

import ipu_ops
from ipu_estimator import IPUStrategy
from ipu_ops import Dataset, IPUInfeedQueue, Variable, compile, optimizers, repeat
from ipu_ops.optimizers import CrossReplicaOptimizer, LossScaleOptimizer, OptaxOptimizer

UPDATES = 5
RNG = np.random.default_rng(0)
X = RNG.normal(size=(UPDATES, 16, 3)).astype("f4")
Y = (X.sum(-1) + RNG.normal(size=X.shape[:2]) > 0).astype("i4")
START = {"a": RNG.normal(size=(3, 4)).astype("f4"), "b": RNG.normal(size=(4, 2)).astype("f4")}

NEED_VALUE = {
    "polyak": lambda: optax.polyak_sgd(5.0),
    "plateau": lambda: optax.chain(
        optax.adam(0.3), optax.contrib.reduce_on_plateau(0.5, patience=1, rtol=0.3)
    ),
    "multi_steps": lambda: optax.MultiSteps(optax.polyak_sgd(5.0), 1),
}
NEED_FUNCTION = {
    "lbfgs": lambda: optax.lbfgs(memory_size=3),
    "backtracking": lambda: optax.chain(
        optax.sgd(8.0), optax.scale_by_backtracking_linesearch(5, store_grad=True)
    ),
    "sam": lambda: optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.2), opaque_mode=True),
}


def plain_loss(weights, x, y):
    logits = jnp.tanh(x @ weights["a"]) @ weights["b"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()


def plain(transformation, factor=1):
    @jax.jit
    def step(weights, state, x, y):
        def value_fn(weights):
            return factor * plain_loss(weights, x, y)

        value, grad = jax.value_and_grad(value_fn)(weights)
        extras = {"value": value, "grad": grad, "value_fn": value_fn}
        if "opaque" in transformation.update.__name__:
            extras = {"grad_fn": lambda weights, _: jax.grad(value_fn)(weights)}
        updates, state = transformation.update(grad, state, weights, **extras)
        return optax.apply_updates(weights, updates), state

    weights, state = START, transformation.init(START)
    for x, y in zip(X, Y, strict=True):
        weights, state = step(weights, state, x, y)
    return weights


def variables():
    return [Variable(value, name=name) for name, value in START.items()]


def our_loss(a, b, x, y):
    loss = ipu_ops.losses.sparse_softmax_cross_entropy
    return jax.jit(lambda logits: loss(y, logits))(jnp.tanh(x @ a) @ b)  # It checks the labels.


def batches(parts):
    return IPUInfeedQueue(
        Dataset.from_tensor_slices((X.reshape(-1, 3), Y.ravel())).batch(16 // parts)
    )


def ours(optimizer, replicas=1, window=1):
    (a, b), infeed = variables(), batches(replicas * window)

    def step(x, y):
        optimizer.minimize(our_loss(a, b, x, y))

    compile(lambda: repeat(UPDATES * window, step, [], infeed))
    return a, b


def assert_same(trained, expected):
    for variable, name in zip(trained, START, strict=True):
        assert not np.allclose(expected[name], START[name], atol=1e-2)
        assert_allclose(variable.numpy(), expected[name], rtol=2e-3, atol=2e-4)


@pytest.mark.parametrize("name", NEED_VALUE | NEED_FUNCTION)
def test_one_replica(name):
    make = (NEED_VALUE | NEED_FUNCTION)[name]
    assert_same(ours(OptaxOptimizer(make())), plain(make()))


@pytest.mark.parametrize("name", ["polyak", "lbfgs"])
def test_replicas_share_one_loss(name, devices):
    configure(4, devices)
    make = (NEED_VALUE | NEED_FUNCTION)[name]
    optimizer = LossScaleOptimizer(CrossReplicaOptimizer(make()))
    assert_same(ours(optimizer, replicas=4), plain(make()))


@pytest.mark.parametrize("name", ["polyak", "backtracking"])
def test_a_strategy_sums_the_loss_as_it_sums_the_gradients(name):
    configure(2)
    make = (NEED_VALUE | NEED_FUNCTION)[name]
    (a, b), optimizer, infeed = variables(), OptaxOptimizer(make()), batches(2)

    def step(x, y):
        optimizer.minimize(our_loss(a, b, x, y))

    IPUStrategy().run(lambda: repeat(UPDATES, step, [], infeed))
    assert_same((a, b), plain(make(), factor=2))


@pytest.mark.parametrize(("method", "factor"), [("sum", 2), ("mean", 1), ("running_mean", 1)])
def test_the_loss_accumulates_as_the_gradients_do(method, factor):
    configure(2)
    make = NEED_VALUE["polyak"]
    accumulate = optimizers.CrossReplicaGradientAccumulationOptimizerV2
    optimizer = accumulate(make(), 2, reduction_method=method)
    assert_same(ours(optimizer, replicas=2, window=2), plain(make(), factor))


def run_pipeline(transformation):
    (a, b), infeed = variables(), batches(4)
    compile(
        lambda: ipu_ops.pipeline(
            [
                lambda x, y: (jnp.tanh(x @ a), y),
                lambda h, y: ipu_ops.losses.sparse_softmax_cross_entropy(y, h @ b),
            ],
            4,
            repeat_count=UPDATES,
            infeed_queue=infeed,
            optimizer_function=lambda loss: ipu_ops.OptimizerFunctionOutput(transformation, loss),
            reduction_method="mean",
            outfeed_mask=[True],
        )
    )
    return a, b


def test_a_pipeline_gives_the_loss_of_its_window(devices):
    configure(2, min(devices, 2))
    assert_same(run_pipeline(NEED_VALUE["polyak"]()), plain(NEED_VALUE["polyak"]()))


def test_accumulation_keeps_no_loss_that_nothing_reads():
    optimizer = optimizers.GradientAccumulationOptimizerV2(optax.adam(0.1), 2)
    ours(optimizer, window=2)
    assert optimizer.variables()
    assert not [v for v in optimizer.variables() if v.name.endswith("loss")]


def test_a_line_search_over_several_batches_is_refused():
    configure(2)
    with pytest.raises(ValueError, match="earlier batches"):
        run_pipeline(optax.lbfgs())
    with pytest.raises(ValueError, match="earlier batches"):
        ours(optimizers.GradientAccumulationOptimizerV2(optax.lbfgs(), 2), window=2)


def test_gradients_without_one_loss_are_refused():
    w, optimizer = Variable(1.0), OptaxOptimizer(optax.polyak_sgd())

    def two_losses():
        pairs = optimizer.compute_gradients(w**2) + optimizer.compute_gradients(w**4)
        optimizer.apply_gradients(pairs)

    for step in (two_losses, lambda: optimizer.apply_gradients([(1.0, w)])):
        with pytest.raises(ValueError, match="needs the loss"):
            compile(step)


def test_a_line_search_sees_one_dropout_mask_and_repeats_no_effect(capfd):
    w, calls = Variable(np.ones(8, "f4")), Variable(0, trainable=False)
    optimizer = OptaxOptimizer(optax.lbfgs())

    def step():
        kept = ipu_ops.nn.dropout(w, rate=0.5)
        calls.assign_add(1)
        ipu_ops.print_tensor(kept.sum(), "kept")
        (slope,) = ipu_ops.gradients((kept**2).sum(), [w])  # It is 8 w where w is kept.
        optimizer.minimize(((slope - 4) ** 2).sum() * 1000)
        return kept

    (kept,) = compile(step)
    assert int(calls) == 1
    assert "".join(capfd.readouterr()).count("kept") == 1
    assert 0 < np.count_nonzero(kept) < 8
    assert (w.numpy()[kept == 0] == 1).all()
    assert (abs(w.numpy()[kept != 0] - 0.5) < 0.3).all()


def test_lookahead_keeps_its_slow_weights_as_state():
    transformation = optax.lookahead(optax.sgd(0.5), sync_period=2, slow_step_size=0.5)
    params = optax.LookaheadParams.init_synced(START)
    state = transformation.init(params)
    for x, y in zip(X, Y, strict=True):
        updates, state = transformation.update(
            jax.grad(plain_loss)(params.fast, x, y), state, params
        )
        params = optax.apply_updates(params, updates)
    assert_same(ours(OptaxOptimizer(transformation)), params.fast)


SMALL_STEPS = {
    "adamw": lambda: optax.adamw(2e-4, weight_decay=0.1, mu_dtype=jnp.bfloat16),
    "adafactor": lambda: optax.adafactor(2e-4),
    "lbfgs": lambda: optax.lbfgs(2e-4, linesearch=None),
    "polyak": lambda: optax.polyak_sgd(2e-4),
    "schedule_free": lambda: optax.contrib.schedule_free_sgd(2e-4),
    "apply_if_finite": lambda: optax.apply_if_finite(optax.sgd(2e-4, momentum=0.5), 3),
}


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("name", SMALL_STEPS)
def test_half_precision_weights_follow_steps_that_are_below_their_rounding(name, dtype):
    def trained(dtype):
        with ipu_ops.VariableStore():
            w, optimizer = Variable(jnp.ones(2, dtype)), OptaxOptimizer(SMALL_STEPS[name]())
            repeat(400, lambda: optimizer.minimize(w.astype("f4").sum()))
            assert w.dtype == dtype
            return w.numpy().astype("f4")

    expected = trained(jnp.float32)
    assert (expected < 0.99).all()
    assert_allclose(trained(dtype), expected, atol=float(jnp.finfo(dtype).eps))
