"""The data of one call of `train`, `evaluate` or `predict`."""

import secrets
from typing import Any

from ipu_ops import IPUInfeedQueue
from ipu_ops.runtime import ElementSpec, Prefetcher


class Input:
    """Reads what an `input_fn` returned.

    A user's queue goes on from where it stands, and is left running. If it has been used up, it
    starts again.

    Args:
        entropy: Fixes the order of unseeded shuffles. The default is a new order.
        position: How many elements to skip.
    """

    def __init__(
        self, source: Any, *, replicas: int, entropy: int | None = None, position: int = 0
    ) -> None:
        self._source, self._replicas = source, replicas
        self._is_queue = isinstance(source, IPUInfeedQueue)
        self.entropy = secrets.randbits(63) if entropy is None else entropy % 2**63
        if self._is_queue:
            self.reader = source._reader(replicas, entropy=self.entropy, position=position)
            if not position and self.reader.position and self.reader.spec_at(0) is None:
                self.restart()
        else:
            self.reader = Prefetcher(source, entropy=self.entropy, position=position)

    def restart(self) -> None:
        if self._is_queue:
            _ = self._source.initializer
            self.reader = self._source._reader(self._replicas)
        else:
            self.reader.close()
            self.reader = Prefetcher(self._source, entropy=self.entropy)

    def close(self) -> None:
        if not self._is_queue:
            self.reader.close()


def examples_in(spec: ElementSpec) -> int:
    """The size of a batch: the leading dimension of its first array that has one."""
    return next((leaf.shape[0] for leaf in spec.leaves if leaf.shape), 1)


def check_batch(found: ElementSpec, full: ElementSpec) -> None:
    """Raises unless an element differs from a full one in its batch size alone."""

    def form(spec: ElementSpec) -> Any:
        return spec.tree, [(leaf.ndim, leaf.shape[1:], leaf.dtype) for leaf in spec.leaves]

    if form(found) != form(full):
        raise ValueError(
            f"The data's elements must have static shapes and dtypes, apart from a short batch, "
            f"but {full} is followed by {found}. Pad or cast them to one form."
        )
