"""Which host data becomes 32-bit, which keeps its values, and which is refused."""

import collections

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ipu_ops
from ipu_ops import Dataset, IPUInfeedQueue, IPUOutfeedQueue, Variable, compile, repeat
from ipu_ops.arrays import as_array, as_input
from ipu_ops.data.elements import as_leaf
from ipu_ops.feeds.prefetch import Prefetcher

RNG = np.random.default_rng(0)
NOISE = RNG.normal(size=512)

MEASUREMENTS = {
    "noise": NOISE,
    "large noise": NOISE * 1e9,
    "huge": NOISE * 1e30,
    "one huge value": np.full(512, 1e30),
    "tiny tails": np.exp(-200 * NOISE**2),
    "pixels": RNG.integers(256, size=(512, 4, 4)) / 255,
    "counts": RNG.integers(2**24, size=512).astype(float),
    "prices": np.round(RNG.lognormal(14, 2, size=512), 2),
    "round prices": np.round(RNG.lognormal(14, 1.5, size=512), -3),
    "ratios": 1 + NOISE / 1000,
    "sums to one": (NOISE + 1) - NOISE,
    "not finite": np.where(NOISE > 1, np.inf, np.where(NOISE < -1, np.nan, NOISE)),
    "all missing": np.full(512, np.nan),
    "complex": NOISE * (1 + 2j),
    "labels": RNG.integers(-(2**31), 2**31, size=512),
}
EXACT = {
    "dates": 20240101.0 + np.arange(512),
    "ids with gaps": np.where(NOISE > 1, np.nan, 2.0**40 + np.arange(512)),
    "seconds": 1.7e9 + RNG.uniform(0, 3e7, size=512),
    "seconds or none": np.where(NOISE > 1, -1, 1.7e9 + RNG.uniform(0, 60, size=512)),
    "nanoseconds": 1.7e18 + RNG.uniform(0, 1e15, size=512),
    "julian days": 2460000 + RNG.uniform(0, 30, size=512),
    "ids among features": np.stack([NOISE * 1e9, 2.0**24 + 1 + 2 * np.arange(512)], 1),
    "overflow": NOISE * 1e300,
    "underflow": NOISE * 1e-300,
    "integer ids": 2**31 - 100 + np.arange(512),
    "hashes": RNG.integers(2**64, size=512, dtype=np.uint64),
}


def fed(source):
    """Every element as a device gets it, in runs of one spec."""
    prefetcher, runs = Prefetcher(source), []
    while spec := prefetcher.spec_at(0):
        count, (array,) = prefetcher.peek(1000, spec)
        prefetcher.advance(count)
        runs.append(array)
    return runs


def by_every_way(values):
    (sliced,) = fed(Dataset.from_tensor_slices(values))
    (loaded,) = fed([values[:256], values[256:]])
    yield from (sliced, loaded.reshape(values.shape), Variable(values).numpy())
    yield from map(np.asarray, (as_array(values), compile(lambda x: x, [values])[0]))
    if values.dtype.kind == "f":
        yield as_leaf(values.tolist())


@pytest.mark.parametrize("name", MEASUREMENTS)
def test_measurements_become_32_bit(name):
    values = MEASUREMENTS[name]
    expected = values.astype(f"{values.dtype.kind}{values.itemsize // 2}")
    for array in by_every_way(values):
        np.testing.assert_array_equal(array, expected, strict=True)


@pytest.mark.parametrize("name", EXACT)
def test_what_32_bits_would_destroy_is_kept(name):
    for array in by_every_way(EXACT[name]):
        np.testing.assert_array_equal(array, EXACT[name], strict=True)


@pytest.mark.parametrize("name", ["noise", "large noise", "huge", "pixels", "prices"])
def test_measurements_that_come_one_at_a_time_keep_one_spec(name):
    assert len(fed(Dataset.from_generator(lambda: MEASUREMENTS[name]))) == 1


@given(st.lists(st.integers(-(2**53), 2**53), min_size=1), st.sampled_from([int, float]))
def test_whole_numbers_never_change(numbers, kind):
    data = list(map(kind, numbers))
    assert np.asarray(as_array(data)).tolist() == numbers
    for source in (Dataset.from_generator(lambda: data), iter(np.array(data))):
        assert [x for run in fed(source) for x in run.tolist()] == numbers


