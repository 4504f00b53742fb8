"""The moving average of the weights, and constraints, against NumPy."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from estimator_support import estimator
from numpy.testing import assert_allclose
from support import configure

import ipu_ops
from ipu_estimator import EstimatorSpec, IPUPipelineEstimatorSpec, load_exported
from ipu_ops import Dataset, IPUInfeedQueue, Variable, compile, optimizers, repeat
from ipu_ops.optimizers import SGD, CrossReplicaOptimizer, LossScaleOptimizer
from ipu_ops.optimizers import GradientAccumulationOptimizerV2 as Accumulate
from ipu_ops.optimizers import MovingAverageOptimizer as Average

DECAY = 0.8
SLOPES = np.random.default_rng(0).normal(size=12).astype("f4")


def average_of(history):
    return np.average(history, weights=DECAY ** np.arange(len(history))[::-1])


def descent(slopes):
    return 5 - np.cumsum(slopes)


def train(optimizer, slopes, replicas=1):
    w, infeed = Variable(5.0), IPUInfeedQueue(Dataset.from_tensor_slices(slopes))
    compile(
        lambda: repeat(len(slopes) // replicas, lambda x: optimizer.minimize(w * x), [], infeed)
    )
    return w


@pytest.mark.parametrize("is_outermost", [True, False])
def test_only_real_updates_count_wherever_the_wrapper_is(is_outermost):
    configure(2)
    slopes = SLOPES.copy()
    slopes[5] = np.inf  # The second update is skipped.

    def wrapped(opt):
        return LossScaleOptimizer(Accumulate(CrossReplicaOptimizer(opt), 2), 1)

    average = Average(wrapped(SGD(1.0)) if is_outermost else SGD(1.0), DECAY)
    w = train(average if is_outermost else wrapped(average), slopes, replicas=2)
    history = descent(slopes.reshape(3, 4).sum(1)[[0, 2]] / 2)
    with average.averaged():
        assert_allclose(float(w), average_of(history), rtol=1e-5)
    assert_allclose(float(w), history[-1], rtol=1e-5)


@pytest.mark.parametrize("decay", [0, 1, "0.9", float("nan")])
def test_a_bad_decay_is_refused(decay):
    with pytest.raises(ValueError, match="between 0 and 1"):
        Average(SGD(1.0), decay)


def model(averages=True, dtype=np.float32, pipelined=False):
    def model_fn(features, mode):
        def forward(x):
            return ipu_ops.get_variable("w", dtype=dtype, initializer=5.0).astype("f4") * x

        def optimizer():
            return Average(optax.sgd(1.0), DECAY) if averages else SGD(1.0)

        if pipelined:
            return IPUPipelineEstimatorSpec(
                mode,
                [forward, lambda y: y],
                1,
                lambda y: {"loss": y},
                lambda y: ipu_ops.OptimizerFunctionOutput(optimizer(), y.sum()),
                device_mapping=[0, 0],
            )
        y = forward(features)
        if mode != "train":
            return EstimatorSpec(mode, predictions=y, loss=y.sum())
        return EstimatorSpec(
            mode, loss=y.sum(), train_op=CrossReplicaOptimizer(optimizer()).minimize(y.sum())
        )

    return model_fn


def ones():
    return [np.ones(1, "f4")]


def predicted(model, **options):
    return float(next(model.predict(ones, **options)))


@pytest.mark.parametrize(
    "options", [{}, {"pipelined": True}, {"dtype": jnp.bfloat16}], ids=["plain", "pipeline", "half"]
)
def test_an_estimator_trains_the_weights_and_serves_their_average(options, tmp_path):
    trained = estimator(model(**options), tmp_path, loop=4)
    for part in np.split(SLOPES[:, None], [5]):  # The second call resumes from a checkpoint.
        trained.train(lambda part=part: list(part))
    history, rtol = descent(SLOPES), 1e-2 if "dtype" in options else 1e-5
    assert abs(average_of(history) / history[-1] - 1) > 0.05
    assert_allclose(float(trained.get_variable_value("w")), history[-1], rtol)
    exported = load_exported(trained.export_saved_model(tmp_path / "export", lambda: ones()[0]))
    results = [predicted(trained), trained.evaluate(ones)["loss"], exported(ones()[0])[0]]
    assert_allclose(results, average_of(history), rtol)
    assert predicted(trained, checkpoint_path=tmp_path / "model.ckpt-0") == 5


def test_averaging_can_start_and_stop_between_calls(tmp_path):
    history = descent(SLOPES)
    expected = [history[3], average_of(history[4:8]), history[11]]
    for number, part in enumerate(SLOPES.reshape(3, 4, 1)):
        trained = estimator(model(averages=number == 1), tmp_path).train(lambda x=part: list(x))
        assert_allclose(predicted(trained), expected[number], rtol=1e-5)


@pytest.mark.parametrize(
    "make", [lambda: SGD(1.0), lambda: optimizers.OptaxOptimizer(optax.sgd(1))]
)
def test_a_constraint_applies_after_each_update_and_before_the_average(make):
    w, optimizer = Variable(0.0), Average(Accumulate(make(), 2), DECAY)
    w.constraint = lambda value: jnp.clip(value, -0.3, 0.3)
    infeed = IPUInfeedQueue(Dataset.from_tensor_slices(SLOPES))
    compile(lambda: repeat(12, lambda x: optimizer.minimize(w * x), [], infeed))
    history = [0.0]
    for slope in SLOPES.reshape(6, 2).sum(1):
        history.append(np.clip(history[-1] - slope, -0.3, 0.3))
    assert_allclose(float(w), history[-1], rtol=1e-5)
    with optimizer.averaged():
        assert_allclose(float(w), average_of(history[1:]), rtol=1e-5)
