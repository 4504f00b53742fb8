"""The data of one call of `train`, `evaluate` or `predict`."""

import secrets
from collections.abc import Callable
from typing import Any

from ipu_estimator.run_config import RunConfig
from ipu_ops import Dataset, IPUInfeedQueue
from ipu_ops.runtime import ElementSpec, Prefetcher, hosts

_SKIP_AT_ONCE = 16


class Input:
    """Reads what an `input_fn` returns.

    A user's queue goes on from where it stands, and is left running. If it has been used up, it
    starts again.

    Attributes:
        element: The form of a full batch.
        entropy: Fixes the order of unseeded shuffles.
    """

    reader: Prefetcher
    element: ElementSpec
    entropy: int

    def __init__(self, make_source: Callable[[], Any], config: RunConfig) -> None:
        self._make_source, self._config = make_source, config
        self._own_reader: Prefetcher | None = None
        if (depth := config.ipu_run_config.prefetch_depth) is not None:
            IPUInfeedQueue((), prefetch_depth=depth)  # It is only a hint, but a queue checks it.

    def open(self, place: dict[str, Any] | None = None) -> None:
        """Calls `input_fn`, and goes to the place that a checkpoint noted, or to the start."""
        self.close()
        entropy = place["entropy"] if place else self._config.tf_random_seed
        position = place["position"] if place else 0
        self.entropy = (
            hosts.from_chief(secrets.randbits(63)) if entropy is None else entropy % 2**63
        )
        source = self._make_source()
        if isinstance(source, IPUInfeedQueue):
            self._open_queue(source, position)
            return
        self.reader = self._own_reader = Prefetcher(source, entropy=self.entropy)
        self.element = self.reader.spec  # The batch at `position` may be short, or missing.
        if position and isinstance(source, Dataset):
            self.close()
            self.reader = Prefetcher(source, entropy=self.entropy, position=position)
            self._own_reader = self.reader
        else:
            self._skip_to(position)

    def place(self) -> dict[str, Any]:
        """Where training stands in the data, as JSON values that `open` can return to."""
        return {"entropy": self.entropy, "position": self.reader.position}

    def stop_waiting(self) -> None:
        """Lets a source that is quiet for a second count as ended. Safe in a signal handler."""
        if hasattr(self, "reader"):
            self.reader.is_patient = False

    def resume_waiting(self) -> None:
        if hasattr(self, "reader"):
            self.reader.is_patient = True

    def close(self) -> None:
        self.resume_waiting()
        if self._own_reader:
            self._own_reader.close()

    def _open_queue(self, queue: IPUInfeedQueue, position: int) -> None:
        replicas = self._config.ipu_run_config.num_replicas
        self.reader = queue._reader(replicas, entropy=self.entropy, position=position)
        if not position and self.reader.position and self.reader.spec_at(0) is None:
            _ = queue.initializer
            self.reader = queue._reader(replicas)
        self.element = self.reader.spec

    def _skip_to(self, position: int) -> None:
        """Reads on, since an iterator cannot be opened a second time."""
        reader = self.reader
        while reader.position < position and (element := reader.spec_at(0)):
            count, _ = reader.peek(min(position - reader.position, _SKIP_AT_ONCE), element)
            reader.advance(count)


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
