"""Describes a `dot_general` to the product kernel, as walks over its operands where they lie."""

import math
from collections.abc import Sequence

from jax import lax
from jax.extend.core import JaxprEqn

from ipu_ops.tuned.atoms import shape_of
from ipu_ops.tuned.nodes import Product, Value
from ipu_ops.tuned.walks import Walk

_LEAST_WORK = 2**15  # Multiplications. With fewer, the call would take longer than XLA's own code.
_LEAST_EACH = 2**10  # The same, for each matrix of a batch.
_LEAST_SIDE = 4  # A thinner result would leave most of each vector idle.
_ONE = Walk(())


def is_worthwhile(eqn: JaxprEqn) -> bool:
    """Returns whether the kernel should compute this product, if its operands are float32."""
    precision = eqn.params["precision"]
    if isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset):
        return False  # It asks for a particular rounding.
    lhs, rhs = map(shape_of, eqn.invars)
    rows, columns = (math.prod(x[i] for i in _free(eqn, side)) for side, x in enumerate((lhs, rhs)))
    work, (_, (batch, _)) = math.prod(lhs) * columns, eqn.params["dimension_numbers"]
    least = max(_LEAST_WORK, _LEAST_EACH * math.prod(lhs[axis] for axis in batch))
    return min(rows, columns) >= _LEAST_SIDE and work >= least


def describe(eqn: JaxprEqn, lhs: Value, rhs: Value, wanted: Sequence[int]) -> Product:
    """`wanted` is the order in memory of the result's axes that would suit its readers."""
    summed, batch = eqn.params["dimension_numbers"]
    free, values = (_free(eqn, 0), _free(eqn, 1)), (lhs, rhs)
    firsts = len(batch[0]), len(batch[0]) + len(free[0])  # In the result, of each side's axes.
    # The rows come from side `a`, and the columns, which are the vectors' lanes, from side `b`.
    a, b = (1, 0) if firsts[0] <= wanted[-1] < firsts[1] else (0, 1)

    def as_wanted(first: int, axes: Sequence[int]) -> list[int]:
        return [axis - first for axis in wanted if first <= axis < first + len(axes)]

    def walk(side: int, axes: Sequence[int], order: Sequence[int], start: bool = False) -> Walk:
        return values[side].view.walk((axes[i] for i in order), start=start)

    depth = list(map(list(summed[a]).index, values[a].view.in_memory_order(summed[a])))
    sheets = as_wanted(0, batch[a])
    rows, columns = as_wanted(firsts[a], free[a]), as_wanted(firsts[b], free[b])
    a_rows, b_columns = walk(a, free[a], rows), walk(b, free[b], columns)
    phase = walk(a, summed[a], depth), walk(b, summed[b], depth)
    axes = *(batch[a][i] for i in sheets), *(free[a][i] for i in rows)
    reading = values[a].view.walk([*axes, *(summed[a][i] for i in depth)])
    return Product(
        atom=eqn.outvars[0],
        order=[*sheets, *(firsts[a] + i for i in rows), *(firsts[b] + i for i in columns)],
        a=values[a].node,
        b=values[b].node,
        words=words(
            sheets=(walk(a, batch[a], sheets, True), walk(b, batch[b], sheets, True)),
            rows=a_rows,
            columns=b_columns,
            phases=[phase],
        ),
        columns=b_columns.size,
        depth=phase[0].size,
        slices=math.gcd(reading.slices(values[a].node.size), values[a].view.walk(axes).size),
    )


def words(
    *,
    sheets: tuple[Walk, Walk],
    rows: Walk,
    columns: Walk,
    phases: Sequence[tuple[Walk, Walk]],
    periods: Sequence[int] = (),
    by_column: bool = False,
    images: Sequence[Sequence[int]] = (),
    channels: Walk = _ONE,
) -> list[int]:
    """Returns the fields of `Product` in `csrc/product.h`. Each pair is for `a` and for `b`."""
    result = [int(by_column), len(images), *(n for axis in images for n in axis)]
    for walk in channels, *sheets, rows:
        result += walk.words()
    result += [*(periods or [1] * max(len(rows.loops), 1)), *columns.words(), len(phases)]
    return result + [n for phase in phases for walk in phase for n in walk.words()]


def _free(eqn: JaxprEqn, side: int) -> list[int]:
    summed, batch = eqn.params["dimension_numbers"]
    rank = len(shape_of(eqn.invars[side]))
    return [axis for axis in range(rank) if axis not in (*summed[side], *batch[side])]
