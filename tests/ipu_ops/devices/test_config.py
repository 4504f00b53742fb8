import copy
import inspect
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from paths import ROOT

from ipu_ops import utils
from ipu_ops.devices.options import OPTIONS
from ipu_ops.devices.system import (
    IPUConfig,
    System,
    active_config,
    ipu_count,
    jax_devices,
    parse_device,
)

MANUAL = (ROOT / "docs" / "reference" / "configuration.md").read_text(encoding="utf-8")
HALF = {"partialsType": "half"}


@pytest.fixture(autouse=True)
def unconfigured():
    utils.reset_ipu_configuration()
    yield
    utils.reset_ipu_configuration()


def config_with(values):
    config = IPUConfig()
    for name, value in values.items():
        *groups, last = name.split(".")
        setattr(reduce(getattr, groups, config), last, value)
    return config


def test_unconfigured_means_one_ipu_on_all_jax_devices():
    assert System.ipu_counts(active_config()) == (1,)
    assert utils.get_num_of_ipus_in_device("/device:IPU:0") == 1
    assert jax_devices() == tuple(jax.devices())
    with pytest.raises(RuntimeError, match="configure_ipu_system"):
        utils.get_ipu_config()


@given(st.lists(st.integers(1, 64), min_size=1), st.sampled_from([list, tuple, np.array]))
def test_each_device_gets_its_count_in_both_styles(counts, container):
    opts = utils.auto_select_ipus(utils.create_ipu_config(), container(counts))
    assert opts == config_with({"auto_select_ipus": counts})
    utils.configure_ipu_system(opts)
    assert utils.get_ipu_config() == [opts] * len(counts)
    for i, count in enumerate(counts):
        assert utils.get_num_of_ipus_in_device(f"/device:IPU:{i}") == count
    with pytest.raises(ValueError, match=f"no /device:IPU:{len(counts)}"):
        ipu_count(len(counts))


def test_a_system_applies_only_to_its_block_and_its_thread():
    def ipus():
        return utils.get_num_of_ipus_in_device("/device:IPU:0")

    config_with({"auto_select_ipus": 2}).configure_ipu_system()
    options = config_with({"auto_select_ipus": 4})
    system = System(options)
    options.auto_select_ipus = 16
    with system.applied(), ThreadPoolExecutor(1) as other:
        assert (ipus(), other.submit(ipus).result()) == (4, 2)
        config_with({"auto_select_ipus": 8}).configure_ipu_system()
        assert ipus() == 4
    assert ipus() == 8
    with pytest.raises(KeyError), system.applied():
        raise KeyError(ipus())
    assert ipus() == 8


def test_ids_stand_for_groups_of_ipus():
    opts = utils.select_ipus(IPUConfig(), [0, 15, 16, 23, 24, 27, 28, 29, 30])
    assert System.ipu_counts(opts) == (1, 1, 2, 2, 4, 4, 8, 8, 16)


@pytest.mark.parametrize(
    ("function", "arguments", "expected"),
    [
        (utils.auto_select_ipus, [np.int64(3)], {"auto_select_ipus": 3}),
        (utils.select_ipus, [(0, 1)], {"select_ipus": [0, 1]}),
        (utils.set_recomputation_options, [], {"allow_recompute": True}),
        (utils.set_serialization_options, [Path("é b")], {"serialization_output_folder": "é b"}),
        (utils.set_norm_options, [True], {"norms.use_stable_statistics": True}),
        (utils.set_matmul_options, [HALF], {"matmuls.poplar_options": HALF}),
        (utils.set_convolution_options, [HALF], {"convolutions.poplar_options": HALF}),
        (utils.set_pooling_options, [HALF], {"pooling.poplar_options": HALF}),
        (utils.set_compilation_options, [HALF], {"compilation_poplar_options": HALF}),
        (utils.set_gcl_options, [HALF], {"gcl_poplar_options": HALF}),
        (utils.set_io_tile_options, [32], {"io_tiles.num_io_tiles": 32}),
        (utils.set_ipu_connection_type, [None, 2], {"device_connection.version": "ipu2"}),
        (utils.set_report_options, [None, HALF], {"reports.graph_poplar_options": HALF}),
        (utils.set_optimization_options, [False, True], {"optimizations.combine_matmuls": True}),
        (
            utils.set_ipu_model_options,
            [True, 4, "ipu1"],
            {"ipu_model.tiles_per_ipu": 4, "ipu_model.version": "ipu1"},
        ),
        (
            utils.set_floating_point_behaviour_options,
            [False, False, False],
            {"floating_point_behaviour.esr": True, "floating_point_behaviour.nanoo": True},
        ),
    ],
)
def test_functions_change_opts_in_place_and_return_it(function, arguments, expected):
    opts = utils.create_ipu_config()
    assert function(opts, *arguments) is opts
    assert opts == config_with(expected) != IPUConfig()
    with pytest.raises(TypeError, match="create_ipu_config"):
        function(None, *arguments)


