import collections
import itertools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ipu_ops import errors
from ipu_ops.data.dataset import Dataset

Pair = collections.namedtuple("Pair", "x y")


def values(dataset):
    return [jax.tree.map(lambda x: np.asarray(x).tolist(), element) for element in dataset]


def layout(dataset):
    return jax.tree.map(lambda spec: f"{spec.dtype}{list(spec.shape)}", dataset.element_spec)


def spec(shape, dtype):
    return types.SimpleNamespace(shape=shape, dtype=dtype)


def chunks(xs, n, drop=False):
    return [xs[i : i + n] for i in range(0, len(xs) - (n - 1) * drop, n)]


SOURCES = [
    Dataset.range,
    lambda n: Dataset.from_tensor_slices(np.arange(n)),
    lambda n: Dataset.from_generator(range, np.int64, (), args=[n]),
]

# Each step keeps elements scalar, and is given for a dataset and for a list.
STEPS = [
    (lambda d, n: d.repeat(n - 1), lambda xs, n: xs * (n - 1)),
    (lambda d, n: d.repeat().take(3 * n), lambda xs, n: (xs * 3 * n)[: 3 * n]),
    (lambda d, n: d.take(2 * n - 2), lambda xs, n: xs[: 2 * n - 2]),
    (lambda d, n: d.skip(n), lambda xs, n: xs[n:]),
    (lambda d, n: d.shard(n, n // 2), lambda xs, n: xs[n // 2 :: n]),
    (lambda d, n: d.batch(n).unbatch(), lambda xs, n: xs),
    (lambda d, n: d.batch(n, True).unbatch(), lambda xs, n: xs[: len(xs) // n * n]),
    (lambda d, n: d.batch(n).map(np.sum), lambda xs, n: [sum(c) for c in chunks(xs, n)]),
    (lambda d, n: d.padded_batch(n).unbatch(), lambda xs, n: xs),
    (lambda d, n: d.map(lambda x: x + n), lambda xs, n: [x + n for x in xs]),
    (lambda d, n: d.filter(lambda x: x % n > 0), lambda xs, n: [x for x in xs if x % n]),
    (lambda d, n: d.cache().prefetch(n).with_options(None), lambda xs, n: xs),
    (lambda d, n: d.concatenate(Dataset.range(n)), lambda xs, n: xs + list(range(n))),
    (lambda d, n: d.enumerate(n).map(np.add), lambda xs, n: [i + x for i, x in enumerate(xs, n)]),
    (
        lambda d, n: Dataset.zip(d, d.skip(n)).map(np.subtract),
        lambda xs, n: [a - b for a, b in zip(xs, xs[n:], strict=False)],
    ),
    (
        lambda d, n: d.flat_map(lambda x: Dataset.range(x % n)),
        lambda xs, n: [i for x in xs for i in range(x % n)],
    ),
]
steps = st.lists(st.tuples(st.sampled_from(STEPS), st.integers(1, 4)), max_size=5)


def build(source, size, chain):
    dataset, expected = source(size), list(range(size))
    for (on_dataset, on_list), n in chain:
        dataset, expected = on_dataset(dataset, n), on_list(expected, n)
    return dataset, expected


@settings(max_examples=200)
@given(st.sampled_from(SOURCES), st.integers(0, 12), steps, st.integers(1, 5), st.booleans())
def test_chains_match_lists(source, size, chain, batch_size, drop):
    dataset, expected = build(source, size, chain)
    assert values(dataset) == values(dataset) == expected
    assert layout(dataset) == "int64[]"
    batched = dataset.batch(batch_size, drop)
    assert values(batched) == chunks(expected, batch_size, drop)
    if expected:  # An endless repeat counts as infinite, unless it is known to be empty.
        assert batched.cardinality() in (-2, len(values(batched)))


@settings(max_examples=100)
@given(st.sampled_from(SOURCES), st.integers(0, 40), steps, st.integers(1, 30), st.integers())
def test_shuffle_is_a_local_permutation_whatever_the_source(source, size, chain, buffer, seed):
    dataset, expected = build(source, size, chain)
    shuffled = values(dataset.enumerate().shuffle(buffer, seed))
    assert sorted(shuffled) == list(enumerate(expected))
    assert all(origin < place + buffer for place, (origin, _) in enumerate(shuffled))
    one_by_one = Dataset.from_generator(lambda: enumerate(expected))
    assert shuffled == values(one_by_one.shuffle(buffer, seed))


def test_shuffle_reaches_every_order_equally():
    orders = values(Dataset.range(3).shuffle(3, seed=0).repeat(1200).batch(3))
    counts = collections.Counter(map(tuple, orders))
    assert len(counts) == 6
    assert all(150 < count < 250 for count in counts.values())


def test_shuffle_keeps_short_batches():
    batches = values(Dataset.from_tensor_slices(np.arange(11)).batch(2).repeat(3).shuffle(4))
    assert sorted(batches) == sorted(chunks(list(range(11)), 2) * 3)


@pytest.mark.parametrize("seed", [None, 3])
def test_passes_and_epochs_reshuffle(seed):
    dataset = Dataset.range(30).shuffle(30, seed)
    orders = [values(dataset), values(dataset), *values(dataset.repeat(2).batch(30))]
    orders += values(dataset.batch(30)) + values(dataset.batch(30))
    assert len(set(map(tuple, orders))) == 6


@pytest.mark.parametrize("seed", [None, 3])
def test_a_fixed_shuffle_splits_data_cleanly(seed):
    dataset = Dataset.range(30).shuffle(30, seed, reshuffle_each_iteration=False)
    order = values(dataset)
    assert order != sorted(order)
    assert values(dataset.take(10)) + values(dataset.skip(10)) == order
    assert values(dataset.repeat(2)) == order * 2


def test_equal_seeds_keep_zipped_datasets_aligned():
    def pairs(seed):
        return Dataset.zip(tuple(Dataset.range(30).shuffle(9, seed) for _ in "ab")).repeat(2)

    assert all(a == b for a, b in pairs(seed=1))
    assert any(a != b for a, b in pairs(seed=None))


@given(st.lists(st.integers(0, 5), max_size=6), st.integers(1, 4), st.integers(1, 3))
def test_interleave_takes_turns(sizes, cycle, block):
    waiting = [list(range(10 * i, 10 * i + size)) for i, size in enumerate(sizes)]
    slots, expected = [None] * cycle, []
    while waiting or any(slot is not None for slot in slots):
        for i, slot in enumerate(slots):
            slot = waiting.pop(0) if slot is None and waiting else slot or []
            expected += slot[:block]
            slots[i] = slot[block:] if len(slot) >= block else None
    dataset = Dataset.from_tensor_slices(np.array(sizes, int)).enumerate()
    dataset = dataset.interleave(lambda i, n: Dataset.range(10 * i, 10 * i + n), cycle, block)
    assert values(dataset) == expected


def test_long_ranges_and_repeats_cross_blocks():
    assert np.concatenate(list(Dataset.range(9000, 3, -2).batch(999))).tolist() == list(
        range(9000, 3, -2)
    )
    assert (
        np.concatenate(list(Dataset.range(3).repeat(3000).batch(999))).tolist() == [0, 1, 2] * 3000
    )
    assert values(Dataset.range(10**15).take(2)) == [0, 1]


def test_structure_and_dtypes():
    data = Pair({"b": [1.5, 2.5], "a": np.zeros((2, 3))}, ([1, 2], [True, False], None))
    dataset = Dataset.from_tensor_slices(data)
    assert layout(dataset) == Pair(
        {"a": "float64[3]", "b": "float32[]"}, ("int32[]", "bool[]", None)
    )
    assert values(dataset.map(lambda pair: [pair.x["b"], pair.y[0]])) == [(1.5, 1), (2.5, 2)]
    assert type(next(dataset.batch(2).as_numpy_iterator())) is Pair
    assert values(Dataset.zip({"a": Dataset.range(1), "b": Dataset.from_tensors((1, [2]))})) == [
        {"a": 0, "b": (1, [2])}
    ]


def test_strided_arrays_and_strings():
    array = np.arange(24).reshape(2, 3, 4).T[::2]
    assert values(Dataset.from_tensor_slices(array).unbatch()) == array.reshape(6, 2).tolist()
    names = [b"a\0", "é é".encode(), b""]
    assert values(Dataset.from_tensor_slices(names).map(lambda x: x).batch(3)) == [names]


def test_element_spec():
    dataset = Dataset.from_tensor_slices(np.ones((5, 2), np.float32))
    assert layout(dataset.batch(2)) == "float32[None, 2]"
    assert layout(dataset.batch(2, drop_remainder=True)) == "float32[2, 2]"
    assert layout(dataset.map(lambda x: jnp.outer(x, x)).batch(3)) == "float32[None, 2, 2]"
    assert layout(dataset.batch(2, True).concatenate(dataset.batch(3, True))) == "float32[None, 2]"
    seen = []
    assert layout(dataset.take(0).map(lambda x: seen.append(x.tolist()) or x > 0)) == "bool[2]"
    assert seen == [[0, 0]]
    with pytest.raises(errors.OutOfRangeError, match="output_signature"):
        layout(Dataset.from_generator(list))


def test_cardinality():
    five = Dataset.range(5)
    unknown = five.filter(lambda x: True)
    assert [len(five.batch(2)), len(five.repeat().take(7)), len(five.take(0).repeat())] == [3, 7, 0]
    assert [len(five.take(-1)), len(five.repeat().skip(-1)), len(five.shard(7, 6))] == [5, 0, 0]
    assert [five.repeat().batch(2).cardinality(), unknown.skip(1).cardinality()] == [-1, -2]
    assert five.take(0)
    for dataset, word in [(five.repeat(), "infinite"), (unknown, "unknown")]:
        with pytest.raises(TypeError, match=word):
            len(dataset)


def test_reused_buffers_and_mutation_are_harmless():
    def reuse():
        buffer = np.zeros(1, np.int32)
        for buffer[0] in range(3):
            yield buffer

    def mutate(x):
        x += 10
        return x

    array = np.arange(3)[:, None]
    for dataset in [
        Dataset.from_generator(reuse),
        Dataset.from_generator(reuse, np.int32).cache(),
        Dataset.from_tensor_slices(array),
    ]:
        assert values(dataset.map(mutate).repeat(2).batch(3)) == [[[10], [11], [12]]] * 2
        assert [mutate(x).item() for x in dataset] == [10, 11, 12]
        assert values(dataset.batch(3)) == [[[0], [1], [2]]]


def test_cache_keeps_only_a_complete_pass():
    calls = []
    dataset = Dataset.range(4).map(lambda x: calls.append(x) or np.arange(x // 2 + 1)).cache()
    assert values(dataset.take(1)) == [[0]]
    assert values(dataset.repeat(2)) == [[0], [0], [0, 1], [0, 1]] * 2
    assert calls == [0, 0, 1, 2, 3]


def test_generators_are_converted_to_their_signature():
    signature = (spec([None], jnp.float16), {"y": jax.ShapeDtypeStruct((), np.uint8)})
    dataset = Dataset.from_generator(lambda: [[[1, 2], {"y": 3}]], output_signature=signature)
    assert layout(dataset) == ("float16[None]", {"y": "uint8[]"})
    ((x, y),) = dataset
    assert (x.tolist(), x.dtype, y["y"].dtype) == ([1, 2], np.float16, np.uint8)


def test_a_failing_stage_closes_the_generator():
    closed = []

    def generate():
        try:
            yield from itertools.count()
        finally:
            closed.append(True)

    with pytest.raises(ZeroDivisionError) as caught:
        list(Dataset.from_generator(generate).batch(2).enumerate().map(lambda i, x: 1 // 0))
    assert caught.traceback and closed


def test_padded_batch():
    signature = (spec([None], np.int32), spec([], np.int32))
    rows = Dataset.from_generator(
        lambda: (([n] * n, n) for n in range(3)), None, None, None, signature
    )
    assert values(rows.padded_batch(2)) == [([[0], [1]], [0, 1]), ([[2, 2]], [2])]
    fixed = rows.padded_batch(2, ([3], []), padding_values=-1, drop_remainder=True)
    assert values(fixed) == [([[-1, -1, -1], [1, -1, -1]], [0, 1])]
    assert layout(fixed) == ("int32[2, 3]", "int32[2]")
    assert values(rows.padded_batch(3, ([-1], []), (7, 0)))[0][0] == [[7, 7], [1, 7], [2, 2]]


def test_padding_has_the_type_of_its_leaf():
    rows = Dataset.from_tensors({"text": ["a"], "n": [1], "mask": [True], "user": "u"})
    shapes = {"text": [2], "n": [2]}

    def padded(padding):
        (batch,) = rows.padded_batch(1, shapes, padding)
        return batch["text"][0, 1], batch["n"][0, 1]

    assert list(map(padded, [1, "?", {"n": -1, "user": 0}])) == [("", 1), ("?", 0), ("", -1)]
    for padding, kind in [({"text": -1}, "string"), ({"n": "1"}, "int32"), (-1, "bool")]:
        with pytest.raises(ValueError, match=f"for {kind} elements"):
            padded(padding)
    with pytest.raises(ValueError, match="for string elements"):
        list(Dataset.from_tensors(["a"]).padded_batch(1, padding_values=-1))
    with pytest.raises(TypeError, match="`padding_values` must have the structure"):
        padded({"txt": "?"})


def test_only_an_axis_that_varies_is_padded_to_one():
    assert values(Dataset.from_generator(lambda: [[]]).padded_batch(2, None, "?")) == [[["?"]]]
    assert values(Dataset.from_tensors(np.zeros(0)).padded_batch(2)) == [[[]]]


def test_an_empty_list_does_not_change_the_dtype_of_its_batch():
    (batch,) = Dataset.from_generator(lambda: [[], [2, 3]]).padded_batch(2)
    assert (batch.tolist(), batch.dtype) == ([[0, 0], [2, 3]], np.int32)


def test_any_mapping_is_structure_at_any_depth():
    nest = (collections.UserDict(x=collections.UserDict(y=[1, 2])), [3, 4])
    assert values(Dataset.from_tensor_slices(nest)) == [({"x": {"y": n}}, n + 2) for n in (1, 2)]


@pytest.mark.parametrize("declared", [dict, collections.OrderedDict])
@pytest.mark.parametrize("yielded", [dict, collections.OrderedDict, collections.UserDict])
def test_any_mapping_matches_a_declared_dict(declared, yielded):
    types = declared(b=np.int32, a=(np.int32, np.int32))
    dataset = Dataset.from_generator(lambda: [yielded(a=[1, 2], b=3)], types)
    assert values(dataset) == [{"a": (1, 2), "b": 3}]
    with pytest.raises(TypeError, match="structure"):
        list(Dataset.from_generator(lambda: [yielded(a=[1, 2], c=3)], types))


def test_functions_run_on_the_host_even_during_a_trace():
    squares = Dataset.range(3).map(jnp.square)
    assert jax.jit(lambda x: x + sum(squares))(10) == 15


THREE = Dataset.range(3)
RAGGED = THREE.map(np.ones)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Dataset([1]), TypeError, "from_tensor_slices"),
        (lambda: Dataset.from_tensor_slices(([1, 2], [1])), ValueError, r"int32\[2\], int32\[1\]"),
        (lambda: Dataset.from_tensor_slices([np.ones((2, 3)), np.ones(2)]), ValueError, "a tuple"),
        (lambda: Dataset.from_tensor_slices(1), ValueError, "from_tensors"),
        (lambda: Dataset.from_generator(iter([])), TypeError, "callable"),
        (lambda: Dataset.from_generator(list, output_signature=np.int32), TypeError, "shape"),
        (lambda: Dataset.from_generator(lambda: [[1]], int, [2]), ValueError, r"\(1,\).*\(2,\)"),
        (lambda: Dataset.from_generator(lambda: [1], (int, int)), TypeError, "structure"),
        (lambda: Dataset.from_generator(lambda: [300], np.uint8), ValueError, "300"),
        (lambda: Dataset.from_generator(lambda: [None], np.float32), TypeError, "None"),
        (lambda: Dataset.range(300, output_type=np.int8), ValueError, "int8"),
        (lambda: Dataset.zip(THREE, [1]), TypeError, "Dataset"),
        (lambda: THREE.batch(0), ValueError, "batch_size"),
        (lambda: THREE.batch(2.0), TypeError, "batch_size"),
        (lambda: THREE.shuffle(0), ValueError, "buffer_size"),
        (lambda: THREE.repeat(-2), ValueError, "count"),
        (lambda: THREE.shard(2, 2), ValueError, "index"),
        (lambda: THREE.map(None), TypeError, "callable"),
        (lambda: THREE.map(lambda x: next(iter([]))), RuntimeError, "StopIteration"),
        (lambda: THREE.filter(lambda x: None), ValueError, "boolean"),
        (lambda: THREE.flat_map(lambda x: [x]), TypeError, "Dataset"),
        (lambda: THREE.unbatch(), ValueError, "first axis"),
        (lambda: THREE.concatenate(THREE.batch(1)), TypeError, "ranks"),
        (lambda: RAGGED.batch(2), errors.InvalidArgumentError, "padded_batch"),
        (lambda: RAGGED.padded_batch(3, [1]), errors.InvalidArgumentError, r"\(2,\) to \(1,\)"),
    ],
)
def test_bad_input(make, error, message):
    with pytest.raises(error, match=message):
        list(make())


def test_a_cache_in_a_file_is_refused(tmp_path):
    with pytest.raises(NotImplementedError, match=r"Use `cache\(\)`"):
        Dataset.range(3).cache(tmp_path / "cache")


@pytest.mark.parametrize("value", [1.5, np.nan, 1e10])
def test_a_float_is_not_truncated_to_a_declared_integer(value):
    elements = iter(Dataset.from_generator(lambda: [2.0, value], np.int32))
    assert next(elements) == 2
    with pytest.raises(ValueError, match="where int32 was declared"):
        next(elements)
