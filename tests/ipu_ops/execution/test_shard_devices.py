"""Shards on devices of their own share buffers with care, and give one device's results."""

import random

import jax.numpy as jnp
import numpy as np
import pytest
from support import configure

import ipu_ops


def random_steps(seed, variables, values, depth=0):
    """Reads, assigns, loops and branches at random, often passing one buffer to several places."""
    rng, values = random.Random(seed), list(values)
    for _ in range(3):
        kind, inner = rng.randrange(3 if depth == 2 else 5), rng.random()
        variable, a, b = rng.choice(variables), rng.choice(values), rng.choice(values)

        def nested(a, b, inner=inner):
            return random_steps(inner, variables, [a, b], depth + 1)

        if kind == 3:
            values += ipu_ops.repeat(2, nested, [a, b])
        elif kind == 4:
            taken = jnp.sin(7 * a[0]) > 0
            values += ipu_ops.cond(taken, lambda a=a, b=b: nested(a, b), lambda a=a: [a, a])
        elif kind == 2:
            values.append(jnp.asarray(variable))
        else:
            with ipu_ops.ipu_shard(rng.randrange(2)):
                variable.assign(jnp.sin(variable + a) + b if kind else a)
    return rng.choices(values, k=2)


@pytest.mark.parametrize("seed", range(1, 6))
def test_random_programs_give_the_results_of_one_device(seed):
    def results(devices):
        configure(2, devices)
        variables = [ipu_ops.Variable(np.full(4, i, np.float32)) for i in range(3)]

        @ipu_ops.function
        def program():
            with ipu_ops.ipu_shard(1):
                first = variables[0] + 1
            return ipu_ops.repeat(2, lambda *x: random_steps(seed, variables, x), [first, first])

        return [*program(), *program(), *(variable.numpy() for variable in variables)]

    np.testing.assert_allclose(results(devices=2), results(devices=1), atol=1e-5)
