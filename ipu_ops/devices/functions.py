"""The functions that build an `IPUConfig` in the style of Graphcore's SDK 1.4.

Every function that takes `opts` changes it in place and returns it. Dictionaries of options are
added to those already set.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from ipu_ops import arguments
from ipu_ops.devices.options import DeviceConnectionType, ExecutionProfileType, SelectionOrder
from ipu_ops.devices.system import IPUConfig, check_reports, lookup, update
from ipu_ops.files import PathLike

Strings = Mapping[str, str] | None


def create_ipu_config(
    profiling: bool = False,
    enable_ipu_events: bool = False,
    use_poplar_text_report: bool = False,
    use_poplar_cbor_report: bool = False,
    profile_execution: bool | ExecutionProfileType | None = None,
    enable_poplar_serialized_graph: bool = False,
    report_every_nth_execution: int = 0,
    max_report_size: int = 0x10000000,
    report_directory: PathLike = "",
    *,
    scheduler_selection: str = "",
    always_rearrange_copies_on_the_host: bool = False,
    merge_infeed_io_copies: bool = False,
    disable_graph_convolution_caching: bool = False,
    disable_graph_outlining: bool = False,
    max_cross_replica_sum_buffer_size: int = 0,
    max_inter_ipu_copies_buffer_size: int = 0,
    max_scheduler_lookahead_depth: int = 5,
    max_scheduler_search_space_size: int = 64,
    prefetch_data_streams: bool = True,
    selection_order: SelectionOrder | None = None,
    enable_experimental_remote_buffer_embedding: bool = False,
) -> IPUConfig:
    """Makes a configuration with no IPUs selected yet.

    >>> auto_select_ipus(create_ipu_config(prefetch_data_streams=False), 2)
    IPUConfig(auto_select_ipus=2, optimizations.prefetch_data_streams=False)
    """
    no_caching = arguments.flag(
        "disable_graph_convolution_caching", disable_graph_convolution_caching
    )
    no_outlining = arguments.flag("disable_graph_outlining", disable_graph_outlining)
    values = {
        "reports.profiling": profiling,
        "reports.enable_ipu_events": enable_ipu_events,
        "reports.use_poplar_text_report": use_poplar_text_report,
        "reports.use_poplar_cbor_report": use_poplar_cbor_report,
        "reports.profile_execution": profile_execution,
        "reports.enable_poplar_serialized_graph": enable_poplar_serialized_graph,
        "reports.report_every_nth_execution": report_every_nth_execution,
        "reports.max_report_size": max_report_size,
        "reports.report_directory": report_directory,
        "scheduling.algorithm": scheduler_selection,
        "scheduling.maximum_scheduler_lookahead_depth": max_scheduler_lookahead_depth,
        "scheduling.maximum_scheduler_search_space_size": max_scheduler_search_space_size,
        "optimizations.merge_infeed_io_copies": merge_infeed_io_copies,
        "optimizations.enable_graph_convolution_caching": not no_caching,
        "optimizations.enable_graph_outlining": not no_outlining,
        "optimizations.maximum_cross_replica_sum_buffer_size": max_cross_replica_sum_buffer_size,
        "optimizations.maximum_inter_ipu_copies_buffer_size": max_inter_ipu_copies_buffer_size,
        "optimizations.prefetch_data_streams": prefetch_data_streams,
        "experimental.always_rearrange_copies_on_the_host": always_rearrange_copies_on_the_host,
        "experimental.enable_remote_buffer_embedding": enable_experimental_remote_buffer_embedding,
        "selection_order": selection_order,
    }
    opts = _set(IPUConfig(), "", **values)
    check_reports(opts)
    return opts


def auto_select_ipus(opts: IPUConfig, num_ipus: int | Sequence[int]) -> IPUConfig:
    """Sets how many IPUs to use: an int for one device, or a list with an int per device."""
    return _select(opts, "auto_select_ipus", num_ipus)


def select_ipus(opts: IPUConfig, indices: int | Sequence[int]) -> IPUConfig:
    """Selects IPUs by hardware id, one id for each `/device:IPU:i`. See `IPUConfig` for the ids."""
    return _select(opts, "select_ipus", indices)


def set_recomputation_options(opts: IPUConfig, allow_recompute: bool = True) -> IPUConfig:
    """Lets activations be recomputed in the backward pass, to save memory."""
    return _set(opts, "", allow_recompute=allow_recompute)


def set_serialization_options(opts: IPUConfig, output_folder: PathLike = "") -> IPUConfig:
    """Sets `serialization_output_folder`, where each program is saved when it first runs."""
    return _set(opts, "", serialization_output_folder=output_folder)


def set_floating_point_behaviour_options(
    opts: IPUConfig,
    inv: bool = True,
    div0: bool = True,
    oflo: bool = True,
    esr: bool = True,
    nanoo: bool = True,
) -> IPUConfig:
    """Sets whether NaNs and infinities raise errors (`floating_point_behaviour`).

    Args:
        inv: A NaN that reaches a variable, an outfeed or a result raises `FloatingPointError`.
        div0: An infinity in those places raises `FloatingPointError`.
        oflo: The same as `div0`.
        esr: Has no effect. Optimizers always keep the updates that half precision would round away.
        nanoo: Has no effect. An overflow always gives an infinity, and never a finite number.
    """
    return _set(
        opts, "floating_point_behaviour.", inv=inv, div0=div0, oflo=oflo, esr=esr, nanoo=nanoo
    )


def set_norm_options(opts: IPUConfig, use_stable_statistics: bool = False) -> IPUConfig:
    """Stores an option that has no effect: normalization is always numerically stable."""
    return _set(opts, "norms.", use_stable_statistics=use_stable_statistics)


def set_ipu_model_options(
    opts: IPUConfig,
    compile_ipu_code: bool = True,
    tiles_per_ipu: int | None = None,
    ipu_model_version: str | None = None,
) -> IPUConfig:
    """Sets the tiles (cores) per IPU and the IPU version that memory reports assume."""
    return _set(
        opts,
        "ipu_model.",
        compile_ipu_code=compile_ipu_code,
        tiles_per_ipu=tiles_per_ipu,
        version=ipu_model_version,
    )


def set_matmul_options(
    opts: IPUConfig, matmul_options: Strings = None, clear_pass_type: bool = False
) -> IPUConfig:
    """Stores the `matmuls` options, which have no effect on programs."""
    return _set(opts, "matmuls.", poplar_options=matmul_options, clear_pass_type=clear_pass_type)


def set_convolution_options(opts: IPUConfig, convolution_options: Strings = None) -> IPUConfig:
    """Stores the `convolutions` options, which have no effect on programs."""
    return _set(opts, "convolutions.", poplar_options=convolution_options)


def set_pooling_options(opts: IPUConfig, pooling_options: Strings = None) -> IPUConfig:
    """Stores the `pooling` options, which have no effect on programs."""
    return _set(opts, "pooling.", poplar_options=pooling_options)


def set_compilation_options(opts: IPUConfig, compilation_options: Strings = None) -> IPUConfig:
    """Adds to `compilation_poplar_options`, which has no effect on programs."""
    return _set(opts, "", compilation_poplar_options=compilation_options)


def set_gcl_options(
    opts: IPUConfig, gcl_options: Strings = None, *, num_io_tiles: int | None = None
) -> IPUConfig:
    """Stores options for Graphcore's communication library, which have no effect on programs."""
    return _set(opts, "", gcl_poplar_options=gcl_options, **{"io_tiles.num_io_tiles": num_io_tiles})


