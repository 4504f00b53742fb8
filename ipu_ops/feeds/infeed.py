"""The queue that feeds a dataset to a running program."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

from jax.core import ShapedArray

from ipu_ops import errors
from ipu_ops.feeds.arguments import check_replication_factor, check_source, queue_options
from ipu_ops.feeds.prefetch import Prefetcher, PrefetchingQueue
from ipu_ops.feeds.reader import Elements
from ipu_ops.feeds.staging import ElementSpec
from ipu_ops.lowering.primitives import dequeue_p
from ipu_ops.tracing.calls import spread
from ipu_ops.tracing.frames import Feed, current_frame
from ipu_ops.tracing.values import Op


class IPUInfeedQueue(PrefetchingQueue):
    """Feeds a dataset to device code, reading ahead on a background thread.

    Step t of replica r gets element `t * replicas + r`. The queue keeps its position across
    loops, programs and runs, and reading ahead never loses an element.

    >>> from ipu_ops import Dataset, compile, repeat
    >>> queue = IPUInfeedQueue(Dataset.range(100))
    >>> compile(lambda: repeat(4, lambda total, x: total + x, [0], queue))
    [array(6, dtype=int32)]

    The arguments after `dataset` are `(device_ordinal, prefetch_depth, optimise_latency)`, or in
    the older form `(feed_name, device_ordinal, replication_factor, data_to_prefetch,
    prefetch_depth)`. `replication_factor` must equal the program's number of replicas, and
    `feed_name` appears in errors. The others have no effect.

    Args:
        dataset: A `Dataset`, or any iterable of nests of arrays.
    """

    def __init__(self, dataset: Iterable[Any], *args: Any, **kwargs: Any) -> None:
        options = infeed_options(args, kwargs)
        check_source(dataset)
        self._dataset = dataset
        self._label = f"Infeed {options['feed_name']!r}" if "feed_name" in options else "The infeed"
        self._replication_factor = options.get("replication_factor")
        self._replicas: int | None = None
        self._prefetcher: Prefetcher | None = None
        self._is_deleted = False
        self._dequeued = False

    @property
    def initializer(self) -> Op:
        """Reading this property restarts the queue from its first element.

        A new queue works without this. If the dataset is an iterator, which cannot restart, the
        queue continues from the iterator's next element.
        """
        if self._prefetcher is not None:
            self._prefetcher.release()
        self._prefetcher, self._is_deleted = Prefetcher.of(self._dataset), False
        return Op()

    @property
    def deleter(self) -> Op:
        """Reading this property stops the queue's thread and frees its buffer."""
        if self._prefetcher is None:
            raise errors.NotFoundError(
                f"{self._label} is not running, so there is nothing to delete."
            )
        self._prefetcher.release()
        self._prefetcher, self._is_deleted = None, True
        return Op()

    @property
    def number_of_tuple_elements(self) -> int:
        """The number of arguments that each element supplies to a loop body."""
        spec = self._reader().spec
        args, keywords = spread(spec.tree.unflatten(spec.leaves))
        return len(args) + len(keywords)

    @property
    def dequeued(self) -> bool:
        """Whether any program has read from the queue."""
        return self._dequeued

    def get_next(self) -> NoReturn:
        raise ValueError(
            "An infeed has no `get_next`. Pass it as the `infeed_queue` of `repeat`, or call "
            "`next(queue)` in device code."
        )

    def _dequeue(self) -> Any:
        if not current_frame():
            raise RuntimeError(
                "Reading an infeed works only in device code, so pass it to `strategy.run` or "
                "`repeat`. In a strategy's scope `iter(dataset)` and `for` make an infeed too. To "
                "read a dataset on the host there, use `dataset.as_numpy_iterator()`."
            )
        self._dequeued = True
        reader = self._reader()
        identity = reader if reader.is_one_shot else self  # Two queues may share one iterator.
        return dequeue(identity, _QueueFeed(self, reader.spec), reader.spec)

    def __next__(self) -> Any:
        return self._dequeue()

    def _reader(self, replicas: int | None = None, *, entropy: int | None = None) -> Prefetcher:
        """Returns the queue's `Prefetcher`. If it has none, makes one with the seed `entropy`.

        Raises `FailedPreconditionError` if the queue is deleted or has another number of replicas.
        """
        if replicas is not None:
            check_replication_factor(self._replication_factor, replicas, self._label)
            if self._replicas not in (None, replicas):
                raise errors.FailedPreconditionError(
                    f"{self._label} feeds a program with {self._replicas} replicas, so it cannot "
                    f"also feed one with {replicas}. Make a queue for each."
                )
            self._replicas = replicas
        if self._is_deleted:
            raise errors.FailedPreconditionError(
                f"{self._label} was deleted. Use its `initializer` to start it again."
            )
        if self._prefetcher is None:
            self._prefetcher = Prefetcher.of(self._dataset, entropy=entropy)
        return self._prefetcher


def infeed_options(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Checks the arguments of `IPUInfeedQueue` that follow the dataset, and names them."""
    old = "device_ordinal", "replication_factor", "data_to_prefetch", "prefetch_depth"
    new = "device_ordinal", "prefetch_depth", "optimise_latency"
    return queue_options(args, kwargs, old=("feed_name", *old), new=new)


def started_infeed(dataset: Iterable[Any]) -> IPUInfeedQueue:
    """Returns an initialized queue of `dataset`, for `iter(dataset)` in an `IPUStrategy` scope."""
    if current_frame():  # A `for` loop would be traced for ever: an infeed has no known end.
        raise RuntimeError(
            "A dataset cannot be iterated inside `strategy.run`. Pass `iter(dataset)` in as an "
            "argument, and read it with `next` or as the `infeed_queue` of `repeat`."
        )
    queue = IPUInfeedQueue(dataset)
    queue._reader()
    return queue


def dequeue(queue: object, feed: Feed, spec: ElementSpec) -> Any:
    """Reads one input element while a program is traced, and returns it as a nest of tracers.

    Args:
        queue: Identifies the input. All reads with the same object share one stream of elements.
        feed: An object whose `connect(replicas)`, called before each run, returns the elements,
            usually as `Prefetcher.elements(spec)`.
        spec: The structure, shapes and dtypes of one replica's element.
    """
    frame = current_frame()
    assert frame is not None
    frame.require_innermost("read an infeed")
    avals = tuple(ShapedArray(leaf.shape, leaf.dtype) for leaf in spec.leaves)
    index = frame.tracing.feed_index(queue, feed)
    return spec.tree.unflatten(dequeue_p.bind(feed=index, avals=avals))


@dataclasses.dataclass(frozen=True)
class _QueueFeed:
    queue: IPUInfeedQueue
    spec: ElementSpec

    def connect(self, replicas: int) -> Elements:
        return self.queue._reader(replicas).elements(self.spec, self.queue._label)
