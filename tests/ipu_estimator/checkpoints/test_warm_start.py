import re
import shutil

import jax.numpy as jnp
import numpy as np
import onnx
import optax
import pytest
from estimator_support import variables
from flax import nnx
from paths import FIXTURES
from support import ipu_options

import ipu_ops
from ipu_estimator import (
    EstimatorSpec,
    IPUEstimator,
    IPUPipelineEstimator,
    IPUPipelineEstimatorSpec,
    IPURunConfig,
    RunConfig,
    Saver,
    WarmStartSettings,
)
from ipu_ops.optimizers import GradientDescentOptimizer, MomentumOptimizer, OptaxOptimizer


def model_fn(features, mode, params):
    body = ipu_ops.get_variable(params.get("body", "body/w"), initializer=1.0)
    head = ipu_ops.get_variable("head/w", initializer=np.ones(params.get("width", 1), "f4"))
    seen = ipu_ops.get_variable("body/seen", initializer=0, trainable=False)
    loss = jnp.mean(features) * (body + 2 * head.sum())
    seen.assign_add(1)
    train_op = MomentumOptimizer(1.0, 0.5).minimize(loss)
    return EstimatorSpec(mode, features * body, loss, train_op)


def ones():
    return [np.ones(1, "f4")] * 8


def make(directory, source=None, **params):
    return IPUEstimator(model_fn, directory, RunConfig(), params, source)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """After two steps with momentum, `body/w` is -1.5 and `head/w` is -4."""
    return make(tmp_path_factory.mktemp("pré trained")).train(ones, steps=2)


def test_weights_are_taken_while_step_and_slots_start_afresh(trained, tmp_path):
    model = make(tmp_path, trained.model_dir).train(ones, max_steps=1)
    found = variables(model)
    assert (found["body/w"], found["head/w"], found["body/seen"]) == (-2.5, -6, 1)
    assert found["global_step"] == 1


def test_a_list_of_patterns_can_continue_a_run(trained, tmp_path):
    settings = WarmStartSettings(trained.latest_checkpoint(), [".*"])
    continued = make(tmp_path / "continued", settings).train(ones, max_steps=3)
    unbroken = make(tmp_path / "unbroken").train(ones, steps=3)
    np.testing.assert_equal(variables(continued), variables(unbroken))


def test_chosen_and_renamed_variables_serve_inference(trained, tmp_path):
    settings = WarmStartSettings(trained.model_dir, "trunk", None, {"trunk/w": "body/w"})
    model = make(tmp_path, settings, body="trunk/w", width=3)
    assert model.evaluate(ones) == {"loss": -1.5 + 2 * 3, "global_step": 0}
    assert next(model.predict(ones)) == -1.5
    assert not (tmp_path / "eval" / "history.json").exists()


def test_a_checkpoint_in_model_dir_comes_first_and_needs_no_source(trained, tmp_path):
    shutil.copytree(trained.model_dir, tmp_path / "copy")
    model = make(tmp_path / "copy", tmp_path / "deleted").train(ones, steps=1)
    assert model.get_variable_value("global_step") == 3


@pytest.mark.parametrize(
    ("params", "renamed", "message"),
    [
        ({"body": "trunk/w"}, None, "has no 'trunk/w'"),
        ({"width": 3}, None, r"'head/w'.*\(3,\).*\(1,\)"),
        ({}, {"typo": "body/w"}, "typo"),
    ],
)
def test_a_misfit_is_named_before_anything_is_saved(trained, tmp_path, params, renamed, message):
    settings = WarmStartSettings(trained.model_dir, var_name_to_prev_var_name=renamed)
    with pytest.raises(ValueError, match=message):
        make(tmp_path, settings, **params).train(ones)
    assert list(tmp_path.glob("[!.]*")) == []


@pytest.mark.parametrize("choice", ["trunk/", "global_step", ["body/", "trunk/"]])
@pytest.mark.parametrize("call", ["train", "evaluate"])
def test_a_pattern_that_matches_nothing_is_refused(trained, tmp_path, choice, call):
    model = make(tmp_path, WarmStartSettings(trained.model_dir, choice))
    with pytest.raises(ValueError, match=r"matches the start of no variable.*'body/w'"):
        getattr(model, call)(ones)


def test_statistics_and_frozen_weights_are_taken_and_a_new_counter_starts_afresh(tmp_path):
    def normed(features, mode, params):
        frozen = ipu_ops.get_variable("frozen", initializer=[params["scale"]], trainable=False)
        if params["scale"] == 1:
            ipu_ops.get_variable("count", initializer=7, trainable=False)
        norm = ipu_ops.layers.BatchNormalization(momentum=0.0, epsilon=1e-9, name="norm")
        y = frozen * norm(features, training=mode == "train")
        return EstimatorSpec(mode, y, y.mean(), MomentumOptimizer(0.0, 0.5).minimize(y.mean()))

    data = [np.float32([[98], [102]] * 5000)]
    source = IPUEstimator(normed, tmp_path / "a", RunConfig(), {"scale": 3.0}).train(lambda: data)
    warm = IPUEstimator(normed, tmp_path / "b", RunConfig(), {"scale": 1.0}, source.model_dir)
    assert next(warm.predict(lambda: data)) == pytest.approx(3 * (98 - 100) / 2, rel=1e-3)
    assert warm.train(lambda: data).get_variable_value("count") == 7
    assert warm.get_variable_value("frozen") == 3


def test_a_cast_that_changes_a_number_is_refused(trained, tmp_path):
    def integral(features, mode):
        return EstimatorSpec(mode, features * ipu_ops.get_variable("body/w", initializer=1))

    model = IPUEstimator(integral, tmp_path, RunConfig(), warm_start_from=trained.model_dir)
    with pytest.raises(ipu_ops.errors.InvalidArgumentError, match=r"-1\.5"):
        next(model.predict(ones))


