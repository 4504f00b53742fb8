"""Functions that build a configuration, apply it and ask about the IPU system.

>>> opts = create_ipu_config()
>>> opts = auto_select_ipus(opts, [2, 4])
>>> configure_ipu_system(opts)
>>> get_num_of_ipus_in_device("/device:IPU:1")
4
>>> reset_ipu_configuration()
"""

import copy
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ipu_ops.devices import system
from ipu_ops.devices.functions import (
    auto_select_ipus,
    create_ipu_config,
    select_ipus,
    set_compilation_options,
    set_convolution_options,
    set_floating_point_behaviour_options,
    set_gcl_options,
    set_io_tile_options,
    set_ipu_connection_type,
    set_ipu_model_options,
    set_matmul_options,
    set_norm_options,
    set_optimization_options,
    set_pooling_options,
    set_recomputation_options,
    set_report_options,
    set_serialization_options,
)
from ipu_ops.devices.options import DeviceConnectionType, ExecutionProfileType, SelectionOrder
from ipu_ops.devices.system import IPUConfig
from ipu_ops.export.arrays import write_npz
from ipu_ops.export.files import positional
from ipu_ops.feeds.benchmarks import dataset_benchmark, infeed_benchmark
from ipu_ops.files import PathLike, local_path
from ipu_ops.profiling.events import (
    extract_all_events,
    extract_all_strings_from_event_trace,
    extract_all_types_from_event_trace,
    extract_compile_reports,
    extract_execute_reports,
)
from ipu_ops.program.signatures import Call
from ipu_ops.state.randomness import reset_ipu_seed

__all__ = [
    "DeviceConnectionType",
    "ExecutionProfileType",
    "SelectionOrder",
    "auto_select_ipus",
    "configure_ipu_system",
    "create_ipu_config",
    "dataset_benchmark",
    "export_inputs_to_file",
    "extract_all_events",
    "extract_all_strings_from_event_trace",
    "extract_all_types_from_event_trace",
    "extract_compile_reports",
    "extract_execute_reports",
    "get_ipu_config",
    "get_num_of_ipus_in_device",
    "global_variables_initializer",
    "infeed_benchmark",
    "move_variable_initialization_to_cpu",
    "reset_ipu_configuration",
    "reset_ipu_seed",
    "running_on_ipu_model",
    "select_ipus",
    "set_compilation_options",
    "set_convolution_options",
    "set_floating_point_behaviour_options",
    "set_gcl_options",
    "set_io_tile_options",
    "set_ipu_connection_type",
    "set_ipu_model_options",
    "set_matmul_options",
    "set_norm_options",
    "set_optimization_options",
    "set_pooling_options",
    "set_recomputation_options",
    "set_report_options",
    "set_serialization_options",
]


def configure_ipu_system(config: IPUConfig, device: str = "cpu") -> None:
    """Applies a copy of `config` to the process. Variables keep their values.

    Args:
        config: From `IPUConfig()` or `create_ipu_config()`.
        device: Must be a valid device name, and has no other effect.
    """
    system.parse_device(device)
    system.require_config(config).configure_ipu_system()


def reset_ipu_configuration() -> None:
    """Returns to the unconfigured system, which has one IPU. Variables keep their values."""
    system.reset()


def get_ipu_config() -> list[IPUConfig]:
    """Returns copies of the applied configuration, one for each `/device:IPU:i`."""
    current = system.System.current()
    if not current.is_configured:
        raise RuntimeError("No IPU devices are configured. Call `configure_ipu_system` first.")
    return [copy.copy(current.config) for _ in current.ipu_counts(current.config)]


def get_num_of_ipus_in_device(name: str) -> int:
    """Returns the number of IPUs in a device such as `"/device:IPU:0"`."""
    ordinal = system.parse_device(name)
    if ordinal is None:
        raise ValueError(f"Expected an IPU device such as '/device:IPU:0', but got {name!r}.")
    return system.ipu_count(ordinal)


def running_on_ipu_model() -> bool:
    """Whether `TF_POPLAR_FLAGS` now contains `--use_ipu_model`. The flag changes nothing else."""
    return "--use_ipu_model" in os.environ.get("TF_POPLAR_FLAGS", "")


def move_variable_initialization_to_cpu() -> None:
    """Does nothing, and exists for ported programs: initializers never run as device code."""


def global_variables_initializer() -> None:
    """Does nothing, and exists for ported programs: a variable is initialized when it is made."""


def export_inputs_to_file(inputs: Sequence[Any], output_filename: PathLike) -> None:
    """Saves the `inputs` of a `compile` call for `ipu-estimator run`, in NumPy's `.npz` format.

    The arrays are in argument order, with nests flattened. Arguments that are not data, such as
    strings and variables, are part of the program and are left out.
    """
    if not isinstance(inputs, list | tuple):
        raise TypeError(
            f"`inputs` must be a list of the program's arguments, got {type(inputs).__name__}. "
            "Write `[x]` for a single one."
        )
    _, arrays = Call.of(inputs, {})
    named = dict(zip(positional(len(arrays)), arrays, strict=True))
    write_npz(Path(local_path("output_filename", output_filename)), named)
