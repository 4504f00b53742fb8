import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from support import configure

from ipu_ops import Variable, VariableStore, compile, get_variable, repeat
from ipu_ops.optimizers import (
    SGD,
    AdamOptimizer,
    CrossReplicaOptimizer,
    GradientDescentOptimizer,
    MomentumOptimizer,
    OptaxOptimizer,
    Optimizer,
    RMSPropOptimizer,
    clip_by_global_norm,
)

# w after two steps on the loss w**2, from 1.
CHECKS = {
    "descent": (lambda: GradientDescentOptimizer(0.1), 0.64),
    "momentum": (lambda: MomentumOptimizer(0.1, 0.9), 0.46),
    "nesterov": (lambda: MomentumOptimizer(0.1, 0.9, use_nesterov=True), 0.2224),
    "adam": (lambda: AdamOptimizer(0.1, epsilon=0.1), 0.914590),
    "rmsprop": (lambda: RMSPropOptimizer(0.1, momentum=0.5, epsilon=0.1), 0.612800),
    "sgd": (lambda: SGD(0.1), 0.64),
    "sgd_momentum": (lambda: SGD(0.1, 0.9), 0.46),
    "sgd_nesterov": (lambda: SGD(0.1, 0.9, nesterov=True), 0.2224),
    "optax": (lambda: OptaxOptimizer(optax.sgd(0.1, 0.9)), 0.46),
}
checks = pytest.mark.parametrize(("make", "expected"), CHECKS.values(), ids=CHECKS)


@checks
def test_check_values_in_a_replicated_loop(make, expected, devices):
    configure(4, devices)
    w, optimizer = Variable(1.0), make()
    compile(lambda: repeat(2, lambda: optimizer.minimize(w**2)))
    assert float(w) == pytest.approx(expected, abs=2e-6)


@checks
def test_state_survives_a_rebuilt_optimizer(make, expected):
    def step():
        return make().minimize(get_variable("w", initializer=1.0) ** 2)

    compile(step), compile(step)
    assert float(get_variable("w")) == pytest.approx(expected, abs=2e-6)


@checks
def test_apply_gradients_on_the_host(make, expected):
    w, step, optimizer = Variable(1.0), Variable(0), make()
    for _ in range(2):
        optimizer.apply_gradients([(2 * float(w), w)], global_step=step)
    assert (float(w), int(step)) == (pytest.approx(expected, abs=2e-6), 2)


def test_centered_rmsprop():
    w = Variable(1.0)
    RMSPropOptimizer(0.1, centered=True).apply_gradients([(2.0, w)])
    assert float(w) == pytest.approx(1 - 0.2 / np.sqrt(0.9 + 0.4 - 0.2**2))


def test_half_precision_weights_keep_their_dtype_and_get_wide_state():
    w, optimizer = Variable(np.float16(1)), AdamOptimizer(0.25)
    compile(lambda: optimizer.minimize(w * 1e-3))
    assert (w.dtype, optimizer.get_slot(w, "v").dtype) == (np.float16, np.float32)
    assert float(w) == pytest.approx(0.75, abs=1e-3)


def test_the_rate_may_be_an_input_a_variable_or_a_function():
    w, rate = Variable(0.0), Variable(10.0, trainable=False)
    compile(lambda lr: [SGD(r).minimize(-w) for r in (lr, rate, lambda: 10 * rate)], [1.0])
    assert float(w) == 111


def test_the_sum_is_differentiated_for_the_listed_variables_that_it_reaches():
    a, b, unused = Variable([1.0, 2.0]), Variable(1.0), Variable(5.0)
    frozen, step = Variable(1.0, trainable=False), Variable(0, trainable=False)

    def program():
        pairs = SGD().compute_gradients(a * b * frozen)
        assert [(g is None, v) for g, v in pairs] == [(False, a), (False, b), (True, unused)]
        return SGD(1.0).minimize(a * b, global_step=step, var_list=[b, unused])

    compile(program)
    assert [v.numpy().tolist() for v in (a, b, unused, step)] == [[1, 2], -2, 5, 1]


def test_compute_clip_apply():
    a, unused, b, optimizer = Variable(0.0), Variable(0.0), Variable([0.0]), SGD(1.0)

    def step(limit):
        grads, variables = zip(*optimizer.compute_gradients(3 * a + 4 * b), strict=True)
        clipped, norm = clip_by_global_norm(grads, limit)
        return norm, optimizer.apply_gradients(zip(clipped, variables, strict=True))

    assert compile(step, [2.5]) == compile(step, [100.0]) == [5]
    assert [float(a), float(unused), float(b[0])] == [-4.5, 0, -6]
    assert clip_by_global_norm([0.0], 1.0) == ([0], 0)


def test_slots_and_their_names():
    w, first, second = Variable(1.0, name="w"), AdamOptimizer(), AdamOptimizer()
    assert first.get_slot(w, "m") is None
    compile(lambda: (first.minimize(2 * w), second.minimize(w * 1)))
    assert first.get_slot_names() == ["m", "v"]
    assert [float(o.get_slot(w, "m")) for o in (first, second)] == pytest.approx([0.2, 0.1])
    assert [v.name for v in first.variables()] == ["Adam/step", "w/Adam/m", "w/Adam/v"]
    assert not any(v.trainable for v in first.variables())


