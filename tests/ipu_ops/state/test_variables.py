import cmath
import contextvars
import copy
import operator
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from support import configure

import ipu_ops
from ipu_ops import Variable, VariableStore, compile, get_variable, repeat, variable_scope
from ipu_ops.execution.run import Stored
from ipu_ops.state.snapshots import Snapshot

DATA = np.array([[1.0, 2.0], [3.0, 4.0]], np.float32)
BINARY = ("add", "sub", "mul", "truediv", "pow", "matmul", "lt", "eq")


def use_as_array(v):
    other = DATA.T.copy()
    operators = [getattr(operator, name) for name in BINARY]
    return [
        *(op(v, other) for op in operators),
        *(op(other, v) for op in operators),
        *(-v, abs(v), v[1], v.T, v.sum(0), v * v, 2 * v, jnp.ones(2) * v, len(v)),
        *(jnp.tanh(v), jnp.dot(v, v), jnp.concatenate([v, v]), jnp.einsum("ij->j", v)),
        *(jax.nn.relu(v), jax.nn.softmax(v), jax.lax.exp(jnp.asarray(v))),
    ]


@pytest.mark.parametrize("run", [lambda fn: fn(), compile], ids=["host", "device"])
def test_a_variable_works_like_an_array(run):
    v = Variable(DATA)
    for got, wanted in zip(run(lambda: use_as_array(v)), use_as_array(DATA), strict=True):
        assert_allclose(got, wanted, rtol=1e-6)


@pytest.mark.parametrize("run", [lambda fn: fn(), compile], ids=["host", "device"])
def test_assignments_happen_in_order_without_being_returned(run):
    v = Variable([1.0, 2.0])

    def change():
        before = v + 0
        v.assign([10, 20])
        v.assign_add(1.0)
        v.assign_sub(before)

    run(change)
    assert_array_equal(v.numpy(), [10, 19])


@pytest.mark.parametrize(
    "value", [DATA.tolist(), DATA.astype(np.float64), np.asfortranarray(DATA), jnp.asarray]
)
def test_data_as_users_have_it_becomes_float32(value):
    v = Variable(value(DATA) if callable(value) else value)
    assert v.dtype == np.float32
    assert_array_equal(v.numpy(), DATA)


def test_a_large_integer_fits_a_float_variable_but_not_an_integer_one():
    v = Variable(0.0)
    v.assign(2**40)
    assert v.numpy() == 2.0**40
    with pytest.raises(ValueError, match="does not fit in int32"):
        Variable(0).assign(2**40)


def test_a_variable_shares_no_memory_with_what_goes_in_or_out():
    source = np.zeros(64, np.float32)
    made, assigned = Variable(source), Variable(np.ones(64))
    assigned.assign(source)
    source += 1
    made.numpy()[:] = 5
    assert not made.numpy().any()
    assert not assigned.numpy().any()


def test_variables_compare_and_copy_by_identity():
    a, b = Variable([1.0, 2.0]), Variable([1.0, 2.0])
    assert a in [b, a]
    assert a not in [b]
    assert copy.deepcopy({"a": a})["a"] is a


def test_host_variables_are_always_new():
    names = [Variable(0.0, name=name).name for name in (None, None, "w", "w")]
    assert names == ["Variable", "Variable_1", "w", "w_1"]


def test_scopes_nest_and_can_be_entered_again():
    with variable_scope("a"), variable_scope("b", use_resource=True) as inner:
        w = get_variable("w", [2])
    with variable_scope("other"), variable_scope(inner, reuse=True):
        assert get_variable("w") is w
    get_variable("a/frozen", [1], trainable=False)
    u = get_variable("u", [1])
    assert (w.name, w.dtype) == ("a/b/w", np.float32)
    assert ipu_ops.trainable_variables() == [w, u]
    assert ipu_ops.trainable_variables("a/") == [w]


@pytest.mark.parametrize("reuse", [True, ipu_ops.AUTO_REUSE])
def test_reuse_shares_a_variable_within_a_program_and_is_inherited(reuse):
    def program():
        with variable_scope("a"), variable_scope("b"):
            get_variable("w", initializer=1.0).assign_add(1.0)
        with variable_scope("a", reuse=reuse), variable_scope("b"):
            return get_variable("w")

    assert compile(program) == [2]


