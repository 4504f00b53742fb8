"""A large value reaches its devices in slabs, or is computed there, and exists once."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.testing import assert_array_equal

import ipu_ops
from ipu_ops import VariableStore, errors, get_variable
from ipu_ops.execution import regions
from ipu_ops.execution.initial import InitialValue
from ipu_ops.execution.lazy import LazyArray, put_in_slabs
from ipu_ops.extend import Snapshot, Stored, current_store
from ipu_ops.lowering.bodies import Body
from ipu_ops.state.variables import cell_of


@pytest.fixture(autouse=True)
def small_slabs(monkeypatch):
    monkeypatch.setattr(regions, "LARGE_BYTES", 64)
    monkeypatch.setattr(regions, "SLAB_BYTES", 40)


class Recorded(LazyArray):
    def __init__(self, array):
        super().__init__(array.shape, array.dtype)
        self.array, self.sizes = array, []

    def read(self, region):
        self.sizes.append(self.array[regions.index(region)].nbytes)
        return self.array[regions.index(region)]


def split(*spec):
    if len(jax.devices()) < 4:
        pytest.skip("It needs four devices.")
    mesh = Mesh(np.array(jax.devices()[:4]).reshape(2, 2), ("a", "b"))
    return NamedSharding(mesh, PartitionSpec(*spec))


@given(hnp.arrays(st.sampled_from("bif"), hnp.array_shapes(min_dims=0, min_side=0, max_side=13)))
def test_slabs_follow_one_another(array):
    slabs = [regions.read(array, x) for x in regions.slabs(regions.whole(array.shape), array.dtype)]
    assert b"".join(slab.tobytes() for slab in slabs) == array.tobytes()
    assert all(slab.nbytes <= 40 for slab in slabs)


@pytest.mark.parametrize("spec", [(), ("a",), (None, "b"), ("a", "b")])
def test_any_sharding_is_filled_and_read_back_in_slabs(spec):
    source = Recorded(np.arange(96, dtype="f").reshape(6, 16))
    array = put_in_slabs(source, split(*spec))
    assert array.sharding == split(*spec)
    assert_array_equal(array, source.array)
    assert_array_equal(regions.read(array, (range(2, 5), range(7, 9))), source.array[2:5, 7:9])
    assert max(source.sizes) <= 40
    assert sum(source.sizes) == source.array.nbytes


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.uint32])
@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_the_random_bits_are_jaxs(dtype, impl):
    def draw():
        return jax.random.bits(jax.random.key(7, impl=impl), (9, 1, 11), dtype)

    lazy = InitialValue(Body.of(jax.make_jaxpr(draw)()))
    assert_array_equal(np.asarray(lazy), draw(), strict=True)


def test_a_large_initial_value_is_computed_in_its_shards_and_equals_a_small_ones(monkeypatch):
    def table():
        return get_variable("table", [8, 4], initializer=jax.nn.initializers.truncated_normal())

    lazy = cell_of(table()).stored.array
    shards = lazy.put(split("a"))
    assert {shard.data.shape for shard in shards.addressable_shards} == {(4, 4)}
    monkeypatch.setattr(regions, "LARGE_BYTES", 1000)
    with VariableStore():
        np.testing.assert_allclose(shards, table().numpy(), rtol=1e-6)
    assert_array_equal(shards, table().numpy())


@pytest.mark.parametrize("make", [np.ones, jnp.ones])
def test_updates_never_reach_the_array_that_a_variable_started_from(make):
    start = make((8, 4), "f")
    w = get_variable("w", initializer=start)
    ipu_ops.compile(lambda: w.assign_add(w))
    assert_array_equal(w.numpy(), 2 * start)
    Snapshot().restore(current_store())
    assert_array_equal(w.numpy(), np.ones((8, 4)))


def test_a_loaded_variable_keeps_no_host_copy():
    w, saved = get_variable("w", [8, 4]), np.ones((8, 4), "f")
    Snapshot({"w": Stored(saved)}).restore(current_store())
    assert ipu_ops.compile(lambda: jnp.sum(w)) == [32]
    saved = weakref.ref(saved)
    gc.collect()
    assert saved() is None


def test_a_lazy_value_is_cast_in_slabs_if_no_number_changes():
    w, saved = get_variable("w", [8, 4]), Recorded(np.arange(32.0).reshape(8, 4))
    Snapshot({"w": Stored(saved)}).restore(current_store())
    assert_array_equal(ipu_ops.compile(lambda: w + 0)[0], saved.array)
    assert max(saved.sizes) <= 80
    saved = Recorded(np.append(np.ones(31), 0.1).reshape(8, 4))
    with pytest.raises(errors.InvalidArgumentError, match=r"0\.1 would become"):
        Snapshot({"w": Stored(saved)}).restore(current_store())
