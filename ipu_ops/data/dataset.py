"""`Dataset`: the familiar input pipeline of `tf.data`, on NumPy."""

import builtins
import contextlib
import contextvars
import functools
import importlib.util
import itertools
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ipu_ops import arguments
from ipu_ops.contexts import setting
from ipu_ops.data import batching, bucketing, sources, stages, streams, tables, threads
from ipu_ops.data.blocks import Block
from ipu_ops.data.elements import Nest, NominalSize, as_dtype, call, flatten
from ipu_ops.data.plans import UNKNOWN, DatasetPlan
from ipu_ops.data.shuffling import PassKey
from ipu_ops.data.streams import Stream, Transform
from ipu_ops.files import PathLike

# TensorFlow takes the number of cores, which would make the order depend on the machine.
_DEFAULT_CYCLE_LENGTH = 4
_DEFAULT_PREFETCH = 2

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

        A column of a data frame or an Arrow table may hold lists of different lengths.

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
    def from_csv(
        paths: PathLike | Iterable[PathLike],
        columns: Iterable[str] | None = None,
        *,
        types: Mapping[str, Any] | None = None,
        defaults: Mapping[str, Any] | None = None,
        names: Iterable[str] | None = None,
        separator: str | None = None,
        decimal: str | None = None,
        quote: str | None = '"',
        encoding: str = "utf-8",
    ) -> "Dataset":
        """Reads CSV files, a part at a time. Each row is an element: a dict of its columns.

        Args:
            paths: A file, folder, pattern or fsspec URL, or a list of them. A file may be
                compressed, as in `.csv.gz`. A folder named like `day=1` adds a column.
            columns: The columns to read, in any letter case. The default is all of them. A key
                is spelled as here or in `types` or `defaults`, or else as in the first file.
            types: `str`, `bool` or a type of number, by column. Other columns get the type that
                their first rows show: int64, float64, bool or text.
            defaults: What replaces a missing value, by column. Without one, missing text is "",
                and a missing number is an error.
            names: The names of all the columns, for files without a header.
            separator: The default is whichever of `,`, `;`, `|` and tab each file uses.
            decimal: The default is ".", or "," in a file with semicolons that clearly uses it.
            quote: Encloses a cell that holds a separator or a line break. `None` turns that off.
            encoding: The files' encoding. A byte-order mark is ignored.
        """
        _require_pyarrow("from_csv")
        from ipu_ops.data import csv_files, csv_heads

        header = None if names is None else tables.as_names("names", names)
        given = csv_heads.Format(header, separator, decimal, quote, encoding)
        choice = tables.Choice(columns, types, defaults)
        return Dataset(csv_files.from_csv(tables.find_files(paths), choice, given))

    @staticmethod
    def from_parquet(
        paths: PathLike | Iterable[PathLike],
        columns: Iterable[str] | None = None,
        *,
        types: Mapping[str, Any] | None = None,
        defaults: Mapping[str, Any] | None = None,
    ) -> "Dataset":
        """Reads Parquet files, a part at a time. Each row is an element: a dict of its columns.

        The arguments are those of `from_csv`. A column keeps the type that it has in the first
        file, unless `types` names it. A list becomes an array with one axis.
        """
        _require_pyarrow("from_parquet")
        from ipu_ops.data import parquet_files

        choice = tables.Choice(columns, types, defaults)
        return Dataset(parquet_files.from_parquet(tables.find_files(paths), choice))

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
        return Dataset(stages.zipped(tree, [plan_of(x, "Each input of `zip`") for x in leaves]))

    def repeat(self, count: int | None = None) -> "Dataset":
        """Repeats the dataset `count` times. `None` or -1 repeats a non-empty dataset for ever."""
        times = None if count is None or count == -1 else arguments.integer("count", count, 0)
        return self._rearranged("repeat", stages.repeated, times)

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
        size = arguments.integer("buffer_size", buffer_size, minimum=1)
        seed = None if seed is None else arguments.integer("seed", seed)
        reshuffle = reshuffle_each_iteration in (True, None)
        make_rng = functools.partial(PassKey.generator, seed=seed, reshuffle=reshuffle)
        counter = {itertools.count()} if reshuffle else set()

        def change(plan: DatasetPlan) -> DatasetPlan:
            shuffled = stages.shuffled(plan, size, make_rng)
            return shuffled.replace(pass_counters=plan.pass_counters | counter)

        return Dataset(self._plan.rearranged(change).with_recipe("shuffle", size, seed, reshuffle))

    def batch(
        self,
        batch_size: int,
        drop_remainder: bool = False,
        num_parallel_calls: int | None = None,
        deterministic: bool | None = None,
    ) -> "Dataset":
        """Stacks consecutive elements. The last batch may be short, unless `drop_remainder`.

        `num_parallel_calls` and `deterministic` are as in `map`.
        """
        size = arguments.integer("batch_size", batch_size, minimum=1)
        workers = threads.count(num_parallel_calls)
        workers = 1 if self._plan.in_memory else workers  # Its batches are only row numbers.
        return _batched(
            self._plan,
            size,
            drop_remainder,
            lambda b: batching.batch(b, size, drop_remainder, workers),
        )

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
                largest size in the batch, or to 1 if that is 0. A dict may leave out keys.
            padding_values: A value for each leaf, where a dict may leave out keys. Or one number
                for all numbers, or one string for all strings. The defaults are zero and "".
            drop_remainder: Whether to leave out a short last batch.
        """
        size = arguments.integer("batch_size", batch_size, minimum=1)
        shapes = padded_shapes
        if shapes is None and (declared := self._plan.declared):  # A declared size of 0 stays 0.
            shapes = jax.tree.map(lambda spec: spec.shape, declared.nest())
        return _batched(
            self._plan.with_signature(lambda spec: batching.padded_signature(spec, padded_shapes)),
            size,
            drop_remainder,
            lambda b: batching.padded_batch(b, size, drop_remainder, shapes, padding_values),
        )

    def bucket_by_sequence_length(
        self,
        element_length_func: Callable[..., Any],
        bucket_boundaries: Sequence[int],
        bucket_batch_sizes: Sequence[int],
        padded_shapes: Nest = None,
        padding_values: Nest = None,
        pad_to_bucket_boundary: bool = False,
        no_padding: bool = False,
        drop_remainder: bool = False,
    ) -> "Dataset":
        """Batches elements of similar length together, so that they need little padding.

        A bucket yields a batch whenever it is full. At the end, the others yield theirs in order.

        >>> words = Dataset.from_generator(lambda: [[1], [2, 3, 4], [5, 6]])
        >>> [batch.tolist() for batch in words.bucket_by_sequence_length(len, [3], [2, 2])]
        [[[1, 0], [5, 6]], [[2, 3, 4]]]

        Args:
            element_length_func: Returns an element's length. It is called as in `map`.
            bucket_boundaries: Increasing lengths. Each is the shortest of the next bucket.
            bucket_batch_sizes: The batch size of each bucket: one more than there are boundaries.
            padded_shapes: As in `padded_batch`.
            padding_values: As in `padded_batch`.
            pad_to_bucket_boundary: Pads each axis of unknown size to the longest length of its
                bucket, so that a bucket has one shape. No element may reach the last boundary.
            no_padding: Stacks the elements as they are.
            drop_remainder: Whether to leave out each bucket's short last batch.
        """
        buckets = bucketing.Buckets(
            _function("element_length_func", element_length_func),
            bucket_boundaries,
            bucket_batch_sizes,
            padded_shapes,
            padding_values,
            pad_to_bucket_boundary,
            no_padding,
            drop_remainder,
        )
        return Dataset(buckets.plan(self._plan))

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
        """Replaces each element with `map_func(element)`, computed on the host.

        `map_func` gets a copy of the element, unpacked into arguments if the element is a tuple.
        If `map_func` returns a list, the list becomes a tuple. It should keep no state between
        calls, because a resumed run, or one of several processes, calls it only on some elements.

        Args:
            map_func: Returns the new element.
            num_parallel_calls: How many threads call `map_func`, ahead of the consumer. -1, which
                is `tf.data.AUTOTUNE`, means one for each core.
            deterministic: Allows another order if false. The order is always kept.
        """
        workers = threads.count(num_parallel_calls)
        return Dataset(stages.mapped(self._plan, _function("map_func", map_func), workers))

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
            num_parallel_calls: How many of the next datasets are opened at once, on threads. If
                it is more than 1, each dataset of the cycle also reads ahead on a thread.
            deterministic: Allows another order if false. The order is always kept.
        """
        _function("map_func", map_func)
        if cycle_length is None or cycle_length == -1:
            cycle_length = _DEFAULT_CYCLE_LENGTH
        cycle = arguments.integer("cycle_length", cycle_length, minimum=1)
        block = 1 if block_length is None else arguments.integer("block_length", block_length, 1)

        def expand(element: Nest) -> DatasetPlan:
            return plan_of(call(map_func, element), "The result of `map_func`")

        workers = threads.count(num_parallel_calls)
        return Dataset(stages.interleaved(self._plan, expand, cycle, block, workers))

    def take(self, count: int) -> "Dataset":
        """Keeps the first `count` elements. A `count` of -1 keeps them all."""
        count = arguments.integer("count", count, minimum=-1)
        return self if count == -1 else self._rearranged("take", stages.taken, count)

    def skip(self, count: int) -> "Dataset":
        """Leaves out the first `count` elements. A `count` of -1 leaves them all out."""
        count = arguments.integer("count", count, minimum=-1)
        return self.take(0) if count == -1 else self._rearranged("skip", stages.skipped, count)

    def shard(self, num_shards: int, index: int) -> "Dataset":
        """Keeps every `num_shards`-th element, starting with the element at position `index`."""
        step = arguments.integer("num_shards", num_shards, minimum=1)
        start = arguments.integer("index", index)
        if not 0 <= start < step:
            raise ValueError(f"`index` must be from 0 to {step - 1}, but is {start}.")
        return self._rearranged("shard", stages.sharded, step, start)

    def concatenate(self, dataset: "Dataset") -> "Dataset":
        """Appends the elements of `dataset`, which must have the same structure and dtypes."""
        return Dataset(stages.concatenated(self._plan, plan_of(dataset)))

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
        return Dataset(stages.cached(self._plan))

    def prefetch(self, buffer_size: int | None) -> "Dataset":
        """Computes up to `buffer_size` elements ahead on a thread. `None` and -1 mean 2."""
        size = -1 if buffer_size is None else arguments.integer("buffer_size", buffer_size, -1)
        if not size or self._plan.in_memory:  # Arrays in memory leave nothing to compute.
            return self
        return Dataset(stages.prefetched(self._plan, _DEFAULT_PREFETCH if size == -1 else size))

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

    def _rearranged(self, name: str, change: Callable[..., DatasetPlan], *args: Any) -> "Dataset":
        plan = self._plan.rearranged(lambda plan: change(plan, *args))
        return Dataset(plan.with_recipe(name, *args))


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


def _batched(plan: DatasetPlan, size: int, drop_remainder: bool, stack: Transform) -> Dataset:
    dimension = size if drop_remainder else NominalSize(size)
    plan = stages.batched(plan, size, drop_remainder, stack)
    plan = plan.with_signature(lambda spec: spec.reshape(lambda shape: (dimension, *shape)))
    return Dataset(plan.with_recipe("batch", size))


def _require_pyarrow(method: str) -> None:
    if not importlib.util.find_spec("pyarrow"):
        raise ImportError(f'`Dataset.{method}` needs pyarrow. Run `pip install ".[data]"`.')


def plan_of(dataset: object, name: str = "`dataset`") -> DatasetPlan:
    """Returns a `Dataset`'s `DatasetPlan`. Any other object raises a `TypeError` naming `name`."""
    if not isinstance(dataset, Dataset):
        raise TypeError(f"{name} must be a Dataset, but got a {type(dataset).__name__}.")
    return dataset._plan


def _function(name: str, value: Callable[..., Any]) -> Callable[..., Any]:
    if not callable(value):
        raise TypeError(f"`{name}` must be callable, but got {value!r}.")
    return value
