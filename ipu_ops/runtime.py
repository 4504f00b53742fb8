"""What a front end, such as an estimator, builds on beyond the names that users see.

This is the whole interface between `ipu_estimator` and the inside of `ipu_ops`. It is not for
users' programs, and may change in any release.
"""

from ipu_ops.arrays import as_array, as_arrays, as_float, as_numpy, is_key
from ipu_ops.devices import active_config, checks, hosts, ipu_counts, parse_device
from ipu_ops.devices.system import System, current_system
from ipu_ops.errors import check_format
from ipu_ops.execution.run import Stored
from ipu_ops.execution.stopwatch import Part, Stopwatch, timed
from ipu_ops.export.arrays import read_arrays, write_arrays
from ipu_ops.export.files import Interface, positional, write_export
from ipu_ops.export.portable import Portable, make_portable
from ipu_ops.export.runner import Runner, load_exported, named_leaves
from ipu_ops.feeds.dataset import iterating_with
from ipu_ops.feeds.fingerprints import fingerprint
from ipu_ops.feeds.infeed import Elements, dequeue, started_infeed
from ipu_ops.feeds.outfeed import enqueue
from ipu_ops.feeds.prefetch import Prefetcher
from ipu_ops.feeds.shuffling import Key as PassKey
from ipu_ops.feeds.staging import ElementSpec
from ipu_ops.feeds.states import StateError
from ipu_ops.files import PathLike, local_path, opened, replace_file, replacing, sync
from ipu_ops.losses import broadcast_weights, match_shapes, weighted_sum
from ipu_ops.lowering.primitives import Keep
from ipu_ops.optimizers.instructions import instructing
from ipu_ops.pipelining.micro_batch import MicroBatch
from ipu_ops.pipelining.options import PipelineOptions
from ipu_ops.precision import array_type
from ipu_ops.profiling.categories import Category
from ipu_ops.profiling.machine import Machine
from ipu_ops.profiling.measuring import summarize
from ipu_ops.profiling.page import as_html
from ipu_ops.profiling.report import as_text, read_report, write_report
from ipu_ops.profiling.trace import EventTrace
from ipu_ops.profiling.watching import (
    execution_report,
    file_name,
    next_file_number,
    overflow_message,
)
from ipu_ops.program.arguments import check_takes
from ipu_ops.program.checking import check
from ipu_ops.program.compiling import CompilesItself, Static
from ipu_ops.program.control import trace_loop
from ipu_ops.program.dependence import Sources
from ipu_ops.program.device_scope import current_ordinal
from ipu_ops.program.divisors import dividing_on_host, run_steps, with_terms
from ipu_ops.program.frames import Tracing, current_frame, require_frame
from ipu_ops.program.names import code_of, name_of, naming
from ipu_ops.program.program import Program
from ipu_ops.program.renaming import describe_unnamed, renamed_for
from ipu_ops.program.replica_results import over_replicas
from ipu_ops.program.retracing import log_retrace
from ipu_ops.program.sharding import balanced_cuts
from ipu_ops.program.state import StoreState, copy_state, copy_variable, load_state
from ipu_ops.program.store import current_store
from ipu_ops.program.tracing import dry_run
from ipu_ops.program.uneven import Batch, ReplicaProgram, check_uneven, run_uneven
from ipu_ops.program.values import Op, is_op
from ipu_ops.program.variables import as_value_of, declare

__all__ = [
    "Batch",
    "Category",
    "CompilesItself",
    "ElementSpec",
    "Elements",
    "EventTrace",
    "Interface",
    "Keep",
    "Machine",
    "MicroBatch",
    "Op",
    "Part",
    "PassKey",
    "PathLike",
    "PipelineOptions",
    "Portable",
    "Prefetcher",
    "Program",
    "ReplicaProgram",
    "Runner",
    "Sources",
    "StateError",
    "Static",
    "Stopwatch",
    "StoreState",
    "Stored",
    "System",
    "Tracing",
    "active_config",
    "array_type",
    "as_array",
    "as_arrays",
    "as_float",
    "as_html",
    "as_numpy",
    "as_text",
    "as_value_of",
    "balanced_cuts",
    "broadcast_weights",
    "check",
    "check_format",
    "check_takes",
    "check_uneven",
    "checks",
    "code_of",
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
    "execution_report",
    "file_name",
    "fingerprint",
    "hosts",
    "instructing",
    "ipu_counts",
    "is_key",
    "is_op",
    "iterating_with",
    "load_exported",
    "load_state",
    "local_path",
    "log_retrace",
    "make_portable",
    "match_shapes",
    "name_of",
    "named_leaves",
    "naming",
    "next_file_number",
    "opened",
    "over_replicas",
    "overflow_message",
    "parse_device",
    "positional",
    "read_arrays",
    "read_report",
    "renamed_for",
    "replace_file",
    "replacing",
    "require_frame",
    "run_steps",
    "run_uneven",
    "started_infeed",
    "summarize",
    "sync",
    "timed",
    "trace_loop",
    "weighted_sum",
    "with_terms",
    "write_arrays",
    "write_export",
    "write_report",
]