def test_one_optimizer_serves_several_stores():
    optimizers = MomentumOptimizer(1.0, 0.5), OptaxOptimizer(optax.sgd(1.0, 0.5))

    def step():
        w = get_variable("w", initializer=0.0)
        return [optimizer.minimize(-w) for optimizer in optimizers]

    for _ in range(2):
        with VariableStore():
            compile(step), compile(step)
            assert float(get_variable("w")) == 5


class Sign(Optimizer):
    def __init__(self):
        super().__init__(False, "Sign")

    def apply_gradients(self, grads_and_vars):
        return [var.assign_sub(jnp.sign(grad)) for grad, var in grads_and_vars]


class Doubled(GradientDescentOptimizer):
    def apply_gradients(self, grads_and_vars, global_step=None, name=None):
        return super().apply_gradients([(2 * g, v) for g, v in grads_and_vars], global_step, name)


@pytest.mark.parametrize(("make", "expected"), [(Sign, -1), (lambda: Doubled(1.0), -6)])
def test_subclasses_work_bare_and_wrapped(make, expected):
    w = Variable(0.0)
    compile(lambda: (make().minimize(3 * w), CrossReplicaOptimizer(make()).minimize(3 * w)))
    assert float(w) == 2 * expected


def by_name(params):
    return {name: name.endswith("kernel") for name in params}


TRANSFORMATIONS = {
    "masked_decay": optax.adamw(0.1, weight_decay=0.5, mask=by_name),
    "schedule": optax.chain(
        optax.clip_by_global_norm(1.0), optax.adam(optax.linear_schedule(0.3, 0.0, 4))
    ),
    "partition": optax.partition(
        {"fast": optax.adam(0.1), "still": optax.set_to_zero()},
        {"net/kernel": "fast", "net/bias": "still"},
    ),
    "injected": optax.inject_hyperparams(optax.sgd)(optax.cosine_decay_schedule(0.1, 4)),
    "random": optax.noisy_sgd(0.1, key=0),
    "copies_the_weights": optax.contrib.schedule_free_sgd(0.1),
    "multi_steps": optax.MultiSteps(optax.adam(0.1), 2),
}


@pytest.mark.parametrize("transformation", TRANSFORMATIONS.values(), ids=TRANSFORMATIONS)
def test_optax_matches_a_plain_loop(transformation):
    params = {"net/kernel": jnp.array([1.0, -2.0]), "net/bias": jnp.array(0.5, jnp.float32)}

    def loss(params):
        return jnp.sum((params["net/kernel"] + params["net/bias"]) ** 2)

    def step():
        variables = {name: get_variable(name, initializer=x) for name, x in params.items()}
        return OptaxOptimizer(transformation).minimize(loss(variables))

    @jax.jit
    def plain_step(params, state):
        updates, state = transformation.update(jax.grad(loss)(params), state, params)
        return optax.apply_updates(params, updates), state

    for _ in range(2):
        compile(lambda: repeat(2, step))
    state = transformation.init(params)
    for _ in range(4):
        params, state = plain_step(params, state)
    for name, value in params.items():
        assert_allclose(get_variable(name), value, atol=1e-5)


def test_optax_state_is_named_by_leaf_path():
    w, optimizer = Variable(1.0, name="net/w"), OptaxOptimizer(optax.adam(0.1), name="opt")
    compile(lambda: optimizer.minimize(w**2))
    names = [variable.name for variable in optimizer.variables()]
    assert names == ["opt/0/count", "opt/0/mu/net/w", "opt/0/nu/net/w"]


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda w: SGD().minimize(w * 2), RuntimeError, "strategy.run"),
        (lambda w: compile(lambda: SGD().minimize(w * 2, var_list=[])), ValueError, "var_list"),
        (lambda w: compile(lambda: SGD().minimize(w * 2, var_list=[1])), TypeError, "Variables"),
        (lambda w: compile(lambda: SGD().minimize(lambda: w)), TypeError, "computed value"),
        (lambda w: SGD().apply_gradients([]), ValueError, "no .gradient, variable. pairs"),
        (lambda w: SGD().apply_gradients([(w, 1.0)]), TypeError, "gradient, variable"),
        (lambda w: SGD().apply_gradients([([1.0], w)]), ValueError, r"shape \(1,\)"),
        (lambda w: Optimizer().apply_gradients([(1.0, w)]), NotImplementedError, "override"),
        (lambda w: compile(lambda: SGD().minimize(w * 2, [w])), TypeError, "`var_list` by keyword"),
        (lambda w: compile(lambda: SGD().minimize(w * 2, w)), TypeError, "`var_list` by keyword"),
        (lambda w: SGD(0.1, 0.9, False, 1e-4), TypeError, "`name` must be a string"),
        (lambda w: setattr(OptaxOptimizer(optax.sgd(1)), "lr", 2), AttributeError, "inject"),
        (lambda w: OptaxOptimizer(optax.adam), TypeError, "optax.adam"),
        (lambda w: SGD(optax.constant_schedule(0.1)), TypeError, "optax.sgd"),
    ],
)
def test_errors(use, error, message):
    with pytest.raises(error, match=message):
        use(Variable(1.0))
