"""Training with Flax and optax alone. State is donated, and the loss is read once a loop."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from networks import cross_entropy
from worker import Clock, Job, shuffled_batches, shuffled_rows
from workloads import WORKLOADS

Step = Callable[[Any, Any], tuple[Any, jax.Array]]


def make_step(job: Job, example: np.ndarray) -> tuple[Step, Any]:
    """Returns a function that makes one update, from a window of batches, and its first state."""
    work = WORKLOADS[job.model]

    def loss_fn(params: Any, statistics: Any, batch: Any) -> tuple[jax.Array, Any]:
        variables = {"params": params, **statistics}
        logits, statistics = work.model.apply(variables, batch[0], mutable=list(statistics))
        loss = cross_entropy(logits, batch[1])
        return jax.lax.pmean(loss, "replicas") if job.replicas > 1 else loss, statistics

    def step(state: Any, window: Any) -> tuple[Any, jax.Array]:
        params, statistics, moments = state

        def add(carry: Any, batch: Any) -> tuple[Any, jax.Array]:
            (loss, statistics), grads = jax.value_and_grad(loss_fn, has_aux=True)(
                params, carry[1], batch
            )
            return (optax.tree.add_scale(carry[0], 1 / job.accumulation, grads), statistics), loss

        carry = optax.tree.zeros_like(params), statistics
        if job.accumulation == 1:  # A loop of one would still be a loop, and slow convolutions.
            carry, loss = add(carry, [array[0] for array in window])
        else:
            carry, losses = jax.lax.scan(add, carry, window)
            loss = losses[-1]
        updates, moments = work.optimizer.update(carry[0], moments, params)
        return (optax.apply_updates(params, updates), carry[1], moments), loss

    @jax.jit
    def initialize() -> Any:
        statistics = work.model.init(jax.random.key(0), example)
        params = statistics.pop("params")
        return params, statistics, work.optimizer.init(params)

    return step, initialize()


def drive(run: Step, state: Any, inputs: Iterator[Any], calls: int, clock: Clock) -> None:
    upcoming = next(inputs)
    while True:
        for _ in range(calls):
            state, loss = run(state, upcoming)
            upcoming = next(inputs)  # While the device is busy.
        clock.tick(np.ravel(loss)[-1])


def train(job: Job, clock: Clock, *, scan: bool) -> None:
    if job.replicas > 1:
        jax.config.update("jax_num_cpu_devices", job.replicas)
    arrays, updates = job.arrays(), job.loop // job.accumulation
    run, state = make_step(job, arrays[0][:1])
    shape = job.accumulation, job.replicas * job.batch_size
    if scan:
        run, shape = functools.partial(jax.lax.scan, run), (updates, *shape)
    if job.replicas > 1:
        mesh, split = Mesh(jax.devices(), "replicas"), P(*[None] * (len(shape) - 1), "replicas")
        run = jax.shard_map(run, mesh=mesh, in_specs=(P(), split), out_specs=P())
        state = jax.device_put(state, NamedSharding(mesh, P()))
    inputs = shuffled_batches(arrays, *shape)
    if job.gpu and scan:
        inputs = map(jax.device_put, inputs)  # The copy then overlaps the loop before.
    drive(jax.jit(run, donate_argnums=0), state, inputs, 1 if scan else updates, clock)


jit_per_step = functools.partial(train, scan=False)
scan = functools.partial(train, scan=True)


def scan_resident(job: Job, clock: Clock) -> None:
    """Keeps all the data on the device, where each step gathers its batch."""
    arrays = job.arrays()
    step, state = make_step(job, arrays[0][:1])

    def run(state: Any, inputs: Any) -> tuple[Any, jax.Array]:
        data, rows = inputs
        return jax.lax.scan(lambda state, i: step(state, [x[i] for x in data]), state, rows)

    data = jax.device_put(arrays)
    shape = job.loop // job.accumulation, job.accumulation, job.batch_size
    inputs = ((data, rows) for rows in shuffled_rows(len(arrays[0]), *shape))
    drive(jax.jit(run, donate_argnums=0), state, inputs, 1, clock)
