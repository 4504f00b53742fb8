import dataclasses

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from compilations import compilations
from support import configure

import ipu_ops
from ipu_estimator import IPUStrategy, IPUStrategyV1, ReduceOp, get_replica_context
from ipu_ops import Dataset, IPUInfeedQueue, Variable, all_gather, errors, repeat
from ipu_ops.optimizers import (
    SGD,
    CrossReplicaGradientAccumulationOptimizerV2,
    CrossReplicaOptimizer,
    GradientAccumulationOptimizerV2,
    LossScaleOptimizer,
    OptaxOptimizer,
    Optimizer,
    ShardedOptimizer,
)


def floats(*values):
    return Dataset.from_tensor_slices(np.float32(values))


def index():
    return ipu_ops.replication_index().astype(jnp.float32)


def test_run_returns_the_first_replicas_result_in_its_own_structure(devices):
    configure(2, devices)

    def fn(x, *, y):
        return {"scalar": x + index(), "pair": (all_gather(y, 2), None)}

    result = IPUStrategy().run(fn, [1.0], {"y": np.arange(6)[::2]})
    assert result["scalar"].shape == ()
    assert result["scalar"].numpy() == 1
    assert result["pair"][0].tolist() == [[0, 2, 4]] * 2
    assert result["pair"][1] is None


def test_older_names_work():
    assert IPUStrategyV1().experimental_run_v2(lambda x: 2 * x, args=[3]).numpy() == 6


def test_all_reduce(devices):
    configure(2, devices)
    strategy = IPUStrategy()

    def fn():
        all_reduce = get_replica_context().all_reduce
        return all_reduce(ReduceOp.SUM, index()), all_reduce("mean", {"x": index()})

    assert strategy.run(fn) == (1.0, {"x": 0.5})
    assert strategy.num_replicas_in_sync == 1


def test_reduce_on_the_host():
    configure(2)
    strategy, x = IPUStrategy(), np.float32([[1, 2], [3, 6]])
    assert strategy.reduce(ReduceOp.SUM, x) is x
    assert strategy.reduce(ReduceOp.SUM, x, axis=0).numpy().tolist() == [4, 8]
    assert strategy.reduce("MEAN", x, axis=1).tolist() == [1.5, 4.5]


@pytest.mark.parametrize("where", ["host", "device", "host, of a function"])
@pytest.mark.parametrize(("op", "reference"), [("sum", np.sum), ("mean", np.mean)])
def test_reduce_combines_all_replicas(devices, where, op, reference):
    configure(4, devices)
    strategy, data = IPUStrategy(), np.arange(12, dtype="f4").reshape(4, 3) ** 2
    infeed = IPUInfeedQueue(data[i] for i in range(4))

    def step():
        x = infeed._dequeue()
        total = get_replica_context().all_reduce("sum", x)
        return x, {"large": x[0] > 9, "size": len(x), "total": total, "share": x / total}

    def reduced(x, others):
        return strategy.reduce(op, x, axis=-1), strategy.reduce(op, {"x": x, **others})

    run = {
        "host": lambda: reduced(*strategy.run(step)),
        "device": ipu_ops.function(lambda: reduced(*strategy.run(step))),
        "host, of a function": lambda: reduced(*ipu_ops.function(lambda: strategy.run(step))()),
    }
    everything, results = run[where]()
    assert everything == pytest.approx(reference(data))
    each = {"x": data, "large": data[:, 0] > 9, "size": [3] * 4, "share": data / data.sum(0)}
    expected = {name: reference(rows, 0) for name, rows in each.items()} | {"total": data.sum(0)}
    for name, value in expected.items():
        np.testing.assert_allclose(results[name], value, rtol=1e-6, err_msg=name)


def test_float64_is_narrowed_only_where_that_merely_rounds():
    configure(2)
    strategy, times = IPUStrategy(), np.array([1.7e9 + 0.25, 1.7e9 + 1])
    assert strategy.run(jnp.negative, [np.array([0.1])]).dtype == np.float32
    later = strategy.run(lambda x: x + ipu_ops.replication_index(), [times])
    assert strategy.reduce("mean", later).tolist() == (times + 0.5).tolist()


def test_reduce_refuses_what_the_host_computed_from_one_replica():
    configure(2)
    strategy = IPUStrategy()
    with pytest.raises(ValueError, match="replica 0's result alone"):
        strategy.reduce("sum", strategy.run(index) + 1)


def test_gradients_from_an_infeed_are_summed(devices):
    configure(2, devices)
    strategy = IPUStrategy()
    with strategy.scope():
        v, optimizer = Variable(2.0), SGD(0.5)
        infeed = IPUInfeedQueue(floats(1, 2).repeat(3), feed_name="feed", replication_factor=2)

        @ipu_ops.function
        def step():
            optimizer.apply_gradients([(infeed._dequeue(), v)])

        assert [(strategy.run(step), v.numpy())[1] for _ in range(3)] == [0.5, -1.0, -2.5]


class Delegating(Optimizer):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def apply_gradients(self, grads_and_vars):
        return self.inner.apply_gradients(grads_and_vars)


