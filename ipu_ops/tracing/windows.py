"""Gradient accumulation over batches that differ in size, or that end early."""

import dataclasses
from collections.abc import Hashable
from typing import Any, Self

import jax
import jax.numpy as jnp


@dataclasses.dataclass(frozen=True)
class UnevenWindow:
    """The steps of one weight update, if their batches differ in shape or the data ends early.

    Such a group of steps is called a window. This object also says which of them is running.

    Attributes:
        examples: The number of examples in each step, over all replicas; 0 after the data ends.
        step: The index of this step in the window.
        buffers: A pipeline's temporary storage, which the programs for all batch shapes share.
    """

    examples: jax.Array
    step: jax.Array
    buffers: dict[Hashable, Any]

    @property
    def is_last(self) -> jax.Array:
        return self.step + 1 == jnp.count_nonzero(self.examples)

    def grouped(self, count: int) -> Self:
        """Returns the window with every `count` consecutive steps merged into one."""
        examples = self.examples.reshape(-1, count).sum(1)
        return dataclasses.replace(self, examples=examples, step=self.step // count)

    def share(self, count: int) -> jax.Array:
        """Returns this step's fraction of the examples in its group of `count` steps."""
        group = self.grouped(count)
        return self.examples[self.step] / group.examples[group.step]