@pytest.mark.parametrize(
    "function",
    [utils.create_ipu_config, utils.set_optimization_options],
)
def test_each_keyword_sets_an_option_of_its_own(function):
    parameters = inspect.signature(function).parameters
    other = {bool: lambda x: not x, int: lambda x: x + 1, str: lambda x: x + "x"}
    results = [
        repr(function(*[IPUConfig()] * ("opts" in parameters), **{name: change(p.default)}))
        for name, p in parameters.items()
        if (change := other.get(type(p.default)))
    ]
    assert len(set(results)) == len(results) > 10
    assert all(result.count("=") == 1 for result in results)


def test_functions_add_to_dictionaries_and_change_nothing_on_error():
    opts = utils.set_matmul_options(IPUConfig(), HALF)
    utils.set_matmul_options(opts, {"a": "b"})
    with pytest.raises(TypeError, match="clear_pass_type"):
        utils.set_matmul_options(opts, {"c": "d"}, clear_pass_type="yes")
    with pytest.raises(TypeError, match="dictionary"):
        utils.set_matmul_options(opts, [("c", "d")])
    assert opts.matmuls.poplar_options == {"partialsType": "half", "a": "b"}


def test_configuring_takes_a_snapshot():
    config = config_with({"auto_select_ipus": [2]})
    config.configure_ipu_system()
    active = active_config()
    assert active == config_with({"auto_select_ipus": (2,)})

    for edited in config, utils.get_ipu_config()[0]:
        edited.auto_select_ipus.append(4)
        edited.matmuls.poplar_options.update(HALF)
    assert active == config_with({"auto_select_ipus": [2]})
    assert IPUConfig().matmuls.poplar_options == {}

    config.configure_ipu_system()
    assert ipu_count(1) == 4


def test_edits_in_place_are_checked_when_applied():
    config = IPUConfig()
    config.auto_select_ipus.append(0)
    with pytest.raises(ValueError, match="at least 1"):
        config.configure_ipu_system()


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_copies_are_equal_and_independent(duplicate):
    config = config_with({"jax_devices": jax.devices()[:1]})
    twin = duplicate(config)
    assert twin == config
    twin.slices.poplar_options.update(HALF)
    assert twin != config


def test_jax_devices_narrows_the_devices():
    everything = tuple(jax.devices())
    config_with({"jax_devices": 1}).configure_ipu_system()
    assert jax_devices() == everything[:1]
    config_with({"jax_devices": np.array(everything)[::-2]}).configure_ipu_system()
    assert jax_devices() == everything[::-2]
    with pytest.raises(ValueError, match="duplicates"):
        config_with({"jax_devices": everything * 2})


@pytest.mark.parametrize("name", OPTIONS)
def test_every_option_is_checked_and_documented(name):
    with pytest.raises(TypeError, match=name):
        config_with({name: object()})
    assert f"{name.split('.')[-1]}`" in MANUAL


@pytest.mark.parametrize(
    ("name", "value", "error", "message"),
    [
        ("auto_select_ipus", 2.0, TypeError, "int, or a list or tuple"),
        ("auto_select_ipus", "2", TypeError, "int, or a list or tuple"),
        ("auto_select_ipus", True, TypeError, "bool"),
        ("auto_select_ipus", [1, 0], ValueError, r"\[1\]` must be at least 1"),
        ("select_ipus", [1, 1], ValueError, "duplicates"),
        ("select_ipus", 31, ValueError, "0 to 30"),
        ("select_ipus", [-1], ValueError, "at least 0"),
        ("jax_devices", 0, ValueError, "at least 1"),
        ("jax_devices", [], ValueError, "one or more"),
        ("jax_devices", [0, 1], TypeError, "jax.Device"),
        ("selection_order", "SNAKE", TypeError, "SelectionOrder.SNAKE"),
        ("ipu_model.version", "mk2", ValueError, "ipu2"),
        ("io_tiles.available_memory_proportion", float("nan"), ValueError, "between 0 and 1"),
        ("matmuls.poplar_options", {"a": 0.6}, TypeError, "dictionary of strings"),
        ("matmuls", HALF, TypeError, "clear_pass_type, poplar_options"),
        ("auto_select_ipu", 1, ValueError, "mean 'auto_select_ipus'"),
        ("tiles_per_ipu", 1, ValueError, "mean 'ipu_model.tiles_per_ipu'"),
        ("pooling.poplar_option", {}, ValueError, "mean 'pooling.poplar_options'"),
        ("floating_point_behavior.inv", True, ValueError, "mean 'floating_point_behaviour'"),
    ],
)
def test_bad_assignments(name, value, error, message):
    with pytest.raises(error, match=message):
        config_with({name: value})


