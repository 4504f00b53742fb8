import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose
from support import configure, increasing

import ipu_ops
from ipu_ops import Variable, compile, cond, function, gradients, repeat, while_loop
from ipu_ops.optimizers import GradientDescentOptimizer

W = np.array([0.5, -1.0, 1.5], np.float32)
X = np.array([1.0, 2.0, -0.5], np.float32)


def assert_close(got, expected):
    assert_allclose(np.array(got), np.array(expected), rtol=2e-5, atol=1e-6)


@jax.custom_vjp
def reverse(x):
    return x


reverse.defvjp(lambda x: (x, None), lambda _, g: (-3 * g,))


def layer(w, h):
    return jnp.sin(w * h)


def twice(w, x):
    return layer(w, layer(w, x))


def with_while(w, x):
    def body(i, h):
        return i + 1, layer(w, h)

    return while_loop(lambda i, _: i < 2, body, [0, x], maximum_iterations=5)[1]


# Each is device code, and the same function in plain JAX if that differs.
MODELS = {
    "relu": (lambda w, x: jax.nn.relu(w * x) ** 2, None),
    "custom_vjp": (lambda w, x: reverse(w * x) * w, None),
    "stop_gradient": (lambda w, x: lax.stop_gradient(w * x) * w * x, None),
    "integers": (lambda w, x: (w * x)[jnp.argsort(w * x)] ** 2 * X, None),
    "jit": (lambda w, x: jax.jit(lambda h: twice(w, h))(x), None),
    "checkpoint": (lambda w, x: jax.checkpoint(lambda h: twice(w, h))(x), None),
    "scan": (lambda w, x: lax.scan(lambda h, _: (layer(w, h), None), x, length=2)[0], None),
    "lax.cond": (lambda w, x: lax.cond(x[0] > 0, lambda: twice(w, x), lambda: x), None),
    "repeat": (lambda w, x: repeat(2, lambda h: layer(w, h), [x]), twice),
    "while_loop": (with_while, twice),
    "cond": (lambda w, x: cond(x[0] < 0, lambda: x, lambda: twice(w, x)), twice),
    "nested": (
        lambda w, x: repeat(2, lambda h: cond(True, lambda: layer(w, h), lambda: h), [x]),
        twice,
    ),
    "repeat in checkpoint": (
        lambda w, x: jax.checkpoint(lambda x: repeat(2, lambda h: layer(w, h), [x]))(x),
        twice,
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_first_and_second_gradients_match_jax(name):
    model, plain = MODELS[name]
    w = Variable(W)

    def program(x):
        first = gradients(model(w, x), [w, x])
        return *first, *gradients(first[0] ** 2, [w, x])

    first = jax.grad(lambda w, x: (plain or model)(w, x).sum(), (0, 1))
    second = jax.grad(lambda w, x: (first(w, x)[0] ** 2).sum(), (0, 1))
    assert_close(compile(program, [X]), jax.jit(lambda *a: first(*a) + second(*a))(W, X))


def test_intermediate_values_do_not_block_the_path_to_earlier_ones():
    def program(x):
        h = jnp.sin(x)
        loss = h * h * x
        return gradients(loss, [h, x, h, loss])

    for_h = 2 * np.sin(X) * X
    for_x = jax.grad(lambda x: (jnp.sin(x) ** 2 * x).sum())(X)
    assert_close(compile(program, [X]), [for_h, for_x, for_h, np.ones(3)])


def test_none_where_there_is_no_path():
    used, unread, aside, stopped, compared, stored, buffer = (Variable(1.0) for _ in range(7))
    count = Variable(2)

    @function
    def program(x):
        buffer.assign(stored * 2)
        loss = used * x * lax.stop_gradient(stopped * 1) * (compared > 0) * count + buffer
        others = [unread, aside, stopped, compared, stored, count, aside * loss]
        return gradients(loss, [used, *others]), gradients(1.0, used), gradients(count + 1, used)

    assert program(3.0) == ([6, *[None] * 7], [None], [None])


def test_two_losses_share_a_forward_pass_with_a_custom_rule(capsys):
    w = Variable(W)

    def program(x):
        h = reverse(jnp.tanh(w * x))
        ipu_ops.print_tensor(h[0], "h")
        a, b = h**2, jnp.exp(h)
        return *gradients(a, w), *gradients(b, w), *gradients([a, b.sum()], w)

    a, b = (
        jax.grad(lambda w, f=f: f(reverse(jnp.tanh(w * X))).sum())(W) for f in (jnp.square, jnp.exp)
    )
    assert_close(compile(program, [X]), [a, b, a + b])
    assert capsys.readouterr().out.count("h:") == 1


def test_a_variable_assigned_between_reads_gets_the_sum_over_its_values():
    w = Variable(2.0)

    def program():
        early = w**2
        w.assign(w * 5)
        return *gradients(early + w**3, w), *gradients(early, w)

    assert compile(program) == [2 * 2 + 3 * 10**2, 2 * 2]


def test_two_updates_in_one_program_match_two_steps():
    w = Variable(W)
    compile(lambda: [GradientDescentOptimizer(0.1).minimize(twice(w, X)) for _ in range(2)])
    expected = W
    for _ in range(2):
        expected = expected - 0.1 * jax.grad(lambda w: twice(w, X).sum())(expected)
    assert_close(w.numpy(), expected)


def test_minimize_inside_cond_on_a_loss_from_outside():
    w = Variable(1.0)

    def step(x):
        loss = w * w * x
        cond(x % 2 == 1, lambda: GradientDescentOptimizer(0.1).minimize(loss), lambda: None)

    repeat(4, step, infeed_queue=ipu_ops.IPUInfeedQueue(increasing(4)))
    assert_close(w.numpy(), (1 - 0.2 * 1) * (1 - 0.2 * 3))


def inside(fn):
    return cond(True, fn, lambda: 0.0)


def test_a_loss_in_a_body_may_use_values_from_outside():
    w, other = Variable(2.0), Variable(5.0)

    def program(x):
        h, fixed = other * x, lax.stop_gradient(w * x)
        return (
            inside(lambda: gradients(w * h * fixed, w)[0]),
            inside(lambda: gradients(h * h, h)[0]),
        )

    assert compile(program, [3.0]) == [15 * 6, 30]


@pytest.mark.parametrize(
    "gradient",
    [
        lambda w, h: gradients(h * w, w),
        lambda w, h: gradients([h, w * w], w),
        lambda w, h: (k := 2 * h, inside(lambda: gradients(k * w, w)[0]))[1:],
    ],
)
def test_a_path_that_enters_a_body_from_outside_is_refused_rather_than_lost(gradient):
    w = Variable(2.0)

    def program():
        h = w * 3
        return inside(lambda: gradient(w, h)[0])

    with pytest.raises(ValueError, match="all of `loss` in one place"):
        compile(program)


def test_what_is_off_the_path_needs_no_derivative():
    w, queue = Variable(2.0), ipu_ops.IPUInfeedQueue(increasing(9))

    def program():
        h = w * w
        unbounded = while_loop(lambda y: y < 100, lambda y, x: y * h + x, [h], queue)
        called = jax.pure_callback(np.negative, jax.ShapeDtypeStruct((), np.float32), h)
        return unbounded, called, *gradients(h, w)

    assert compile(program) == [262, -4, 4]


def test_a_differentiated_loop_assigns_once_and_draws_one_mask_per_step():
    w, calls = Variable(np.ones(16)), Variable(0)

    def body(h):
        calls.assign_add(1)
        return h + w * jax.random.bernoulli(ipu_ops.next_rng_key(), shape=(16,))

    def program():
        y = repeat(3, body, [np.zeros(16)])
        return y, *gradients(y, w), *gradients(2 * y, w)

    y, first, second = compile(program)
    assert_close([first, second], [y, 2 * y])
    assert calls.numpy() == 3


def test_each_replica_has_its_own_gradient(devices):
    configure(4, devices)
    w = Variable(2.0)

    def program():
        index = ipu_ops.replication_index()
        y = while_loop(lambda i, _: i < index, lambda i, y: (i + 1, y * w), [0, 1.0], None, 4)[1]
        return ipu_ops.all_gather(gradients(jax.nn.relu(y), w)[0], 4)

    assert_close(compile(program)[0], [0, 1, 4, 12])


def in_jit(w):
    return jax.jit(lambda x: gradients(x * w, w))(1.0)


def through_feed(w):
    return gradients(repeat(2, lambda y, x: y * x, [w], ipu_ops.IPUInfeedQueue(increasing(3))), w)


@pytest.mark.parametrize(
    ("program", "error", "message"),
    [
        (lambda w: gradients(lambda: w * w, w), TypeError, "not a function"),
        (lambda w: gradients(w * w, [1.0]), TypeError, "got float"),
        (lambda w: gradients(w * (y := jnp.array(3.0)), y), ValueError, "scalar constant"),
        (lambda w: gradients(while_loop(lambda y: y < 9, jnp.exp, w), w), ValueError, "maximum_it"),
        (in_jit, ValueError, "jax.grad"),
        (through_feed, ipu_ops.errors.UnimplementedError, "infeed or outfeed"),
    ],
)
def test_errors(program, error, message):
    with pytest.raises(error, match=message):
        compile(program, [Variable(1.0)])


def test_on_the_host_only_apply_gradients_works():
    w, optimizer = Variable(1.0), GradientDescentOptimizer(0.5)
    for call in (lambda: gradients(w * w, w), lambda: optimizer.minimize(w * w)):
        with pytest.raises(RuntimeError, match=r"strategy\.run"):
            call()
    optimizer.apply_gradients([(jax.grad(jnp.square)(w), w)])
    assert w.numpy() == 0
