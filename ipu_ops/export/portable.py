"""Lowers one replica of a program to a self-contained StableHLO module."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import mlir
from jax.extend.core import JaxprEqn
from jax.extend.mlir.dialects import stablehlo
from jax.extend.mlir.passmanager import PassManager
from jax.interpreters.mlir import make_ir_context

from ipu_ops.arrays import aligned_array, is_key
from ipu_ops.devices import hosts
from ipu_ops.devices.layout import Layout
from ipu_ops.execution import regions
from ipu_ops.execution.lazy import LazyArray
from ipu_ops.lowering import cpu
from ipu_ops.lowering.bodies import Body, contains, free_variables, variables, walk
from ipu_ops.lowering.channels import Channels, channels_of
from ipu_ops.lowering.cpu.products import oriented_product_p
from ipu_ops.lowering.failures import Checks, Failure
from ipu_ops.lowering.interpreter import abstract
from ipu_ops.lowering.lower import Lowering, PureLowering
from ipu_ops.lowering.primitives import dequeue_p
from ipu_ops.lowering.replicas import Replicas
from ipu_ops.lowering.variation import Variation
from ipu_ops.lowering.widths import is_wide
from ipu_ops.precision import NARROW, x64_if
from ipu_ops.program.program import Program
from ipu_ops.tracing.cells import Cell

_OUTPUT = ("ipu_enqueue", "ipu_print", "debug_callback", "debug_print")

DRAWS = "the random stream"
"""The label of the weight that counts the random keys drawn."""


@dataclasses.dataclass(frozen=True)
class Portable:
    """A StableHLO module that takes (*weights, *arguments), and its weights as (name, array).

    If the program has runtime checks, the module's last result records which check failed.
    """

    module: jax.export.Exported
    weights: Sequence[tuple[str, np.ndarray]]
    checks: Checks

    @property
    def arguments(self) -> Sequence[Any]:
        return self.module.in_avals[len(self.weights) :]

    @property
    def results(self) -> Sequence[Any]:
        return self.module.out_avals[:-1] if self.checks else self.module.out_avals

    @property
    def is_random(self) -> bool:
        return any(label == DRAWS for label, _ in self.weights)

    @property
    def is_wide(self) -> bool:
        """Whether the module has 64-bit inputs or outputs, and so needs JAX's 64-bit mode."""
        return any(x.dtype in NARROW for x in (*self.module.in_avals, *self.module.out_avals))


def make_portable(source: Program[Any]) -> Portable:
    """Lowers replica 0's results to StableHLO, with the variables' current values as weights.

    The module runs on the CPU, and also on CUDA if this installation of JAX can lower it for CUDA.
    It assigns no variables.
    """
    graph, body = source.graph, results_of(source)
    state = [(source.cells[i].label, _value_of(source.cells[i])) for i in graph.reads]
    constants = [("a constant", hosts.local_shard(value)) for value in source.constants]
    held = dict(zip(body.invars, [*state, *constants], strict=False))
    arguments = body.invars[len(held) :]
    if contains(body.eqns, [dequeue_p]):
        raise ValueError("Its results depend on an infeed. Pass that data as an input instead.")
    if any(is_key(atom.aval) for atom in (*arguments, *body.outvars)):
        raise ValueError("It takes or returns a random key. Use `jax.random.key_data`.")

    used = {*free_variables(body.eqns), *variables(body.outvars)}
    keys = {var: value for var, (_, value) in held.items() if is_key(value)}
    weights = {var: held[var] for var in held if var in used and var not in keys}
    body = body.replace(invars=[*weights, *arguments], consts={**body.consts, **keys})

    checks, layout = Checks.of(body.eqns), Layout(1, tuple(jax.local_devices()[:1]))

    @jax.jit
    def program(*args: Any) -> list[Any]:
        failure = Failure(checks, Replicas(layout), checks.blank())
        results = _PortableLowering(body, layout, failure).run(body, args)
        return [*results, failure.record] if checks else results

    types = list(map(abstract, body.invars))
    with x64_if(is_wide(body)):
        try:
            module = jax.export.export(program, platforms=("cpu", "cuda"))(*types)
        except Exception:  # Some linear algebra needs CUDA libraries. Other errors raise again.
            module = jax.export.export(program, platforms=("cpu",))(*types)
    arrays = [(label, np.asarray(value)) for label, value in weights.values()]
    return Portable(_without_locations(module), arrays, checks)


def results_of(source: Program[Any]) -> Body:
    """Returns the part of a program that computes its results."""
    body, writes = source.graph.body, len(source.graph.writes)
    return body.replace(outvars=body.outvars[writes:]).prune(keep_effects=False)


def _value_of(cell: Cell) -> Any:
    """Returns replica 0's value. A model is lowered several times, and all share one host array."""
    stored = cell.stored
    if isinstance(stored.array, jax.Array):
        return cell.to_numpy()  # A run may overwrite the original.
    if isinstance(stored.array, LazyArray):
        whole = regions.whole(stored.array.shape)
        array = aligned_array(stored.array.shape, stored.array.dtype)
        for slab in regions.slabs(whole, array.dtype):
            array[regions.index(slab, whole)] = stored.array.read(slab)
        cell.stored = stored._replace(array=array)
    return cell.stored.first


class _PortableLowering(Lowering):
    """Drops prints and outfeeds, and applies CPU rewrites only when the module runs on a CPU."""

    def __init__(self, body: Body, layout: Layout, failure: Failure) -> None:
        idle = Channels(Replicas(layout), dict.fromkeys(channels_of(body.eqns), ()), {}, failure)
        super().__init__(layout, Variation(1), idle)
        self._body = body
        silenced = {eqn.primitive for eqn in walk(body.eqns) if eqn.primitive.name in _OUTPUT}
        self.rules |= dict.fromkeys(silenced, lambda *_: [])
        self.rules |= {p: functools.partial(self._by_platform, r) for p, r in cpu.RULES.items()}
        self.rules.pop(oriented_product_p, None)  # This rewrite cannot be limited to the CPU.

    def _inner(self, failure: Failure) -> PureLowering:
        return _PortableLowering(self._body, self._layout, failure)

    def _by_platform(self, rewrite: Callable[..., Any], eqn: JaxprEqn, *args: Any) -> Any:
        original = functools.partial(eqn.primitive.bind, **eqn.params)
        rewritten = functools.partial(rewrite, **eqn.params)
        try:
            return lax.platform_dependent(*args, cpu=rewritten, default=original)
        except (TypeError, ValueError, jax.errors.InconclusiveDimensionOperation):
            return original(*args)  # The rewrite needs to know a size that is free.


def _without_locations(module: jax.export.Exported) -> jax.export.Exported:
    version = stablehlo.get_version_from_compatibility_requirement(
        stablehlo.StablehloCompatibilityRequirement.WEEK_4
    )
    with make_ir_context() as context:
        parsed = mlir.deserialize_portable_artifact(module.mlir_module_serialized, context)
        PassManager.parse("builtin.module(strip-debuginfo)").run(parsed.operation)
        stripped = mlir.serialize_portable_artifact(parsed, version, True)
    return dataclasses.replace(module, mlir_module_serialized=stripped)