def test_a_name_means_one_variable_in_every_program_of_a_store():
    compile(lambda: get_variable("w", initializer=1.0).assign_add(1.0))
    assert compile(lambda: get_variable("w", initializer=7.0)) == [2]
    with VariableStore() as other:
        assert compile(lambda: get_variable("w", initializer=7.0)) == [7]
    assert get_variable("w").numpy() == 2
    with other:
        assert get_variable("w").numpy() == 7


def test_unnamed_variables_belong_to_the_code_of_the_outermost_function():
    def body():
        Variable(0).assign_add(1)

    with VariableStore() as store:
        for _ in range(3):
            compile(lambda: repeat(2, body))
        compile(lambda: repeat(1, body))
    assert {n: v.numpy() for n, v in store.variables.items()} == {"Variable": 6, "Variable_1": 1}


def test_initial_values_depend_on_only_the_seed_and_the_name():
    def values(names, seed=0, run=lambda fn: fn()):
        with VariableStore(seed=seed):
            return run(lambda: {name: get_variable(name, [3, 3]) + 0 for name in names})

    first = values("ab")
    configure(4, devices=4)
    assert_array_equal(values("ba", run=compile)["a"], first["a"])
    assert not np.allclose(first["a"], first["b"])
    assert not np.allclose(first["a"], values("a", seed=1)["a"])


def test_the_default_initializer_is_glorot_uniform():
    w = get_variable("w", [40, 60]).numpy()
    limit = np.sqrt(6 / 100)
    assert 0.98 * limit < np.abs(w).max() <= limit
    assert_allclose(w.std(), limit / np.sqrt(3), rtol=0.05)
    assert not get_variable("i", [2], np.int32).numpy().any()


@pytest.mark.parametrize(
    "initializer",
    [
        ipu_ops.constant_initializer(2),
        ipu_ops.constant_initializer([2, 2, 2, 2]),
        jax.nn.initializers.constant(2),
        lambda shape, dtype: np.full(shape, 2, dtype),
        np.full((2, 2), 2.0),
    ],
)
def test_initializers(initializer):
    (w,) = compile(lambda: get_variable("w", [2, 2], initializer=initializer))
    assert_array_equal(w, np.full((2, 2), 2, np.float32), strict=True)


def test_a_variable_in_a_loop_can_start_from_values_computed_around_it():
    def program():
        start = jnp.arange(2.0) + 1
        repeat(3, lambda: get_variable("w", initializer=start * 10).assign_add(1.0))

    compile(program)
    assert_array_equal(get_variable("w").numpy(), [13, 23])


def test_a_variable_that_starts_from_another_does_not_see_later_updates():
    a = Variable(1.0)

    def program():
        Variable(a, name="copy")
        a.assign_add(1.0)

    compile(program)
    assert get_variable("copy").numpy() == 1


def test_replicas_drift_until_the_host_assigns(devices):
    configure(4, devices)
    v = Variable(0)
    total = ipu_ops.function(lambda: ipu_ops.cross_replica_sum(v + 0))
    for _ in range(2):
        compile(lambda: v.assign_add(ipu_ops.replication_index() + 1))
    assert (v.numpy(), total()) == (2, 20)
    v.assign(1)
    assert total() == 4


def test_saved_state_comes_back_and_waits_for_its_variable():
    with VariableStore() as store:
        w = get_variable("w", initializer=1.0)
        state = Snapshot.of(store)
        late = get_variable("late", initializer=0.0)
        compile(lambda: [w.assign(5.0), late.assign(5.0)])
        state.restore(store)
        assert (w.numpy(), late.numpy()) == (1, 0)
    with VariableStore() as store:
        state.restore(store)
        assert get_variable("w", []).numpy() == 1


def reuse_unknown():
    with variable_scope("s", reuse=True):
        get_variable("w", [1])


@pytest.mark.parametrize(
    ("program", "error", "message"),
    [
        (lambda: [get_variable("w", [1]) for _ in "ab"], ValueError, "'w' is made twice"),
        (reuse_unknown, ValueError, "'s/w' does not exist"),
        (lambda: get_variable("w"), ValueError, "needs a `shape`"),
        (lambda: get_variable("old", [3]), ValueError, r"float32\[2\], but float32\[3\]"),
        (lambda: get_variable("old", dtype=np.int32), ValueError, r"but int32\[2\]"),
        (lambda: get_variable("w", [3], initializer=[1.0]), ValueError, "initial value has shape"),
        (lambda: get_variable("w", [3], initializer=lambda *_: 0.0), ValueError, "gave shape"),
        (lambda: get_variable("old").assign(1.0), ValueError, r"Cannot assign shape \(\)"),
        (lambda: Variable(1).assign(0.5), TypeError, "without rounding"),
        (lambda: Variable("text"), TypeError, "Expected numbers"),
        (lambda: Variable(jax.random.key(0)), TypeError, "random key"),
        (lambda: Variable(1.0).numpy(), RuntimeError, "print_tensor"),
        (lambda: repeat(2, lambda x: Variable(x), [1.0]), ValueError, "before the program runs"),
        (lambda: Variable(ipu_ops.replication_index()), ValueError, "the replica"),
        (lambda: jax.jit(lambda x: Variable(x))(1.0), ValueError, "initializer function"),
        (lambda: variable_scope("s", reuse="yes").__enter__(), ValueError, "`reuse` must be"),
        (lambda: variable_scope(3).__enter__(), TypeError, "must be a string"),
    ],
)
def test_errors(program, error, message):
    get_variable("old", [2])
    with pytest.raises(error, match=message):
        compile(program)


