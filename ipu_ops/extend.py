"""What a front end, such as an estimator, builds on beyond the names that users see.

This is the whole interface between `ipu_estimator` and the inside of `ipu_ops`. It is not for
users' programs, and may change in any release.
"""

from ipu_ops.data.dataset import iterating_with
from ipu_ops.data.fingerprints import fingerprint
from ipu_ops.data.shuffling import Key as PassKey
from ipu_ops.devices import active_config, hosts, ipu_counts, parse_device
from ipu_ops.devices.system import System, current_system
from ipu_ops.execution.run import Stored
from ipu_ops.execution.stopwatch import Part, Stopwatch, timed
from ipu_ops.feeds.infeed import Elements, dequeue, started_infeed
from ipu_ops.feeds.outfeed import enqueue
from ipu_ops.feeds.prefetch import Prefetcher
from ipu_ops.feeds.staging import ElementSpec
from ipu_ops.feeds.states import StateError
from ipu_ops.lowering.primitives import Keep
from ipu_ops.program.compiling import EstimatorSpecBase, Static
from ipu_ops.program.divisors import dividing_on_host, run_steps, with_terms
from ipu_ops.program.program import Program
from ipu_ops.program.replica_results import over_replicas
from ipu_ops.program.retracing import log_retrace
from ipu_ops.state.names import naming
from ipu_ops.state.renaming import describe_unnamed, renamed_for
from ipu_ops.state.snapshots import StoreState, copy_state, copy_variable, load_state
from ipu_ops.state.store import current_store
from ipu_ops.state.variables import as_value_of, declare
from ipu_ops.tracing.bodies import dry_run
from ipu_ops.tracing.categories import Category
from ipu_ops.tracing.checks import check
from ipu_ops.tracing.control import trace_loop
from ipu_ops.tracing.device_scope import current_ordinal
from ipu_ops.tracing.frames import Tracing, current_frame, require_frame
from ipu_ops.tracing.values import Op, is_op
from ipu_ops.training.dependence import Sources
from ipu_ops.training.instructions import instructing
from ipu_ops.training.micro_batch import MicroBatch
from ipu_ops.training.pipeline_options import PipelineOptions
from ipu_ops.training.uneven import Batch, ReplicaProgram, check_uneven, run_uneven

__all__ = [
    "Batch",
    "Category",
    "ElementSpec",
    "Elements",
    "EstimatorSpecBase",
    "Keep",
    "MicroBatch",
    "Op",
    "Part",
    "PassKey",
    "PipelineOptions",
    "Prefetcher",
    "Program",
    "ReplicaProgram",
    "Sources",
    "StateError",
    "Static",
    "Stopwatch",
    "StoreState",
    "Stored",
    "System",
    "Tracing",
    "active_config",
    "as_value_of",
    "check",
    "check_uneven",
    "copy_state",
    "copy_variable",
    "current_frame",
    "current_ordinal",
    "current_store",
    "current_system",
    "declare",
    "dequeue",
    "describe_unnamed",
    "dividing_on_host",
    "dry_run",
    "enqueue",
    "fingerprint",
    "hosts",
    "instructing",
    "ipu_counts",
    "is_op",
    "iterating_with",
    "load_state",
    "log_retrace",
    "naming",
    "over_replicas",
    "parse_device",
    "renamed_for",
    "require_frame",
    "run_steps",
    "run_uneven",
    "started_infeed",
    "timed",
    "trace_loop",
    "with_terms",
]