def set_optimization_options(
    opts: IPUConfig,
    combine_embedding_lookups: bool = False,
    combine_matmuls: bool = False,
    max_cross_replica_sum_buffer_size: int = 0,
    *,
    max_reduce_scatter_buffer_size: int = 0,
    max_inter_ipu_copies_buffer_size: int = 0,
    max_send_recv_cluster_size: int = 0,
    minimum_remote_tensor_size: int = 128,
    merge_remote_buffers: bool = False,
    gather_simplifier: bool = True,
    triangular_solve_expander_block_size: int = 0,
    cholesky_block_size: int = 0,
    enable_fast_math: bool = False,
) -> IPUConfig:
    """Stores the `optimizations` options, which have no effect on programs."""
    return _set(
        opts,
        "optimizations.",
        combine_embedding_lookups=combine_embedding_lookups,
        combine_matmuls=combine_matmuls,
        maximum_cross_replica_sum_buffer_size=max_cross_replica_sum_buffer_size,
        maximum_reduce_scatter_buffer_size=max_reduce_scatter_buffer_size,
        maximum_inter_ipu_copies_buffer_size=max_inter_ipu_copies_buffer_size,
        maximum_send_recv_cluster_size=max_send_recv_cluster_size,
        minimum_remote_tensor_size=minimum_remote_tensor_size,
        merge_remote_buffers=merge_remote_buffers,
        enable_gather_simplifier=gather_simplifier,
        triangular_solve_expander_block_size=triangular_solve_expander_block_size,
        cholesky_block_size=cholesky_block_size,
        enable_fast_math=enable_fast_math,
    )


def set_io_tile_options(
    opts: IPUConfig, num_io_tiles: int, place_ops_on_io_tiles: bool | None = None
) -> IPUConfig:
    """Stores the `io_tiles` options, which have no effect on programs."""
    return _set(
        opts, "io_tiles.", num_io_tiles=num_io_tiles, place_ops_on_io_tiles=place_ops_on_io_tiles
    )


def set_ipu_connection_type(
    opts: IPUConfig,
    connection_type: DeviceConnectionType | None = None,
    ipu_version: int | str | None = None,
    enable_remote_buffers: bool = False,
) -> IPUConfig:
    """Stores options for attaching to IPUs, which have no effect. `ipu_version=2` is `"ipu2"`."""
    return _set(
        opts,
        "device_connection.",
        type=connection_type,
        version=f"ipu{ipu_version}" if type(ipu_version) is int else ipu_version,
        enable_remote_buffers=enable_remote_buffers,
    )


def set_report_options(
    opts: IPUConfig,
    report_options: Strings = None,
    graph_options: Strings = None,
    execution_options: Strings = None,
) -> IPUConfig:
    """Stores options for the reports of Poplar (Graphcore's compiler), which have no effect.

    `report_options` is added to both the graph options and the execution options.
    """
    for graph, execution in (report_options, report_options), (graph_options, execution_options):
        _set(opts, "reports.", graph_poplar_options=graph, execution_poplar_options=execution)
    return opts


def _select(opts: IPUConfig, name: str, selection: object) -> IPUConfig:
    for way in "auto_select_ipus", "select_ipus":
        if (earlier := lookup(opts, way)) != []:
            raise ValueError(
                f"IPU devices have already been selected, with {way}={earlier}. "
                "Select them all in one call, or start from a new `create_ipu_config()`."
            )
    return update(opts, {name: selection})


def _set(opts: IPUConfig, prefix: str, **given: Any) -> IPUConfig:
    changes = {prefix + name: value for name, value in given.items() if value is not None}
    for name, value in changes.items():
        if isinstance(earlier := lookup(opts, name), dict):
            changes[name] = earlier | arguments.string_dict(name, value)
    return update(opts, changes)
