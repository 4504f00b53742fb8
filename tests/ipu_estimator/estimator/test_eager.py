"""With `run_eagerly`, `model_fn` sees each step's numbers, and the results do not change."""

import pdb
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from estimator_support import Fetch, estimator, numbers, unsaved, variables
from support import ipu_options

import ipu_ops
from ipu_estimator import (
    EstimatorSpec,
    IPUEstimator,
    IPUPipelineEstimatorSpec,
    IPURunConfig,
    NanLossDuringTrainingError,
    RunConfig,
    get_global_step,
    hooks,
    metrics,
)
from ipu_ops import errors, optimizers


def data(count):
    rng = np.random.default_rng(0)
    arrays = rng.normal(size=(count, 3)).astype("f4"), rng.normal(size=count).astype("f4")
    return lambda: ipu_ops.Dataset.from_tensor_slices(arrays).batch(2)


class Net(nn.Module):
    is_eager: bool

    @nn.compact
    def __call__(self, x):
        x = nn.Dropout(0.25, deterministic=False)(nn.Dense(4)(x))
        if self.is_eager:
            print(f"hidden {x.sum():.3f}")
        return nn.Dense(1)(x)[:, 0]


class Losses(hooks.SessionRunHook):
    def __init__(self):
        self.values = []

    def after_run(self, run_context, run_values):
        self.values += run_context.session.loop.losses.tolist()


def network(features, labels, mode, params, config):
    output = ipu_ops.layers.Flax(Net(config.run_eagerly), name="net")(features)
    if mode == "infer":
        return EstimatorSpec(mode, predictions=output)
    loss = ipu_ops.losses.mean_squared_error(labels, output, weights=labels > -0.5)
    if config.run_eagerly:
        print("loss", float(loss))
    optimizer = optimizers.CrossReplicaOptimizer(optimizers.MomentumOptimizer(0.1, 0.9))
    if params["window"] > 1:
        optimizer = optimizers.GradientAccumulationOptimizerV2(optimizer, params["window"])
    update = optimizer.minimize(loss)
    return EstimatorSpec(mode, None, loss, update, {"mean": metrics.mean(output)})


def printed(capsys, word):
    lines = map(str.split, capsys.readouterr().out.splitlines())
    return [float(line[1]) for line in lines if line[0] == word]


def assert_same_variables(a, b):
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, 1e-5, 1e-6), *map(variables, (a, b)))


@pytest.mark.parametrize(("replicas", "window", "batches"), [(2, 1, 5), (2, 2, 8)])
def test_each_step_sees_the_numbers_of_a_compiled_run(tmp_path, capsys, replicas, window, batches):
    compiled, eager = (
        estimator(
            network,
            tmp_path / str(flag),
            loop=2,
            replicas=replicas,
            params={"window": window},
            tf_random_seed=1,
            run_eagerly=flag,
        )
        for flag in (False, True)
    )
    expected, input_fn = Losses(), data(2 * batches)
    compiled.train(input_fn, hooks=[expected])
    eager.train(input_fn)
    seen = printed(capsys, "loss")
    assert len(seen) == batches
    means = [np.mean(seen[i : i + replicas]) for i in range(0, batches, replicas)]
    np.testing.assert_allclose(means, expected.values, 1e-5)
    assert_same_variables(compiled, eager)
    if window == 1:
        assert eager.evaluate(input_fn) == pytest.approx(compiled.evaluate(input_fn), 1e-5)
        assert len(printed(capsys, "hidden")) == batches
        np.testing.assert_allclose(*(list(x.predict(input_fn)) for x in (eager, compiled)), 1e-5)
        assert len(printed(capsys, "hidden")) == batches


def test_a_pipeline(tmp_path, capsys):
    def model_fn(features, labels, mode, config):
        def last(x, labels):
            loss = jnp.mean((ipu_ops.layers.Dense(1, name="b")(x)[:, 0] - labels) ** 2)
            if config.run_eagerly:
                print("loss", loss)
            return loss

        return IPUPipelineEstimatorSpec(
            mode,
            [lambda x, labels: (ipu_ops.layers.Dense(2, name="a")(x), labels), last],
            gradient_accumulation_count=2,
            optimizer_function=lambda x: ipu_ops.OptimizerFunctionOutput(optimizers.SGD(0.1), x),
        )

    layout, expected = IPURunConfig(4, ipu_options(2, 1), num_shards=2), Losses()
    compiled, eager = (
        IPUEstimator(model_fn, tmp_path / str(flag), RunConfig(layout, run_eagerly=flag))
        for flag in (False, True)
    )
    compiled.train(data(8), hooks=[expected])
    eager.train(data(8))
    np.testing.assert_allclose(printed(capsys, "loss"), expected.values, 1e-5)
    assert_same_variables(compiled, eager)


def counting(look):
    """A model that adds the number that `look` returns for each batch to `total`."""

    def model_fn(features, mode):
        total = ipu_ops.get_variable("total", initializer=jnp.zeros(()) + 1, trainable=False)
        amount = ipu_ops.cross_replica_sum(look(features[0], total))
        return EstimatorSpec(mode, loss=features[0], train_op=total.assign_add(amount))

    return model_fn


def test_pythons_if_takes_effect(tmp_path):
    model = estimator(counting(lambda x, _: x if x > 2 else -x), tmp_path, run_eagerly=True)
    assert model.train(numbers(5)).get_variable_value("total") == 1 - 1 - 2 + 3 + 4


