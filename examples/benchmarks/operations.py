"""Counts the floating-point operations in the products and convolutions of a training step."""

import math
from typing import Any

import jax
from worker import Job
from workloads import WORKLOADS


def equation_flops(eqn: Any) -> float:
    if eqn.primitive.name == "dot_general":
        (axes, _), _ = eqn.params["dimension_numbers"]
        depth = math.prod(eqn.invars[0].aval.shape[axis] for axis in axes)
        return 2 * depth * eqn.outvars[0].aval.size
    if eqn.primitive.name == "conv_general_dilated":
        # The kernel holds only one group's inputs. The zeros of a dilated input do not count.
        kernel, axis = eqn.invars[1].aval, eqn.params["dimension_numbers"].rhs_spec[0]
        depth = kernel.size / kernel.shape[axis] / math.prod(eqn.params["lhs_dilation"])
        return 2 * depth * eqn.outvars[0].aval.size
    inside = sum(product_flops(param) for param in eqn.params.values() if hasattr(param, "eqns"))
    return inside * (eqn.params["length"] if eqn.primitive.name == "scan" else 1)


def product_flops(jaxpr: Any) -> float:
    return sum(map(equation_flops, jaxpr.eqns))


def step_flops(job: Job) -> float:
    """Attention counts in full, with the half that a causal mask hides."""
    work = WORKLOADS[job.model]
    network = work.network(**job.sizes)
    x, y = jax.tree.map(lambda array: array[: job.batch_size], job.examples())
    variables = jax.eval_shape(network.init, jax.random.key(0), x)
    gradient = jax.grad(lambda v: work.loss(network.apply(v, x, mutable=True)[0], y))
    return job.replicas * product_flops(jax.make_jaxpr(gradient)(variables))
