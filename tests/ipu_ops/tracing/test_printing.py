import jax
import pytest
from jax import lax
from support import configure

import ipu_ops
from ipu_ops import Variable, compile, cond, function, gradients, print_tensor, repeat


@pytest.fixture
def printed(capsys):
    return lambda: capsys.readouterr().out.splitlines()


def test_on_the_host_it_prints_at_once(printed):
    print_tensor(Variable([1, 2]), "é {x} %d")
    print_tensor(0.5)
    assert printed() == ["é {x} %d: [1 2]", "0.5"]


def test_prints_come_in_program_order_on_every_run(printed):
    def body(i):
        print_tensor(i, "step")
        cond(i == 1, lambda: print_tensor(i, "{one}"), lambda: None)
        return i + 1

    program = function(lambda: (print_tensor(9), repeat(3, body, [0]), print_tensor(8, "end")))
    for _ in range(2):
        program()
        assert printed() == ["9", "step: 0", "step: 1", "{one}: 1", "step: 2", "end: 8"]


def test_each_active_replica_prints_a_line(printed, devices):
    configure(4, devices)

    def program():
        index = ipu_ops.replication_index()
        print_tensor(10 * index, "x")
        cond(index == 2, lambda: print_tensor(index), lambda: None)

    compile(program)
    assert printed() == [*(f"x (replica {r}): {10 * r}" for r in range(4)), "(replica 2): 2"]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda fn, x: fn(x),
        lambda fn, x: jax.jit(fn)(x),
        lambda fn, x: jax.checkpoint(fn)(x),
        lambda fn, x: lax.scan(lambda h, _: (fn(h), None), x, length=1)[0],
        lambda fn, x: lax.cond(x > 0, fn, lambda h: h, x),
        lambda fn, x: repeat(1, fn, [x]),
        lambda fn, x: cond(x > 0, lambda: fn(x), lambda: x),
    ],
    ids=["plain", "jit", "checkpoint", "scan", "lax.cond", "repeat", "cond"],
)
def test_a_print_runs_once_however_many_gradients_pass_it(printed, wrap):
    def cube(x):
        print_tensor(x, "x")
        return x**3

    def program(x):
        y = wrap(cube, x)
        (first,) = gradients(y, x)
        return first, *gradients(2 * y, x), *gradients(first, x)

    assert compile(program, [2.0]) == [12, 24, 12]
    assert printed() == ["x: 2.0"]


def test_a_differentiated_branch_prints_only_where_it_is_taken(printed, devices):
    configure(4, devices)

    def program(x):
        is_last = ipu_ops.replication_index() == 3
        return gradients(cond(is_last, lambda: (x * x, print_tensor(x))[0], lambda: x), x)

    assert compile(program, [2.0]) == [1]
    assert printed() == ["(replica 3): 2.0"]
