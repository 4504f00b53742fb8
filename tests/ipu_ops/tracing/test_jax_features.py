"""Device code that uses JAX's settings, references and callbacks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import configure

from ipu_ops import Variable, all_gather, compile, function, gradients, replication_index


def test_a_function_is_traced_again_in_64_bit_mode():
    third = function(lambda: jnp.ones(()) / 3)
    assert third() == np.float32(1 / 3)
    with jax.enable_x64(True):
        assert third().item() == 1 / 3
    assert third().dtype == np.float32


def test_a_function_is_traced_again_for_another_matmul_precision():
    seen = []
    note = function(lambda: seen.append(jax.config.jax_default_matmul_precision))
    for precision in ("bfloat16", "highest", "bfloat16"):
        with jax.default_matmul_precision(precision):
            note()
    assert seen == ["bfloat16", "highest"]


def plus_square(x):
    total = jax.new_ref(jnp.float32(1))
    total[...] += x**2
    return total[...]


def test_a_ref_holds_each_replicas_own_value(devices):
    configure(4, devices)
    (values,) = compile(lambda: all_gather(plus_square(replication_index() * 1.0), 4))
    assert values.tolist() == [1, 2, 5, 10]
    assert compile(plus_square, [3.0]) == [10]


def test_a_gradient_through_a_ref_is_right_or_refused():
    assert compile(lambda x: gradients(x + jax.jit(plus_square)(x), [x]), [3.0]) == [7]
    assert compile(lambda x: [plus_square(x), *gradients(2 * x, [x])], [3.0]) == [10, 2]
    assert compile(lambda x: gradients(jax.new_ref(x)[...] ** 2, [x]), [3.0]) == [6]
    with pytest.raises(ValueError, match=r"flows through a `jax\.Ref`"):
        compile(lambda x: gradients(x + plus_square(x), [x]), [3.0])


def test_a_ref_from_the_host_is_refused():
    total = jax.new_ref(jnp.zeros(()))
    with pytest.raises(ValueError, match="Keep state in a Variable"):
        compile(lambda: total[...])


def test_a_callback_runs_for_each_replica(devices):
    def doubled():
        x = replication_index()
        return all_gather(jax.pure_callback(lambda i: i + i, x, x, vmap_method="sequential"), 4)

    configure(4, devices)
    assert compile(doubled)[0].tolist() == [0, 2, 4, 6]


def test_an_if_on_a_device_value_points_to_cond():
    with pytest.raises(jax.errors.TracerBoolConversionError, match=r"ipu_ops\.cond"):
        compile(lambda x: x if x > 0 else -x, [1.0])
    with pytest.raises(jax.errors.TracerIntegerConversionError, match="`repeat`"):
        compile(lambda n: sum(range(n)), [3])


@pytest.mark.parametrize("dtype", [">f4", ">f8", ">i8", ">u2", jnp.bfloat16])
def test_byte_order_does_not_matter(dtype):
    assert compile(lambda x: x + 1, [np.arange(3).astype(dtype)])[0].tolist() == [1, 2, 3]


def test_a_variable_has_an_arrays_formats_and_bitwise_operators():
    v = Variable(6, name="v")
    assert [v ^ 3, 3 ^ v, v << 1, v >> 1, 1 << v] == [5, 5, 12, 3, 64]
    assert f"{v:03d} {Variable(0.25):.1%} {v}" == "006 25.0% <Variable 'v' int32[]>"
