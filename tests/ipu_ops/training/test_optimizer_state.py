"""Rates that change, sets of variables, and weights that are not float32."""

import shutil

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from compilations import compilations
from estimator_support import estimator
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from paths import FIXTURES

import ipu_ops
from ipu_estimator import EstimatorSpec
from ipu_ops import Variable, VariableStore, compile, function, get_variable, repeat
from ipu_ops.optimizers import (
    SGD,
    AdamOptimizer,
    GradientDescentOptimizer,
    MomentumOptimizer,
    OptaxOptimizer,
    RMSPropOptimizer,
    clip_by_global_norm,
)


def injected(rate):
    return OptaxOptimizer(optax.inject_hyperparams(optax.sgd)(learning_rate=rate))


@pytest.mark.parametrize(
    ("kind", "arguments", "in_tensorflow"),
    [
        (MomentumOptimizer, (0.1, 0.9, True), 0.062),
        (MomentumOptimizer, (0.1, 0.9, False, "M", True), -0.108352),
        (AdamOptimizer, (0.1, 0.8, 0.9, 1e-2, True), 0.705474),
        (RMSPropOptimizer, (0.1, 0.8, 0.5, 1e-2, True), 0.443763),
        (RMSPropOptimizer, (0.1, 0.8, 0.5, 1e-2, False, True), 0.387297),
        (SGD, (0.1, 0.9, True), -0.108352),
    ],
)
def test_positional_arguments_are_tensorflows(kind, arguments, in_tensorflow):
    w, optimizer = Variable(1.0), kind(*arguments)
    repeat(3, lambda: optimizer.minimize(w**2))
    assert float(w) == pytest.approx(in_tensorflow, abs=2e-6)


@pytest.mark.parametrize("make", [SGD, GradientDescentOptimizer, injected])
def test_a_new_rate_reaches_a_compiled_step_without_compiling(make):
    w, optimizer = Variable(0.0), make(1.0)
    step = function(lambda: optimizer.minimize(-w))
    step()
    optimizer.learning_rate = 10
    step()
    with compilations() as compiled:
        optimizer.lr = 100
        step()
        optimizer.learning_rate.assign(1000)
        step()
    assert (float(w), compiled) == (1111, [])


def test_a_rate_may_be_set_in_device_code():
    w, made_outside = Variable(0.0), SGD(8.0)

    def step():
        made_outside.lr = made_outside.lr / 2
        made_inside = SGD(1.0)
        made_inside.lr = 100.0
        return made_outside.minimize(-w), made_inside.minimize(-w)

    repeat(3, step)
    assert float(w) == 4 + 2 + 1 + 300


def test_a_rate_that_is_part_of_a_trace_cannot_be_set_from_outside_it():
    kept = []
    compile(lambda: kept.append(SGD(1.0)))
    with pytest.raises(ValueError, match="pass a Variable"):
        kept[0].learning_rate = 0.5


def test_an_injected_rate_follows_the_program_or_else_keeps_what_was_assigned(tmp_path):
    def train(rate, assigned=None):
        def model_fn(features, mode):
            w, optimizer = get_variable("w", initializer=0.0), injected(rate)
            op = optimizer.minimize(-w)
            if assigned:
                optimizer.learning_rate = assigned
            return EstimatorSpec(mode, loss=-w, train_op=op)

        return estimator(model_fn, tmp_path).train(lambda: [np.ones(1)]).get_variable_value("w")

    assert [train(1.0), train(10.0, assigned=100.0), train(10.0), train(1e3)] == [1, 11, 111, 1111]


RULES = [
    optax.adam(optax.linear_schedule(0.3, 0.1, 4)),
    optax.MultiSteps(optax.sgd(0.1, 0.5), 2),
]


@settings(max_examples=4)
@given(
    st.sampled_from(RULES),
    st.lists(
        st.sets(st.sampled_from("abc"), min_size=1), min_size=2, max_size=3, unique_by=frozenset
    ),
)
def test_each_set_of_variables_in_a_step_has_its_own_state(rule, sets):
    def train(is_shared):
        with VariableStore():
            weights, shared = (
                {name: Variable(1.0, name=name) for name in "abc"},
                OptaxOptimizer(rule),
            )

            def step():
                for names in sets:
                    loss = sum(weights[name] ** 2 for name in sorted(names))
                    (shared if is_shared else OptaxOptimizer(rule)).minimize(loss)

            repeat(4, step)
            return list(map(float, weights.values()))

    assert_allclose(train(is_shared=True), train(is_shared=False), rtol=1e-6)


