import collections
import dataclasses
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compilations import compilations
from numpy.testing import assert_array_equal
from support import configure, increasing

import ipu_ops
from ipu_ops import Variable, VariableStore, compile, function, get_variable, repeat

EstimatorSpec = collections.namedtuple("EstimatorSpec", "")
Pair = collections.namedtuple("Pair", "a b")


@pytest.mark.parametrize(
    ("returned", "expected"),
    [
        (lambda x, op: x, [1]),
        (lambda x, op: (x, 2), [1, 2]),
        (lambda x, op: [op, x, None], [1]),
        (lambda x, op: {"x": x, "op": op}, {"x": 1}),
        (lambda x, op: (x, [x, op, x]), (1, [1, 1])),
        (lambda x, op: Pair(x, x), Pair(1, 1)),
        (lambda x, op: op, None),
        (lambda x, op: [op, [op]], None),
        (lambda x, op: [], None),
    ],
)
def test_the_structure_of_results(returned, expected):
    result = compile(lambda x: returned(x, Variable(0).assign(1)), [1])
    assert type(result) is type(expected)
    assert result == expected


def test_results_are_numpy_arrays_with_a_numpy_method():
    for result in (compile(lambda x: x, [[1, 2]])[0], function(lambda x: x)([1, 2])):
        assert isinstance(result, np.ndarray)
        assert type(result.numpy()) is np.ndarray
        assert_array_equal(result.numpy(), np.array([1, 2], np.int32), strict=True)


def test_inputs_as_users_have_them():
    data = np.arange(12.0).reshape(3, 4)[:, ::2]
    inputs = [data, data.tolist(), jnp.asarray(data), {"x": data}]
    for result in compile(lambda a, b, c, d: (a, b, c, d["x"]), inputs):
        assert_array_equal(result, data.astype(np.float32), strict=True)


def test_a_key_goes_in_and_comes_out():
    key = jax.random.key(1)
    assert compile(lambda k: jax.random.fold_in(k, 2), [key])[0] == jax.random.fold_in(key, 2)


def test_a_scope_picks_the_device():
    configure([1, 4])
    replicas = function(lambda: ipu_ops.cross_replica_sum(1.0))
    assert replicas() == 1
    with ipu_ops.ipu_scope("/device:IPU:1"), ipu_ops.ipu_scope("cpu"):
        assert replicas() == 4
    assert replicas() == 1


def test_compile_sees_new_closures_and_queues():
    scale, table, queue = None, np.ones(2, np.float32), None

    def program():
        return repeat(2, lambda total, x: total + scale * (x + table), [np.zeros(2)], queue)

    for scale in (1.0, 2.0):
        queue = ipu_ops.IPUInfeedQueue(increasing(5))
        table += 1
        assert_array_equal(compile(program)[0], scale * (1 + 2 * table))


def with_custom_rule(fn):
    wrapped = jax.custom_jvp(fn)
    wrapped.defjvps(None)
    return wrapped


@pytest.mark.parametrize(
    "make",
    [
        lambda k: lambda x: x * k,
        lambda k: lambda x: jax.jit(lambda y: y * np.full(2, k, np.float32))(x),
        lambda k: lambda x: jax.lax.fori_loop(0, 1, lambda _, y: y * k, x),
        lambda k: with_custom_rule(lambda y: y * k),
        lambda k: lambda x: ipu_ops.cond(True, lambda: x * k, lambda: x),
        lambda k: lambda x: repeat(k, lambda y: y + x, [0 * x]),
    ],
    ids=["literal", "jit", "fori_loop", "custom_jvp", "cond", "repeat"],
)
def test_programs_that_differ_in_one_constant_do_not_share_an_executable(make):
    assert [compile(make(k), [np.ones(2)])[0][0] for k in (2, 3)] == [2, 3]


def test_the_same_program_is_compiled_once(devices):
    configure(4, devices)

    def train(rate):
        def step(x):
            w = get_variable("w", [2, 2])
            hidden = jax.checkpoint(lambda h: jax.nn.relu(h @ w))(x)
            noise = jax.random.normal(ipu_ops.next_rng_key(), (2,))
            ipu_ops.optimizers.MomentumOptimizer(rate, 0.9).minimize(jax.nn.gelu(hidden + noise))

        return repeat(2, step, infeed_queue=ipu_ops.IPUInfeedQueue(increasing(5, [2])))

    with compilations() as first:
        compile(train, [0.1])
    with compilations() as later:
        compile(train, [0.2])
        with VariableStore():
            compile(train, [0.3])
    assert first
    assert later == []