OPTIMIZERS = {
    "bare": (lambda: SGD(1.0), -10),
    "optax": (lambda: OptaxOptimizer(optax.sgd(1.0)), -10),
    "sharded": (lambda: ShardedOptimizer(optax.sgd(1.0)), -10),
    "accumulated": (lambda: GradientAccumulationOptimizerV2(SGD(1.0), 2), -10),
    "scaled": (lambda: LossScaleOptimizer(SGD(1.0)), -10),
    "mean": (lambda: CrossReplicaOptimizer(SGD(1.0)), -5),
    "mean_far_out": (lambda: CrossReplicaOptimizer(LossScaleOptimizer(Delegating(SGD(1.0)))), -5),
    "accumulated_mean": (lambda: CrossReplicaGradientAccumulationOptimizerV2(SGD(1.0), 2), -5),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_gradients_are_reduced_once(name, devices):
    configure(2, devices)
    make, expected = OPTIMIZERS[name]
    strategy, w, optimizer = IPUStrategy(), Variable(0.0), make()

    def train(iterator):
        repeat(2, lambda x: optimizer.minimize(w * x), [], iterator)
        return all_gather(w, 2)

    with strategy.scope():
        assert strategy.run(train, [iter(floats(1, 2, 3, 4))]).tolist() == [expected] * 2


def test_only_run_sums_gradients():
    configure(2)
    strategy, w, optimizer = IPUStrategy(), Variable(0.0), SGD(1.0)
    step = ipu_ops.function(lambda: optimizer.minimize(w * 1))
    with strategy.scope():
        calls = [
            step,
            lambda: strategy.run(step),
            step,
            lambda: optimizer.apply_gradients([(1.0, w)]),
            ipu_ops.function(lambda: strategy.run(step)),
        ]
        assert [(call(), float(w))[1] for call in calls] == [-1, -3, -4, -5, -7]
        with pytest.raises(RuntimeError, match=r"strategy\.run"):
            optimizer.minimize(w * 1)


@dataclasses.dataclass
class Model:
    """Unhashable, as dataclasses are by default."""

    traces: int = 0

    def __call__(self, iterator, x):
        self.traces += 1
        return next(iterator) + x

    def method(self, iterator, x):
        return self(iterator, x)

    @ipu_ops.function
    def compiled(self, iterator, x):
        return self(iterator, x)


@pytest.mark.parametrize("attribute", [None, "method", "compiled"])
def test_running_again_does_not_trace_again(attribute):
    strategy, model, other = IPUStrategy(), Model(), Model()

    def run(model, x):
        return strategy.run(getattr(model, attribute) if attribute else model, (iterator, x))

    with strategy.scope():
        iterator = iter(floats(1, 2, 3, 4))
        assert run(model, 10.0) == 11
    with compilations() as compiled:
        assert [run(model, 20.0), run(model, 30.0)] == [22, 33]
    assert (model.traces, compiled) == (1, [])
    assert (run(other, 40.0), other.traces) == (44, 1)
    with pytest.raises(errors.OutOfRangeError):
        run(model, 0.0)


def test_unnamed_variables_belong_to_their_own_function():
    def count():
        (total := Variable(0)).assign_add(1)
        return total

    strategy = IPUStrategy()
    assert [strategy.run(count), strategy.run(lambda: count()), strategy.run(count)] == [1, 1, 2]


def test_the_strategy_chooses_the_device():
    configure([1, 2])
    second = IPUStrategy("/device:IPU:1")
    count = ipu_ops.function(lambda: ipu_ops.cross_replica_sum(1))
    assert [IPUStrategy().run(count), second.run(count), count()] == [1, 2, 1]
    with second.scope():
        assert count() == 2


def test_iteration_is_an_infeed_only_where_it_is_asked_for():
    dataset = Dataset.range(3)
    nested = Dataset.from_generator(lambda: dataset).map(lambda x: x + sum(dataset))
    with IPUStrategy().scope():
        with pytest.raises(RuntimeError, match="as_numpy_iterator"):
            next(iter(dataset))
        assert nested.element_spec.shape == ()
        assert list(nested.as_numpy_iterator()) == [3, 4, 5]
        assert IPUStrategy().run(next, [iter(nested)]) == 3
        with IPUStrategy(enable_dataset_iterators=False).scope():
            assert list(dataset) == [0, 1, 2]
    assert list(dataset) == [0, 1, 2]


MISTAKES = [
    (lambda s: s.run(3), TypeError, "must be a function"),
    (lambda s: s.run(jnp.sin, np.float32([1])), TypeError, r"args=\[x\]"),
    (lambda s: s.run(lambda: sum(Dataset.range(3))), RuntimeError, "as an argument"),
    (lambda s: s.run(lambda: get_replica_context().all_reduce("max", 1)), ValueError, "SUM or"),
    (lambda s: s.reduce(None, 1.0), ValueError, "SUM or MEAN"),
    (lambda _: IPUStrategy("/device:CPU:0"), ValueError, "ipu_device"),
]


@pytest.mark.parametrize(("mistake", "error", "message"), MISTAKES)
def test_mistakes_are_explained(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake(IPUStrategy())
