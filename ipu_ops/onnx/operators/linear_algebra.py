"""Products of matrices, and determinants."""

from typing import Any

import jax
import jax.numpy as jnp

from ipu_ops.arrays import as_float
from ipu_ops.onnx.node import Node
from ipu_ops.onnx.operators.elementwise import check_same_type
from ipu_ops.onnx.registry import operator


@operator("MatMul")
def matmul(node: Node, a: Any, b: Any) -> jax.Array:
    check_same_type(node, a, b)
    if 0 in (a.ndim, b.ndim):
        raise ValueError("an operand is a scalar, for which there is Mul")
    return jnp.matmul(a, b)


@operator("Gemm")
def gemm(node: Node, a: Any, b: Any, c: Any = None) -> jax.Array:
    if b.ndim != 2 or (a.ndim != 2 and node.opset < 29):
        raise node.invalid(f"it takes matrices, not shapes {list(a.shape)} and {list(b.shape)}")
    a = jnp.matrix_transpose(a) if node["transA"] and a.ndim > 1 else a
    b = b.T if node["transB"] else b
    y = _scaled(matmul(node, a, b), node["alpha"])
    if c is not None and node["beta"] != 0:
        y += _scaled(jnp.broadcast_to(c, y.shape), node["beta"])
    return y.astype(a.dtype)


@operator("Einsum")
def einsum(node: Node, *operands: Any) -> jax.Array:
    check_same_type(node, *operands)
    return jnp.einsum(node["equation"].replace(" ", ""), *operands).astype(operands[0].dtype)


@operator("Det")
def det(node: Node, x: Any) -> jax.Array:
    return _determinant(as_float(x)).astype(x.dtype)  # LAPACK has no float16.


@jax.custom_jvp
def _determinant(x: jax.Array) -> jax.Array:
    return jnp.linalg.det(x)


@_determinant.defjvp
def _determinant_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[Any, Any]:
    """Differentiates a determinant by its cofactors, which also works for a singular matrix."""
    u, values, vt = jnp.linalg.svd(*primals, full_matrices=False)
    is_self = jnp.broadcast_to(jnp.eye(u.shape[-1], dtype=bool), u.shape)
    others = jnp.where(is_self, 1, values[..., None, :]).prod(-1)
    slope = ((u * others[..., None, :]) @ vt * tangents[0]).sum((-2, -1))
    return _determinant(*primals), jnp.sign(jnp.linalg.det(u @ vt)) * slope


def _scaled(x: jax.Array, factor: float) -> jax.Array:
    """Returns `x * factor`. A factor of 1 is skipped, so that an integer `x` stays exact."""
    return x if factor == 1 else factor * x
