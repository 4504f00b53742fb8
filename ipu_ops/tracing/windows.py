"""What a step knows of an accumulation window that is not all full batches of one shape."""

import dataclasses
from collections.abc import Hashable
from typing import Any, Self

import jax
import jax.numpy as jnp


@dataclasses.dataclass(frozen=True)
class UnevenWindow:
    """A step's place in a window whose batches differ in shape, or that the data cuts short.

    Attributes:
        examples: How many each step of the window has, on all replicas. It is 0 past the data.
        step: The number of this step in the window.
        buffers: The cells of a pipeline, which the programs for all shapes of batch share.
    """

    examples: jax.Array
    step: jax.Array
    buffers: dict[Hashable, Any]

    @property
    def is_last(self) -> jax.Array:
        return self.step + 1 == jnp.count_nonzero(self.examples)

    def grouped(self, count: int) -> Self:
        """The same window, with each `count` steps taken as one."""
        examples = self.examples.reshape(-1, count).sum(1)
        return dataclasses.replace(self, examples=examples, step=self.step // count)

    def share(self, count: int) -> jax.Array:
        """This step's part of the examples in its group of `count` steps."""
        group = self.grouped(count)
        return self.examples[self.step] / group.examples[group.step]
