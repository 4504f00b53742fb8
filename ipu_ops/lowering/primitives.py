"""The marker primitives that device code leaves in its jaxpr.

A marker records what the program asked for, and a later pass replaces it. JAX itself can run only
`check`. Cells (variables and other state) and feeds are named by their index in the program, so
that two traces of the same code give equal equations.

| Primitive | Operands | Parameters | Replaced by |
|---|---|---|---|
| `read` | | `cell`, `aval` | an input of the body |
| `gradients` | loss, *xs | | `gradients.py` |
| `detach` | value | | its operand, with a zero derivative |
| `assign` | value | `cell` | its operand |
| `divisor` | own count, shared count | | the shared count, or `program/divisors.py` |
| `loop` | stop, *constants, *carry | see `LoopForm` | `lower.py`, or the host |
| `branch` | predicate, *operands | `branches` (false, true) | `lower.py`, or the host |
| `dequeue`, `enqueue` | | `feed`, ... | buffer reads and writes |
| `print` | value, is the replica active | `label` | a callback |
| `check` | ok, *details, *guarded | `check` | a record, in `failures.py` |
| the `COLLECTIVES`, `replica_index` | | `group`, ... | `replicas.py` |
"""

import dataclasses
import enum
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive
from jax.extend.core.primitives import name_p
from jax.interpreters import ad, batching

from ipu_ops.lowering.bodies import Body
from ipu_ops.lowering.schedule import PipelineForm

T = TypeVar("T")

# JAX lets this kind of effect through all its transformations, and never drops it as dead code.
_EFFECTS = frozenset({jax.debug.DebugEffect()})


class Keep(enum.Enum):
    """What an outfeed keeps of the values that device code enqueues: all, the last or their sum."""

    ALL = "all"
    LAST = "last"
    SUM = "sum"


@dataclasses.dataclass(frozen=True)
class LoopForm:
    """The static description of a `loop`, whose body maps (index, *constants, *carry) to carry.

    Attributes:
        constants: How many operands stay the same in every iteration.
        cells: The indices of the cells that the loop assigns. Their values come last in the carry.
        bound: The maximum number of iterations, if it is known while tracing.
        conditional: Whether the carry starts with a flag that stops the loop when false.
        drain: If positive, the loop stops without an error when its infeed runs out, after a
            multiple of this many iterations. Otherwise running out of data is an error.
        pipeline: The stages and schedule, if each iteration is a micro-batch of a pipeline.
        looks_ahead: Whether the loop only peeks at its infeeds, so the next gets the same data.
        checks_end: Whether a loop that drains raises the input's error, if that is why it stops.
    """

    constants: int
    cells: tuple[int, ...]
    bound: int | None
    conditional: bool = False
    drain: int = 0
    pipeline: PipelineForm | None = None
    looks_ahead: bool = False
    checks_end: bool = False

    def split(self, operands: Sequence[T]) -> tuple[T, list[T], list[T]]:
        """Splits the loop's operands, or its body's inputs, into (count, constants, carry)."""
        count, *rest = operands
        return count, rest[: self.constants], rest[self.constants :]

    def by_cell(self, carry: Sequence[T]) -> dict[int, T]:
        """Maps each cell that the loop assigns to its value, taken from the end of `carry`."""
        return dict(zip(self.cells, carry[len(carry) - len(self.cells) :], strict=True))


def _pure(name: str, rule: Callable[..., Any], *, many: bool = False) -> Primitive:
    primitive = Primitive(f"ipu_{name}")
    primitive.multiple_results = many
    primitive.def_abstract_eval(rule)
    return primitive


def _effectful(name: str, rule: Callable[..., tuple[Sequence[Any], bool]]) -> Primitive:
    def abstract_eval(*operands: Any, **params: Any) -> tuple[Sequence[Any], frozenset[Any]]:
        results, has_effect = rule(*operands, **params)
        return results, _EFFECTS if has_effect else frozenset()

    primitive = Primitive(f"ipu_{name}")
    primitive.multiple_results = True
    primitive.def_effectful_abstract_eval(abstract_eval)
    return primitive


def _loop_type(*_: Any, body: Body, form: LoopForm) -> tuple[Sequence[Any], bool]:
    return [var.aval for var in form.split(body.invars)[2]], body.has_effects


def _branch_type(*_: Any, branches: tuple[Body, Body]) -> tuple[Sequence[Any], bool]:
    results = [ShapedArray(var.aval.shape, var.aval.dtype) for var in branches[0].outvars]
    return results, any(branch.has_effects for branch in branches)


def _check_type(*operands: Any, check: Any) -> tuple[Sequence[Any], bool]:
    guarded = check.split(operands)[2]
    return guarded, not guarded