def test_the_source_does_not_move_with_the_working_directory(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(trained.model_dir)
    model = make(tmp_path, ".")
    monkeypatch.chdir(tmp_path)
    assert next(model.predict(ones)) == -1.5


def test_bad_settings(tmp_path):
    with pytest.raises(TypeError, match="must be a path or a URL, got int"):
        make(tmp_path, 3)
    with pytest.raises(TypeError, match="var_name_to_vocab_info"):
        WarmStartSettings(tmp_path, var_name_to_vocab_info={"embedding": object()})
    with pytest.raises(ValueError, match="no regular expression"):
        WarmStartSettings(tmp_path, ["*"])
    with pytest.raises(TypeError, match="vars_to_warm_start"):
        WarmStartSettings(tmp_path, None)
    with pytest.raises(ValueError, match=r"no checkpoint in .* to warm-start"):
        make(tmp_path / "new", tmp_path).train(ones)


def test_a_pipeline_starts_from_a_plain_model(trained, tmp_path):
    def pipelined(mode):
        stages = [
            lambda x: x.mean() * ipu_ops.get_variable("body/w", initializer=1.0),
            lambda x: x + ipu_ops.get_variable("head/w", initializer=[1.0]).sum(),
        ]

        def optimize(loss):
            return ipu_ops.OptimizerFunctionOutput(GradientDescentOptimizer(1.0), loss)

        return IPUPipelineEstimatorSpec(mode, stages, 4, optimizer_function=optimize)

    config = RunConfig(IPURunConfig(4, ipu_options(2), num_shards=2))
    model = IPUPipelineEstimator(pipelined, tmp_path, config, warm_start_from=trained.model_dir)
    found = variables(model.train(ones, steps=4))
    assert (found["body/w"], found["head/w"]) == (-1.5 - 4, -4 - 4)


def test_a_tuple_starts_from_a_checkpoint_that_has_one_name_for_it(tmp_path):
    class Line(nnx.Module):
        def __init__(self):
            self.line = nnx.Param((jnp.float32(0), jnp.float32(0)))

        def __call__(self, x):
            scale, shift = self.line.get_value()
            return scale * x + shift

    def line_fn(features, mode):
        return EstimatorSpec(mode, ipu_ops.layers.Flax(lambda _: Line(), "net")(features))

    ipu_ops.get_variable("net/line", initializer=3.0)
    prefix = Saver().save(None, tmp_path / "old" / "model")
    names = {"net/line/0": "net/line", "net/line/1": "net/line"}
    source = WarmStartSettings(prefix, [".*line"], var_name_to_prev_var_name=names)
    model = IPUEstimator(line_fn, tmp_path / "new", RunConfig(), warm_start_from=source)
    assert next(model.predict(ones)) == 6


def test_a_checkpoint_without_a_weight_is_carried_on(tmp_path):
    """The release that wrote it held `w` constant, and gave this loss."""
    graph = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
        g (float[1, 1, 1] x) => (y)
        <float[1, 1, 1] w = {2}, float[1] v = {3}, float[3] scales = {1, 1, 2}>
        { "", h = RNN<hidden_size = 1>(x, w, w) r = Resize(h, "", scales) y = Mul(r, v) }""")

    def onnx_fn(features, mode):
        loss = jnp.mean(ipu_ops.layers.Onnx(graph, "net")(features.reshape(1, 1, 1)) ** 2)
        return EstimatorSpec(mode, None, loss, OptaxOptimizer(optax.adam(0.1)).minimize(loss))

    folder = shutil.copytree(FIXTURES / "checkpoint_without_a_weight", tmp_path / "old")
    old = IPUEstimator(onnx_fn, folder, RunConfig())
    with pytest.raises(ipu_ops.errors.NotFoundError, match=r"'net/w'.*warm_start_from"):
        old.evaluate(ones)
    saved = WarmStartSettings(folder, [f"{re.escape(name)}$" for name in old.get_variable_names()])
    new = IPUEstimator(onnx_fn, tmp_path / "new", RunConfig(), warm_start_from=saved)
    assert new.evaluate(ones) == {"loss": pytest.approx(6.7768807), "global_step": 3}
    assert new.train(ones, steps=1).get_variable_value("Optax/0/count") == 4
    assert new.get_variable_value("net/w") < 2


def test_the_likeliest_names_are_offered_first(trained, tmp_path):
    with pytest.raises(ValueError, match=r"map it to one of \['body/w', "):
        make(tmp_path, trained.model_dir, body="trunk/body/w").train(ones)


def test_a_rate_starts_afresh_and_a_scalar_of_the_model_does_not(tmp_path):
    def model_fn(features, mode, params):
        rate, scale = (
            ipu_ops.get_variable(name, initializer=params["start"], trainable=False)
            for name in ("rate", "scale")
        )
        loss = scale * ipu_ops.get_variable("w", initializer=0.0)
        return EstimatorSpec(mode, None, loss, ipu_ops.optimizers.SGD(0.5 * rate).minimize(loss))

    def trained(name, start, source=None):
        model = IPUEstimator(model_fn, tmp_path / name, RunConfig(), {"start": start}, source)
        return variables(model.train(ones, steps=1))

    assert trained("old", 4.0)["w"] == -8
    assert trained("new", 1.0, tmp_path / "old") == {
        "global_step": 1,
        "rate": 1,
        "scale": 4,
        "w": -10,
    }


def test_a_refused_source_is_not_echoed():
    with pytest.raises(TypeError, match=r"or a URL, got bytes\.$"):
        WarmStartSettings(b"sftp://ada:secret@host/run")