@pytest.mark.parametrize("late", [2**31, 20240103.0, 1e300])
def test_a_leaf_is_widened_where_it_must_be_and_stays_wide(late):
    values = np.array([1, 2, late, 3])
    before, after = fed(Dataset.from_tensor_slices(values).map(lambda x: x))
    assert (before.tolist(), before.itemsize) == ([1, 2], 4)
    np.testing.assert_array_equal(after, values[2:], strict=True)


def test_a_running_program_names_the_leaf_that_outgrows_it():
    def run():
        elements = ({"user": np.int64(i)} for i in (1, 2**40))
        infeed, outfeed = IPUInfeedQueue(elements), IPUOutfeedQueue()
        compile(lambda: repeat(2, lambda user: outfeed.enqueue(user), infeed_queue=infeed))
        return outfeed.dequeue().tolist()

    with pytest.raises(ValueError, match=rf"holds {2**40} in `element\['user'\]`.*exact_dtypes"):
        run()
    with ipu_ops.exact_dtypes():
        assert run() == [1, 2**40]


def test_a_fixed_dtype_rounds_but_destroys_nothing():
    assert as_input(NOISE, np.float32).dtype == np.float32
    assert as_input([2.0], np.int32).tolist() == [2]
    for value, dtype in [(20240103, "f4"), (1e300, "f4"), (1e5, "f2"), (0.5, "i4"), (2, "?")]:
        with pytest.raises(ValueError, match="cannot hold"):
            as_input(value, dtype)


def test_tuples_of_several_kinds_are_records():
    Row = collections.namedtuple("Row", "user features")
    rows = [Row(2**60 + 1, [0.5, 1.5]), Row(7, [2.5, 3.5])]
    (batch,) = Dataset.from_tensor_slices(rows).batch(2)
    assert batch.user.tolist() == [2**60 + 1, 7]
    assert (batch.features.dtype, batch.features.shape) == (np.float32, (2, 2))
    (points,) = Dataset.from_tensor_slices([(0.5, 1), (2, 3.5)]).batch(2)
    assert points.tolist() == [[0.5, 1], [2, 3.5]]


def test_a_list_does_not_round_its_integers():
    assert as_leaf([20240103, 0.5]).tolist() == [20240103, 0.5]
    for convert in (as_leaf, as_array):
        with pytest.raises(ValueError, match=str(2**60 + 1)):
            convert([2**60 + 1, 0.5])


def test_padding_is_not_rounded():
    lists = Dataset.from_generator(lambda: [[1], [2, 3]])
    assert next(iter(lists.padded_batch(2, padding_values=2**40)))[0, 1] == 2**40
    with pytest.raises(ValueError, match=r"`padding_values`.*0\.5"):
        next(iter(lists.padded_batch(2, padding_values=0.5)))


@pytest.mark.parametrize("convert", [as_array, as_leaf, Variable, Dataset.from_tensor_slices])
def test_a_mask_is_not_dropped(convert):
    masked = np.ma.masked_equal([1.0, -999.0], -999)
    for value in (masked, [masked, masked], [1.0, np.ma.masked]):
        with pytest.raises(ValueError, match="filled"):
            convert(value)
    convert(np.ma.masked_equal([1.0, 2.0], -999))


class Column:
    """As much of a pandas column as is used. `None` is a missing value."""

    name = "age"

    def __init__(self, values, dtype):
        self._values, self.dtype = values, np.dtype(dtype)

    def isna(self):
        return np.array([x is None for x in self._values])

    def __array__(self, dtype=None, copy=None):
        return np.array(self._values, float if self.isna().any() else self.dtype)


class Frame:
    def __init__(self, **columns):
        self.columns = columns
        self.dtypes = [column.dtype for column in columns.values()]

    def items(self):
        return self.columns.items()


def test_pandas_data():
    floats = Column([0.5, None], float)
    stacked = as_leaf(Frame(a=Column([1, 2], int), b=Column([True, False], bool), c=floats))
    np.testing.assert_array_equal(stacked, [[1, 1, 0.5], [2, 0, np.nan]])
    with pytest.raises(ValueError, match=r"'age' has missing values.*fillna"):
        as_leaf(Frame(a=Column([1, None], int), c=floats))
    with pytest.raises(ValueError, match=r"dict\(frame\)"):
        as_leaf(Frame(a=Column([2**60 + 1, 2], int), c=floats))