read_p = _pure("read", lambda *, cell, aval: aval)
assign_p = _pure("assign", lambda value, *, cell: value)
gradients_p = _pure("gradients", lambda loss, *xs: xs, many=True)
detach_p = _pure("detach", lambda value: value)
loop_p = _effectful("loop", _loop_type)
branch_p = _effectful("branch", _branch_type)
dequeue_p = _effectful("dequeue", lambda *, feed, avals: (avals, True))
enqueue_p = _effectful("enqueue", lambda *values, feed, keep: ([], True))
print_p = _effectful("print", lambda value, active, **style: ([], True))
check_p = _effectful("check", _check_type)
replica_index_p = _pure("replica_index", lambda: ShapedArray((), np.dtype(np.int32)))
all_reduce_p = _pure("all_reduce", lambda x, *, group, mean: x)
all_gather_p = _pure("all_gather", lambda x, *, group: ShapedArray((group, *x.shape), x.dtype))
# As `all_gather`, but each row stays on its device, and XLA partitions what is computed from them.
stack_replicas_p = _pure(
    "stack_replicas", lambda x, *, group: ShapedArray((group, *x.shape), x.dtype)
)

# These two take one row for each member of the group, and give every member a different result.
reduce_scatter_p = _pure("reduce_scatter", lambda x, *, group: ShapedArray(x.shape[1:], x.dtype))
all_to_all_p = _pure("all_to_all", lambda x, *, group: x)
SCATTERS = (reduce_scatter_p, all_to_all_p)
COLLECTIVES = (all_reduce_p, all_gather_p, stack_replicas_p, *SCATTERS)

# Marks the count that a weighted loss divides by. Under `vmap` the loss is that of one element,
# not of a batch, so it keeps its own count.
divisor_p = _pure("divisor", lambda own, shared: shared)

# Marks a key drawn inside one of JAX's own transformations, which might repeat it. `vmap` gives
# each element its own, and a loop is refused.
borrowed_key_p = _pure("borrowed_key", lambda counter: counter)

IDENTITIES = (assign_p, detach_p, borrowed_key_p)  # When they run, they return their operand.


CHECKPOINT = "ipu_recomputation_checkpoint"


def is_checkpoint(eqn: JaxprEqn) -> bool:
    """Returns whether the equation comes from `recomputation_checkpoint`."""
    return eqn.primitive is name_p and eqn.params["name"] == CHECKPOINT


def is_pipeline(eqn: JaxprEqn) -> bool:
    return eqn.primitive is loop_p and eqn.params["form"].pipeline is not None


def _detach_jvp(primals: Sequence[Any], _: Sequence[Any]) -> tuple[Any, ad.Zero]:
    # Unlike `stop_gradient`, this leaves nothing behind to block an enclosing derivative.
    (value,) = primals
    return value, ad.Zero(jax.typeof(value).to_tangent_aval())


def _define_transpose(collective: Primitive, transpose: Primitive) -> None:
    def rule(cotangent: Any, _: Any, **params: Any) -> list[Any]:
        return [transpose.bind(cotangent, **params)]

    ad.deflinear2(collective, rule)


def _define_batching(collective: Primitive, operand_axis: int, result_axis: int) -> None:
    """Makes `vmap` put its axis at these positions, after any axis of the group's members."""

    def rule(args: Sequence[Any], axes: Sequence[int], *, group: int) -> tuple[Any, int]:
        operand = jnp.moveaxis(args[0], axes[0], operand_axis)
        return collective.bind(operand, group=group), result_axis

    batching.primitive_batchers[collective] = rule


def _print_batched(args: Sequence[Any], _: Any, **style: Any) -> tuple[list[Any], list[Any]]:
    value, active = args
    return print_p.bind(value, active.any(), **style), []


def _borrowed_key_batched(axis: Any, args: Sequence[Any], dims: Sequence[Any]) -> tuple[Any, int]:
    def scramble(counter: Any, element: Any) -> Any:
        key = jax.random.wrap_key_data(jnp.stack([counter, element]), impl="threefry2x32")
        return jax.random.bits(key, dtype=np.uint32)

    counters, elements = borrowed_key_p.bind(*args), jnp.arange(axis.size, dtype=np.uint32)
    counters = batching.bdim_at_front(counters, dims[0], axis.size)
    return jnp.vectorize(scramble)(counters, lax.broadcast_in_dim(elements, counters.shape, [0])), 0


ad.primitive_jvps[detach_p] = _detach_jvp
_define_transpose(all_reduce_p, all_reduce_p)
_define_transpose(all_gather_p, reduce_scatter_p)
_define_transpose(reduce_scatter_p, all_gather_p)
_define_transpose(all_to_all_p, all_to_all_p)
_define_batching(all_gather_p, 0, 1)
_define_batching(reduce_scatter_p, 1, 0)
_define_batching(all_to_all_p, 1, 1)
batching.defvectorized(all_reduce_p)
batching.fancy_primitive_batchers[borrowed_key_p] = _borrowed_key_batched
batching.primitive_batchers[divisor_p] = lambda args, axes: (args[0], axes[0])
batching.primitive_batchers[print_p] = _print_batched
