"""Fingerprints are FarmHash's, whatever holds the strings."""

import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ipu_ops
from ipu_ops import Strings
from ipu_ops.strings import fingerprints
from ipu_ops.strings.farmhash import hash_decimals

# From `tf.fingerprint`, one for each of FarmHash's formulas. Users' tables depend on these.
PINNED = {
    "": 11160318154034397263,
    "a": 12917804110809363939,
    "site": 2521586710119183690,
    "user_12345": 832439638012440656,
    "é東京" * 3: 9527453042261502327,
    "x" * 40: 17003596230054984852,
    "y" * 200: 577833072005583796,
}
WORDS, HASHES = list(PINNED), list(PINNED.values())
GAPS = [None, *WORDS[1:]]


def test_fingerprints_are_tensorflows_at_every_length():
    tf = pytest.importorskip("tensorflow")
    random = np.random.default_rng(0)
    texts = [*(word.encode() for word in WORDS), *map(random.bytes, random.permutation(400))]
    expected = tf.fingerprint(texts).numpy().view("<u8")[:, 0]
    assert expected[: len(HASHES)].tolist() == HASHES
    np.testing.assert_array_equal(fingerprints(texts), expected)


@pytest.mark.parametrize(
    "column",
    [
        WORDS,
        GAPS,
        [np.nan, b"a", *WORDS[2:]],
        [word.encode() for word in WORDS],
        np.array(WORDS),
        np.strings.encode(np.array(WORDS)),
        np.array(GAPS, np.dtypes.StringDType(na_object=None)),
        np.ma.array(["hidden", *WORDS[1:]], mask=np.arange(7) == 0),
        *(pd.Series(GAPS, dtype=dtype) for dtype in (object, "string", "category")),
        pa.array(WORDS),
        pa.array(GAPS).dictionary_encode(),
        pa.chunked_array([GAPS[:2], GAPS[2:]], pa.large_binary()),
    ],
)
def test_every_container_gives_the_pinned_values(column):
    assert fingerprints(column).tolist() == HASHES


@given(st.lists(st.text(st.sampled_from("a\0é😀"), max_size=80), min_size=1))
def test_a_fingerprint_does_not_depend_on_its_neighbours(texts):
    assert fingerprints(texts).tolist() == [int(fingerprints(x.encode())) for x in texts]


def test_shapes_are_kept_across_chunks():
    words = np.resize(np.array(WORDS, object), (3, 7001))
    np.testing.assert_array_equal(fingerprints(words.T), np.resize(np.uint64(HASHES), (3, 7001)).T)
    assert fingerprints([]).shape == (0,)


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64", "uint64"])
def test_an_integer_is_its_decimal_text_on_the_host_and_the_device(dtype):
    limits = np.iinfo(dtype)
    edges = [
        sign * (10**power - less) for power in range(20) for less in (0, 1) for sign in (1, -1)
    ]
    numbers = [limits.min, limits.max, *(n for n in edges if limits.min <= n <= limits.max)]
    expected = fingerprints(list(map(str, numbers)))
    np.testing.assert_array_equal(fingerprints(numbers), expected)
    np.testing.assert_array_equal(fingerprints(np.array(numbers, dtype)), expected)
    with jax.enable_x64(True):
        np.testing.assert_array_equal(hash_decimals(np.array(numbers, dtype)), expected)


def test_integers_with_gaps_keep_their_digits_or_are_refused():
    large = 2**60 + 1
    for column in (pd.Series([large, None], dtype="Int64"), pa.array([large, None])):
        assert (Strings(column) == [str(large), ""]).all()
    assert (Strings(pd.Series([7, None])) == ["7", ""]).all()
    for floats in (np.float32([2**24 + 1]), pd.Series([large, None])):
        with pytest.raises(ValueError, match="lost its last digits"):
            fingerprints(floats)


@pytest.mark.parametrize("value", [[0.5], [True], np.ones(1, bool), [{}], [["a"], []], [np.inf]])
def test_other_values_are_refused(value):
    with pytest.raises(TypeError, match="Expected strings or integer ids"):
        fingerprints(value)


def test_device_code_indexes_and_compares_strings_but_cannot_add_them():
    words = Strings([["to", "be"], ["or", ""]])
    padding, equal = ipu_ops.compile(lambda x: (x == "", x[:, 0] != x.reshape(-1)[:2]), [words])
    assert padding.tolist() == [[False, False], [False, True]]
    assert equal.tolist() == [False, True]
    for use in (lambda x: x * 2, jax.numpy.asarray, ipu_ops.layers.Embedding(3, 2)):
        with pytest.raises(TypeError, match=r"string\[2, 2\] holds strings.*HashLookup"):
            ipu_ops.compile(use, [words])
