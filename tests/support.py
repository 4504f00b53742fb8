"""Data and set-up that many tests share."""

import numpy as np

import ipu_ops


def ipu_options(ipus, devices=1):
    config = ipu_ops.IPUConfig()
    config.auto_select_ipus = ipus
    config.jax_devices = devices
    return config


def configure(ipus, devices=1):
    ipu_options(ipus, devices).configure_ipu_system()


def increasing(n, shape=()):
    """Element k is filled with k, for k below n, repeated for ever."""
    values = np.arange(n, dtype=np.float32).reshape(n, *[1] * len(shape))
    return ipu_ops.Dataset.from_tensor_slices(values * np.ones(shape, np.float32)).repeat()
