import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from support import configure, increasing

import ipu_ops
from ipu_ops import Dataset, IPUInfeedQueue, Variable, compile, cond, function, repeat, while_loop
from ipu_ops.tracing.values import Op


@settings(max_examples=6)
@given(st.integers(0, 4), st.integers(0, 4))
def test_nested_loops_match_python(outer, inner):
    def program(repeat, cond, v):
        def step(x):
            cond(x % 2 == 0, lambda: v.assign_add(x), lambda: v.assign(2 * v))
            return x + 1

        return repeat(outer, lambda x: repeat(inner, step, [x]) + v, [1]), v + 0

    def plain_repeat(n, body, inputs):
        return inputs[0] if n == 0 else plain_repeat(n - 1, body, [body(*inputs)])

    expected = program(plain_repeat, lambda p, a, b: a() if p else b(), Variable(1))
    v = Variable(1)
    assert compile(lambda: program(repeat, cond, v)) == list(expected)


def test_the_result_is_a_value_a_list_or_an_op():
    def program():
        one = repeat(2, lambda x: x + 1, 1)
        two = repeat(2, lambda x, y: (y, x + y, None), (0.5, 1.0), use_while_v1=False)
        assert type(two) is list
        assert isinstance(repeat(2, lambda: None), Op)
        return one, *two

    results = compile(program)
    assert results == [3, 1.5, 2.5]
    assert [x.dtype for x in results] == [np.int32, np.float32, np.float32]


def test_a_nest_can_be_carried():
    assert repeat(3, lambda s: {"a": s["b"], "b": s["a"] + 1}, {"a": 0, "b": 5}) == {"a": 6, "b": 2}


@pytest.mark.parametrize(
    ("element", "body"),
    [
        (lambda x: x, lambda total, x: total + 11 * x),
        (lambda x: (x, 10 * x), lambda total, a, b: total + a + b),
        (lambda x: (x, (x, 9 * x)), lambda total, a, pair: total + a + sum(pair)),
        (lambda x: {"b": x, "a": 12 * x}, lambda total, b, a: total + a - b),
        (lambda x: {1: x, 2: 10 * x}, lambda total, d: total + d[1] + d[2]),
    ],
    ids=["array", "tuple", "nested", "keywords", "integer keys"],
)
def test_how_an_element_reaches_the_body(element, body):
    queue = IPUInfeedQueue(Dataset.from_tensor_slices(element(np.arange(4))))
    assert compile(lambda: repeat(4, body, [0], queue)) == [66]


def test_no_iterations_return_the_inputs_and_consume_nothing():
    queue = IPUInfeedQueue(increasing(9))
    assert repeat(0, lambda _, x: x, [7.0], queue) == 7
    assert while_loop(lambda _: False, lambda _, x: x, [7.0], queue) == 7
    assert repeat(1, lambda _, x: x, [7.0], queue) == 0


def test_the_count_may_be_any_kind_of_integer():
    count = function(lambda n: repeat(n, lambda x: x + 1, [0]))
    assert [count(0), count(3), count(-1), count(Variable(2))] == [0, 3, 0, 2]
    for n in (np.int64(3), np.array(3, np.uint8), jnp.array(3)):
        assert repeat(n, lambda x: x + 1, [0]) == 3


@pytest.mark.parametrize(("limit", "steps"), [(None, 5), (100, 5), (3, 3), (0, 0)])
def test_while_loop_consumes_only_what_it_uses(limit, steps):
    queue = IPUInfeedQueue(increasing(99))
    total = while_loop(lambda t: t < 10, lambda t, x: t + x, [0.0], queue, limit)
    assert total == sum(range(steps))
    assert repeat(1, lambda _, x: x, [0.0], queue) == steps


def test_a_condition_sees_what_the_body_assigns():
    v = Variable(0)
    compile(lambda: while_loop(lambda: v < 4, lambda: v.assign_add(1)))
    assert v.numpy() == 4


def test_a_variable_made_in_a_condition_is_made_once():
    def condition(x):
        return x < ipu_ops.get_variable("limit", initializer=3) + Variable(1)

    with ipu_ops.VariableStore() as store:
        assert while_loop(condition, lambda x: x + Variable(1), [0]) == 4
    assert list(store.variables) == ["limit", "Variable", "Variable_1"]


