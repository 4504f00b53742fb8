"""Rewrites a program so that it computes with the used rows of a lookup's gradient alone.

Every equation is traced again as it is. Beside each result that is mostly one number, the same
operation is traced on its `Rows`. Where that gives a cheaper way to a value, as for a sum, or for
`weights - update`, it replaces the original, and the equations on whole tables become dead code.
An operation that has no rule just uses the whole array, so no rule is needed for a right result.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, primitives

from ipu_ops.lowering.bodies import Atom, Body, callee, contains, inner_bodies, walk
from ipu_ops.lowering.interpreter import Interpreter, abstract
from ipu_ops.lowering.primitives import all_gather_p, all_reduce_p, branch_p, loop_p
from ipu_ops.lowering.sparse import lookups, rowwise
from ipu_ops.lowering.sparse.markers import MARKERS, few_rows_p, to_rows_p
from ipu_ops.lowering.sparse.rows import Rows, take

_ADDITIONS = (primitives.add_p, primitives.add_jaxvals_p)


def keep_rows(body: Body, replicas: int | None) -> Body:
    """Returns `body` without the markers of `markers.py`, and with sparse gradients and updates.

    Args:
        replicas: Their number. `None` means that they have batches of different shapes, and so
            cannot exchange rows.
    """
    if not contains(body.eqns, MARKERS):
        return body
    rewriter = _Rewriter(body, replicas)
    return Body.trace(lambda *args: rewriter.run(body, args), map(abstract, body.invars)).prune()


def capacities(body: Body, replicas: int) -> list[int | None]:
    """Returns the most rows other than zero that each output can have, where that is known."""
    rewriter, found = _Rewriter(body, replicas), list[Rows | None]()
    types = map(abstract, body.invars)
    Body.trace(lambda *args: found.extend(map(rewriter.gradient, rewriter.run(body, args))), types)
    return [rows.capacity if rows else None for rows in found]


@dataclasses.dataclass
class _Facts:
    """What is known about a traced value.

    Attributes:
        eqn, args: The equation that computed it, if that may be repeated on some of its rows.
        fill: The number in all of its elements, or in all that are not in `rows`.
        taken: The rows that have been computed for each array of ids, by its `id`.
    """

    value: Any
    eqn: JaxprEqn | None = None
    args: Sequence[Any] = ()
    fill: Any = None
    rows: Rows | None = None
    taken: dict[int, Any] = dataclasses.field(default_factory=dict)


class _Rewriter(Interpreter):
    def __init__(self, body: Body, replicas: int | None) -> None:
        super().__init__()
        self._replicas, self._facts = replicas, dict[int, _Facts]()
        marked = (eqn.invars[0] for eqn in walk(body.eqns) if eqn.primitive in MARKERS)
        self._lengths = {abstract(atom).shape[:1] for atom in marked}
        self.rules = {
            **dict.fromkeys(rowwise.PRIMITIVES, self._rowwise),
            **dict.fromkeys((primitives.jit_p, primitives.custom_jvp_call_p), self._call),
            few_rows_p: self._few_rows,
            to_rows_p: self._to_rows,
            primitives.scatter_add_p: self._remembered,
            all_reduce_p: self._all_reduce,
            loop_p: self._loop,
            branch_p: self._branch,
        }

    def default(self, eqn: JaxprEqn, *args: Any) -> Any:
        if any(contains(body.eqns, MARKERS) for body in inner_bodies(eqn)):
            eqn = self.retrace(eqn)
        return super().default(eqn, *args)

    def gradient(self, value: Any) -> Rows | None:
        """Returns the rows of `value`, if it is known to be zero in all others."""
        rows = self._about(value).rows
        return rows if rows and rows.fill == 0 else None

    def _about(self, value: Any) -> _Facts:
        if not isinstance(value, jax.core.Tracer) and np.ndim(value) == 0:
            return _Facts(value, fill=np.asarray(value)[()])
        return self._facts.setdefault(id(value), _Facts(value))

    def _note(self, value: Any, rows: Rows) -> Any:
        if rows.capacity < rows.length:
            facts = self._about(value)
            facts.rows, facts.fill = rows, rows.fill
        return value

    def _remembered(self, eqn: JaxprEqn, *args: Any) -> Any:
        result = self.default(eqn, *args)
        if not any(result is arg for arg in args):
            facts = self._about(_first(result))
            facts.eqn, facts.args = eqn, args
        return result

    # Where rows come from.

    def _few_rows(self, eqn: JaxprEqn, array: Any) -> Any:
        if self.gradient(array):
            return array
        if not (terms := self._terms(array)):
            return self._note(array, Rows.found_in(array, eqn.params["capacity"]))
        return self._note(array, _sum_of(terms, array))

    def _terms(self, array: Any) -> list[tuple[Any, Any]] | None:
        """Returns the ids and rows that were added to zeros to make `array`, if that is how."""
        facts = self._about(array)
        if facts.rows is None and facts.fill == 0:
            return []
        if (eqn := facts.eqn) is None:
            return None
        if eqn.primitive in (*_ADDITIONS, *lookups.SAME_ROWS):
            terms, sources = [], facts.args
        elif lookups.adds_rows(eqn):
            terms, sources = [_added_by(eqn, *facts.args)], facts.args[:1]
        else:
            return None
        for source in sources:
            if jnp.shape(source) != array.shape or (more := self._terms(source)) is None:
                return None
            terms = more + terms
        return terms

    def _to_rows(self, eqn: JaxprEqn, array: Any) -> tuple[Any, Any]:
        rows, capacity = self.gradient(array), eqn.params["capacity"]
        is_known = rows is not None and rows.capacity <= capacity
        return (rows if rows and is_known else Rows.found_in(array, capacity)).padded(capacity)

    # Arithmetic.

    def _rowwise(self, eqn: JaxprEqn, *args: Any) -> Any:
        operands = list(map(self._about, args))
        rows = next((facts.rows for facts in operands if facts.rows), None)
        if rows and eqn.primitive in rowwise.REDUCTIONS and not rowwise.is_rowwise(eqn):
            return self._reduce_rows(eqn, args[0], rows)
        if not rowwise.is_rowwise(eqn):
            return self.default(eqn, *args)
        result = self._remembered(eqn, *args)
        if rows is None:
            self._about(_first(result)).fill = rowwise.folded(eqn, [x.fill for x in operands])
            return result
        better = self._on_rows(eqn, operands, _first(result))
        return [better] if eqn.primitive.multiple_results else better

    def _on_rows(self, eqn: JaxprEqn, operands: Sequence[_Facts], result: Any) -> Any:
        """Repeats `eqn` on an operand's rows, and returns the cheapest form of its `result`."""
        sparse = [x.rows for x, has in zip(operands, rowwise.has_rows(eqn), strict=True) if has]
        if not (rows := next(filter(None, sparse), None)):
            return result
        gradients = list(filter(None, (self.gradient(x.value) for x in operands)))
        is_sum = eqn.primitive in _ADDITIONS and len(gradients) == 2
        is_sum = is_sum and jnp.issubdtype(result.dtype, jnp.floating)
        if is_sum and gradients[0].ids is not gradients[1].ids:
            return self._note(result, _sum_of([(x.ids, x.values) for x in gradients], result))
        fills = [x.fill if x.rows is None or x.rows.ids is rows.ids else None for x in operands]
        if (rest := rowwise.elsewhere(eqn, fills)) is None:
            return result
        rows = dataclasses.replace(rows, values=self._take(result, rows.ids), fill=rest)
        if not isinstance(rest, rowwise.Operand):
            return self._note(result, rows)
        if jnp.shape(base := operands[rest.position].value) != result.shape:
            return result
        patched = rows.written_to(base)
        self._facts[id(patched)] = dataclasses.replace(self._about(result), value=patched)
        return patched

    def _take(self, array: Any, ids: Any) -> Any:
        """Returns `array[ids]`, computed from the same rows of its operands if that is possible."""
        facts = self._about(array)
        if facts.rows and facts.rows.ids is ids:
            return facts.rows.values
        if id(self._about(ids).value) not in facts.taken:  # `_about` keeps the ids alive.
            if (eqn := facts.eqn) is None or eqn.primitive not in rowwise.PRIMITIVES:
                facts.taken[id(ids)] = take(array, ids)
            else:
                pairs = zip(facts.args, rowwise.has_rows(eqn), strict=True)
                args = [self._take(x, ids) if has_rows else x for x, has_rows in pairs]
                facts.taken[id(ids)] = _first(self.default(rowwise.for_rows(eqn, len(ids)), *args))
        return facts.taken[id(ids)]

    def _reduce_rows(self, eqn: JaxprEqn, array: Any, rows: Rows) -> Any:
        if rowwise.folded(eqn, [rows.fill]) is None:
            return self.default(eqn, array)
        _, values = rows.padded(rows.capacity + 1)  # The last row stands for all the unused ones.
        return self.default(eqn, values)

    def _all_reduce(self, eqn: JaxprEqn, array: Any) -> Any:
        rows = self.gradient(array)
        if not (rows and self._replicas and jnp.issubdtype(array.dtype, jnp.floating)):
            return self.default(eqn, array)
        if (group := eqn.params["group"] or self._replicas) == 1:
            return array
        if group * rows.capacity >= rows.length:
            return self.default(eqn, array)
        gathered = (all_gather_p.bind(x, group=group) for x in (rows.ids, rows.values))
        ids, values = (lax.collapse(x, 0, 2) for x in gathered)
        return self._from(_sum_of([(ids, values)], array, group if eqn.params["mean"] else 1))

    def _from(self, rows: Rows) -> Any:
        return self._note(rows.dense(), rows)

    # Inner bodies.

    def _call(self, eqn: JaxprEqn, *args: Any) -> Any:
        atoms: list[Atom] = [*eqn.invars, *eqn.outvars]
        has_table = any(getattr(atom.aval, "shape", ())[:1] in self._lengths for atom in atoms)
        # Constants would become those of the enclosing body, which must have none.
        has_constants = any(body.consts for e in walk([eqn]) for body in inner_bodies(e))
        if has_table and not has_constants:
            return self.run(callee(eqn), args)
        return self.default(eqn, *args)

    def _loop(self, eqn: JaxprEqn, *args: Any) -> Any:
        body = keep_rows(eqn.params["body"], self._replicas)
        return loop_p.bind(*args, body=body, form=eqn.params["form"])

    def _branch(self, eqn: JaxprEqn, predicate: Any, *args: Any) -> Any:
        """Passes a gradient to the two sides as its ids and rows."""
        gradients = list(map(self.gradient, args))
        if not any(gradients) and not contains([eqn], MARKERS):
            return self.default(eqn, predicate, *args)
        passed = [(g.ids, g.values) if g else x for x, g in zip(args, gradients, strict=True)]
        leaves, tree = jax.tree.flatten(passed)

        def side(body: Body) -> Body:
            def run(*leaves: Any) -> list[Any]:
                pairs = zip(jax.tree.unflatten(tree, leaves), gradients, strict=True)
                inputs = [self._from(Rows(x[0], x[1], g.length)) if g else x for x, g in pairs]
                return self.run(body, inputs)

            return Body.trace(run, map(jax.typeof, leaves)).prune()

        return branch_p.bind(predicate, *leaves, branches=tuple(map(side, eqn.params["branches"])))


