import jax.numpy as jnp
import numpy as np
import pytest
from estimator_support import estimator, numbers, summing, unsaved

import ipu_ops
from ipu_estimator import (
    EstimatorSpec,
    IPUEstimator,
    IPUEstimatorSpec,
    IPURunConfig,
    RunConfig,
    get_global_step,
    hooks,
    metrics,
)
from ipu_ops import errors, optimizers

pytestmark = pytest.mark.filterwarnings("ignore:There is no checkpoint")


def with_params(features, mode, params):
    return summing(features, mode)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"config": None}, r"`config` must be .*`config=ipu_estimator.RunConfig\(\)`"),
        ({"config": IPURunConfig()}, r"got IPURunConfig.*RunConfig\(ipu_run_config=config\)"),
        ({"params": [1]}, "`params` must be a dict"),
        ({"params": {"input_fn": 1}}, "reserved key 'input_fn'"),
        ({"model_fn": None}, "`model_fn` must be a function"),
        ({"model_fn": lambda mode: None}, "`features`"),
        ({"model_fn": lambda features, extra: None}, "unknown argument `extra`"),
        ({"model_fn": summing, "params": {"a": 1}}, "no `params` argument"),
        ({"train_batch_size": 0}, "`train_batch_size` is 0.*num_replicas=2"),
        ({"eval_batch_size": 3}, "`eval_batch_size` is 3.*num_replicas=2"),
        ({"predict_batch_size": 4, "params": {"batch_size": 2}}, "`predict_batch_size`=4.*=2"),
        ({"model_dir": "elsewhere"}, "Give only one"),
    ],
)
def test_bad_construction(tmp_path, changes, message):
    config = estimator(summing, tmp_path, replicas=2).config
    with pytest.raises(ValueError, match=message):
        IPUEstimator(**{"model_fn": with_params, "config": config, **changes})


@pytest.mark.parametrize(
    ("method", "arguments", "error", "message"),
    [
        ("train", {"steps": 1, "max_steps": 2}, ValueError, "not both"),
        ("train", {"steps": 0}, ValueError, "`steps` must be at least 1"),
        ("train", {"max_steps": -1}, ValueError, "`max_steps` must be at least 1"),
        ("train", {"steps": 1.5}, TypeError, "`steps` must be an integer"),
        ("train", {"hooks": hooks.SessionRunHook()}, TypeError, "`hooks` must be a list"),
        ("train", {"hooks": [print]}, TypeError, "SessionRunHook"),
        ("train", {"saving_listeners": [print]}, TypeError, "CheckpointSaverListener"),
        ("train", {"saving_listeners": [hooks.CheckpointSaverListener()]}, ValueError, "disables"),
        ("evaluate", {"steps": 0}, ValueError, "`steps` must be at least 1"),
        ("evaluate", {"name": "../up"}, ValueError, "path separator"),
        ("evaluate", {"checkpoint_path": "absent"}, errors.NotFoundError, "absent"),
        ("evaluate", {"hooks": [hooks.StepCounterHook()]}, ValueError, "only in `train`"),
        ("predict", {"num_predictions": -1}, ValueError, "`num_predictions`"),
    ],
)
def test_bad_arguments(tmp_path, method, arguments, error, message):
    with pytest.raises(error, match=message):
        getattr(unsaved(summing, tmp_path), method)(numbers(2), **arguments)


ONE = np.ones(1)


@pytest.mark.parametrize(
    ("input_fn", "message"),
    [
        (numbers(2)(), "`input_fn` must be a function"),
        (lambda size: None, "unknown argument `size`"),
        (lambda: None, "must return a Dataset.*NoneType"),
        (lambda: ONE, "must return a Dataset.*ndarray"),
        (lambda: (ONE, ONE), "must return a Dataset.*tuple"),
        (lambda: {"x": ONE}, "must return a Dataset.*dict"),
        (lambda: [(ONE, ONE, ONE)], "tuple of 3"),
        (lambda: [(ONE, ONE)], "no `labels` argument"),
        (lambda: [ONE, {"x": ONE}], r"one structure.*'x': float32\[1\]"),
        (lambda: numbers(2)().take(0), "nothing to evaluate"),
    ],
)
def test_bad_input(tmp_path, input_fn, message):
    with pytest.raises(ValueError, match=message):
        estimator(summing, tmp_path).evaluate(input_fn)


