import copy
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ipu_estimator.run_config import IPURunConfig, RunConfig
from ipu_ops import utils

STEPS, SECS = "save_checkpoints_steps", "save_checkpoints_secs"


def ipus(counts, **options):
    return utils.auto_select_ipus(utils.create_ipu_config(**options), counts)


def intervals(config):
    return config.save_checkpoints_steps, config.save_checkpoints_secs


def test_ipu_run_config_is_a_named_tuple():
    assert IPURunConfig() == (1, None, 1, 1, 0, None, False, False)
    config = IPURunConfig(np.int64(5), ipus([1, 6]), 3, 2, 1, 4, autosharding=True)
    assert config == (5, ipus([1, 6]), 3, 2, 1, 4, False, True) == copy.deepcopy(config)
    assert type(config.iterations_per_loop) is int
    assert config._replace(num_replicas=6, num_shards=1).num_replicas == 6
    with pytest.raises(ValueError, match="needs 2 IPU"):
        config._replace(num_replicas=1)


@given(st.integers(1, 8), st.integers(1, 8), st.integers(1, 64))
def test_the_layout_must_fill_the_device(replicas, shards, count):
    layout = {"num_replicas": replicas, "num_shards": shards, "ordinal": 1}
    needed = replicas * shards
    assert IPURunConfig(ipu_options=ipus([count, needed]), **layout).num_replicas == replicas
    facts = rf"{needed} IPU.*num_replicas={replicas}.*num_shards={shards}.* {needed + count}\."
    with pytest.raises(ValueError, match=facts):
        IPURunConfig(ipu_options=ipus([needed, needed + count]), **layout)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"num_replicas": 2}, ValueError, "2 IPU.*`ipu_options` is missing"),
        ({"num_shards": 2}, ValueError, "2 IPU.*`ipu_options` is missing"),
        ({"ipu_options": ipus([1, 1]), "ordinal": 3}, ValueError, "ordinal=3.*only 2"),
        ({"ipu_options": {}}, TypeError, "IPUConfig"),
        ({"iterations_per_loop": 0}, ValueError, "at least 1"),
        ({"iterations_per_loop": 2.5}, TypeError, "an int"),
        ({"num_replicas": True}, TypeError, "an int"),
        ({"ordinal": -1}, ValueError, "at least 0"),
        ({"autosharding": "no"}, TypeError, "True or False"),
        ({"compile_summary": True}, ValueError, "profiling"),
        ({"compile_summary": True, "ipu_options": ipus(1)}, ValueError, "profiling"),
    ],
)
def test_bad_ipu_run_configs(arguments, error, message):
    with pytest.raises(error, match=message):
        IPURunConfig(**arguments)


@pytest.mark.parametrize(
    ("name", "default", "value"),
    [
        ("ipu_run_config", IPURunConfig(), IPURunConfig(7)),
        ("master", None, ""),
        ("model_dir", None, "/runs"),
        ("tf_random_seed", None, 0),
        ("save_summary_steps", 100, 0),
        (STEPS, None, 3),
        (SECS, 600, 0.5),
        ("keep_checkpoint_max", 5, None),
        ("keep_checkpoint_every_n_hours", 10000, 0.25),
        ("log_step_count_steps", 100, None),
        ("session_config", None, object()),
        ("resume_input", None, False),
        ("progress_bar", None, True),
    ],
)
def test_settings_are_read_only_properties(name, default, value):
    config = RunConfig()
    assert getattr(RunConfig(**{name: value}), name) == value
    assert getattr(config.replace(**{name: value}).replace(), name) == value
    with pytest.raises(AttributeError):
        setattr(config, name, value)
    assert getattr(config, name) == default


def test_model_dir_reads_back_as_a_string():
    assert RunConfig(model_dir=Path("modèle 1")).model_dir == str(Path.cwd() / "modèle 1")


@pytest.mark.parametrize(
    ("settings", "new", "replacing_steps", "replacing_secs"),
    [
        ({}, (None, 600), (10, None), (None, 20)),
        ({STEPS: 5}, (5, None), (5, None), (5, None)),
        ({SECS: 5}, (None, 5), (None, 5), (None, 5)),
        ({STEPS: 5, SECS: None}, (5, None), (5, None), (5, None)),
        ({STEPS: None}, (None, None), (None, None), (None, 20)),
        ({SECS: 0}, (None, None), (10, None), (None, None)),
        ({STEPS: None, SECS: None}, (None, None), (None, None), (None, None)),
    ],
)
def test_checkpoint_intervals(settings, new, replacing_steps, replacing_secs):
    assert intervals(RunConfig(**settings)) == new
    assert intervals(RunConfig(**{STEPS: 10}).replace(**settings)) == replacing_steps
    assert intervals(RunConfig(**{SECS: 20}).replace(**settings)) == replacing_secs


@pytest.mark.parametrize("make", [RunConfig, RunConfig().replace])
@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({STEPS: 1, SECS: 2}, ValueError, f"{STEPS}=1 and {SECS}=2"),
        ({STEPS: -1}, ValueError, "at least 0"),
        ({SECS: float("nan")}, ValueError, "finite"),
        ({SECS: "60"}, TypeError, "a number"),
        ({"keep_checkpoint_max": -1}, ValueError, "at least 0"),
        ({"tf_random_seed": 1.5}, TypeError, "an int"),
        ({"model_dir": ""}, ValueError, "empty"),
        ({"model_dir": 3}, TypeError, "path"),
        ({"resume_input": "auto"}, TypeError, "True or False"),
        ({"ipu_run_config": ipus(1)}, TypeError, "IPURunConfig"),
        ({"train_distribute": object()}, ValueError, "jax.distributed"),
        ({"save_checkpoint_steps": 1}, TypeError, f"mean `{STEPS}`"),
        ({"num_replicas": 2}, TypeError, "Pass it to IPURunConfig"),
    ],
)
def test_bad_settings(make, settings, error, message):
    with pytest.raises(error, match=message):
        make(**settings)


def test_distribution_keywords_may_be_none():
    assert repr(RunConfig(train_distribute=None, eval_distribute=None)) == repr(RunConfig())


def test_a_remote_master_is_refused():
    with pytest.raises(ValueError, match="runs in this process"):
        RunConfig(master="grpc://127.0.0.1:1")