def test_replicas_may_take_different_paths(devices):
    configure(4, devices)
    steps, odd = Variable(0), Variable(0)

    def program():
        index = ipu_ops.replication_index()
        x = while_loop(lambda x: x < index, lambda x: (x + 1, steps.assign_add(10)), [0])
        cond(index % 2, lambda: odd.assign(x), lambda: None)
        return ipu_ops.all_gather([x, steps + 0, odd + 0], 4)

    assert_array_equal(compile(program), [[0, 1, 2, 3], [0, 10, 20, 30], [0, 1, 0, 3]])


def test_cond_acts_only_on_the_side_that_is_taken():
    a, b, queue = Variable(0.0), Variable(0.0), IPUInfeedQueue(increasing(9))

    @function
    def choose(x):
        return cond(
            x > 0,
            lambda: ({"y": x}, a.assign_add(next(queue))),
            lambda: ({"y": 7}, b.assign_add(1.0)),
        )

    assert [choose(x)[0]["y"] for x in (1, 0, 2, 0, 3)] == [1, 7, 2, 7, 3]
    assert (a.numpy(), b.numpy()) == (0 + 1 + 2, 2)


def op():
    return Variable(0).assign(1)


def pairs():
    return IPUInfeedQueue(Dataset.from_tensors((1, 2)))


@pytest.mark.parametrize(
    ("program", "error", "message"),
    [
        (lambda: repeat(1, lambda x: x, [1], pairs()), TypeError, "1 values and 2 infeed.*takes 1"),
        (lambda: repeat(1, lambda x, y: x, [1]), TypeError, "1 values and 0 infeed.*takes 2"),
        (lambda: while_loop(lambda: True, lambda x: x, [1]), TypeError, "The condition is given 1"),
        (lambda: repeat(1, lambda x: (x, x), [1]), TypeError, "1 carried values.*returned 2"),
        (lambda: repeat(1, lambda x: x * 0.5, [1]), TypeError, r"\[int32\].*\[float32\]"),
        (lambda: repeat(1, lambda x: {"x": x}, [1]), TypeError, "but its body returns"),
        (lambda: repeat(1, lambda x: (op(), x), [1]), ValueError, "value after an op"),
        (lambda: repeat(1, lambda x: (None, x), [1]), ValueError, "value after an op"),
        (lambda: repeat(1, lambda x: x[None], [1]), ValueError, r"\[\(\)\].*\[\(1,\)\]"),
        (lambda: repeat(1, None), TypeError, "must be a function"),
        (lambda: repeat(-1, op), ValueError, "`n` must be from 0"),
        (lambda: repeat(2**31, op), ValueError, "`n` must be from 0"),
        (lambda: repeat(2.0, op), TypeError, "one integer"),
        (lambda: repeat(True, op), TypeError, "one integer"),
        (lambda: repeat(1, op, infeed_queue=increasing(2)), TypeError, "IPUInfeedQueue"),
        (lambda: while_loop(op, op, maximum_iterations=-1), ValueError, "maximum_iterations"),
        (lambda: while_loop(lambda: jnp.ones(2), op), ValueError, "single truth value"),
        (lambda: cond(jnp.ones(2), op, op), ValueError, "single truth value"),
        (lambda: cond(True, 1, op), TypeError, "`true_fn` must be a function"),
        (lambda: cond(True, op, lambda x: x), TypeError, "`false_fn` is given 0"),
        (lambda: cond(True, lambda: 1, op), TypeError, "same structure"),
        (lambda: cond(True, lambda: 1, lambda: 1.0), TypeError, r"\[int32\].*\[float32\]"),
        (lambda: cond(True, lambda: 1, lambda: np.ones(2, int)), ValueError, "shapes"),
    ],
)
def test_errors(program, error, message):
    with pytest.raises(error, match=message):
        compile(program)


def test_a_body_that_spreads_its_one_tuple_is_told_to_wrap_it():
    with pytest.raises(TypeError, match=r"return \(state,\)"):
        repeat(3, lambda state: state, [(0.0, 1.0)])
    assert repeat(3, lambda state: (state[::-1],), [(0.0, 1.0)]) == (1, 0)


def test_a_body_that_takes_a_whole_dict_element_is_told_its_keys():
    with pytest.raises(TypeError, match=r"as keywords, here \['reward'\]"):
        repeat(1, lambda total, batch: total, [0.0], IPUInfeedQueue([{"reward": 1.0}]))
