"""Configuration: how many IPUs there are, and which JAX devices host them."""

from ipu_ops.devices.options import DeviceConnectionType, ExecutionProfileType, SelectionOrder
from ipu_ops.devices.system import IPUConfig, active_config, ipu_count, jax_devices, parse_device

__all__ = [
    "DeviceConnectionType",
    "ExecutionProfileType",
    "IPUConfig",
    "SelectionOrder",
    "active_config",
    "ipu_count",
    "jax_devices",
    "parse_device",
]
