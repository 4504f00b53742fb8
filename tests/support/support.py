"""Data and set-up that many tests share."""

import jax
import numpy as np
import pytest

import ipu_ops
from ipu_ops.lowering.placement import ShardPlacement
from ipu_ops.state.variables import cell_of


def need_devices(count):
    """Skips the test on a machine with too few accelerators. A CPU always stands in for eight."""
    if jax.default_backend() != "cpu" and count > jax.device_count():
        pytest.skip(f"needs {count} JAX devices")


def ipu_options(ipus, devices=1):
    need_devices(devices)
    config = ipu_ops.IPUConfig()
    config.auto_select_ipus = ipus
    config.jax_devices = devices
    return config


def variable_shards(program, variables):
    """Returns the shard that holds each variable, by name. Unread variables are left out."""
    placement = ShardPlacement(program.graph.body)
    cells = (program.cells[index] for index in program.graph.reads)
    inputs = dict(zip(cells, program.graph.body.invars, strict=False))
    return {v.name: placement.home(inputs[cell_of(v)]) for v in variables if program.reads(v)}


def configure(ipus, devices=1):
    ipu_options(ipus, devices).configure_ipu_system()


def increasing(n, shape=()):
    """Element k is filled with k, for k below n, repeated for ever."""
    values = np.arange(n, dtype=np.float32).reshape(n, *[1] * len(shape))
    return ipu_ops.Dataset.from_tensor_slices(values * np.ones(shape, np.float32)).repeat()
