"""The module paths of `tensorflow.python.ipu`."""

from typing import Any

from ipu_estimator.aliases import alias, publish
from ipu_estimator.tensorflow.ipu import (
    accumulation,
    benchmarks,
    collectives,
    host_embeddings,
    loops,
    optimizers,
    pipeline_op,
    pipelining,
    queues,
    sharding,
    side_effects,
    slices,
    system,
)
from ipu_estimator.tensorflow.ipu.estimators import IPUEstimator
from ipu_estimator.tensorflow.ipu.layers import names as layer_names
from ipu_estimator.tensorflow.ipu.ops import names as op_names
from ipu_estimator.tensorflow.ipu.pipeline_estimator import (
    IPUPipelineEstimator,
    IPUPipelineEstimatorSpec,
)
from ipu_estimator.tensorflow.ipu.run_config import IPURunConfig, RunConfig
from ipu_estimator.tensorflow.ipu.specs import IPUEstimatorSpec
from ipu_estimator.tensorflow.private.autograph import leave_unconverted
from ipu_estimator.tensorflow.private.optimizers import make_sparse_rules_optional
from ipu_ops import (
    IPUConfig,
    IPUOutfeedMode,
    PipelineSchedule,
    PipelineStageOptions,
    RecomputationMode,
    profiling,
    utils,
)

ROOT = "tensorflow.python.ipu"
_POPLAR = "tensorflow.compiler.plugin.poplar"
_ONLY_FOR_JAX = (
    "dataset_benchmark",
    "export_inputs_to_file",
    "global_variables_initializer",
    "infeed_benchmark",
)


def module(path: str, *members: Any, **named: Any) -> None:
    """Adds objects to `ipu.<path>`. A module such as `ipu.ops.nn_ops` is also `ipu.nn_ops`."""
    publish(f"{ROOT}.{path}", *members, **named)
    if "." in path:
        alias(f"{ROOT}.{path}", f"{ROOT}.{path.rpartition('.')[2]}")


def install() -> None:
    """Publishes the names."""
    leave_unconverted("ipu_estimator", "ipu_ops")
    op_names.install()
    layer_names.install()
    _install_configuration()
    _install_reports()
    _install_estimators()
    _install_loops()
    _install_ops()
    _install_optimizers()
    _install_pipelines()


def _install_configuration() -> None:
    shared = {name: getattr(utils, name) for name in utils.__all__ if name not in _ONLY_FOR_JAX}
    module("utils", IPUConfig, **shared)
    module("utils", system.move_variable_initialization_to_cpu, system.reset_ipu_seed)
    module(
        "config",
        IPUConfig,
        system.MergeRemoteBuffersBehaviour,
        system.SchedulingAlgorithm,
        system.StochasticRoundingBehaviour,
        utils.DeviceConnectionType,
        utils.ExecutionProfileType,
        utils.SelectionOrder,
        utils.configure_ipu_system,
        utils.get_ipu_config,
        utils.reset_ipu_configuration,
    )
    module("scopes", system.ipu_scope, system.outside_compilation_scope)


def _install_reports() -> None:
    publish(f"{_POPLAR}.driver.trace_pb2", profiling.IpuTraceEvent)
    publish(f"{_POPLAR}.ops.gen_ipu_ops", system.ipu_event_trace)
    module("ops.summary_ops", system.ipu_compile_summary, get_ipu_reports=system.ipu_event_trace)


def _install_estimators() -> None:
    module("ipu_estimator", IPUEstimator, IPUEstimatorSpec)
    module("ipu_run_config", IPURunConfig, RunConfig)
    module("ipu_outfeed_queue", IPUOutfeedMode)
    module("ipu_session_run_hooks", side_effects.IPULoggingTensorHook)


def _install_loops() -> None:
    module("loops", loops.repeat, loops.while_loop)
    module("ipu_infeed_queue", queues.IPUInfeedQueue)
    module("ipu_outfeed_queue", queues.IPUOutfeedQueue)
    module("dataset_benchmark", benchmarks.dataset_benchmark, benchmarks.infeed_benchmark)
    module("ops.internal_ops", loops.get_current_iteration_counter)


def _install_ops() -> None:
    module("ops.all_to_all_op", collectives.all_gather, collectives.all_to_all)
    module("ops.cross_replica_ops", collectives.cross_replica_mean, collectives.cross_replica_sum)
    module(
        "ops.embedding_ops",
        host_embeddings.HostEmbedding,
        host_embeddings.HostEmbeddingOptimizerSpec,
        host_embeddings.HostEmbeddingSGDGAOptimizerSpec,
        host_embeddings.HostEmbeddingScope,
        host_embeddings.create_host_embedding,
    )
    module("ops.internal_ops", side_effects.print_tensor)
    module("ops.reduce_scatter_op", collectives.reduce_scatter)
    module("ops.replication_ops", collectives.replication_index)


def _install_pipelines() -> None:
    module("autoshard", sharding.automatic_sharding, sharding.ipu_autoshard)
    module("ipu_pipeline_estimator", IPUPipelineEstimator, IPUPipelineEstimatorSpec)
    module(
        "ops.pipelining_ops",
        PipelineSchedule,
        PipelineStageOptions,
        RecomputationMode,
        accumulation.GradientAccumulationReductionMethod,
        pipeline_op.pipeline,
        pipelining.OptimizerFunctionOutput,
        pipelining.recomputation_checkpoint,
    )
    module("scopes", sharding.ipu_shard)


def _install_optimizers() -> None:
    slices.install()
    make_sparse_rules_optional()
    by_module: dict[str, list[type]] = {
        "cross_replica_optimizer": [optimizers.CrossReplicaOptimizer],
        "gradient_accumulation_optimizer": [
            accumulation.CrossReplicaGradientAccumulationOptimizer,
            accumulation.CrossReplicaGradientAccumulationOptimizerV2,
            accumulation.GradientAccumulationOptimizer,
            accumulation.GradientAccumulationOptimizerV2,
            accumulation.GradientAccumulationReductionMethod,
        ],
        "ipu_optimizer": [optimizers.IpuOptimizer],
        "map_gradient_optimizer": [optimizers.MapGradientOptimizer],
        "sharded_optimizer": [optimizers.ShardedOptimizer],
    }
    for name, classes in by_module.items():
        module("optimizers", *classes)
        module(f"optimizers.{name}", *classes)
    module("gradient_accumulation", accumulation.GradientAccumulationReductionMethod)
