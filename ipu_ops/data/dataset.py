"""`Dataset`: the familiar input pipeline of `tf.data`, on NumPy."""

import builtins
import contextlib
import contextvars
import functools
import itertools
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from ipu_ops import arguments
from ipu_ops.contexts import setting
from ipu_ops.data import batching, plans, seeking, shuffling, sources, streams
from ipu_ops.data.blocks import Block
from ipu_ops.data.elements import Nest, NominalSize, as_dtype, call, flatten
from ipu_ops.data.plans import UNKNOWN, DatasetPlan
from ipu_ops.data.shuffling import PassKey
from ipu_ops.data.streams import Stream

# TensorFlow takes the number of cores, which would make the order depend on the machine.
_DEFAULT_CYCLE_LENGTH = 4

_make_iterator = contextvars.ContextVar[Callable[["Dataset"], Any] | None]("iterator", default=None)


class Dataset:
    """A sequence of elements, each a nest of NumPy arrays, that can be read many times.

    Start from a static method such as `from_tensor_slices`. Each transformation returns a new
    dataset, and nothing runs until one is read. Tuples and dicts nest arrays, but a list is
    converted to one array.

    >>> [batch.tolist() for batch in Dataset.range(3).repeat(2).batch(2)]
    [[0, 1], [2, 0], [1, 2]]
    """

    def __init__(self, plan: DatasetPlan) -> None:
        if not isinstance(plan, DatasetPlan):
            raise TypeError("Make a dataset with `Dataset.from_tensor_slices` or `from_generator`.")
        self._plan = plan

    @staticmethod
    def from_tensor_slices(tensors: Nest) -> "Dataset":
        """Slices a nest of arrays along their first axis. Contiguous arrays are not copied.

        >>> Dataset.from_tensor_slices(({"x": np.zeros((5, 3))}, [0, 1, 0, 1, 1])).element_spec
        ({'x': float64[3]}, int32[])
        """
        return Dataset(sources.from_slices(tensors))

    @staticmethod
    def from_tensors(tensors: Nest) -> "Dataset":
        """Makes a dataset whose only element is `tensors`, a nest of arrays."""
        return Dataset(sources.from_block(Block.of_element(tensors)))

    @staticmethod
    def from_generator(
        generator: Callable[..., Iterable[Any]],
        output_types: Nest = None,
        output_shapes: Nest = None,
        args: Iterable[Any] | None = None,
        output_signature: Nest = None,
    ) -> "Dataset":
        """Makes a dataset of copies of what `generator(*args)` yields. Each epoch calls it anew.

        Args:
            generator: Any callable that returns an iterable.
            output_types: A nest of dtypes to convert the elements to.
            output_shapes: A nest of shapes to check them against. `None` is a size that varies.
            args: The arguments of `generator`.
            output_signature: Replaces `output_types` and `output_shapes` with one nest of objects
                that have a `shape` and a `dtype`.
        """
        if not callable(generator):
            raise TypeError(
                f"`generator` must be callable, but got a {type(generator).__name__}. "
                "Pass the function itself, or `lambda: iterable`."
            )
        make = functools.partial(generator, *(() if args is None else args))
        return Dataset(sources.from_generator(make, output_types, output_shapes, output_signature))

    @staticmethod
    def range(*args: int, output_type: Any = np.int64) -> "Dataset":
        """Makes a dataset of the integers in Python's `range(*args)`."""
        return Dataset(sources.from_range(builtins.range(*args), as_dtype(output_type)))

    @staticmethod
    def zip(*args: Nest, datasets: Nest = None) -> "Dataset":
        """Zips a nest of datasets, stopping at the shortest. `zip(a, b)` is `zip((a, b))`."""
        if datasets is None:
            datasets = args[0] if len(args) == 1 else args
        leaves, tree = flatten(tuple(datasets) if isinstance(datasets, list) else datasets)
        if not leaves:
            raise ValueError("`zip` needs at least one dataset.")
        return Dataset(plans.zipped(tree, [plan_of(x, "Each input of `zip`") for x in leaves]))

    def repeat(self, count: int | None = None) -> "Dataset":
        """Repeats the dataset `count` times. `None` or -1 repeats a non-empty dataset for ever."""
        times = None if count is None or count == -1 else arguments.integer("count", count, 0)
        return Dataset(plans.repeated(self._plan, times).with_recipe("repeat", times))

    def shuffle(
        self, buffer_size: int, seed: int | None = None, reshuffle_each_iteration: bool = True
    ) -> "Dataset":
        """Shuffles by drawing each element at random from a buffer of `buffer_size` elements.

        Args:
            buffer_size: At least the dataset's length for a uniform shuffle.
            seed: Makes each epoch's order reproducible from one run of the script to the next.
            reshuffle_each_iteration: Whether each epoch and each `iter` has a new order. If false
                there is one order, the same in every run even without a seed.
        """
        plan, size = self._plan, arguments.integer("buffer_size", buffer_size, minimum=1)
        seed = None if seed is None else arguments.integer("seed", seed)
        reshuffle = reshuffle_each_iteration in (True, None)
        make_rng = functools.partial(PassKey.generator, seed=seed, reshuffle=reshuffle)

        def open(key: PassKey) -> Stream:
            rng = make_rng(key)
            return plans.pipe(plan.open(key.salted(0)), lambda b: shuffling.shuffle(b, size, rng))

        counters = plan.pass_counters | ({itertools.count()} if reshuffle else set())
        seek = plan.seek_through(seeking.shuffle, plan.length, size, make_rng)
        shuffled = plan.replace(open=open, seek=seek, pass_counters=counters)
        return Dataset(shuffled.with_recipe("shuffle", size, seed, reshuffle))

    def batch(
        self,
        batch_size: int,
        drop_remainder: bool = False,
        num_parallel_calls: int | None = None,
        deterministic: bool | None = None,
    ) -> "Dataset":
        """Stacks consecutive elements. The last batch may be short, unless `drop_remainder`."""
        size = arguments.integer("batch_size", batch_size, minimum=1)
        plan = self._plan.with_grouping(size, lambda b: batching.batch(b, size, drop_remainder))
        return _batched(plan, size, drop_remainder)

    def padded_batch(
        self,
        batch_size: int,
        padded_shapes: Nest = None,
        padding_values: Nest = None,
        drop_remainder: bool = False,
    ) -> "Dataset":
        """Stacks consecutive elements, after padding the end of each axis.

        >>> words = Dataset.from_generator(lambda: [[1], [2, 3]])
        >>> [batch.tolist() for batch in words.padded_batch(2, padded_shapes=[3])]
        [[[1, 0, 0], [2, 3, 0]]]

        Args:
            batch_size: The number of elements in a full batch.
            padded_shapes: A shape for each leaf. A size of `None` or -1 pads that axis to its
                largest size in the batch.
            padding_values: One scalar, or one for each leaf. The default is zero.
            drop_remainder: Whether to leave out a short last batch.
        """
        size = arguments.integer("batch_size", batch_size, minimum=1)
        plan = self._plan.with_grouping(
            size,
            lambda b: batching.padded_batch(b, size, drop_remainder, padded_shapes, padding_values),
        ).with_signature(lambda signature: batching.padded_signature(signature, padded_shapes))
        return _batched(plan, size, drop_remainder)

    def unbatch(self) -> "Dataset":
        """Splits each element along its first axis, so that each row becomes an element."""
        plan = self._plan.with_signature(batching.unbatched_signature)
        declared = self._plan.declared
        size = declared.leaves[0].shape[0] if declared and declared.leaves else None
        if isinstance(size, int):
            length = size and size * plan.length
        else:
            length = plan.length if plan.length in (0, math.inf) else UNKNOWN
        return Dataset(plan.transformed(batching.unbatch, length=length))

    def map(
        self,
        map_func: Callable[..., Nest],
        num_parallel_calls: int | None = None,
        deterministic: bool | None = None,
    ) -> "Dataset":
        """Replaces each element with `map_func(element)`, computed in order on the host.

        `map_func` gets a copy of the element, unpacked into arguments if the element is a tuple.
        If `map_func` returns a list, the list becomes a tuple.
        """
        return Dataset(plans.mapped(self._plan, _function("map_func", map_func)))

    def filter(self, predicate: Callable[..., Any]) -> "Dataset":
        """Keeps the elements for which `predicate` is true."""
        _function("predicate", predicate)
        plan = self._plan.transformed(lambda blocks: streams.select(blocks, predicate))
        return Dataset(plan.replace(length=UNKNOWN, in_memory=False))

    def flat_map(self, map_func: Callable[..., "Dataset"]) -> "Dataset":
        """Maps each element to a dataset with `map_func`, and concatenates those datasets."""
        return self.interleave(map_func, cycle_length=1, block_length=sys.maxsize)

    def interleave(
        self,
        map_func: Callable[..., "Dataset"],
        cycle_length: int | None = None,
        block_length: int | None = None,
        num_parallel_calls: int | None = None,
        deterministic: bool | None = None,
    ) -> "Dataset":
        """Maps each element to a dataset, and reads several of those datasets in turn.

        Args:
            map_func: Returns a dataset.
            cycle_length: How many datasets are open at once. The default is 4.
            block_length: How many elements are read in a turn. The default is 1.
            num_parallel_calls: Has no effect.
            deterministic: Has no effect: the order is always the same.
        """
        _function("map_func", map_func)
        if cycle_length is None or cycle_length == -1:
            cycle_length = _DEFAULT_CYCLE_LENGTH
        cycle = arguments.integer("cycle_length", cycle_length, minimum=1)
        block = 1 if block_length is None else arguments.integer("block_length", block_length, 1)

        def expand(element: Nest) -> DatasetPlan:
            return plan_of(call(map_func, element), "The result of `map_func`")

        return Dataset(plans.interleaved(self._plan, expand, cycle, block))

    def take(self, count: int) -> "Dataset":
        """Keeps the first `count` elements. A `count` of -1 keeps them all."""
        count = arguments.integer("count", count, minimum=-1)
        if count == -1:
            return self
        length = plans.shortest([self._plan.length, count])
        whole = plans.splittable(self._plan, count)
        seek = whole.seek_through(seeking.take, count)
        plan = whole.transformed(lambda b: streams.take(b, count), length=length, seek=seek)
        return Dataset(plan.with_recipe("take", count))

    def skip(self, count: int) -> "Dataset":
        """Leaves out the first `count` elements. A `count` of -1 leaves them all out."""
        count = arguments.integer("count", count, minimum=-1)
        if count == -1:
            return self.take(0)
        length = 0 if self._plan.length <= count else self._plan.length - count
        whole = plans.splittable(self._plan, count)
        seek = whole.seek_through(seeking.stride, count, 1)
        plan = whole.transformed(lambda b: streams.skip(b, count), length=length, seek=seek)
        return Dataset(plan.with_recipe("skip", count))

    def shard(self, num_shards: int, index: int) -> "Dataset":
        """Keeps every `num_shards`-th element, starting with the element at position `index`."""
        step = arguments.integer("num_shards", num_shards, minimum=1)
        start = arguments.integer("index", index)
        if not 0 <= start < step:
            raise ValueError(f"`index` must be from 0 to {step - 1}, but is {start}.")
        length = plans.divide(self._plan.length - start, step, round_up=True)
        seek = self._plan.seek_through(seeking.stride, start, step)
        plan = self._plan.transformed(lambda blocks: streams.shard(blocks, step, start))
        return Dataset(plan.replace(length=length, seek=seek).with_recipe("shard", step, start))

    def concatenate(self, dataset: "Dataset") -> "Dataset":
        """Appends the elements of `dataset`, which must have the same structure and dtypes."""
        return Dataset(plans.concatenated(self._plan, plan_of(dataset)))

    def enumerate(self, start: int = 0) -> "Dataset":
        """Replaces each element with `(index, element)`. The int64 index counts from `start`."""
        start = arguments.integer("start", start)
        numbers = sources.from_range(builtins.range(start, start + 2**62), np.dtype(np.int64))
        return Dataset.zip(Dataset(numbers.replace(length=math.inf)), self)

    def cache(self, filename: object = "") -> "Dataset":
        """Keeps the elements in memory after the first full pass. `filename` must be empty."""
        if filename not in ("", b"", None):
            raise NotImplementedError(
                f"A dataset cannot be cached in a file, but got {filename!r}. Use `cache()` for a "
                "cache in memory, or save the arrays and open them with `np.load(mmap_mode='r')`."
            )
        return Dataset(plans.cached(self._plan))

    def prefetch(self, buffer_size: int | None) -> "Dataset":
        """Returns the dataset unchanged: input queues always read ahead in the background."""
        return self

    def with_options(self, options: object) -> "Dataset":
        """Returns the dataset unchanged. It exists for programs ported from `tf.data`."""
        return self

    @property
    def element_spec(self) -> Nest:
        """The `shape` and `dtype` of an element's leaves, with `None` for a size that may vary.

        After `map`, or a generator with no declared types, this reads the first element.
        If the input of `map` is empty, `map_func` is called once on zeros instead.
        """
        # The function may use `jnp` or read a dataset, and the caller may be tracing.
        with jax.core.eval_context(), iterating_with(None):
            return self._plan.infer().nest()

    def cardinality(self) -> int:
        """Returns the number of elements: -1 if it is infinite, and -2 if it is unknown."""
        length = self._plan.length
        if isinstance(length, int):
            return length
        return -1 if length == math.inf else -2

    def as_numpy_iterator(self) -> Iterator[Nest]:
        """Returns a new iterator over the elements, as copies that the caller may change."""
        return _elements(self._plan.open(self._plan.new_pass()))

    def __iter__(self) -> Iterator[Nest]:
        """Returns an `IPUInfeedQueue` in an `IPUStrategy`'s scope, else `as_numpy_iterator()`."""
        make = _make_iterator.get()
        return make(self) if make else self.as_numpy_iterator()

    def __len__(self) -> int:
        if (length := self.cardinality()) < 0:
            raise TypeError(f"The dataset's length is {'infinite' if length == -1 else 'unknown'}.")
        return length

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        declared = self._plan.declared
        return f"<Dataset of {declared.nest()!r}>" if declared else "<Dataset>"


