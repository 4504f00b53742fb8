"""`function` and `strategy.run` see the host's current values, and trace only when one changes."""

import argparse
import collections
import dataclasses
import functools
import logging
import sys
import types

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from compilations import compilations
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

import ipu_ops
from ipu_estimator import IPUStrategy
from ipu_ops import layers, optimizers

GLOBAL_SCALE = 2.0


@pytest.fixture
def retraces(caplog):
    """Gives the reason for each trace after a function's first."""
    caplog.set_level(logging.INFO, "ipu_ops")
    return lambda: [m.partition("again: ")[2] for m in caplog.messages if "` again: " in m]


@pytest.fixture(params=["function", "strategy"])
def compiled(request):
    if request.param == "function":
        return ipu_ops.function
    strategy = IPUStrategy()
    return lambda fn: lambda *args: strategy.run(fn, args)


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: float


class Base:
    shift = 0.0

    def apply(self, x):
        return x * self.scale + self.shift


class Model(Base):
    def __init__(self):
        self._scale, self.calls = 2.0, 0

    @property
    def scale(self):
        return self._scale

    def step(self, x):
        return self.apply(x)

    def __call__(self, x):
        return super().apply(x)


class Settings(dict):
    __getattr__ = dict.__getitem__


def decorated(fn):
    @functools.wraps(fn)
    def wrapper(*args):
        return fn(*args)

    return wrapper


def closure():
    scale = 2.0

    def change(value):
        nonlocal scale
        scale = value

    return lambda x: x * scale, change


def attribute_of(holder, name="scale"):
    return lambda x: x * holder.scale, functools.partial(setattr, holder, name)


def entry_of(table, read, key="scale"):
    return lambda x: x * read(table), functools.partial(table.__setitem__, key)


def through(wrap):
    fn, change = closure()
    wrapped = wrap(fn)
    return lambda x: wrapped(x), change


def of_model(pick):
    model = Model()
    return pick(model), functools.partial(setattr, model, "_scale")


def global_in_helper():
    def helper(x):
        return x * GLOBAL_SCALE

    change = functools.partial(setattr, sys.modules[__name__], "GLOBAL_SCALE")
    change(2.0)
    return lambda x: ipu_ops.repeat(1, lambda y: helper(y), [x]), change


def class_attribute():
    class Config:
        scale = 2.0

    return attribute_of(Config())[0], functools.partial(setattr, Config, "scale")


def module_attribute():
    module = types.ModuleType("settings")
    module.scale = 2.0
    return attribute_of(module)


def rebound_array(make):
    box = types.SimpleNamespace(scale=make(2.0))
    return attribute_of(box)[0], lambda value: setattr(box, "scale", make(value))


def element_of_array(size):
    table = np.full(size, 2.0, np.float32)
    return lambda x: x * jnp.asarray(table)[x.astype(int) + 4], functools.partial(table.put, 7)


def large_array_on_host():
    table = np.full(200_000, 2.0)
    return lambda x: x * table.mean(), table.fill


def default_argument():
    table = {"scale": 2.0}
    return lambda x, table=table: x * table["scale"], functools.partial(table.__setitem__, "scale")


def schedule_in_optax():
    table = {"scale": 2.0}
    rule = optax.chain(optax.scale_by_schedule(lambda _: table["scale"]))
    return lambda x: rule.update(x, rule.init(x))[0], functools.partial(table.__setitem__, "scale")


def custom_derivative():
    table = {"scale": 2.0}
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, g: (g * table["scale"],))
    return lambda x: x * jax.grad(identity)(x), functools.partial(table.__setitem__, "scale")


READERS = {
    "closure": closure,
    "global": global_in_helper,
    "namespace": lambda: attribute_of(argparse.Namespace(scale=2.0)),
    "slot": lambda: attribute_of(Slotted(2.0)),
    "class attribute": class_attribute,
    "module": module_attribute,
    "constant key": lambda: entry_of({"scale": 2.0}, lambda t: t["scale"]),
    "values": lambda: entry_of({"scale": 2.0}, lambda t: sum(t.values())),
    "new key": lambda: entry_of({}, lambda t: t.get("scale", 2.0)),
    "__getattr__": lambda: entry_of(Settings(scale=2.0), lambda t: t.scale),
    "UserDict": lambda: entry_of(collections.UserDict(scale=2.0), lambda t: t["scale"]),
    "list": lambda: entry_of([1.0, 2.0], lambda t: t[-1], key=1),
    "any index": lambda: entry_of([0.0, 2.0], sum, key=1),
    "method": lambda: of_model(lambda model: model.step),
    "super": lambda: of_model(lambda model: model),
    "partial": lambda: of_model(lambda model: functools.partial(Model.step, model)),
    "getattr": lambda: of_model(lambda model: lambda x: x * vars(model)["_scale"]),
    "decorator": lambda: through(decorated),
    "jit": lambda: through(jax.jit),
    "checkpoint": lambda: through(jax.checkpoint),
    "function": lambda: through(ipu_ops.function),
    "default": default_argument,
    "optax": schedule_in_optax,
    "custom_vjp": custom_derivative,
    "NumPy array": lambda: rebound_array(np.float32),
    "JAX array": lambda: rebound_array(jnp.asarray),
    "element": lambda: element_of_array(10),
    "element of many": lambda: element_of_array(200_000),
    "large array": large_array_on_host,
}


@pytest.mark.parametrize("reader", READERS)
def test_each_call_sees_the_current_value(reader, compiled, retraces):
    fn, change = READERS[reader]()
    run = compiled(fn)
    assert [run(3.0), run(3.0)] == [6, 6]
    assert not retraces()
    change(5.0)
    assert [run(3.0), run(3.0)] == [15, 15]
    assert len(retraces()) == 1


