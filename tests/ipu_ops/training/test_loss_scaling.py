import jax.numpy as jnp
import numpy as np
import optax
import pytest
from estimator_support import estimator, numbers
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_equal
from support import configure

import ipu_ops
from ipu_estimator import EstimatorSpec
from ipu_ops import IPUInfeedQueue, Variable, all_gather, compile, function, repeat
from ipu_ops.optimizers import (
    SGD,
    AdamOptimizer,
    CrossReplicaOptimizer,
    LossScaleOptimizer,
    MapGradientOptimizer,
)
from ipu_ops.optimizers import GradientAccumulationOptimizerV2 as Accumulate
from ipu_ops.training.instructions import instructing

INF = np.inf


def train(optimizer, data, replicas=1):
    """Minimizes `w * x` from zero, and returns each replica's `w`."""
    w, infeed = Variable(0.0), IPUInfeedQueue(np.float32(data))

    def program():
        repeat(len(data) // replicas, lambda x: optimizer.minimize(w * x), [], infeed)
        return all_gather(w, replicas)

    return compile(program)[0].tolist()


def test_the_scale_follows_its_rule():
    w = Variable(0.0)
    optimizer = LossScaleOptimizer(SGD(1.0), initial_scale=4, growth_interval=2)
    step = function(lambda x: optimizer.minimize(w * x))

    @given(st.lists(st.sampled_from([1.0, 2.0, INF, np.nan]), max_size=12))
    def check(data):
        step(INF)  # This ends the last example's streak.
        optimizer.loss_scale.assign(4.0)
        weight, scale, streak = float(w), 4, 0
        for x in data:
            step(x)
            if np.isfinite(x):
                weight, streak = weight - x, streak + 1
                scale *= 1 if streak % 2 else 2
            else:
                scale, streak = max(scale / 2, 1), 0
            assert (float(w), float(optimizer.loss_scale)) == (weight, scale)

    check()


def test_the_scale_stays_finite():
    optimizer = LossScaleOptimizer(SGD(1.0), initial_scale=2.0**127, growth_interval=1)
    assert train(optimizer, [1, 1]) == [-2]
    assert float(optimizer.loss_scale) == 2.0**127


def test_a_fixed_scale_stays_and_still_skips():
    optimizer = LossScaleOptimizer(SGD(1.0), 128, growth_interval=1)
    assert train(optimizer, [1, INF, 2]) == [-3]
    assert float(optimizer.loss_scale) == 128


@pytest.mark.parametrize("inner", [AdamOptimizer, lambda: optax.adam(0.1)], ids=["adam", "optax"])
def test_one_replicas_overflow_leaves_all_state_on_every_replica(inner, devices):
    configure(2, devices)
    w, count = Variable(0.0), Variable(0, trainable=False)
    optimizer = LossScaleOptimizer(inner(), initial_scale=8)

    @function
    def step(xs):
        optimizer.minimize(w * xs[ipu_ops.replication_index()], global_step=count)
        return {v.name: all_gather(v, 2) for v in [w, count, *optimizer.variables()]}

    before, after = step([1.0, 2.0]), step([1.0, INF])
    assert before[count.name].tolist() == [1, 1]
    changed = {"LossScale/loss_scale": [4, 4], "LossScale/finite_updates": [0, 0]}
    assert_equal(after, before | changed)


def clip(grad, _):
    return jnp.clip(grad, -3, 3)


def scaled(opt):
    return LossScaleOptimizer(opt, initial_scale=64)


class Clipping(SGD):
    def compute_gradients(self, loss, var_list=None):
        return [(clip(g, v), v) for g, v in super().compute_gradients(loss, var_list)]


@pytest.mark.parametrize(
    "make",
    [
        lambda: scaled(MapGradientOptimizer(SGD(1.0), clip)),
        lambda: MapGradientOptimizer(scaled(SGD(1.0)), clip),
        lambda: scaled(Clipping(1.0)),
    ],
    ids=["inside", "outside", "subclass"],
)
def test_clipping_sees_true_gradients_and_hides_no_overflow(make):
    assert train(make(), [1, 5, INF, 2]) == [-6]


@pytest.mark.parametrize(
    "make",
    [
        lambda: scaled(Accumulate(CrossReplicaOptimizer(SGD(1.0)), 2)),
        lambda: Accumulate(CrossReplicaOptimizer(scaled(SGD(1.0))), 2),
    ],
    ids=["outside", "inside"],
)
def test_an_overflow_skips_exactly_its_window(make, devices):
    configure(2, devices)
    windows = [[1, 2, 3, 4], [1, INF, 1, 1], [10, 20, 30, 40]]
    assert train(make(), np.ravel(windows), replicas=2) == [-55, -55]
    assert float(ipu_ops.get_variable("LossScale/loss_scale")) == 32


def test_gradients_may_be_computed_and_applied_in_different_bodies():
    w, optimizer = Variable(0.0), scaled(SGD(1.0))
    (grad,) = compile(lambda: optimizer.compute_gradients([w * 1, w * 2])[0][0])
    compile(lambda: optimizer.apply_gradients([(grad, w)]))
    for on_host in (grad, INF):
        optimizer.apply_gradients([(on_host, w)])
    assert (float(w), float(optimizer.loss_scale)) == (-6, 32)


def test_a_loss_from_outside_a_cond():
    w, unused, optimizer = Variable(0.0), Variable(7.0), scaled(SGD(1.0))

    def step(x):
        loss = w * x
        ipu_ops.cond(x > 0, lambda: optimizer.minimize(loss), lambda: None)

    compile(step, [2.0])
    assert (float(w), float(unused)) == (-2, 7)


def test_an_outer_differentiate_hook_gets_the_scaled_loss():
    w, optimizer, losses = Variable(1.0), scaled(SGD(1.0)), []

    def doubled(loss, variables):
        losses.append(loss)
        return [2 * grad for grad in ipu_ops.gradients(loss, variables)]

    def step(x):
        with instructing(differentiate=doubled):
            optimizer.minimize(w * x)
        return losses

    assert compile(step, [3.0]) == [3 * 64]
    assert float(w) == 1 - 2 * 3


def model_with(make):
    def model_fn(features, mode):
        loss = jnp.sum(ipu_ops.get_variable("w", initializer=0.0) * features)
        return EstimatorSpec(mode, loss=loss, train_op=make().minimize(loss))

    return model_fn


def test_an_estimator_saves_the_scale(tmp_path):
    model_fn = model_with(lambda: LossScaleOptimizer(SGD(1.0), initial_scale=4, growth_interval=2))
    for _ in range(2):
        model = estimator(model_fn, tmp_path).train(numbers(3), steps=3)
    assert model.get_variable_value("LossScale/loss_scale") == 32
    assert_allclose(model.get_variable_value("w"), -6)


def test_the_check_is_not_the_models_cross_replica_reduction(tmp_path):
    model = estimator(model_with(lambda: scaled(SGD(1.0))), tmp_path, replicas=2)
    with pytest.raises(ValueError, match="CrossReplicaOptimizer"):
        model.train(numbers(2), steps=1)


@pytest.mark.parametrize(
    "option",
    [
        *({"loss_scale": value} for value in ("auto", None, True, 0, INF, np.nan, 1e39)),
        {"initial_scale": -1},
        {"growth_interval": 0},
        {"growth_interval": 1.5},
    ],
)
def test_a_bad_option_is_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        LossScaleOptimizer(SGD(), **option)


def test_scaling_twice_is_refused():
    with pytest.raises(ValueError, match="only one"):
        scaled(CrossReplicaOptimizer(scaled(SGD())))
