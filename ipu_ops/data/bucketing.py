"""Implements `Dataset.bucket_by_sequence_length`."""

import bisect
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ipu_ops import arguments
from ipu_ops.data import batching
from ipu_ops.data.blocks import Block
from ipu_ops.data.elements import Nest, Signature, call
from ipu_ops.data.plans import UNKNOWN, DatasetPlan
from ipu_ops.data.streams import Stream
from ipu_ops.errors import InvalidArgumentError


@dataclasses.dataclass
class Buckets:
    """The arguments of `bucket_by_sequence_length`, in their order."""

    length_of: Callable[..., Any]
    boundaries: Sequence[int]
    sizes: Sequence[int]
    shapes: Nest
    values: Nest
    pads_to_boundary: bool
    no_padding: bool
    drop_remainder: bool

    def __post_init__(self) -> None:
        self.boundaries = [arguments.integer("bucket_boundaries", x) for x in self.boundaries]
        self.sizes = [arguments.integer("bucket_batch_sizes", x, 1) for x in self.sizes]
        if any(a >= b for a, b in itertools.pairwise(self.boundaries)):
            raise ValueError(f"`bucket_boundaries` must increase, but got {self.boundaries}.")
        if len(self.sizes) != len(self.boundaries) + 1:
            raise ValueError(
                f"{len(self.boundaries)} `bucket_boundaries` make {len(self.boundaries) + 1} "
                f"buckets, but there are {len(self.sizes)} `bucket_batch_sizes`."
            )

    def plan(self, source: DatasetPlan) -> DatasetPlan:
        """Returns the plan that batches the elements of `source`."""

        def infer() -> Signature:
            element = source.infer()
            shapes = iter(self._shapes(element, source.declared))
            return element.reshape(lambda _: (None, *next(shapes)))

        plan = source.transformed(
            lambda blocks: self._batches(blocks, source.declared),
            length=UNKNOWN,
            declared=None,
            infer=infer,
            in_memory=False,
        )
        return plan.with_recipe("buckets", self.boundaries, self.sizes)

    def _batches(self, blocks: Iterator[Block], declared: Signature | None) -> Stream:
        waiting: list[list[Block]] = [[] for _ in self.sizes]
        for block in blocks:
            for single, element in zip(block.split(), block.elements(), strict=True):
                bucket = bisect.bisect_right(self.boundaries, self._length(element))
                waiting[bucket].append(single)
                if len(waiting[bucket]) == self.sizes[bucket]:
                    yield self._batch(waiting[bucket], bucket, declared)
                    waiting[bucket] = []
        for bucket, parts in enumerate(waiting):
            if parts and not self.drop_remainder:
                yield self._batch(parts, bucket, declared)

    def _length(self, element: Nest) -> int:
        length = arguments.integer("element_length_func(element)", call(self.length_of, element))
        if self.pads_to_boundary and length >= max(self.boundaries, default=0):
            raise InvalidArgumentError(
                f"An element has length {length}, but with `pad_to_bucket_boundary` all must be "
                f"shorter than the last of the boundaries {self.boundaries}. Add a larger one."
            )
        return length

    def _batch(self, parts: Sequence[Block], bucket: int, declared: Signature | None) -> Block:
        if self.no_padding:
            return batching.stack(parts, len(parts))
        if not self.pads_to_boundary:
            return batching.pad(parts, self.shapes, self.values)
        longest, tree = max(self.boundaries[bucket] - 1, 1), parts[0].tree
        shapes = self._shapes(parts[0].signature, declared)
        padded: list[Any] = [
            [longest if size is None else size for size in shape] for shape in shapes
        ]
        if self.shapes is not None and not declared:  # Nothing says which axes of the others vary.
            given = batching.given_shapes(tree, self.shapes)
            padded = [None if x is None else y for x, y in zip(given, padded, strict=True)]
        return batching.pad(parts, tree.unflatten(padded), self.values)

    def _shapes(self, element: Signature, declared: Signature | None) -> list[Sequence[int | None]]:
        """Returns the shape of each leaf of an element, with `None` for the axes that vary."""
        known = declared or element.reshape(lambda shape: (None,) * len(shape))
        is_guess = not declared and self.shapes is None
        if is_guess and self.pads_to_boundary and sum(len(x.shape) for x in known.leaves) > 1:
            raise ValueError(
                f"It is unclear which axes of {element} to pad to the bucket's boundary. Pass "
                "`padded_shapes`, with `None` for each of them. A dict may leave out other keys."
            )
        signature = batching.padded_signature(known, self.shapes)
        return [[n if isinstance(n, int) else None for n in x.shape] for x in signature.leaves]