@given(st.lists(st.tuples(st.sampled_from(["a", "b", "unread"]), st.integers(0, 2)), max_size=6))
def test_any_changes_give_what_plain_python_gives(changes):
    box = types.SimpleNamespace(table={"a": 0, "b": 0, "unread": 0})
    traces = []

    def fn(x):
        traces.append(None)
        return x * box.table["a"] + box.table["b"]

    run, expected_traces = ipu_ops.function(fn), 1
    run(7)
    for key, value in changes:
        expected_traces += key != "unread" and box.table[key] != value
        box.table[key] = value
        assert run(7) == 7 * box.table["a"] + box.table["b"]
    assert len(traces) == expected_traces


def test_a_static_argument_is_watched_where_it_is_read(compiled, retraces):
    model, run = Model(), compiled(lambda model, x: model.step(x))
    for model.calls in range(3):
        assert run(model, 1.0) == 2
    model.shift = 10.0
    assert run(model, 1.0) == 12
    assert retraces() == ["`self.shift` changed."]


def test_an_equal_value_means_no_trace_and_an_earlier_one_no_compilation(retraces):
    fn, change = closure()
    run = ipu_ops.function(fn)
    for scale in (float("2"), float("2"), float("nan"), float("nan"), 0.0, -0.0):
        change(scale)
        assert np.float32(run(1.0)).tobytes() == np.float32(scale).tobytes()
    assert len(retraces()) == 3
    change(2.0)
    with compilations() as compiled:
        assert run(1.0) == 2
    assert not compiled


def test_a_list_may_grow_and_shrink():
    terms = [1.0, 2.0]
    total, count = ipu_ops.function(lambda: sum(terms)), ipu_ops.function(lambda: len(terms))
    for change in (lambda: None, lambda: terms.append(4.0), terms.pop, terms.pop):
        change()
        assert (total(), count()) == (sum(terms), len(terms))


def test_a_list_that_the_function_appends_to_is_not_watched():
    seen = []
    run = ipu_ops.function(lambda x: seen.append(x.shape))
    for size in (1, 2, 1, 2):
        run(np.ones(size))
    assert seen == [(1,), (2,)]
    seen.clear()
    run(np.ones(1))
    assert not seen


def test_a_change_of_jaxs_generator_is_seen():
    def draw():
        return jax.random.uniform(jax.random.key(0))

    run = ipu_ops.function(draw)
    for generator in ("threefry2x32", "rbg"):
        with jax.default_prng_impl(generator):
            assert run() == draw()


def test_functions_that_set_one_attribute_settle_down(retraces):
    model = types.SimpleNamespace(is_training=True, last=None)

    def forward(x):
        model.last = x
        return x * vars(model)["is_training"]

    def step(is_training, x):
        model.is_training = is_training
        return forward(x)

    run = ipu_ops.function(step)
    for _ in range(5):
        assert (run(True, 2.0), run(False, 2.0)) == (2, 0)
    assert len(retraces()) <= 2


def test_a_host_iterator_in_a_closure_gives_a_new_item_at_each_call(caplog):
    batches = iter(np.arange(14, dtype=np.float32).reshape(7, 2))
    run = ipu_ops.function(lambda: jnp.sum(next(batches)))
    assert [run() for _ in range(7)] == [1, 5, 9, 13, 17, 21, 25]
    (warning,) = (r.message for r in caplog.records if r.levelno == logging.WARNING)
    assert "`batches` keeps changing" in warning


@pytest.mark.parametrize("kind", ["keras", "linen", "nnx"])
def test_training_and_evaluating_in_turn_traces_nothing_again(kind, compiled, retraces):
    layer = {
        "keras": lambda: layers.Dense(1),
        "linen": lambda: layers.Flax(linen.Dense(1)),
        "nnx": lambda: layers.Flax(nnx.Linear(2, 1, rngs=nnx.Rngs(0))),
    }[kind]()
    optimizer, params = optimizers.AdamOptimizer(0.1), {"weight": 1.0}
    infeed = ipu_ops.IPUInfeedQueue(ipu_ops.Dataset.from_tensors(np.ones((3, 2))).repeat())
    evaluate = compiled(lambda: layer(jnp.ones((1, 2))).sum())
    train = compiled(lambda: optimizer.minimize(params["weight"] * layer(infeed._dequeue()).sum()))
    values = [(evaluate(), train())[0] for _ in range(3)]
    np.testing.assert_allclose(np.diff(values), -0.3, rtol=1e-4)
    assert not retraces()


def test_a_changed_rate_reaches_an_optimizer_that_the_step_makes(compiled):
    w, params = ipu_ops.Variable(1.0), types.SimpleNamespace(rate=0.25)
    step = compiled(lambda: optimizers.MomentumOptimizer(params.rate, 0.5).minimize(w * 1.0))
    step()
    params.rate = 0.5
    step()
    assert w.numpy() == 1 - 0.25 - 0.5 * 1.5


def test_freezing_a_layer_reaches_a_step_that_is_compiled_already(compiled):
    first, second, optimizer = layers.Dense(1), layers.Dense(1), optimizers.SGD(0.1)
    step = compiled(lambda: optimizer.minimize(second(first(jnp.ones((1, 1)))).sum()))
    step()
    for first.trainable in (False, True):
        before = first.variables[0].numpy()
        step()
        assert (first.variables[0].numpy() != before).all() == first.trainable
