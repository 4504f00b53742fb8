import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from support import configure

from ipu_ops import (
    Dataset,
    IPUInfeedQueue,
    IPUOutfeedQueue,
    Variable,
    all_gather,
    compile,
    errors,
    repeat,
    while_loop,
)
from ipu_ops.optimizers import (
    SGD,
    AdamOptimizer,
    CrossReplicaOptimizer,
    GradientAccumulationReductionMethod,
    MapGradientOptimizer,
)
from ipu_ops.optimizers import CrossReplicaGradientAccumulationOptimizer as CrossAccumulateV1
from ipu_ops.optimizers import CrossReplicaGradientAccumulationOptimizerV2 as CrossAccumulate
from ipu_ops.optimizers import GradientAccumulationOptimizer as AccumulateV1
from ipu_ops.optimizers import GradientAccumulationOptimizerV2 as Accumulate


def train(optimizer, data, replicas=1, w=None):
    """Minimizes `w * x` from zero, and returns each replica's `w`."""
    w = Variable(0.0) if w is None else w
    infeed = IPUInfeedQueue(Dataset.from_tensor_slices(np.array(data, np.float32)))

    def program():
        repeat(len(data) // replicas, lambda x: optimizer.minimize(w * x), [], infeed)
        return all_gather(w, replicas)

    return compile(program)[0].tolist()


def square(grad, _):
    return grad**2


EXAMPLES = {
    "cross_replica": (CrossReplicaOptimizer, [-5, -5]),
    "sum": (lambda opt: CrossAccumulate(opt, 2), [-5, -5]),
    "mean": (lambda opt: CrossAccumulate(opt, 2, reduction_method="mean"), [-2.5, -2.5]),
    "running": (lambda opt: CrossAccumulate(opt, 2, reduction_method="Running_Mean"), [-2.5] * 2),
    "alone": (lambda opt: Accumulate(opt, 2), [-4, -6]),
    "old": (lambda opt: AccumulateV1(opt, 2), [-4, -6]),
    "old_cross_replica": (lambda opt: CrossAccumulateV1(opt, 2), [-5, -5]),
    "map_outside": (lambda opt: MapGradientOptimizer(CrossAccumulate(opt, 2), square), [-15] * 2),
    "map_inside": (lambda opt: CrossAccumulate(MapGradientOptimizer(opt, square), 2), [-15] * 2),
}


@pytest.mark.parametrize(("wrap", "expected"), EXAMPLES.values(), ids=EXAMPLES)
def test_two_steps_on_two_replicas(wrap, expected, devices):
    configure(2, devices)
    assert train(wrap(SGD(1.0)), [1, 2, 3, 4], replicas=2) == expected


@pytest.mark.parametrize("method", GradientAccumulationReductionMethod)
def test_accumulation_with_optax_matches_a_plain_loop(method, devices):
    configure(8, devices)
    data = np.random.default_rng(0).normal(size=(3, 3, 8))
    transformation = optax.sgd(optax.linear_schedule(1.0, 0.1, 3), momentum=0.5)
    w, state = 0.0, transformation.init(0.0)
    for window in data.mean(-1):
        grad = window.sum() if method.name == "SUM" else window.mean()
        update, state = transformation.update(grad, state)
        w += update
    optimizer = CrossAccumulate(transformation, 3, reduction_method=method)
    assert_allclose(train(optimizer, data.ravel(), replicas=8), [w] * 8, atol=1e-6)


def test_only_the_buffers_differ_between_replicas(devices):
    configure(4, devices)
    w, optimizer = Variable(0.0, name="w"), CrossAccumulate(AdamOptimizer(), 2)
    for _ in range(2):
        train(optimizer, range(16), replicas=4, w=w)
    variables = {variable.name: variable for variable in (w, *optimizer.variables())}
    varying = {name for name, variable in variables.items() if variable._cell.stored.per_replica}
    assert varying == {"w/GradientAccumulation/total"}
    assert (int(variables["GradientAccumulation/mini_batch"]), int(variables["Adam/step"])) == (
        0,
        4,
    )
    assert optimizer.get_slot_names() == ["m", "v"]
    assert optimizer.get_slot(w, "m") is variables["w/Adam/m"]


class Reporting(SGD):
    def __init__(self):
        super().__init__(1.0)
        self.outfeed = IPUOutfeedQueue()

    def apply_gradients(self, grads_and_vars, global_step=None, name=None):
        self.outfeed.enqueue([grad for grad, _ in grads_and_vars])
        return super().apply_gradients(grads_and_vars, global_step, name)


def test_the_inner_optimizer_runs_once_per_update_and_none_stays(devices):
    configure(4, devices)
    _unused, inner = Variable(1.0), Reporting()
    optimizer = CrossAccumulate(MapGradientOptimizer(inner, lambda grad, _: -grad), 2)
    train(optimizer, range(16), replicas=4)
    nothing, grads = inner.outfeed.dequeue()
    assert (nothing, grads.tolist()) == (None, [[-7] * 4, [-23] * 4])


def test_weights_and_the_global_step_move_only_on_the_last_mini_batch():
    w, step, outfeed = Variable(0.0), Variable(0, trainable=False), IPUOutfeedQueue()

    def body():
        return Accumulate(SGD(1.0), 3).minimize(-w, global_step=step), outfeed.enqueue((w, step))

    compile(lambda: repeat(6, body))
    assert [x.tolist() for x in outfeed.dequeue()] == [[0, 0, 3, 3, 3, 6], [0, 0, 1, 1, 1, 2]]


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [(None, np.float32), (jnp.float16, np.float16), (lambda _: "float16", np.float16)],
)
def test_dtype_is_that_of_the_gradient_passed_inward(dtype, expected):
    inner = Reporting()
    train(Accumulate(inner, 2, dtype=dtype), [2048, 1], w=Variable(np.float16(0)))
    (grads,) = inner.outfeed.dequeue()
    assert (grads.dtype, grads[0]) == (expected, expected(2049))


