"""The emulated IPU machine: variables, loops, feeds, replicas and optimizers, on JAX."""

from ipu_ops import errors, layers, losses, nn, optimizers, utils
from ipu_ops.devices import IPUConfig, SelectionOrder
from ipu_ops.feeds.dataset import Dataset
from ipu_ops.feeds.infeed import IPUInfeedQueue
from ipu_ops.feeds.outfeed import IPUOutfeedMode, IPUOutfeedQueue
from ipu_ops.program.autodiff import gradients
from ipu_ops.program.collectives import (
    all_gather,
    all_to_all,
    cross_replica_mean,
    cross_replica_sum,
    reduce_scatter,
    replication_index,
)
from ipu_ops.program.compiling import compile, function
from ipu_ops.program.debugging import print_tensor
from ipu_ops.program.loops import cond, repeat, while_loop
from ipu_ops.program.randomness import next_rng_key
from ipu_ops.program.scopes import ipu_scope
from ipu_ops.program.store import AUTO_REUSE, VariableStore, variable_scope
from ipu_ops.program.variables import (
    Variable,
    constant_initializer,
    get_variable,
    trainable_variables,
)

__all__ = [
    "AUTO_REUSE",
    "Dataset",
    "IPUConfig",
    "IPUInfeedQueue",
    "IPUOutfeedMode",
    "IPUOutfeedQueue",
    "SelectionOrder",
    "Variable",
    "VariableStore",
    "all_gather",
    "all_to_all",
    "compile",
    "cond",
    "constant_initializer",
    "cross_replica_mean",
    "cross_replica_sum",
    "errors",
    "function",
    "get_variable",
    "gradients",
    "ipu_scope",
    "layers",
    "losses",
    "next_rng_key",
    "nn",
    "optimizers",
    "print_tensor",
    "reduce_scatter",
    "repeat",
    "replication_index",
    "trainable_variables",
    "utils",
    "variable_scope",
    "while_loop",
]
