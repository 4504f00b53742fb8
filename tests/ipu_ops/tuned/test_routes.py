"""The choice between the tuned and the portable route, and training on either."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from hatchling.builders.wheel import WheelBuilder

import ipu_ops
from ipu_estimator import EstimatorSpec, IPUEstimator, IPURunConfig, RunConfig, cli
from ipu_ops.execution import executable
from ipu_ops.tuned import build, calls, library


@pytest.fixture
def choose(monkeypatch):
    """Sets the environment's choice of route, as if for a new process."""

    def forget():
        library.route.cache_clear()
        executable._cached_executable.cache_clear()

    def choose(name):
        monkeypatch.setenv(library.VARIABLE, name)
        forget()

    yield choose
    forget()


def said(capsys):
    assert cli.main(["kernels"]) == 0
    return capsys.readouterr().out


def test_the_command_says_which_route_is_in_use(libraries, choose, capsys):
    choose("auto")
    assert f"tuned route, with {library.instruction_sets()[0]} kernels" in said(capsys)
    choose("avx2")
    assert "with avx2 kernels, because IPU_ESTIMATOR_KERNELS is avx2" in said(capsys)
    choose("portable")
    assert "portable route, because IPU_ESTIMATOR_KERNELS is portable" in said(capsys)


def test_without_a_build_the_route_is_portable(libraries, choose, capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(build, "folder", lambda: tmp_path / "compiled" / "digest")
    choose("auto")
    assert "portable route, because the kernels are not compiled" in said(capsys)
    monkeypatch.setenv("CXX", "no-such-compiler")
    choose("auto")
    assert "there is no C++ compiler named no-such-compiler" in said(capsys)
    choose("avx2")
    with pytest.raises(ValueError, match=r"is avx2, but there is no C\+\+ compiler"):
        library.route()


def test_a_failed_build_keeps_the_earlier_one(libraries, monkeypatch, capsys):
    monkeypatch.setenv("CXX", "false")
    with pytest.raises(SystemExit):
        cli.main(["kernels", "--build"])
    assert "false could not compile the kernels" in capsys.readouterr().err
    assert (build.folder() / "avx2.so").exists()


def test_an_unknown_route_is_refused(choose):
    choose("fast")
    with pytest.raises(ValueError, match="must be one of auto, avx512, avx2, portable, got 'fast'"):
        library.route()


class Network(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Conv(24, (3, 3), use_bias=False)(x)
        x = nn.max_pool(nn.relu(nn.BatchNorm(use_running_average=False)(x)), (2, 2), (2, 2))
        x = nn.LayerNorm()(nn.Conv(24, (3, 3), 2, feature_group_count=24)(x))
        return nn.Dense(10)(nn.gelu(nn.Dense(64)(x)).mean((1, 2)))


def train(folder, *steps, replicas=1, devices=1, accumulation=1):
    def model_fn(features, labels, mode):
        logits = ipu_ops.layers.Flax(Network(), name="net")(features)
        loss = ipu_ops.losses.sparse_softmax_cross_entropy(labels, logits)
        optimizer = ipu_ops.optimizers.CrossReplicaOptimizer(optax.sgd(0.05, 0.9))
        optimizer = ipu_ops.optimizers.GradientAccumulationOptimizerV2(optimizer, accumulation)
        return EstimatorSpec(mode, loss=loss, train_op=optimizer.minimize(loss))

    random = np.random.default_rng(0)
    size = 2 * 16 * replicas  # Each call of `train` starts the data again.
    examples = random.normal(size=(size, 12, 12, 3)), random.integers(10, size=size)
    batches = ipu_ops.Dataset.from_tensor_slices(examples).batch(16).repeat()
    options = ipu_ops.IPUConfig()
    options.auto_select_ipus, options.jax_devices = replicas, devices
    layout = IPURunConfig(2, ipu_options=options, num_replicas=replicas)
    for count in steps:
        estimator = IPUEstimator(model_fn, folder, RunConfig(layout, tf_random_seed=0))
        estimator.train(lambda: batches, steps=count)
    names = [name for name in estimator.get_variable_names() if name.startswith("net")]
    return {name: estimator.get_variable_value(name) for name in names}


@pytest.mark.parametrize("layout", [{}, {"replicas": 4, "devices": 2, "accumulation": 2}])
def test_both_routes_train_to_the_same_weights(layout, libraries, choose, tmp_path, monkeypatch):
    launches, launch = [], calls.Caller.launch
    monkeypatch.setattr(
        calls.Caller, "launch", lambda *args, **named: launches.append(1) or launch(*args, **named)
    )
    choose("portable")
    wanted = train(tmp_path / "portable", 4, **layout)
    assert not launches
    choose("auto")
    found = train(tmp_path / "tuned", 4, **layout)
    assert launches
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-5), found, wanted)


def test_a_resumed_run_has_the_same_bits(libraries, tmp_path):
    np.testing.assert_equal(train(tmp_path / "resumed", 2, 2), train(tmp_path / "whole", 4))


def test_kernels_for_a_newer_jax_give_way_to_the_portable_route(libraries, tmp_path):
    """XLA refuses them. That must not stop JAX from starting, so it is tried in a new process."""
    (source := tmp_path / "newer.cc").write_text(
        '#include "xla/ffi/api/c_api.h"\n'
        'extern "C" __attribute__((visibility("default"))) void* ipu_kernel(XLA_FFI_CallFrame* f) {'
        "  auto* extension = reinterpret_cast<XLA_FFI_Metadata_Extension*>(f->extension_start);"
        "  extension->metadata->api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, 0, 999};"
        "  return nullptr;"
        "}"
    )
    build.compile_library("processor", tmp_path / "processor.so", [str(source)])
    for name in "avx2", "avx512":
        shutil.copy(tmp_path / "processor.so", tmp_path / f"{name}.so")
    program = (
        "import pathlib, sys, jax; from ipu_ops.tuned import build, route;"
        "build.folder = lambda: pathlib.Path(sys.argv[1]);"
        "print(*route()[:2], jax.numpy.ones(3).sum())"
    )
    settings = os.environ | {library.VARIABLE: "auto"}
    said = subprocess.check_output(
        [sys.executable, "-c", program, tmp_path], text=True, env=settings
    )
    assert said.startswith("portable the kernels were compiled for another version of JAX")
    assert said.endswith(" 3.0\n")


def test_the_package_builds_without_a_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setitem(sys.modules, "jaxlib", None)  # The build then does not install it.
    (wheel,) = WheelBuilder(str(Path(ipu_ops.__file__).parents[1])).build(
        directory=str(tmp_path), versions=["standard"]
    )
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    assert wheel.endswith("-py3-none-any.whl")
    assert "ipu_ops/tuned/csrc/library.cc" in names
    assert not [name for name in names if name.endswith(".so")]