def test_a_running_mean_keeps_float16_in_range():
    optimizer = Accumulate(SGD(1.0), 4, dtype=np.float16, reduction_method="running_mean")
    assert train(optimizer, [40_000] * 4) == [-40_000]


def test_windows_multiply_when_nested():
    assert train(Accumulate(Accumulate(SGD(1.0), 2), 3), [1] * 6) == [-6]
    with pytest.raises(errors.FailedPreconditionError, match=r"3 times.* 6 mini"):
        train(Accumulate(Accumulate(SGD(1.0), 2), 3), [1] * 3)


@pytest.mark.parametrize(("method", "expected"), [("sum", -2), ("running_mean", -1)])
def test_calls_for_different_variables_are_one_mini_batch(method, expected):
    a, b, outfeed = Variable(0.0), Variable(0.0), IPUOutfeedQueue()
    optimizer = Accumulate(SGD(1.0), 2, reduction_method=method)

    def step():
        return optimizer.minimize(a * 1), optimizer.minimize(b * 1), outfeed.enqueue((a, b))

    compile(lambda: repeat(4, step))
    for history in outfeed.dequeue():
        assert history.tolist() == [0, expected, expected, 2 * expected]


def test_calls_for_the_same_variables_are_successive_mini_batches():
    w, optimizer = Variable(1.0), Accumulate(SGD(0.125), 2)
    compile(lambda: repeat(2, lambda: [optimizer.minimize(w**2) for _ in range(2)]))
    assert float(w) == 0.25


@pytest.mark.parametrize(
    "make", [lambda: CrossReplicaOptimizer(optax.sgd(1.0)), lambda: Accumulate(SGD(1.0), 2)]
)
def test_the_gradients_of_a_repeated_variable_add_up(make):
    w, optimizer = Variable(0.0), make()
    compile(lambda: repeat(2, lambda: optimizer.apply_gradients([(1.0, w), (None, w), (2.0, w)])))
    assert float(w) == -6


def test_without_verification_a_window_spans_runs():
    w, optimizer = Variable(0.0), AccumulateV1(SGD(1.0), 2, verify_usage=False)
    assert [train(optimizer, [x], w=w) for x in (1, 2)] == [[0], [-3]]


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda step: compile(lambda: repeat(5, step)), "5 times.* 3 mini"),
        (compile, "3 mini.* 1 time"),
        (lambda step: step(), "3 mini.* 1 time"),
        (lambda step: compile(lambda: while_loop(lambda: True, step)), "3 mini.*unknown"),
    ],
)
def test_accumulation_needs_a_loop_of_whole_windows(run, message):
    w = Variable(0.0)
    with pytest.raises(errors.FailedPreconditionError, match=message):
        run(lambda: Accumulate(SGD(), 3).apply_gradients([(1.0, w)]))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Accumulate(SGD(), 0), ValueError, "at least 1"),
        (lambda: CrossAccumulateV1(SGD(), -1), ValueError, "at least 1"),
        (lambda: Accumulate(SGD(), 2, reduction_method=None), ValueError, "SUM, MEAN, RUNNING"),
        (lambda: Accumulate(SGD(), 2, reduction_method="max"), ValueError, "SUM, MEAN, RUNNING"),
        (lambda: Accumulate(SGD(), 2, False, True), ValueError, "offload_weight_update"),
        (lambda: CrossReplicaOptimizer("adam"), TypeError, "optax"),
        (lambda: CrossReplicaOptimizer(SGD), TypeError, "Optimizer"),
        (lambda: MapGradientOptimizer(SGD(), None), TypeError, "gradient_mapping_function"),
    ],
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_a_rate_that_is_set_on_a_wrapper_reaches_the_optimizer():
    w, optimizer = Variable(1.0), CrossReplicaOptimizer(SGD(1.0))
    optimizer.lr = 0.25
    optimizer.apply_gradients([(1.0, w)])
    assert float(w) == 0.75