def test_function_traces_once_for_each_kind_of_call():
    traces = []

    @function
    def scale(x, *, mode="double"):
        traces.append((x.shape, mode))
        return x * (2 if mode == "double" else 3)

    assert [scale(1.0), scale(np.float64(2)), scale(1.0, mode="triple")] == [2, 4, 3]
    assert_array_equal(scale([1.0, 2.0]), [2, 4])
    with compilations() as compiled:
        assert scale(5.0) == 10
    assert compiled == []
    assert traces == [((), "double"), ((), "triple"), ((2,), "double")]


def test_function_follows_the_store_and_the_configuration():
    @function
    def count():
        v = Variable(0.0)
        v.assign_add(ipu_ops.cross_replica_sum(1.0))
        return v

    assert [count(), count()] == [1, 2]
    with VariableStore():
        assert count() == 1
    configure(2)
    assert count() == 4


def test_function_passes_variables_and_other_objects_as_they_are():
    @dataclasses.dataclass(frozen=True)
    class Options:
        steps: list

    add = function(lambda v, options: (v.assign_add(options.steps[0]), v))
    a, b = Variable(0), Variable(10)
    assert [add(a, Options([1])), add(b, Options([2]))] == [(None, 1), (None, 12)]


def test_programs_nest():
    double = function(lambda x: 2 * x)
    assert compile(lambda x: compile(double, [double(x)]), [1]) == [4]


@pytest.mark.parametrize("replicas", [1, 4])
def test_donation_harms_nothing_that_a_user_holds(replicas):
    configure(replicas, replicas)
    start, given, closed = (jnp.ones(32) for _ in range(3))
    a, b, c = Variable(start), Variable(start), Variable(start)
    queue = ipu_ops.IPUInfeedQueue(increasing(3))

    @function
    def update():
        repeat(2, lambda x: [v.assign_add(1.0) for v in (a, b, c)], infeed_queue=queue)
        return [v.assign_add(1.0) for v in (a, b, c)]

    share = function(lambda x: (a.assign(x), b.assign(a), c.assign(closed), a, b))
    held = [start, given, closed]
    for _ in range(2):
        held += [*share(given)[3:], a.numpy(), jnp.asarray(a), *jax.tree.leaves(b), np.asarray(c)]
        held += compile(lambda: c)
        update()
        assert_array_equal([v.numpy() for v in (a, b, c)], np.full((3, 32), 4))
        a.assign(given)
        update()
    assert_array_equal(held, np.ones((len(held), 32)))


def test_a_failed_trace_changes_nothing():
    v = Variable(1.0)
    with pytest.raises(ZeroDivisionError):
        compile(lambda: repeat(2, lambda: (v.assign(5.0), 1 / 0)))
    v.assign_add(1.0)
    assert compile(lambda: v) == [2]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: compile(3), TypeError, "Expected a function"),
        (lambda: function(None), TypeError, "Expected a function"),
        (lambda: compile(lambda x: x, np.ones(2)), TypeError, r"inputs=\[x\]"),
        (lambda: compile(lambda x: x, [2**70]), TypeError, "Expected numbers"),
        (lambda: compile(lambda: "text"), TypeError, "Expected numbers"),
        (lambda: compile(EstimatorSpec), ValueError, "by themselves"),
        (lambda: function(EstimatorSpec)(), ValueError, "by themselves"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_importing_starts_no_backend_and_changes_no_setting():
    script = """
import jax
before = dict(jax.config.values)
import ipu_estimator, ipu_ops
assert {name: jax.config.values[name] for name in before} == before
jax.config.update("jax_num_cpu_devices", 3)  # Refused once a backend has started.
assert len(jax.devices("cpu")) == 3
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_a_function_refuses_an_iterator_that_it_would_read_only_once():
    with pytest.raises(TypeError, match="host iterator"):
        ipu_ops.function(next)(iter([1.0, 2.0]))
    infeed, take = ipu_ops.IPUInfeedQueue([1.0, 2.0]), ipu_ops.function(lambda queue: next(queue))
    assert [take(infeed), take(infeed)] == [1, 2]


def test_another_librarys_tensor_is_data_whatever_its_dtype_is():
    class Tensor:
        dtype = object()

        def __array__(self, dtype=None, copy=None):
            return np.arange(2.0)

    assert ipu_ops.function(lambda x: x + 1)(Tensor()).tolist() == [1, 2]
    assert ipu_ops.Variable(Tensor()).numpy().tolist() == [0, 1]
