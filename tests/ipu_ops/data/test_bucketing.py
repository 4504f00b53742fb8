"""`bucket_by_sequence_length` gives the batches that `tf.data` gives."""

import jax
import numpy as np
import pytest
from input_support import interrupt, resume

from ipu_ops import Dataset, errors

LENGTHS = np.random.default_rng(0).integers(0, 9, 40)


def sentences():
    for n in LENGTHS:
        yield {"words": np.arange(n, dtype=np.int32) + 1, "pair": np.float32([n, 0.5])}, np.int32(n)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"drop_remainder": True},
        {"pad_to_bucket_boundary": True},
        {"padded_shapes": ({"words": [10], "pair": [None]}, []), "pad_to_bucket_boundary": True},
        {"padding_values": ({"words": -1, "pair": 0.0}, np.int32(0))},
        {"bucket_boundaries": range(1, 9), "bucket_batch_sizes": [2] * 9, "no_padding": True},
    ],
)
def test_against_tensorflow(options):
    tf = pytest.importorskip("tensorflow")
    features = {"words": tf.TensorSpec([None], tf.int32), "pair": tf.TensorSpec([2], tf.float32)}
    signature = features, tf.TensorSpec([], tf.int32)
    options = {"bucket_boundaries": [3, 6, 9], "bucket_batch_sizes": [4, 3, 2, 1]} | options
    ours, theirs = (
        kind.from_generator(sentences, output_signature=signature).bucket_by_sequence_length(
            lambda _, length: length, **options
        )
        for kind in (Dataset, tf.data.Dataset)
    )
    found, expected = list(ours), list(theirs.as_numpy_iterator())
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), found, expected)


def words():
    return Dataset.from_tensor_slices(LENGTHS).map(lambda n: np.full(n + 1, n))


def test_resuming_is_exact():
    def make():
        return (
            words()
            .shuffle(9)
            .repeat()
            .bucket_by_sequence_length(len, [4, 10], [3, 2, 1], pad_to_bucket_boundary=True)
        )

    assert make().element_spec.shape == (None, None)
    place, following = interrupt(make, 21)
    assert resume(make, place) == following
    assert {np.shape(batch) for batch in following} <= {(3, 3), (2, 9)}


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((len, [5, 3], [1, 1, 1]), ValueError, "must increase"),
        ((len, [5], [1]), ValueError, "make 2 buckets"),
        ((len, [5], [1, 0]), ValueError, "at least 1"),
        ((np.mean, [5], [1, 1]), TypeError, "must be an integer"),
        ((len, [5], [1, 1], None, None, True), errors.InvalidArgumentError, "Add a larger one"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        list(words().bucket_by_sequence_length(*arguments))


def test_an_axis_is_not_guessed():
    pairs = words().map(lambda x: (x, [1, 2]))
    with pytest.raises(ValueError, match="`padded_shapes`"):
        list(pairs.bucket_by_sequence_length(lambda x, _: len(x), [10], [2, 2], None, None, True))


def test_a_dict_of_shapes_may_leave_out_keys():
    rows = words().map(lambda x: {"words": x, "pair": [1, 2], "label": 0})
    batches = rows.bucket_by_sequence_length(
        lambda row: len(row["words"]), [10], [4, 4], {"words": [None]}, None, True
    )
    assert {(x["words"].shape, x["pair"].shape) for x in batches} == {((4, 9), (4, 2))}
