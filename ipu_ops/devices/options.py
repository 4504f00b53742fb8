"""Every configuration option, as one table of dotted names, defaults and checks."""

import enum
from collections.abc import Mapping
from typing import Any, NamedTuple

from ipu_ops import arguments


class SelectionOrder(enum.Enum):
    """The order in which a program's shards are assigned to IPUs. It never changes results."""

    AUTO = 0
    ZIGZAG = 1
    SNAKE = 2
    HOOF = 3


class ExecutionProfileType(enum.Enum):
    """How much detail an execution report has."""

    NO_PROFILE = 0
    DEVICE_PROFILE = 1
    IPU_PROFILE = 2
    TILE_PROFILE = 3


class DeviceConnectionType(enum.Enum):
    """When to attach to the hardware. It has no effect, since the IPUs are emulated."""

    ALWAYS = 0
    ON_DEMAND = 1
    PRE_COMPILE = 2
    NEVER = 3


class Option(NamedTuple):
    default: Any
    check: arguments.Check


def _choice(default: enum.Enum) -> Option:
    return Option(default, arguments.member_of(type(default)))


def _execution_profile(name: str, value: object) -> ExecutionProfileType:
    if isinstance(value, ExecutionProfileType):
        return value
    if value is not None and not isinstance(value, bool):
        raise arguments.wrong_type(name, "True, False or an ExecutionProfileType", value)
    return ExecutionProfileType.DEVICE_PROFILE if value else ExecutionProfileType.NO_PROFILE


def _sharded_state(name: str, value: object) -> object:
    if value is not None and arguments.text(name, value) not in ("optimizer_state", "weights"):
        raise ValueError(f"`{name}` must be 'optimizer_state', 'weights' or None, got {value!r}.")
    return value


_OFF = Option(False, arguments.flag)
_ON = Option(True, arguments.flag)
_ZERO = Option(0, arguments.size)
_STRINGS = Option({}, arguments.string_dict)

OPTIONS: Mapping[str, Option] = {
    "auto_select_ipus": Option([], arguments.ipu_counts),
    "select_ipus": Option([], arguments.ipu_ids),
    "jax_devices": Option(None, arguments.optional(arguments.jax_devices)),
    "allow_recompute": _OFF,
    "shard_across_replicas": Option(None, _sharded_state),
    "optimizations.minimum_remote_tensor_size": Option(128, arguments.size),
    "serialization_output_folder": Option("", arguments.path),
    "ipu_model.enforce_memory": _OFF,
    "reports.profiling": _OFF,
    "reports.enable_ipu_events": _OFF,
    "reports.profile_execution": Option(ExecutionProfileType.NO_PROFILE, _execution_profile),
    "selection_order": _choice(SelectionOrder.AUTO),
    "ipu_model.tiles_per_ipu": _ZERO,
    "ipu_model.version": Option("ipu2", arguments.ipu_version),
    "reports.max_report_size": Option(0x10000000, arguments.size),
    "reports.report_directory": Option("", arguments.path),
    "reports.report_every_nth_execution": _ZERO,
    "reports.use_poplar_text_report": _OFF,
    "floating_point_behaviour.inv": _OFF,
    "floating_point_behaviour.div0": _OFF,
    "floating_point_behaviour.oflo": _OFF,
    "floating_point_behaviour.set_all": _OFF,
    "norms.experimental.distributed_batch_norm_replica_group_size": Option(1, arguments.count),
    "experimental.multi_replica_distribution.process_count": _ZERO,
    # The rest are hints: checked, stored and readable, with no effect on any program.
    "compilation_poplar_options": _STRINGS,
    "gcl_poplar_options": _STRINGS,
    "convolutions.poplar_options": _STRINGS,
    "device_connection.type": _choice(DeviceConnectionType.ALWAYS),
    "device_connection.version": Option("", arguments.text),
    "device_connection.enable_remote_buffers": _OFF,
    "experimental.always_rearrange_copies_on_the_host": _OFF,
    "experimental.enable_prng_stability": _OFF,
    "experimental.enable_remote_buffer_embedding": _OFF,
    "experimental.multi_replica_distribution.process_index": _ZERO,
    "floating_point_behaviour.esr": _OFF,
    "floating_point_behaviour.nanoo": _OFF,
    "io_tiles.num_io_tiles": _ZERO,
    "io_tiles.place_ops_on_io_tiles": _OFF,
    "io_tiles.available_memory_proportion": Option(0.9, arguments.proportion),
    "ipu_model.compile_ipu_code": _ON,
    "matmuls.clear_pass_type": _OFF,
    "matmuls.poplar_options": _STRINGS,
    "norms.use_stable_statistics": _OFF,
    "optimizations.cholesky_block_size": _ZERO,
    "optimizations.combine_embedding_lookups": _OFF,
    "optimizations.combine_matmuls": _OFF,
    "optimizations.enable_dynamic_slice_replacement": _ON,
    "optimizations.enable_fast_math": _OFF,
    "optimizations.enable_gather_simplifier": _ON,
    "optimizations.enable_graph_convolution_caching": _ON,
    "optimizations.enable_graph_outlining": _ON,
    "optimizations.math.dot_strength": _ON,
    "optimizations.math.fast": _OFF,
    "optimizations.maximum_all_gather_buffer_size": _ZERO,
    "optimizations.maximum_cross_replica_sum_buffer_size": _ZERO,
    "optimizations.maximum_inter_ipu_copies_buffer_size": _ZERO,
    "optimizations.maximum_reduce_many_buffer_size": _ZERO,
    "optimizations.maximum_reduce_scatter_buffer_size": _ZERO,
    "optimizations.maximum_send_recv_cluster_size": _ZERO,
    "optimizations.merge_infeed_io_copies": _OFF,
    "optimizations.merge_remote_buffers": _OFF,
    "optimizations.prefetch_data_streams": _ON,
    "optimizations.triangular_solve_expander_block_size": _ZERO,
    "pooling.poplar_options": _STRINGS,
    "reports.enable_poplar_serialized_graph": _OFF,
    "reports.execution_poplar_options": _STRINGS,
    "reports.graph_poplar_options": _STRINGS,
    "reports.use_poplar_cbor_report": _OFF,
    "scheduling.algorithm": Option("", arguments.text),
    "scheduling.maximum_scheduler_lookahead_depth": Option(5, arguments.size),
    "scheduling.maximum_scheduler_search_space_size": Option(64, arguments.size),
    "slices.poplar_options": _STRINGS,
}


def checked(values: Mapping[str, Any]) -> dict[str, Any]:
    """Validates a dict from dotted option names to values, and returns an independent copy."""
    return {name: OPTIONS[name].check(name, value) for name, value in values.items()}
