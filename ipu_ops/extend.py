"""The parts of the runtime that a front end, such as an estimator, builds on.

They are not for users' programs, and may change in any release. The manual's page on the
architecture has a complete front end as an example.
"""

from ipu_ops.devices import hosts
from ipu_ops.devices.system import System
from ipu_ops.execution import regions
from ipu_ops.execution.lazy import LazyArray
from ipu_ops.execution.origins import Computed, Element, is_alike
from ipu_ops.execution.run import Distribution, Stored
from ipu_ops.feeds.block_source import BlockSource
from ipu_ops.feeds.infeed import dequeue, infeed_options
from ipu_ops.feeds.outfeed import enqueue, outfeed_options
from ipu_ops.feeds.prefetch import Prefetcher
from ipu_ops.feeds.staging import ElementSpec
from ipu_ops.lookups.vocabulary import check_vocabularies
from ipu_ops.lowering.primitives import Keep
from ipu_ops.program.cutting import Node, choose_shards
from ipu_ops.program.device import Device
from ipu_ops.program.eager import EagerStep
from ipu_ops.program.loops import iterations, loop_index, until_exhausted
from ipu_ops.program.program import Program
from ipu_ops.program.replay import Fed, Held, Inspection, Rerun
from ipu_ops.program.sharding import shard_across_replicas, stack_replicas
from ipu_ops.program.sparse import from_rows, most_replicas, row_capacities, to_rows
from ipu_ops.state.names import naming
from ipu_ops.state.randomness import draw_key
from ipu_ops.state.snapshots import Snapshot, average_names
from ipu_ops.state.store import current_store, forget
from ipu_ops.state.variables import declare
from ipu_ops.tracing.calls import as_list, call_with_element, check_infeed, spread
from ipu_ops.tracing.cells import Category
from ipu_ops.tracing.checks import check
from ipu_ops.tracing.concrete import muted
from ipu_ops.tracing.printing import print_with
from ipu_ops.tracing.values import Op
from ipu_ops.training.instructions import instructing
from ipu_ops.training.pipeline_options import PipelineOptions
from ipu_ops.training.pipeline_stages import Part, Stages
from ipu_ops.training.steps import StepContext, StepLoop
from ipu_ops.training.uneven import UnevenSteps
from ipu_ops.tuned import route as cpu_route
from ipu_ops.tuned.build import build as build_kernels

__all__ = [
    "BlockSource",
    "Category",
    "Computed",
    "Device",
    "Distribution",
    "EagerStep",
    "Element",
    "ElementSpec",
    "Fed",
    "Held",
    "Inspection",
    "Keep",
    "LazyArray",
    "Node",
    "Op",
    "Part",
    "PipelineOptions",
    "Prefetcher",
    "Program",
    "Rerun",
    "Snapshot",
    "Stages",
    "StepContext",
    "StepLoop",
    "Stored",
    "System",
    "UnevenSteps",
    "as_list",
    "average_names",
    "build_kernels",
    "call_with_element",
    "check",
    "check_infeed",
    "check_vocabularies",
    "choose_shards",
    "cpu_route",
    "current_store",
    "declare",
    "dequeue",
    "draw_key",
    "enqueue",
    "forget",
    "from_rows",
    "hosts",
    "infeed_options",
    "instructing",
    "is_alike",
    "iterations",
    "loop_index",
    "most_replicas",
    "muted",
    "naming",
    "outfeed_options",
    "print_with",
    "regions",
    "row_capacities",
    "shard_across_replicas",
    "spread",
    "stack_replicas",
    "to_rows",
    "until_exhausted",
]