def test_a_schedule_goes_on_when_more_variables_are_unfrozen():
    base, head = Variable(0.0, trainable=False), Variable(0.0)
    optimizer = OptaxOptimizer(optax.sgd(lambda count: 10.0**count))
    step = function(lambda: optimizer.minimize(-base - head))
    step()
    base.trainable = True
    step()
    assert (float(base), float(head)) == pytest.approx((10, 11))


def shared_state_model(rate):
    """The fixture has one step of this at the rate 1, whose two updates shared one count."""

    def model_fn(features, mode):
        a, b, c = (get_variable(name, initializer=0.0) for name in "abc")
        half = get_variable("half", initializer=np.float16(0))
        counting = OptaxOptimizer(optax.sgd(lambda count: count + 1.0), "counting")
        counting.minimize(-a), counting.minimize(-b), injected(rate).minimize(-c)
        op = OptaxOptimizer(optax.sgd(1.0, 0.5), "momentum").minimize(-half)
        return EstimatorSpec(mode, loss=-a, train_op=op)

    return model_fn


def test_training_resumes_from_a_checkpoint_with_less_optimizer_state(tmp_path):
    shutil.copytree(FIXTURES / "checkpoint_with_shared_optimizer_state", tmp_path / "run")
    model = estimator(shared_state_model(10.0), tmp_path / "run").train(lambda: [np.ones(1)])
    values = [model.get_variable_value(name) for name in ("a", "b", "c", "half")]
    assert values == [1 + 3, 2 + 3, 1 + 10, 1 + 1.5]


EVERY_KIND = {
    "descent": lambda rate: GradientDescentOptimizer(rate),
    "momentum": lambda rate: MomentumOptimizer(rate / 2, 0.5),
    "adam": lambda rate: AdamOptimizer(rate),
    "rmsprop": lambda rate: RMSPropOptimizer(rate, centered=True, epsilon=0.1),
    "optax": lambda rate: OptaxOptimizer(optax.adam(rate)),
}
every_kind = pytest.mark.parametrize("make", EVERY_KIND.values(), ids=EVERY_KIND)


@every_kind
def test_updates_too_small_for_half_precision_add_up(make):
    weights = [Variable(1.0, dtype=dtype) for dtype in (jnp.float32, jnp.float16, jnp.bfloat16)]
    repeat(2000, lambda: make(5e-5).minimize(sum(w.astype(jnp.float32) for w in weights)))
    exact, *halves = map(float, weights)
    assert exact < 0.91
    assert_allclose(halves, exact, atol=2**-8)


@every_kind
def test_a_complex_weight_descends_straight_to_the_minimum(make):
    """The loss is the same in every direction, so the path is a real weight's, turned."""
    turn = np.complex64(0.6 + 0.8j)
    real, turned = Variable(1.0), Variable(turn)
    repeat(5, lambda: make(0.05).minimize(real**2 + jnp.abs(turned) ** 2))
    assert float(real) < 0.9
    assert_allclose(turned.numpy(), float(real) * turn, rtol=1e-5)


def test_a_complex_gradient_is_tensorflows():
    z = np.complex64(1 + 2j)
    assert compile(lambda z: ipu_ops.gradients(z * z, z), [z]) == [2 - 4j]


def test_float64_weights_keep_their_precision_on_the_host_and_the_device():
    w = Variable(1.0, dtype=np.float64)
    SGD(0.5).apply_gradients([(2.0**-40, w)])
    compile(lambda: SGD(0.1).minimize(w))
    assert w.numpy() == 1 - 2.0**-41 - 0.1


@pytest.mark.parametrize(
    ("parts", "norm", "clipped"),
    [
        (np.complex64([3j, 4]), 5, [0.6j, 0.8]),
        (np.float32([3e30, 4e30]), 5e30, [0.6, 0.8]),
        (np.float16([300, 400]), 500, np.float16([0.6, 0.8])),
        (np.float64([3e60, 4e60]), 5e60, [0.6, 0.8]),
        (np.int32([3, 4]), 5, [0.6, 0.8]),
    ],
)
def test_clipping_any_dtype(parts, norm, clipped):
    def clip(a, b):
        return clip_by_global_norm([a, b], 1.0)

    for got, got_norm in (clip(*parts), function(clip)(*parts)):
        assert_allclose([np.asarray(x) for x in got], clipped, rtol=1e-6)
        assert_allclose(np.asarray(got_norm), norm, rtol=1e-6)