def test_a_two_argument_initializer_gets_the_shape_and_dtype():
    variable = ipu_ops.get_variable("w", [2], initializer=lambda s, d: np.full(s, 3, d))
    assert variable.numpy().tolist() == [3, 3]


def test_a_variable_given_to_lax_gets_a_note():
    with pytest.raises((TypeError, ValueError), match=r"jnp.asarray\(variable\)"):
        ipu_ops.compile(lambda: jax.lax.exp(ipu_ops.get_variable("v", [2])))


def test_closing_a_generator_that_entered_a_store_elsewhere_leaves_the_current_one():
    def inside():
        with ipu_ops.VariableStore():
            yield

    generator, variable = inside(), ipu_ops.get_variable("v", [2])
    contextvars.Context().run(next, generator)
    generator.close()
    assert ipu_ops.trainable_variables() == [variable]


def test_a_variable_is_an_index():
    row, order = Variable(1, trainable=False), Variable([1, 0], trainable=False)
    on_host = jnp.asarray(DATA)

    def look_up(x):
        return x[row], on_host[row, 0], x[order], x.at[row, row].set(0), Variable(DATA)[0, row]

    def advanced(x):
        row.assign(0)
        return x[row]

    expected = DATA[1], 3, DATA[::-1], [[1, 2], [3, 0]], 2
    for results in (look_up(on_host), compile(look_up, [DATA])):
        for result, value in zip(results, expected, strict=True):
            assert_array_equal(result, value)
    assert_array_equal(compile(advanced, [DATA])[0], DATA[0])


DTYPES = ["bool", "int8", "uint8", "int32", "uint32", "int64", "float16", "float32", "float64"]


@settings(max_examples=150)
@given(
    st.sampled_from([*DTYPES, "complex64", jnp.bfloat16]).map(np.dtype),
    st.sampled_from([*DTYPES, "complex64", jnp.bfloat16]).map(np.dtype),
    st.sampled_from(
        [0, 1, -1, 200, 257, 70_000, 2**24 + 1, 2**31, 2**53 + 1, 0.1, np.inf, np.nan, 1j]
    ),
)
def test_a_restore_keeps_the_number_or_raises(saved_as, dtype, number):
    with warnings.catch_warnings(action="ignore"):
        saved = np.array(number).astype(saved_as)
        kept = saved.astype(dtype).item()
    with VariableStore() as store:
        variable = get_variable("v", (), dtype, ipu_ops.constant_initializer(0))
    state = Snapshot({"v": Stored(saved)})
    if kept == saved.item() or (cmath.isnan(kept) and cmath.isnan(saved.item())):
        state.restore(store)
        assert_array_equal(variable.numpy().item(), saved.item())
    else:
        with pytest.raises(ipu_ops.errors.InvalidArgumentError, match=rf"'v' is {dtype}.*become"):
            state.restore(store)


@pytest.mark.parametrize(("dtype", "fits", "wraps"), [("int8", -128, 128), ("uint32", 7, -1)])
def test_an_assignment_never_wraps_an_integer(dtype, fits, wraps):
    v = Variable(0, dtype=dtype, name="v")
    assign = ipu_ops.function(v.assign)
    assign(fits)
    with pytest.raises(ipu_ops.errors.InvalidArgumentError, match=f"{wraps} does not fit.*'v'"):
        assign(wraps)
    with pytest.raises(ValueError, match="does not fit"):
        v.assign(jnp.int32(wraps))
    assert int(v) == fits


def test_an_assignment_never_drops_an_imaginary_part():
    with pytest.raises(TypeError, match="complex64"):
        Variable(0.0).assign(1j)
