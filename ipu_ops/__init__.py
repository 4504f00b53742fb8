"""The emulated IPU machine: variables, loops, feeds, replicas and optimizers, on JAX."""

from ipu_ops import errors, export, layers, losses, nn, optimizers, profiling, utils  # noqa: F401
from ipu_ops.data.dataset import Dataset
from ipu_ops.devices.options import SelectionOrder
from ipu_ops.devices.system import IPUConfig
from ipu_ops.feeds.infeed import IPUInfeedQueue
from ipu_ops.feeds.outfeed import IPUOutfeedMode, IPUOutfeedQueue
from ipu_ops.lookups.base import HashLookup
from ipu_ops.lookups.vocabulary import VocabularyLookup
from ipu_ops.lowering.schedule import PipelineSchedule
from ipu_ops.precision import exact_dtypes
from ipu_ops.program.autodiff import gradients
from ipu_ops.program.compiling import compile, function
from ipu_ops.program.loops import cond, repeat, while_loop
from ipu_ops.program.sharding import automatic_sharding, ipu_autoshard, ipu_shard
from ipu_ops.state.initializers import constant_initializer
from ipu_ops.state.names import AUTO_REUSE, variable_scope
from ipu_ops.state.randomness import next_rng_key
from ipu_ops.state.store import VariableStore
from ipu_ops.state.variables import Variable, get_variable, trainable_variables
from ipu_ops.strings import Strings
from ipu_ops.tracing.collectives import (
    all_gather,
    all_to_all,
    cross_replica_mean,
    cross_replica_sum,
    reduce_scatter,
    replication_index,
)
from ipu_ops.tracing.device_scope import ipu_scope
from ipu_ops.tracing.printing import print_tensor
from ipu_ops.training.pipeline import pipeline, recomputation_checkpoint
from ipu_ops.training.pipeline_options import (
    OptimizerFunctionOutput,
    PipelineStageOptions,
    RecomputationMode,
)

__all__ = [
    "AUTO_REUSE",
    "Dataset",
    "HashLookup",
    "IPUConfig",
    "IPUInfeedQueue",
    "IPUOutfeedMode",
    "IPUOutfeedQueue",
    "OptimizerFunctionOutput",
    "PipelineSchedule",
    "PipelineStageOptions",
    "RecomputationMode",
    "SelectionOrder",
    "Strings",
    "Variable",
    "VariableStore",
    "VocabularyLookup",
    "all_gather",
    "all_to_all",
    "automatic_sharding",
    "compile",
    "cond",
    "constant_initializer",
    "cross_replica_mean",
    "cross_replica_sum",
    "errors",
    "exact_dtypes",
    "function",
    "get_variable",
    "gradients",
    "ipu_autoshard",
    "ipu_scope",
    "ipu_shard",
    "layers",
    "losses",
    "next_rng_key",
    "nn",
    "optimizers",
    "pipeline",
    "print_tensor",
    "profiling",
    "recomputation_checkpoint",
    "reduce_scatter",
    "repeat",
    "replication_index",
    "trainable_variables",
    "utils",
    "variable_scope",
    "while_loop",
]