def test_replicas_must_agree_on_the_computation(tmp_path):
    model_fn = counting(lambda x, _: x if x > 2 else -x)
    with pytest.raises(errors.UnimplementedError, match="replicas 0 and 1 computed different"):
        unsaved(model_fn, tmp_path, replicas=2, run_eagerly=True).train(numbers(4))


def test_every_kind_of_value_is_shown(tmp_path, capsys):
    def look(x, total):
        (slope,) = ipu_ops.gradients(x**2 * total, [x])
        print(total, float(total), x, [x], f"{x:.1f}", int(x), x.item(), np.square(x), slope)
        print(ipu_ops.cross_replica_sum(x), ipu_ops.replication_index())
        jax.jit(lambda y: print("jit", y))(x)
        jax.lax.scan(lambda c, y: (c + y, print("scan", c + y)), x, jnp.ones(2))
        ipu_ops.cond(x > 0, lambda: print("cond", x + total), lambda: None)
        jax.grad(lambda y: print("grad", y, float(y)) or y)(x)
        jax.vmap(lambda y: print(y))(x + jnp.arange(2))
        return x

    unsaved(counting(look), tmp_path, replicas=2, run_eagerly=True).train(numbers(4))
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 4 * 8
    assert lines[-8:] == [
        "<Variable 'total' float32[]: 2.0> 2.0 3.0 [Array(3., dtype=float32)] 3.0 3 3.0 9.0 12.0",
        "5.0 1",
        "jit 3.0",
        "scan 4.0",
        "scan 5.0",
        "cond 5.0",
        "grad 3.0 3.0",
        "<mapped: [3. 4.]>",
    ]


@pytest.mark.parametrize(
    "inside", [lambda f, x: jax.checkpoint(f)(x), lambda f, x: ipu_ops.repeat(2, f, [x])]
)
def test_a_value_inside_a_transformation_is_refused(tmp_path, inside):
    model_fn = counting(lambda x, _: inside(lambda y: y * float(y), x))
    with pytest.raises(TypeError, match="no single value"):
        unsaved(model_fn, tmp_path, run_eagerly=True).train(numbers(2))


def test_a_breakpoint_stops_once_in_each_step(tmp_path, monkeypatch):
    stops = []

    def stop():
        stops.append(eval("x.tolist()", {}, sys._getframe(1).f_locals))

    class Stopping(nn.Module):
        @nn.compact
        def __call__(self, x):
            breakpoint()
            pdb.set_trace()
            return x

    monkeypatch.setattr(sys, "breakpointhook", stop)
    monkeypatch.setattr(pdb, "set_trace", stop)
    model_fn = counting(lambda x, _: ipu_ops.layers.Flax(Stopping(), replica_axis="i")(x + 5))
    unsaved(model_fn, tmp_path, loop=2, run_eagerly=True).train(numbers(3))
    assert stops == [5, 5, 6, 6, 7, 7]


def test_prints_before_an_error_in_the_first_step_are_shown(tmp_path, capsys):
    model_fn = counting(lambda x, _: print("before", x + 7) or x.reshape(3))
    with pytest.raises(TypeError, match="reshape"):
        unsaved(model_fn, tmp_path, run_eagerly=True).train(numbers(3))
    assert printed(capsys, "before") == [7]


def test_the_first_call_has_the_checkpoints_weights(tmp_path):
    estimator(counting(lambda x, _: x), tmp_path).train(numbers(4))
    seen = []
    model_fn = counting(lambda x, total: seen.append(float(total)) or x)
    estimator(model_fn, tmp_path, run_eagerly=True).evaluate(numbers(2))
    assert seen == [7] * 3


def test_a_hook_fetches_the_value_that_the_last_call_gave_it(tmp_path):
    hook = Fetch()

    def look(x, _):
        hook.fetches = 2 * x
        return x

    unsaved(counting(look), tmp_path, loop=2, run_eagerly=True).train(numbers(6), hooks=[hook])
    assert hook.results == [2, 6, 10]


@pytest.mark.parametrize("window", [1, 2])
def test_a_nan_is_explained(tmp_path, window):
    def model_fn(features, mode):
        loss = jnp.sqrt(abs(features[0] - 3) * ipu_ops.get_variable("w", initializer=1.0))
        optimizer = optimizers.GradientAccumulationOptimizerV2(optimizers.SGD(0.01), window)
        return EstimatorSpec(mode, loss=loss, train_op=optimizer.minimize(loss))

    with pytest.raises(NanLossDuringTrainingError, match=r"step 3 on .* gradient of `sqrt`"):
        unsaved(model_fn, tmp_path, loop=2, run_eagerly=True).train(numbers(8))


def test_a_compiled_run_still_refuses_pythons_if(tmp_path):
    model_fn = counting(lambda x, _: x if x > 2 else -x)
    unsaved(model_fn, tmp_path, run_eagerly=True).train(numbers(1))
    with pytest.raises(jax.errors.TracerBoolConversionError, match="run_eagerly"):
        unsaved(model_fn, tmp_path).train(numbers(1))


def test_one_replica_may_look_at_a_variable_before_the_step_uses_it(tmp_path, capsys):
    def model_fn(features, mode):
        if features[0] == 3:
            print("step", int(get_global_step()))
        loss = (ipu_ops.layers.Dense(1)(features[:, None]) ** 2).mean()
        optimizer = optimizers.CrossReplicaOptimizer(optimizers.SGD(0.01))
        return EstimatorSpec(mode, loss=loss, train_op=optimizer.minimize(loss))

    unsaved(model_fn, tmp_path, replicas=2, run_eagerly=True).train(numbers(4))
    assert printed(capsys, "step") == [1]
