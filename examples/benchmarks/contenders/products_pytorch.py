"""The products of `products.py` in PyTorch, whose matrix library can be the fastest."""

import torch
from worker import Clock, Job


def multiply(job: Job, clock: Clock) -> None:
    a, b, out = torch.rand(3, job.size, job.size)
    while True:
        clock.tick(torch.matmul(a, b, out=out)[0, 0])