def test_a_batch_size_needs_an_input_fn_that_takes_params(tmp_path):
    model = IPUEstimator(summing, tmp_path, RunConfig(), train_batch_size=2)
    with pytest.raises(ValueError, match=r"`train_batch_size`.*`params`"):
        model.train(numbers(2))


def test_a_batch_size_is_an_integer(tmp_path):
    with pytest.raises(TypeError, match="`eval_batch_size` must be an integer"):
        IPUEstimator(summing, tmp_path, RunConfig(), eval_batch_size=4 / 2)


def test_prefetch_depth_is_checked(tmp_path):
    model = IPUEstimator(summing, tmp_path, RunConfig(IPURunConfig(prefetch_depth=-1)))
    with pytest.raises(ValueError, match="`prefetch_depth`"):
        model.train(numbers(2))


def run(method, directory, input_fn, fields):
    def model_fn(features, mode):
        return IPUEstimatorSpec(mode, **{"loss": 0, "train_op": 0, "predictions": ONE, **fields})

    list(getattr(unsaved(model_fn, directory), method)(input_fn))


MEAN = {"mean": metrics.Metric(1, float)}


@pytest.mark.parametrize(
    ("method", "fields", "error", "message"),
    [
        ("train", {"loss": None}, ValueError, "`loss`"),
        ("evaluate", {"loss": None}, ValueError, "`loss`"),
        ("train", {"train_op": None}, ValueError, "`train_op`"),
        ("predict", {"predictions": None}, ValueError, "`predictions`"),
        ("predict", {"predictions": {}}, ValueError, "`predictions`"),
        ("predict", {"predictions": (ONE, ONE)}, ValueError, "`predictions`"),
        ("train", {"loss": np.ones(2)}, ValueError, r"`loss`.*\(2,\)"),
        ("train", {"training_hooks": [1]}, TypeError, "`training_hooks`"),
        ("train", {"host_call": [print, []]}, TypeError, "`host_call` must be a tuple"),
        ("train", {"host_call": (print,)}, ValueError, "`host_call` must have 2"),
        ("train", {"host_call": (1, [])}, TypeError, "first item of `host_call`"),
        ("train", {"host_call": (print, {})}, TypeError, "second item of `host_call`"),
        ("train", {"host_call": (lambda: 0, [ONE])}, TypeError, "`host_call`.*1 arrays.*takes 0"),
        ("evaluate", {"eval_metrics": (lambda x: x, {"y": ONE})}, TypeError, r"\['y'\].*\(x\)"),
        ("evaluate", {"eval_metrics": print}, TypeError, "`eval_metrics` must be a tuple"),
        ("evaluate", {"eval_metrics": (print, [], 1)}, ValueError, "`eval_metrics` must have 2"),
        ("evaluate", {"eval_metrics": (1, [])}, TypeError, "first item of `eval_metrics`"),
        ("evaluate", {"eval_metrics": (print, ONE)}, TypeError, "second item of `eval_metrics`"),
        (
            "evaluate",
            {"eval_metrics": (print, []), "eval_metric_ops": MEAN},
            ValueError,
            "`eval_metric_ops`.*`eval_metrics`",
        ),
        ("evaluate", {"eval_metric_ops": {"loss": MEAN["mean"]}}, ValueError, "'loss'"),
        ("evaluate", {"eval_metric_ops": {"global_step": MEAN["mean"]}}, ValueError, "'global_"),
        ("evaluate", {"eval_metric_ops": {"a": ONE}}, TypeError, "'a'.*Metric"),
    ],
)
def test_a_bad_spec_is_found_even_without_data(tmp_path, method, fields, error, message):
    with pytest.raises(error, match=message):
        run(method, tmp_path, lambda: numbers(2)().take(0), fields)


