"""Short versions of the scripts in examples/stress, a real failed write, and a changing layout."""

import errno
import re
import resource
import runpy
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from estimator_support import variables
from paths import ROOT
from support import ipu_options

from ipu_estimator import (
    EstimatorSpec,
    IPUEstimator,
    IPUPipelineEstimatorSpec,
    IPURunConfig,
    RunConfig,
)
from ipu_estimator.checkpoints.directory import read_newest, write_checkpoint
from ipu_estimator.checkpoints.storage import Checkpoint
from ipu_ops import Dataset, OptimizerFunctionOutput, layers, optimizers

STRESS = ROOT / "examples" / "stress"


def test_real_kills_change_no_bit():
    command = [sys.executable, STRESS / "kill_and_resume.py", "--kills=1", "--model=plain"]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=600, check=True)
    stores = re.findall(r"(\w+), plain: 1 kills .* All 29 variables are bit-ident", output.stdout)
    assert stores == ["local", "s3"]


def test_64_replicas_train_to_the_weights_of_one():
    scale = runpy.run_path(str(STRESS / "scale.py"))
    assert scale["difference"](scale["train"](10, 64), scale["train"](10, 1)) < 1e-5


def test_a_write_that_the_system_refuses_gives_its_errno_and_harms_nothing(tmp_path):
    def write(step):
        checkpoint = Checkpoint(step, {"w": np.full(2 << 20, step, np.uint8)})
        write_checkpoint(tmp_path, checkpoint, keep_max=1, keep_every_n_hours=None)

    write(1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(OSError, match=r"Could not write .*ckpt-2") as raised:
            write(2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert raised.value.errno == errno.EFBIG
    assert (read_newest(tmp_path)[1].variables["w"] == 1).all()


def first(x):
    return layers.Dense(4, "tanh", name="first")(x)


def second(x):
    return layers.Dense(4, "tanh", name="second")(x)


def error(x):
    return jnp.mean((layers.Dense(1, name="last")(x) - 1) ** 2)


def train_in_layout(directory, stages, replicas, devices, max_steps):
    """Every step has the same 8 examples in every layout. One stage means no pipeline."""

    def model_fn(features, mode):
        optimizer = optimizers.CrossReplicaOptimizer(optax.adam(0.05))
        if len(stages) > 1:
            return IPUPipelineEstimatorSpec(
                mode,
                stages,
                1,
                optimizer_function=lambda loss: OptimizerFunctionOutput(optimizer, loss),
            )
        loss = stages[0](features)
        return EstimatorSpec(mode, loss=loss, train_op=optimizer.minimize(loss))

    x = np.random.default_rng(0).normal(size=(replicas, 8 // replicas, 3))
    layout = IPURunConfig(2, ipu_options(replicas * len(stages), devices), replicas, len(stages))
    model = IPUEstimator(model_fn, directory, RunConfig(layout))
    return variables(model.train(Dataset.from_tensor_slices(x).repeat, max_steps=max_steps))


def test_a_run_goes_on_under_other_replicas_devices_and_stages(tmp_path):
    whole = [lambda x: error(second(first(x)))]
    train_in_layout(tmp_path / "moved", [lambda x: second(first(x)), error], 2, 4, max_steps=2)
    train_in_layout(tmp_path / "moved", whole, 4, 2, max_steps=4)
    found = train_in_layout(tmp_path / "moved", [first, second, error], 1, 3, max_steps=6)
    expected = train_in_layout(tmp_path / "still", whole, 1, 1, max_steps=6)
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], atol=1e-5, err_msg=name)
