"""Lookups give TensorFlow's ids, on the host and in device code."""

import collections
import uuid

import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ipu_ops
from ipu_ops import Dataset, HashLookup, Strings, VocabularyLookup, errors

TOKENS = ["red", "", "grün", "17", "a b"]
WORDS = [*TOKENS, "Red", "red ", "-4", *(f"user {i}" for i in range(20))]


def test_ids_are_tensorflows():
    tf = pytest.importorskip("tensorflow")
    for buckets in (1, 1000, 2**31 - 1):
        expected = tf.strings.to_hash_bucket_fast(WORDS, buckets)
        np.testing.assert_array_equal(HashLookup(buckets)(WORDS), expected)
    pairs = tf.lookup.KeyValueTensorInitializer(TOKENS, np.arange(5))
    expected = tf.lookup.StaticVocabularyTable(pairs, 7).lookup(tf.constant(WORDS))
    np.testing.assert_array_equal(VocabularyLookup(TOKENS, num_oov_buckets=7)(WORDS), expected)


@given(st.lists(st.text(max_size=2), min_size=1, unique=True), st.lists(st.text(max_size=2)))
def test_a_vocabulary_is_a_dict(tokens, others):
    ids, words = {token: i for i, token in enumerate(tokens)}, others + tokens
    lookup = VocabularyLookup(tokens, default_id=-1)
    assert lookup(words).tolist() == [ids.get(word, -1) for word in words]
    assert (lookup.tokens, lookup.size) == (tuple(tokens), len(tokens))


@pytest.mark.parametrize(
    "lookup",
    [
        HashLookup(10_000_019),
        VocabularyLookup(TOKENS, num_oov_buckets=3),
        VocabularyLookup([2**40, 17], default_id=5),
    ],
)
def test_device_code_and_the_host_agree(lookup):
    data = np.array(WORDS).reshape(2, -1), np.array([[17, -4, 2**40]])
    infeed, outfeed = ipu_ops.IPUInfeedQueue(Dataset.from_tensors(data)), ipu_ops.IPUOutfeedQueue()

    def body(words, numbers):
        return outfeed.enqueue((lookup(words), lookup(numbers)))

    ipu_ops.compile(lambda: ipu_ops.repeat(1, body, infeed_queue=infeed))
    (mapped,) = Dataset.from_tensors(data).map(lambda *columns: tuple(map(lookup, columns)))
    for (on_device,), on_host, column in zip(outfeed.dequeue(), mapped, data, strict=True):
        assert on_device.dtype == on_host.dtype == np.int32
        assert on_device.tolist() == on_host.tolist() == lookup(column.astype(str)).tolist()
        assert on_host.min() >= 0 and on_host.max() < lookup.size


def test_plain_jax_gets_the_same_ids_or_an_error():
    lookup, numbers = VocabularyLookup(TOKENS, num_oov_buckets=100), np.int32([17, -4])
    assert jax.jit(lookup)(numbers).tolist() == lookup(["17", "-4"]).tolist()
    assert lookup("grün") == lookup(Strings("grün")) == 2
    with pytest.raises(TypeError, match="cut these strings' fingerprints"):
        jax.jit(lookup)(Strings(TOKENS))
    with pytest.raises(TypeError, match=r"got float32\[2\]"):
        jax.jit(lookup)(np.float32(numbers))


def test_a_vocabulary_from_data_has_the_most_frequent_first():
    words = np.array(WORDS, object)[np.random.default_rng(0).zipf(1.5, 500) % len(WORDS)]
    counts = collections.Counter(words)
    expected = tuple(sorted(counts, key=lambda word: (-counts[word], word)))
    rows = Dataset.from_tensor_slices(({"word": words}, np.zeros(500)))
    frame = pd.DataFrame({"word": words}).replace("", None)
    for data in (rows, rows.shuffle(99).batch(7), iter(rows), frame, pa.table(frame), dict(frame)):
        assert VocabularyLookup.from_data(data, "word").tokens == expected
    for data in (words, frame.word, list(frame.word), iter(words), [words[:9], words[9:]]):
        assert VocabularyLookup.from_data(data, max_size=4).tokens == expected[:4]
    common = VocabularyLookup.from_data(words, min_count=5).tokens
    assert common == tuple(word for word in expected if counts[word] >= 5)


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_vocabulary_is_saved_and_read_back(tmp_path, is_remote):
    path = f"memory://{uuid.uuid4()}/words" if is_remote else tmp_path / "é" / "words.txt"
    tokens = ("\ufeffmarked", " spaced ", "a\u2028b", *TOKENS[2:], "")
    VocabularyLookup(tokens).save(path)
    assert VocabularyLookup.from_file(path).tokens == tokens
    with pytest.raises(ValueError, match="cannot be a line"):
        VocabularyLookup(["two\nlines"]).save(path)


def test_files_as_people_save_them(tmp_path):
    def read(contents):
        (tmp_path / "words").write_bytes(contents)
        return VocabularyLookup.from_file(tmp_path / "words").tokens

    with pytest.raises(errors.NotFoundError, match="words"):
        VocabularyLookup.from_file(tmp_path / "words")
    assert read("a\r\né\r\n\r\n".encode("utf-8-sig")) == read("a\né".encode()) == ("a", "é")
    for contents, message in [
        (b"a\n\nb", "Line 2 of .*words is blank"),
        (b"", "Line 1 of .*words is blank"),
        (b"a\nb\na", "words is no vocabulary.*0 and 2 are both 'a'"),
        ("é".encode("utf-16"), "words is not UTF-8"),
    ]:
        with pytest.raises(ValueError, match=message):
            read(contents)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: HashLookup(0), "at least 1"),
        (lambda: HashLookup(2**31), "at most"),
        (lambda: HashLookup(1e6), "must be an int"),
        (lambda: VocabularyLookup("words.txt"), "from_file"),
        (lambda: VocabularyLookup({"a", "b"}), "sorted"),
        (lambda: VocabularyLookup([]), "non-empty"),
        (lambda: VocabularyLookup([7, "7"]), "both '7'"),
        (lambda: VocabularyLookup(["a"], num_oov_buckets=0), "either"),
        (lambda: VocabularyLookup(["a"], num_oov_buckets=2, default_id=0), "either"),
        (lambda: VocabularyLookup.from_data("clicks.csv", "site"), "from_csv"),
        (lambda: VocabularyLookup.from_data(Dataset.range(3).repeat()), "never ends"),
        (lambda: VocabularyLookup.from_data({"site": ["a"]}, "Site"), r"one of \['site'\]"),
        (lambda: VocabularyLookup.from_data({"site": ["a"]}), r"one of \['site'\]"),
        (lambda: VocabularyLookup.from_data(["a"], "site"), "no named columns"),
        (lambda: VocabularyLookup.from_data(["a"], min_count=2), "would be empty"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_a_vocabulary_from_bags_of_several_sizes():
    frame = pd.DataFrame({"tags": [["a"], [], ["b", "c", "b"]]})
    assert VocabularyLookup.from_data(frame, "tags").tokens == ("b", "a", "c")
