"""Variables under JAX's own transformations, whose caches know nothing about them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import configure, increasing

import ipu_ops
from ipu_ops import Variable, compile, cond, function, gradients, repeat


def scanned(fn):
    def body(x, _):
        return fn(x), None

    return lambda x: lax.scan(body, x, length=1)[0]


# Each wraps a function once, so that JAX can find its trace in a cache on the next call.
WRAPPERS = {
    "jit": jax.jit,
    "scan": scanned,
    "cond": lambda fn: lambda x: lax.cond(x > 0, fn, jnp.negative, x),
    "checkpoint": jax.checkpoint,
    "jit in jit": lambda fn: jax.jit(jax.checkpoint(jax.jit(fn))),
    "vmap": lambda fn: lambda x: jax.vmap(fn)(x[None])[0],
}


@pytest.fixture(params=WRAPPERS)
def wrap(request):
    return WRAPPERS[request.param]


def test_a_helper_is_not_stale_in_the_next_program(wrap):
    w = Variable(2.0)
    helper = wrap(lambda x: x * w)

    def program(x):
        y = helper(x)
        return y, *gradients(y, w)

    assert helper(jnp.float32(3)) == 6
    assert compile(program, [3.0]) == [6, 3]
    w.assign(5.0)
    assert compile(program, [3.0]) == [15, 3]
    assert function(program)(3.0) == (15, 3)


def test_a_helper_is_not_stale_after_an_assignment(wrap):
    w = Variable(1.0)
    helper = wrap(lambda x: x * w)

    def program(x):
        seen = [helper(x), helper(x)]
        w.assign(2.0)
        seen.append(helper(x))
        seen.append(repeat(2, lambda _: (helper(x), w.assign_add(1.0)), [0.0]))
        seen.append(helper(x))
        cond(True, lambda: w.assign(helper(x) + 1), lambda: None)
        return *seen, helper(x)

    assert compile(program, [1.0]) == [1, 1, 2, 3, 4, 5]


def test_a_variable_first_read_in_a_helper_can_be_used_after_it(wrap):
    def program(x):
        helper = wrap(lambda x: x * ipu_ops.get_variable("w", initializer=np.float32(2)))
        y = helper(x)
        (w,) = ipu_ops.trainable_variables()
        return gradients(y * w, w)

    assert compile(program, [3.0]) == [12]


@pytest.mark.parametrize(
    "effect",
    [
        lambda w: w.assign(1.0),
        lambda w: repeat(2, lambda: w.assign(1.0)),
        lambda w: cond(True, lambda: w.assign(1.0), lambda: None),
        lambda w: next(ipu_ops.IPUInfeedQueue(increasing(2))),
        lambda w: ipu_ops.IPUOutfeedQueue().enqueue(w),
    ],
    ids=["assign", "repeat", "cond", "dequeue", "enqueue"],
)
def test_effects_in_a_helper_are_refused(wrap, effect):
    w = Variable(0.0)
    with pytest.raises(ValueError, match=r"`ipu_ops.repeat`, `while_loop` or `cond`"):
        compile(wrap(lambda x: (effect(w), x)[1]), [1.0])


@pytest.mark.parametrize(
    "effect",
    [lambda w: w.assign(1.0), lambda w: ipu_ops.next_rng_key(), lambda w: compile(lambda: w)],
    ids=["assign", "key", "compile"],
)
def test_effects_under_jit_on_the_host_are_refused(effect):
    w = Variable(0.0)
    with pytest.raises(ValueError, match=r"in place of `jax.jit`"):
        jax.jit(lambda: (effect(w), 0)[1])()
    assert w.numpy() == 0


def test_a_variable_passed_to_a_host_helper_is_always_current():
    w, double = Variable(1.0), jax.jit(lambda w: 2 * w)
    assert double(w) == 2
    w.assign(4.0)
    assert double(w) == 8


@pytest.mark.parametrize("in_loop", [False, True])
def test_a_derivative_rule_reads_the_current_value(in_loop):
    scale = Variable(2.0, trainable=False)

    @jax.custom_vjp
    def scaled(x):
        return x * scale

    scaled.defvjp(lambda x: (x * scale, None), lambda _, g: (-g * scale,))

    def program(x):
        before = gradients(scaled(x), x)
        repeat(1, lambda: scale.assign_add(x)) if in_loop else scale.assign_add(x)
        y = scaled(x)
        after = gradients(y, x)
        scale.assign(0.0)
        return *before, y, *after

    assert compile(program, [3.0]) == [-2, 15, -5]


def test_jax_grad_and_vmap_work_over_loops_and_branches():
    w = Variable(2.0)

    def power(x):
        return repeat(2, lambda y: cond(y > 0, lambda: y * x * w, lambda: y), [x])

    (result,) = compile(jax.vmap(jax.grad(power)), [[-1.0, 3.0]])
    assert result.tolist() == [1, 3 * 9 * 4]


def test_a_cached_derivative_rule_serves_any_layout():
    for ipus, devices in [(4, 4), (4, 2), (1, 1)]:
        configure(ipus, devices)
        assert compile(lambda x: gradients(jax.nn.relu(x) * x, x), [3.0]) == [6]


@pytest.mark.parametrize("as_input", [False, True])
def test_a_value_kept_from_another_program_is_refused(as_input):
    kept = []
    compile(lambda x: kept.append(x + 1), [1.0])
    with pytest.raises((ValueError, jax.errors.UnexpectedTracerError), match=r"elsewhere|escape"):
        compile(lambda x: x + kept[0], kept if as_input else [1.0])
