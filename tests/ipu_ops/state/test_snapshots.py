"""Snapshots, and the distributions of a stored value."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from ipu_ops import Variable, VariableStore, errors, get_variable
from ipu_ops.execution.run import Distribution, Stored
from ipu_ops.state.snapshots import Snapshot

ROWS = np.float32([[1, 2], [3, 4]])


@pytest.mark.parametrize(
    ("distribution", "merged"),
    [
        (Distribution.REPLICATED, ROWS),
        (Distribution.PER_REPLICA, [2, 3]),
    ],
)
def test_each_distribution_merges_to_one_value(distribution, merged):
    stored = Stored(ROWS, distribution)
    assert_array_equal(stored.merged, merged)
    assert stored.shape == np.shape(merged)


def test_a_failed_restore_changes_no_variable():
    with VariableStore() as store:
        first, _ = Variable(1.0, name="first"), get_variable("w", [2])
    snapshot = Snapshot({"first": Stored(np.float32(5)), "w": Stored(ROWS.ravel())})
    with pytest.raises(errors.InvalidArgumentError, match=r"saved value has shape \(4,\)"):
        snapshot.restore(store)
    assert first.numpy() == 1


def test_the_lowest_integer_does_not_load_as_an_infinity():
    with VariableStore() as store:
        get_variable("v", (), np.float16)
    with pytest.raises(errors.InvalidArgumentError, match="would become -inf"):
        Snapshot({"v": Stored(np.int32(-(2**31)))}).restore(store)


def test_a_view_finds_the_variables_that_were_assigned():
    with VariableStore() as store:
        _, b = Variable(1.0, name="a"), Variable(1.0, name="b")
    view = Snapshot.view(store)
    b.assign(1.0)
    assert view.changed_in(store) == ["b"]