def _first(result: Any) -> Any:
    return result[0] if isinstance(result, list | tuple) else result


def _added_by(eqn: JaxprEqn, table: Any, ids: Any, rows: Any) -> tuple[Any, Any]:
    """Returns a `scatter_add`'s ids and rows as flat lists. An id that it drops is `len(table)`."""
    ids, length = jnp.ravel(ids), len(table)
    if ids.dtype.itemsize < 4:
        ids = ids.astype(np.int32)
    clipped = lax.clamp(ids.dtype.type(0), ids, ids.dtype.type(length - 1))
    is_kept = (clipped == ids) | (eqn.params["mode"] is lax.GatherScatterMode.CLIP)
    ids = jnp.where(is_kept, clipped.astype(np.int32), length)
    return ids, jnp.reshape(rows, (len(ids), *table.shape[1:]))


def _sum_of(terms: Sequence[tuple[Any, Any]], like: Any, divisor: int = 1) -> Rows:
    """Adds up (ids, rows) pairs in at least float32, and returns rows of the type of `like`."""
    wide, shape = jnp.promote_types(like.dtype, jnp.float32), like.shape[1:]
    rows = [jnp.broadcast_to(x.astype(wide), (len(x), *shape)) for _, x in terms]
    ids = jnp.concatenate([ids for ids, _ in terms])
    total = Rows.summing(ids, jnp.concatenate(rows), len(like))
    return dataclasses.replace(total, values=(total.values / divisor).astype(like.dtype))