def test_introspection_works():
    assert not hasattr(IPUConfig(), "nothing")
    assert dir(IPUConfig().optimizations.math) == ["dot_strength", "fast"]
    assert repr(config_with({"ipu_model.version": "ipu1"}).ipu_model) == (
        "IPUConfig.ipu_model(version='ipu1')"
    )


@pytest.mark.parametrize("second", [utils.auto_select_ipus, utils.select_ipus])
@pytest.mark.parametrize(("first", "value"), [(utils.auto_select_ipus, 1), (utils.select_ipus, 0)])
def test_functions_select_only_once(first, value, second):
    with pytest.raises(ValueError, match="already been selected"):
        second(first(IPUConfig(), value), [2])


def test_create_ipu_config_rejects_contradictions():
    with pytest.raises(ValueError, match="mutually exclusive"):
        utils.create_ipu_config(profiling=True, enable_ipu_events=True)
    with pytest.raises(ValueError, match="needs `profiling`"):
        utils.create_ipu_config(profile_execution=utils.ExecutionProfileType.TILE_PROFILE)
    opts = utils.create_ipu_config(profiling=True, profile_execution=True)
    assert opts.reports.profile_execution is utils.ExecutionProfileType.DEVICE_PROFILE


@pytest.mark.parametrize(
    ("values", "error", "message"),
    [
        ({"auto_select_ipus": 1, "select_ipus": 0, "reports.profiling": True}, ValueError, "both"),
        ({"reports.profiling": True, "reports.enable_ipu_events": True}, ValueError, "exclusive"),
        ({"reports.profile_execution": True}, ValueError, "needs `profiling`"),
        ({"jax_devices": 1000}, ValueError, "JAX has only"),
    ],
)
def test_a_refused_configuration_leaves_the_system_as_it_was(values, error, message):
    config_with({"auto_select_ipus": 3}).configure_ipu_system()
    config = config_with(values)
    with pytest.raises(error, match=message):
        config.configure_ipu_system()
    assert ipu_count(0) == 3


def test_device_names():
    assert parse_device("/job:localhost/replica:0/task:0/device:IPU:12") == 12
    assert parse_device("/cpu:0") is None
    for name in "", "/device:GPU:0", "/device:IPU:-1", "/device:IPU:", "ipu0", 0, None:
        with pytest.raises(ValueError, match="device name"):
            parse_device(name)
    with pytest.raises(ValueError, match="Expected an IPU device"):
        utils.get_num_of_ipus_in_device("cpu")


def test_running_on_ipu_model_follows_the_environment(monkeypatch):
    monkeypatch.delenv("TF_POPLAR_FLAGS", raising=False)
    assert not utils.running_on_ipu_model()
    monkeypatch.setenv("TF_POPLAR_FLAGS", "--other --use_ipu_model")
    assert utils.running_on_ipu_model()


def test_configuring_starts_no_backend():
    # JAX refuses to change the device count once a backend has started.
    program = (
        "import jax; from ipu_ops import utils;"
        "utils.configure_ipu_system(utils.auto_select_ipus(utils.create_ipu_config(), 4));"
        "jax.config.update('jax_num_cpu_devices', 3); print(len(jax.devices('cpu')))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "3"


@pytest.mark.parametrize("example", re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL), ids=len)
def test_the_manual_runs(example):
    exec(example, {})  # Each example ends in its own assertions.


def test_a_process_count_is_refused_since_it_would_join_no_processes():
    config = config_with({"experimental.multi_replica_distribution.process_count": 2})
    with pytest.raises(ValueError, match="launch -n 2"):
        config.configure_ipu_system()


@pytest.mark.parametrize("name", ["serialization_output_folder", "reports.report_directory"])
def test_folders_are_fixed_when_applied(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config_with({name: "out"}).configure_ipu_system()
    assert active_config() == config_with({name: tmp_path / "out"})


def test_saved_programs_may_go_to_a_url_but_reports_may_not():
    config_with({"serialization_output_folder": "memory://out"}).configure_ipu_system()
    assert active_config().serialization_output_folder == "memory://out"
    with pytest.raises(ValueError, match="URL"):
        config_with({"reports.report_directory": "memory://out"}).configure_ipu_system()
