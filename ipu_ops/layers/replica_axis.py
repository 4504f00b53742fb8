"""Gives the replicas a JAX axis name, so that a module can call `jax.lax.pmean` and its family.

The runtime's own axes exist only when a program is lowered. So the module is traced with the name
bound, and JAX's collectives in that trace are replaced by the runtime's.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal

from ipu_ops import errors
from ipu_ops.lowering.bodies import Body, walk
from ipu_ops.lowering.interpreter import Interpreter
from ipu_ops.tracing import collectives

T = TypeVar("T")

_UNBOUND = (
    "If that axis is the replicas, give the layer its name, as in "
    '`layers.Flax(module, replica_axis="batch")`.'
)


def is_bound(name: Hashable) -> bool:
    """Returns whether an enclosing `vmap`, or a layer's `replica_axis`, has this axis name."""
    try:
        lax.axis_size(name)
    except NameError:
        return False
    return True


def axis_names(value: Any) -> tuple[Hashable, ...]:
    """Returns the names in an `axis_name` argument, which may be `None`, one name or several."""
    return () if value is None else tuple(value) if isinstance(value, list | tuple) else (value,)


def group_size_of(index_groups: Any) -> int:
    """Returns the size of each of JAX's `axis_index_groups`. `None` is a group of all replicas."""
    count = collectives.replica_count()
    if index_groups is None or count == 1:
        return count
    groups = sorted(map(list, index_groups))
    size = len(groups[0])
    if count % size or groups != np.arange(count).reshape(-1, size).tolist():
        raise errors.UnimplementedError(
            f"`axis_index_groups` must split the {count} replicas into equal groups of "
            f"consecutive ones, such as [[0, 1], [2, 3]], got {index_groups}."
        )
    return size


def naming_replicas(name: Hashable | None, fn: Callable[[], T], size: int | None = None) -> T:
    """Returns `fn()`, in which the axis `name` is this replica's group of `size`, or all replicas.

    A result that `fn` did not compute is returned as it is, and need not be an array.
    """
    if name is None:
        try:
            return fn()
        except NameError as error:
            if "unbound axis name" in str(error):
                error.add_note(_UNBOUND)
            raise
    size = size or collectives.replica_count()
    seen: dict[str, Any] = {}

    def tracers() -> list[Any]:
        seen["leaves"], seen["tree"] = jax.tree.flatten(fn())
        return list(filter(_is_traced, seen["leaves"]))

    body = Body.of(jax.make_jaxpr(tracers, axis_env=[(name, size)])())
    results = map(jnp.asarray, _ReplicaAxis(name, size).run(body, []))
    return seen["tree"].unflatten(next(results) if _is_traced(x) else x for x in seen["leaves"])


def _is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


class _ReplicaAxis(Interpreter):
    """Evaluates a body, with the runtime's collectives in place of JAX's over the axis `name`."""

    def __init__(self, name: Hashable, size: int) -> None:
        super().__init__()
        self._name, self._size = name, size
        self._sums: dict[Any, tuple[Any, int]] = {}  # The operand and group of each `psum`.

    def default(self, eqn: JaxprEqn, *args: Any) -> Any:
        if self._uses_axis(eqn):
            return self._collective(eqn, *args)
        if eqn.primitive is lax.div_p and (mean := self._mean(*eqn.invars)) is not None:
            return mean
        if any(map(self._uses_axis, walk([eqn]))):
            eqn = self.retrace(eqn)
        return super().default(eqn, *args)

    def _uses_axis(self, eqn: JaxprEqn) -> bool:
        return self._name in axis_names(eqn.params.get("axis_name", eqn.params.get("axes")))

    def _mean(self, dividend: Any, divisor: Any) -> Any:
        """Recognises `pmean`. Only a mean knows which replicas have data in a last, short step."""
        if isinstance(dividend, Literal) or dividend not in self._sums:
            return None
        operand, group = self._sums[dividend]
        if not (isinstance(divisor, Literal) and jnp.issubdtype(operand.dtype, jnp.inexact)):
            return None
        return collectives.cross_replica_mean(operand, group) / (float(divisor.val) / group)

    def _collective(self, eqn: JaxprEqn, *args: Any) -> Any:
        kind, params = eqn.primitive.name, eqn.params
        if kind == "axis_index":
            return collectives.replication_index() % self._size
        groups = params.get("axis_index_groups")
        group = self._size if groups is None or self._size == 1 else group_size_of(groups)
        if kind == "all_gather" and len(axis_names(params["axis_name"])) == 1:
            axis = params["all_gather_dimension"]
            stack = jnp.moveaxis(collectives.all_gather(args[0], group), 0, axis)
            return lax.collapse(stack, axis, axis + 2) if params["tiled"] else stack
        if kind not in ("psum", "pmax", "pmin"):
            raise errors.UnimplementedError(
                f"`jax.lax.{kind}` cannot run over the replica axis {self._name!r}. That takes "
                "`psum`, `pmean`, `pmax`, `pmin`, `all_gather`, `axis_index` and `axis_size`. "
                "`ipu_ops` has `reduce_scatter` and `all_to_all`."
            )
        return self._reduce(eqn, group, args)

    def _reduce(self, eqn: JaxprEqn, group: int, args: Sequence[Any]) -> jax.Array:
        (x,), others = args, tuple(axis for axis in eqn.params["axes"] if axis != self._name)
        x = jnp.asarray(eqn.primitive.bind(x, **eqn.params | {"axes": others}) if others else x)
        if eqn.primitive.name == "psum":
            self._sums[eqn.outvars[0]] = x, group
            return collectives.pooled_sum(x, group)
        stack = collectives.all_gather(x, group)
        return stack.max(0) if eqn.primitive.name == "pmax" else stack.min(0)