@pytest.mark.parametrize(
    ("method", "fields", "error", "message"),
    [
        ("train", {"host_call": (lambda x: "text", [ONE])}, TypeError, "`host_call`.*'text'"),
        ("train", {"host_call": (lambda x: object(), [ONE])}, TypeError, "`host_call`.*object"),
        ("evaluate", {"eval_metrics": (lambda x: x, [ONE])}, TypeError, "dict of metrics"),
        (
            "evaluate",
            {"eval_metrics": (lambda x: {"loss": metrics.mean(x)}, [ONE])},
            ValueError,
            "'loss'",
        ),
        ("predict", {"predictions": {"a": ONE, "b": np.ones(2)}}, ValueError, "same batch size"),
    ],
)
def test_bad_results(tmp_path, method, fields, error, message):
    with pytest.raises(error, match=message):
        run(method, tmp_path, numbers(2), fields)


@pytest.mark.parametrize(("predictions", "message"), [(ONE, "a dict"), ({"a": ONE}, "'b'.*'a'")])
def test_bad_predict_keys(tmp_path, predictions, message):
    model = estimator(lambda features, mode: EstimatorSpec(mode, predictions), tmp_path)
    with pytest.raises(ValueError, match=f"`predict_keys`.*{message}"):
        next(model.predict(numbers(2), predict_keys=["b"]))


def descending(window=1, **arguments):
    def model_fn(features, mode):
        loss = jnp.sum(features * ipu_ops.get_variable("w", []))
        optimizer = optimizers.GradientAccumulationOptimizerV2(optimizers.SGD(), window)
        step = {name: get() for name, get in arguments.items()}
        return EstimatorSpec(mode, loss=loss, train_op=optimizer.minimize(loss, **step))

    return model_fn


@pytest.mark.parametrize(
    ("model_fn", "layout", "message"),
    [
        (lambda features: None, {}, "EstimatorSpec or an IPUEstimatorSpec"),
        (lambda features: EstimatorSpec("infer", features), {}, "'train' but returned 'infer'"),
        (lambda features: EstimatorSpec("predict", features), {}, "ModeKeys"),
        (descending(global_step=get_global_step), {}, "Drop the `global_step`"),
        (descending(), {"replicas": 2}, "CrossReplicaOptimizer"),
        (descending(window=2), {"loop": 3}, "is 3.*over 2"),
        (descending(window=3), {"loop": 3}, "4 steps.*over 3"),
    ],
)
def test_bad_models(tmp_path, model_fn, layout, message):
    with pytest.raises(ValueError, match=message):
        estimator(model_fn, tmp_path, **layout).train(numbers(9), steps=4)
    assert list(tmp_path.iterdir()) == []


def test_a_variable_that_would_not_be_saved_is_refused(tmp_path):
    outside = ipu_ops.Variable(0.0, name="outside")

    def model_fn(features, mode):
        return EstimatorSpec(mode, loss=features, train_op=outside.assign_add(1))

    with pytest.raises(ValueError, match="'outside'"):
        estimator(model_fn, tmp_path).train(numbers(2))


def test_variables_need_a_checkpoint_that_has_them(tmp_path):
    model = estimator(summing, tmp_path)
    for ask in (model.get_variable_names, lambda: model.get_variable_value("total")):
        with pytest.raises(ValueError, match="no checkpoint"):
            ask()
    with pytest.raises(errors.NotFoundError, match=r"'totl'.*'total'"):
        model.train(numbers(1)).get_variable_value("totl")


def test_an_unknown_protocol_is_no_model_dir():
    with pytest.raises(ValueError, match=r"`model_dir`.*no protocol 'nfz'"):
        IPUEstimator(summing, "nfz://a/b", RunConfig())
    with pytest.raises(ValueError, match=r"`model_dir`.*no protocol 'nfz'"):
        RunConfig(model_dir="nfz://a")
