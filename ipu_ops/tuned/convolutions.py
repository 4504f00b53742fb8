"""Describes a convolution, or either of its gradients, to the product kernel.

The kernel copies the pixels that a task needs, with their padding, into the cache. In that dense
array the offset of an input is that of its window plus that of its place in the window, so the
convolution is a matrix product with rows for the windows and depth for the places.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn

from ipu_ops.tuned import products
from ipu_ops.tuned.nodes import Product, Value
from ipu_ops.tuned.walks import Loop, View, Walk

_FEW_OUTPUTS = 8  # With fewer in a group, the groups share a vector.


class _Taps(NamedTuple):
    """For a phase's first result, the kernel's elements that meet real inputs, and those inputs."""

    kernel: range
    inputs: range


class _Axis(NamedTuple):
    """One spatial axis.

    A dilated input is mostly zeros, and a result meets real inputs with only some of the kernel.
    Which part that is repeats along the axis, so the results fall into phases, and each phase is a
    convolution of the undilated input with a smaller kernel.
    """

    size: int  # Of the result.
    stride: int  # In the undilated input, from one result to the next of its phase.
    phases: Sequence[_Taps]
    span: range  # The inputs that are read. Those outside the real ones are padding.

    @classmethod
    def of(
        cls, size: int, taps: int, stride: int, before: int, dilation: int, spacing: int
    ) -> "_Axis":
        period = min(dilation // math.gcd(stride, dilation), size)
        skip, advance = dilation // math.gcd(spacing, dilation), period * stride // dilation
        phases, ends = [], []
        for phase in range(period):
            origin = phase * stride - before
            first = next((t for t in range(skip) if (origin + t * spacing) % dilation == 0), taps)
            kernel, step = range(first, taps, skip), skip * spacing // dilation
            start = (origin + first * spacing) // dilation
            phases.append(_Taps(kernel, inputs := range(start, start + len(kernel) * step, step)))
            ends += [start, inputs[-1] + (size - 1 - phase) // period * advance] if kernel else []
        return cls(size, advance, phases, range(min(ends, default=0), max(ends, default=0) + 1))


def describe(eqn: JaxprEqn, lhs: Value, rhs: Value) -> Product | None:
    """Returns `None` if an operand's view is not strided along the axes that need it."""
    (lhs_batch, lhs_feature, *lhs_space), rhs_spec, out_spec = eqn.params["dimension_numbers"]
    (rhs_output, rhs_feature, *rhs_space), (out_batch, out_feature, *out_space) = rhs_spec, out_spec
    x, kernel = lhs.view.axes, rhs.view.axes
    grouped = lhs_batch if eqn.params["batch_group_count"] > 1 else lhs_feature
    groups = eqn.params["batch_group_count"] * eqn.params["feature_group_count"]
    x_split = x[grouped].split(x[grouped].size // groups)
    kernel_split = kernel[rhs_output].split(kernel[rhs_output].size // groups)
    strided = [*(x[i] for i in lhs_space), *(kernel[i] for i in rhs_space)]
    if not (x_split and kernel_split) or any(len(axis.loops) > 1 for axis in strided):
        return None
    (x_groups, within), (kernel_groups, outputs) = x_split, kernel_split
    batch, features = (within if axis == grouped else x[axis] for axis in (lhs_batch, lhs_feature))
    axes = _spatial_axes(eqn)

    # A pixel holds the features, and the batch is outermost. In a filter's gradient they swap
    # roles: its "batch" is the layer's input channels, and its "features" are the examples.
    is_swapped = is_filter_gradient(eqn)
    outer, channels = (features, batch) if is_swapped else (batch, features)
    by_column = groups > 1 and outputs.size < _FEW_OUTPUTS
    lanes = [*x_groups.loops, (outputs.size, 0)] if by_column else []
    sheets = Walk(()) if by_column else x_groups
    images = [(count, 0, count, stride) for count, stride in (*sheets.loops, *outer.loops)]
    for axis, i in zip(axes, lhs_space, strict=True):
        images.append((len(axis.span), -axis.span.start, *x[i].inner))
    pixel = Walk.of([*channels.loops, *lanes], lhs.view.start)

    is_inside = all(before <= 0 and size - before <= count for size, before, count, _ in images)
    if is_inside and channels.inner[1] == 1 and not by_column:  # It is read where it lies.
        spatial, images = [x[i].inner[1] for i in lhs_space], []
        start = lhs.view.start + sum(a.span.start * n for a, n in zip(axes, spatial, strict=True))
    else:
        sizes = [sheets.size, outer.size, *(len(axis.span) for axis in axes), channels.size]
        sheets, outer, *lines, channels, _ = View.dense([*sizes, Walk.of(lanes).size]).axes
        spatial, start = [line.inner[1] for line in lines], 0
        images = images or [(1, 0, 1, 0)]

    def arranged(space: list[Loop], whole: Walk, *, is_rows: bool) -> list[Loop]:
        is_outermost = is_rows != is_swapped
        return [*whole.loops, *space] if is_outermost else [*space, *whole.loops]

    def depth(phase: Sequence[_Taps]) -> tuple[Walk, Walk]:
        inputs = [(t.inputs, -a.span.start) for t, a in zip(phase, axes, strict=True)]
        taps = [(t.kernel, 0) for t in phase]
        kernel_strides = [kernel[i].inner[1] for i in rhs_space]
        sides = (
            (inputs, spatial, outer if is_swapped else channels),
            (taps, kernel_strides, kernel[rhs_feature]),
        )
        a, b = (
            Walk.of(
                arranged(
                    [(len(r), r.step * n) for (r, _), n in zip(ranges, strides, strict=True)],
                    whole,
                    is_rows=False,
                ),
                sum((r.start + shift) * n for (r, shift), n in zip(ranges, strides, strict=True)),
            )
            for ranges, strides, whole in sides
        )
        return a, b

    windows = [(axis.size, axis.stride * n) for axis, n in zip(axes, spatial, strict=True)]
    across = channels if is_swapped else outer
    phases = list(map(depth, itertools.product(*(axis.phases for axis in axes))))
    rows, periods = Walk.of(arranged(windows, across, is_rows=True)), []
    if len(phases) > 1:
        rows = Walk(tuple(arranged(windows, across, is_rows=True)))
        counts, ones = [len(axis.phases) for axis in axes], [1] * len(across.loops)
        periods = [*counts, *ones] if is_swapped else [*ones, *counts]
    columns = kernel[rhs_output] if by_column else outputs
    b_sheets = Walk(() if by_column else kernel_groups.loops, rhs.view.start)
    within = lhs.view.in_memory_order([lhs_feature, *lhs_space])
    slices = (
        lhs.view.walk([lhs_batch, *within]).slices(lhs.node.size) if grouped != lhs_batch else 1
    )
    return Product(
        atom=eqn.outvars[0],
        order=[*([*out_space, out_batch] if is_swapped else [out_batch, *out_space]), out_feature],
        a=lhs.node,
        b=rhs.node,
        words=products.words(
            sheets=(sheets._replace(start=start), b_sheets),
            rows=rows,
            columns=columns,
            phases=phases,
            periods=periods,
            by_column=by_column,
            images=images,
            channels=pixel,
        ),
        columns=columns.size,
        depth=sum(a.size for a, _ in phases),
        slices=1 if is_swapped or sheets.size > 1 else math.gcd(slices, batch.size),
        groups=sheets.size,
    )


def is_filter_gradient(eqn: JaxprEqn) -> bool:
    """Guesses it from the order of the operand's axes, or else from the size of the kernel."""
    (batch, feature, *_), (_, _, *rhs_space), (_, _, *out_space) = eqn.params["dimension_numbers"]
    kernel, result = eqn.invars[1].aval.shape, eqn.outvars[0].aval.shape  # type: ignore[union-attr]
    is_large = math.prod(kernel[i] for i in rhs_space) > math.prod(result[i] for i in out_space)
    return bool(feature < batch or (is_large and math.prod(kernel[i] for i in rhs_space) > 49))


def _spatial_axes(eqn: JaxprEqn) -> list[_Axis]:
    _, (_, _, *rhs_space), (_, _, *out_space) = eqn.params["dimension_numbers"]
    kernel, result = eqn.invars[1].aval.shape, eqn.outvars[0].aval.shape  # type: ignore[union-attr]
    fields = (
        [result[axis] for axis in out_space],
        [kernel[axis] for axis in rhs_space],
        eqn.params["window_strides"],
        [before for before, _ in eqn.params["padding"]],
        eqn.params["lhs_dilation"],
        eqn.params["rhs_dilation"],
    )
    return [_Axis.of(*map(int, values)) for values in zip(*fields, strict=True)]
