"""Describes a convolution, or either of its gradients, to the product kernel.

The kernel copies the pixels that a task needs, with their padding, into the cache. In that dense
array the offset of an input is that of its window plus that of its place in the window, so the
convolution is a matrix product with rows for the windows and depth for the places.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn

from ipu_ops.tuned import products
from ipu_ops.tuned.atoms import shape_of
from ipu_ops.tuned.nodes import Product, Value
from ipu_ops.tuned.walks import View, Walk

_FEW_OUTPUTS = 8  # With fewer in a group, the groups share a vector.
_SHALLOW, _MANY_PHASES = 64, 16


class _Taps(NamedTuple):
    """For a phase's first result, the kernel's elements that meet real inputs, and those inputs."""

    kernel: range
    inputs: range  # Counted from the start of the axis's span.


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
        step, kernels, starts, ends = skip * spacing // dilation, [], [], []
        for phase in range(period):
            origin = phase * stride - before
            first = next((t for t in range(skip) if (origin + t * spacing) % dilation == 0), taps)
            kernels.append(kernel := range(first, taps, skip))
            starts.append(start := (origin + first * spacing) // dilation)
            reach = (len(kernel) - 1) * step + (size - 1 - phase) // period * advance
            ends += [start, start + reach] if kernel else []
        span = range(min(ends, default=0), max(ends, default=0) + 1)
        firsts = (start - span.start for start in starts)
        phases = [
            _Taps(k, range(i, i + len(k) * step, step))
            for k, i in zip(kernels, firsts, strict=True)
        ]
        return cls(size, advance, phases, span)


class _Input(NamedTuple):
    """Where the kernel finds a convolution's input: in the operand, or in a padded copy.

    A pixel holds the features, and the batch is outermost. In a filter's gradient they swap roles:
    its "batch" is the layer's input channels, and its "features" are the examples.
    """

    groups: Walk
    outer: Walk
    strides: Sequence[int]  # Of the spatial axes.
    channels: Walk
    images: Sequence[Sequence[int]] = ()  # The axes of `PaddedImages` in `csrc/operands.h`.
    pixel: Walk = Walk(())

    def padded(self, axes: Sequence[_Axis], sizes: Sequence[int], lanes: Walk) -> "_Input":
        """Returns the input whose offsets start where `axes` start to read.

        Args:
            sizes: Of the real input's spatial axes.
            lanes: The innermost loops of each pixel, if the groups share vectors.
        """
        spatial = list(zip(axes, sizes, self.strides, strict=True))
        is_inside = all(axis.span.start >= 0 and axis.span.stop <= n for axis, n, _ in spatial)
        if is_inside and self.channels.inner[1] == 1 and not lanes.loops:
            start = self.groups.start + sum(axis.span.start * stride for axis, _, stride in spatial)
            return self._replace(groups=self.groups._replace(start=start))
        images = [
            (count, 0, count, stride) for count, stride in (*self.groups.loops, *self.outer.loops)
        ]
        images += [(len(axis.span), -axis.span.start, n, stride) for axis, n, stride in spatial]
        pixel = Walk.of([*self.channels.loops, *lanes.loops], self.groups.start)
        shape = [self.groups.size, self.outer.size, *(len(axis.span) for axis in axes)]
        groups, outer, *lines, channels, _ = View.dense(
            [*shape, self.channels.size, lanes.size]
        ).axes
        strides = [line.inner[1] for line in lines]
        return _Input(groups, outer, strides, channels, images or [(1, 0, 1, 0)], pixel)


def is_worthwhile(eqn: JaxprEqn) -> bool:
    """A result with few channels leaves most lanes idle. XLA can then use them for positions."""
    kernel, (outputs, *_) = shape_of(eqn.invars[1]), eqn.params["dimension_numbers"].rhs_spec
    if kernel[outputs] >= _FEW_OUTPUTS:
        return True
    is_shallow = math.prod(kernel) <= _SHALLOW * kernel[outputs]
    return not is_shallow and math.prod(eqn.params["lhs_dilation"]) < _MANY_PHASES


def can_read(eqn: JaxprEqn, lhs: Value, rhs: Value) -> bool:
    """Returns whether the operands' views are strided along the axes that need it."""
    (_, _, *lhs_space), (_, _, *rhs_space), _ = eqn.params["dimension_numbers"]
    spatial = [*(lhs.view.axes[i] for i in lhs_space), *(rhs.view.axes[i] for i in rhs_space)]
    return all(_groups(eqn, lhs, rhs)) and all(len(axis.loops) <= 1 for axis in spatial)


