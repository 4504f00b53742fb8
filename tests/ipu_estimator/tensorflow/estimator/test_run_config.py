"""`tf.estimator.RunConfig` takes what TensorFlow's took, for one machine."""

import json
import math

import pytest
from tensorflow_support import classifier, tf

from ipu_estimator.tensorflow.estimator.run_config import engine_config

RunConfig = tf.estimator.RunConfig


def intervals(config):
    return config.save_checkpoints_steps, config.save_checkpoints_secs


def test_one_checkpoint_interval_replaces_the_other():
    config = RunConfig()
    assert intervals(config.replace(save_checkpoints_steps=3)) == (3, None)
    assert intervals(config.replace(save_checkpoints_steps=None)) == (None, 600)
    assert intervals(RunConfig(save_checkpoints_steps=None)) == (None, None)
    assert intervals(config) == (None, 600)


def test_the_engine_gets_whole_numbers_and_an_absolute_folder(tmp_path):
    settings = {"save_checkpoints_steps": 2.5, "keep_checkpoint_every_n_hours": math.inf}
    config = RunConfig(f"file://{tmp_path}/é".encode(), keep_checkpoint_max=0, **settings)
    assert config.model_dir == f"file://{tmp_path}/é"
    engine = engine_config(config)
    assert (engine.model_dir, engine.save_checkpoints_steps) == (str(tmp_path / "é"), 3)
    assert (engine.keep_checkpoint_max, engine.keep_checkpoint_every_n_hours) == (0, None)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_dir": ""}, "non-empty"),
        ({"model_dir": "nfz://bucket/run"}, "no protocol 'nfz'"),
        ({"save_summary_steps": -1}, ">= 0"),
        ({"log_step_count_steps": 0}, "> 0"),
        ({"tf_random_seed": 1.5}, "integer"),
        ({"session_config": {}}, "ConfigProto"),
        ({"protocol": "x"}, "grpc"),
        ({"save_checkpoints_steps": 1, "save_checkpoints_secs": 1}, "both"),
        ({"device_fn": lambda op: "/cpu:0"}, "not supported"),
        ({"experimental_distribute": object()}, "not supported"),
    ],
)
def test_bad_settings_are_refused_when_given_and_when_replaced(settings, message):
    for make in (RunConfig, RunConfig().replace):
        with pytest.raises(ValueError, match=message):
            make(**settings)


def test_a_subclass_keeps_its_own_settings(tmp_path):
    class Custom(RunConfig):
        def __init__(self, extra):
            super().__init__(tf_random_seed=3)
            self.extra = extra

    config = tf.estimator.Estimator(classifier, tmp_path, Custom(7)).config
    assert (type(config), config.extra, config.tf_random_seed) == (Custom, 7, 3)
    with pytest.raises(ValueError, match="Replacing extra"):
        config.replace(extra=8)


def test_tf_config_may_describe_this_machine(monkeypatch):
    described = {"cluster": {"chief": ["127.0.0.1:1"]}, "task": {"type": "chief", "index": 0}}
    monkeypatch.setenv("TF_CONFIG", json.dumps(described | {"model_dir": "run"}))
    config = RunConfig()
    assert (config.model_dir, config.task_type, config.is_chief) == ("run", "chief", True)
    assert (config.cluster_spec.jobs, config.num_worker_replicas) == (["chief"], 1)
    with pytest.raises(ValueError, match="TF_CONFIG has run"):
        RunConfig("other")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"cluster": {"chief": ["127.0.0.1:1"], "ps": ["127.0.0.1:2"]}}', "ipu-estimator launch"),
        ('{"task": {"type": "evaluator", "index": 0}}', "ipu-estimator launch"),
        ("{", "JSON"),
    ],
)
def test_any_other_tf_config_is_refused(monkeypatch, text, message):
    monkeypatch.setenv("TF_CONFIG", text)
    with pytest.raises(ValueError, match=message):
        RunConfig()
