import jax
import numpy as np
import pytest
from jax import lax
from support import configure

import ipu_ops
from ipu_ops import VariableStore, compile, cond, function, next_rng_key, repeat
from ipu_ops.utils import reset_ipu_seed


def draw():
    return jax.random.bits(next_rng_key())


def on_host(count, seed=0):
    with VariableStore(seed=seed):
        return [int(draw()) for _ in range(count)]


def in_loops(lengths):
    queue = ipu_ops.IPUOutfeedQueue()
    with VariableStore():
        for length in lengths:
            repeat(length, lambda: queue.enqueue(draw()))
    return queue.dequeue().tolist()


@pytest.mark.parametrize("lengths", [[6], [1, 0, 5], [2, 2, 2]])
def test_loop_length_does_not_change_the_stream(lengths):
    assert in_loops(lengths) == on_host(6)


def test_steps_and_replicas_differ_alike_on_any_number_of_devices():
    streams = []
    for devices in (1, 2, 4):
        configure(4, devices)
        streams.append(in_loops([3]))
    assert streams[0] == streams[1] == streams[2]
    assert len(np.unique(streams[0])) == 12


def test_a_seed_restarts_the_stream_of_a_traced_function():
    sample = function(draw)
    for seed in (7, 8, 7):
        reset_ipu_seed(seed)
        assert [sample(), draw(), sample()] == on_host(3, seed)
    assert on_host(1, 7) != on_host(1, 8)


def test_replicas_can_be_identical(devices):
    configure(4, devices)
    distinct = function(lambda: ipu_ops.all_gather(draw(), 4))
    assert len(np.unique(distinct())) == 4
    reset_ipu_seed(1, experimental_identical_replicas=True)
    assert len(np.unique(distinct())) == 1


def test_only_the_side_that_is_taken_draws():
    def program():
        return [cond(taken, draw, lambda: np.uint32(0)) for taken in (True, False, True)]

    first, second = on_host(2)
    assert compile(program) == [first, 0, second]


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint, lambda fn: jax.jit(jax.jit(fn))])
def test_a_cached_helper_draws_anew_on_each_call(wrap):
    helper = wrap(lambda: (draw(), draw()))
    drawn = [x for _ in range(2) for x in compile(lambda: [*helper(), *helper(), draw()])]
    assert drawn == on_host(10)


def test_recomputation_uses_the_same_mask():
    def program(x):
        y = jax.checkpoint(lambda x: x * jax.random.bernoulli(next_rng_key(), shape=x.shape))(x)
        return y, *ipu_ops.gradients(y, x)

    y, gradient = compile(program, [np.ones(32)])
    assert 0 < y.sum() < 32
    assert gradient.tolist() == y.tolist()


@pytest.mark.parametrize(
    "loop",
    [
        lambda: lax.scan(lambda *_: (None, draw()), None, length=2)[1],
        lambda: lax.while_loop(lambda x: x < 1, lambda _: jax.jit(draw)(), np.uint32(0)),
    ],
    ids=["scan", "while_loop"],
)
def test_a_key_that_a_jax_loop_would_repeat_is_refused(loop):
    with pytest.raises(ValueError, match="same numbers"):
        compile(loop)


def test_errors():
    with pytest.raises(RuntimeError, match="on the host"):
        compile(lambda: reset_ipu_seed(1))
    with pytest.raises(TypeError, match="integer"):
        reset_ipu_seed(1.5)
    with pytest.raises(ValueError, match="initializer function"):
        compile(lambda: ipu_ops.Variable(draw()))


def test_each_element_of_a_vmap_gets_its_own_key():
    draw = jax.vmap(jax.vmap(lambda x: x + jax.random.uniform(ipu_ops.next_rng_key())))
    results = ipu_ops.compile(lambda x: (draw(x), draw(x)), [np.zeros((3, 4))])
    assert len(np.unique(results)) == 24