def describe(eqn: JaxprEqn, lhs: Value, rhs: Value) -> Product:
    (_, _, *lhs_space), (rhs_output, rhs_feature, *rhs_space), out_spec = eqn.params[
        "dimension_numbers"
    ]
    (groups, batch, features), (kernel_groups, outputs) = _groups(eqn, lhs, rhs)
    axes, is_swapped = _spatial_axes(eqn), is_filter_gradient(eqn)
    by_column = groups.size > 1 and outputs.size < _FEW_OUTPUTS
    lanes = Walk.of([*groups.loops, (outputs.size, 0)] if by_column else [])
    if by_column:
        groups, kernel_groups, outputs = Walk(()), Walk(()), rhs.view.axes[rhs_output]
    outer, channels = (features, batch) if is_swapped else (batch, features)
    sizes, strides = _lines(lhs.view, lhs_space)
    x = _Input(groups._replace(start=lhs.view.start), outer, strides, channels)
    x = x.padded(axes, sizes, lanes)

    def depth(whole: Walk, ranges: Iterable[range], strides: Sequence[int]) -> Walk:
        """Returns the walk over the features, and over `ranges` of the spatial axes."""
        pairs = list(zip(ranges, strides, strict=True))
        space = [(len(r), r.step * stride) for r, stride in pairs]
        loops = [*whole.loops, *space] if is_swapped else [*space, *whole.loops]
        return Walk.of(loops, sum(r.start * stride for r, stride in pairs))

    phases = [
        (
            depth(x.outer if is_swapped else x.channels, (t.inputs for t in taps), x.strides),
            depth(
                rhs.view.axes[rhs_feature], (t.kernel for t in taps), _lines(rhs.view, rhs_space)[1]
            ),
        )
        for taps in itertools.product(*(axis.phases for axis in axes))
    ]
    # Each loop over the rows, with its number of phases.
    windows = [
        ((a.size, a.stride * n), len(a.phases)) for a, n in zip(axes, x.strides, strict=True)
    ]
    across = [(loop, 1) for loop in (x.channels if is_swapped else x.outer).loops]
    rows = [*windows, *across] if is_swapped else [*across, *windows]
    loops, periods = tuple(loop for loop, _ in rows), [period for _, period in rows]
    out_batch, out_feature, *out_space = out_spec
    return Product(
        atom=eqn.outvars[0],
        order=[*([*out_space, out_batch] if is_swapped else [out_batch, *out_space]), out_feature],
        a=lhs.node,
        b=rhs.node,
        words=products.words(
            sheets=(x.groups, kernel_groups._replace(start=rhs.view.start)),
            rows=Walk(loops) if len(phases) > 1 else Walk.of(loops),
            periods=periods if len(phases) > 1 else (),
            columns=outputs,
            phases=phases,
            by_column=by_column,
            images=x.images,
            channels=x.pixel,
        ),
        columns=outputs.size,
        depth=sum(a.size for a, _ in phases),
        slices=1 if is_swapped or groups.size > 1 else _examples(eqn, lhs),
        groups=groups.size,
    )


def is_filter_gradient(eqn: JaxprEqn) -> bool:
    """Guesses it from the order of the input's axes. A wrong guess costs only time."""
    batch, feature, *_ = eqn.params["dimension_numbers"].lhs_spec
    return bool(feature < batch)


def _groups(eqn: JaxprEqn, lhs: Value, rhs: Value) -> tuple[Any, Any]:
    """Returns the input's `(groups, batch, features)` and the kernel's `(groups, outputs)`.

    Either is `None` if its view does not divide into groups.
    """
    (batch, feature, *_), (output, *_), _ = eqn.params["dimension_numbers"]
    count = eqn.params["batch_group_count"] * eqn.params["feature_group_count"]
    grouped = batch if eqn.params["batch_group_count"] > 1 else feature
    x, kernel = (
        axis.split(axis.size // count) for axis in (lhs.view.axes[grouped], rhs.view.axes[output])
    )
    return x and (
        x[0],
        *(x[1] if i == grouped else lhs.view.axes[i] for i in (batch, feature)),
    ), kernel


def _lines(view: View, axes: Sequence[int]) -> tuple[list[int], list[int]]:
    """Returns the sizes and the strides of some axes."""
    return [view.axes[axis].size for axis in axes], [view.axes[axis].inner[1] for axis in axes]


def _examples(eqn: JaxprEqn, lhs: Value) -> int:
    """Returns into how many slices of whole examples the input's buffer divides."""
    batch, *others = eqn.params["dimension_numbers"].lhs_spec
    walk = lhs.view.walk([batch, *lhs.view.in_memory_order(others)])
    is_grouped = eqn.params["batch_group_count"] > 1
    return 1 if is_grouped else math.gcd(walk.slices(lhs.node.size), lhs.view.axes[batch].size)


def _spatial_axes(eqn: JaxprEqn) -> list[_Axis]:
    _, (_, _, *rhs_space), (_, _, *out_space) = eqn.params["dimension_numbers"]
    fields = (
        [shape_of(eqn.outvars[0])[axis] for axis in out_space],
        [shape_of(eqn.invars[1])[axis] for axis in rhs_space],
        eqn.params["window_strides"],
        [before for before, _ in eqn.params["padding"]],
        eqn.params["lhs_dilation"],
        eqn.params["rhs_dilation"],
    )
    return [_Axis.of(*map(int, values)) for values in zip(*fields, strict=True)]
