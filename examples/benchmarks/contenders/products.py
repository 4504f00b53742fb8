"""Products of large float32 matrices, which show what the machine can do."""

import numpy as np
from worker import Clock, Job


def with_numpy(job: Job, clock: Clock) -> None:
    a, b, out = np.random.default_rng(0).random((3, job.size, job.size), np.float32)
    while True:
        clock.tick(np.matmul(a, b, out=out)[0, 0])


def with_jax(job: Job, clock: Clock) -> None:
    import jax

    a, b = jax.random.uniform(jax.random.key(0), (2, job.size, job.size))
    multiply = jax.jit(jax.numpy.matmul)
    while True:
        for _ in range(job.loop):
            out = multiply(a, b)
        out.block_until_ready()
        clock.tick(0)