def iterating_with(
    make: Callable[[Dataset], Any] | None,
) -> contextlib.AbstractContextManager[None]:
    """Makes `iter(dataset)` return `make(dataset)` inside a `with`. `None` gives the default."""
    return setting(_make_iterator, make)


def _elements(blocks: Stream) -> Iterator[Nest]:
    def pull() -> Block | None:
        with jax.core.eval_context(), iterating_with(None):  # As in `element_spec`.
            return next(blocks, None)

    with contextlib.closing(blocks):
        while (block := pull()) is not None:
            yield from block.elements()


def _batched(plan: DatasetPlan, size: int, drop_remainder: bool) -> Dataset:
    dimension = size if drop_remainder else NominalSize(size)
    plan = plan.with_signature(lambda spec: spec.reshape(lambda shape: (dimension, *shape)))
    length = plans.divide(plan.length, size, round_up=not drop_remainder)
    return Dataset(plan.replace(length=length).with_recipe("batch", size))


def plan_of(dataset: object, name: str = "`dataset`") -> DatasetPlan:
    """Returns a `Dataset`'s `DatasetPlan`. Any other object raises a `TypeError` naming `name`."""
    if not isinstance(dataset, Dataset):
        raise TypeError(f"{name} must be a Dataset, but got a {type(dataset).__name__}.")
    return dataset._plan


def _function(name: str, value: Callable[..., Any]) -> Callable[..., Any]:
    if not callable(value):
        raise TypeError(f"`{name}` must be callable, but got {value!r}.")
    return value
