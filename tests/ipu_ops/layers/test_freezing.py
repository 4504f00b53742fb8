"""Setting `trainable`, and what evaluation may change."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from estimator_support import estimator

import ipu_ops
from ipu_estimator import EstimatorSpec
from ipu_ops import compile, get_variable, optimizers
from ipu_ops.layers import Dense
from ipu_ops.optimizers import SGD
from ipu_ops.state.store import current_store

X = np.ones((1, 1), np.float32)


def dense(name, **options):
    return Dense(1, use_bias=False, kernel_initializer="zeros", name=name, **options)


def value(name):
    return get_variable(name).numpy().item()


@pytest.mark.parametrize("how", ["argument", "before", "after", "variable"])
def test_each_trace_freezes_what_its_own_code_says(how):
    def step(is_frozen):
        base = dense("base", trainable=not (is_frozen and how == "argument"))
        if is_frozen and how == "before":
            base.trainable = 0
        y = base(X)
        if is_frozen and how in ("after", "variable"):
            (base if how == "after" else base.variables[0]).trainable = False
        return SGD(1.0).minimize(-y - base(X) - dense("head")(X))

    seen = []
    for is_frozen in (True, False, True, False):
        compile(step, [is_frozen])
        seen.append(value("base/kernel"))
    assert (seen, value("head/kernel")) == ([0, 2, 2, 4], 4)


def test_a_flag_set_on_the_host_outlasts_new_traces_and_look_ups():
    @ipu_ops.function
    def step():
        return SGD(1.0).minimize(-dense("base")(X) - get_variable("w", initializer=0.0))

    for frozen in (None, "base/kernel", "w"):
        for variable in current_store().variables.values():
            variable.trainable = variable.name != frozen
        step()
    assert (value("base/kernel"), value("w")) == (2, 2)
    assert not get_variable("w").trainable


def test_get_variable_takes_a_changed_flag():
    flags = False, None, True, None
    seen = [get_variable("w", initializer=0.0, trainable=flag).trainable for flag in flags]
    assert seen == [False, False, True, True]


def test_a_layer_may_be_frozen_for_one_of_two_updates():
    critic, generator = dense("critic"), dense("generator")

    def step():
        SGD(1.0).minimize(-critic(X))
        critic.trainable = False
        SGD(1.0).minimize(-critic(generator(X)))
        critic.trainable = True

    ipu_ops.repeat(2, step)
    assert (value("critic/kernel"), value("generator/kernel")) == (2, 1 + 2)


def test_a_frozen_layer_is_frozen_in_every_store():
    layer, first, second = dense("base"), ipu_ops.VariableStore(), ipu_ops.VariableStore()
    for store in (first, second):
        with store:
            layer(X)
    layer.trainable = False
    for store in (second, first):
        with store:
            layer(X)
            assert not ipu_ops.trainable_variables()


class ByHand(optimizers.Optimizer):
    def apply_gradients(self, grads_and_vars):
        return [var.assign_sub(grad) for grad, var in grads_and_vars]


@pytest.mark.parametrize(
    "make",
    [
        lambda: optimizers.AdamOptimizer(1.0),
        lambda: optimizers.LossScaleOptimizer(optax.sgd(1.0)),
        ByHand,
    ],
)
def test_evaluation_sees_an_assignment_for_one_step_but_no_update(tmp_path, make):
    def model_fn(features, mode):
        w = get_variable("w", initializer=1.0)
        w.assign_add(jnp.sum(features))
        op = make().apply_gradients([(1.0, w)])
        return EstimatorSpec(mode, w * jnp.ones(1), jnp.asarray(w), op)

    model = estimator(model_fn, tmp_path, loop=2).train(lambda: [np.float32([4])])
    saved = model.get_variable_value("w")
    assert saved == pytest.approx(1 + 4 - 1)
    assert list(model.predict(lambda: [np.float32([2])] * 3)) == [saved + 2] * 3
    assert model.evaluate(lambda: [np.float32([2])] * 3)["loss"] == saved + 2
