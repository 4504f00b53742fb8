"""Calls that do almost no work, so that their own cost shows. Each waits for its result.

This library's calls also copy the result to a NumPy array, which the calls of `jax.jit` do not.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from contenders.ours import make_estimator
from worker import Clock, Job
from workloads import WORKLOADS

import ipu_ops
from ipu_estimator import IPUStrategy

X = np.ones(8, np.float32)


def repeat(call: Callable[[], Any], job: Job, clock: Clock) -> None:
    while True:
        for _ in range(job.loop):
            call()
        clock.tick(0)


def tiny_step(w: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    return w - 0.1 * (w - x), ((w - x) ** 2).sum()


def stateful_step() -> Callable[[jax.Array], jax.Array]:
    w = ipu_ops.Variable(np.zeros_like(X))

    def step(x: jax.Array) -> jax.Array:
        value, loss = tiny_step(jax.numpy.asarray(w), x)
        w.assign(value)
        return loss

    return step


def jit_step(job: Job, clock: Clock) -> None:
    step, w = jax.jit(tiny_step), jax.numpy.zeros_like(X)

    def call() -> None:
        nonlocal w
        w, loss = step(w, X)
        loss.block_until_ready()

    repeat(call, job, clock)


def function(job: Job, clock: Clock) -> None:
    step = ipu_ops.function(stateful_step())
    repeat(lambda: step(X), job, clock)


def strategy_run(job: Job, clock: Clock) -> None:
    strategy = IPUStrategy()
    with strategy.scope():
        step = stateful_step()
        repeat(lambda: strategy.run(step, args=[X]), job, clock)


def tiny_session() -> tuple[Callable[[Any], None], Callable[[], Any]]:
    """Returns the `run` of a PopART session that takes `tiny_step`, and a maker of its argument."""
    from ipu_estimator import popart  # The other contenders do not need ONNX.

    builder = popart.Builder()
    x = builder.addInputTensor(popart.TensorInfo("FLOAT", X.shape))
    error = builder.aiOnnx.sub([builder.addInitializedInputTensor(np.zeros_like(X)), x])
    loss = builder.aiOnnx.reducesumsquare([error], keepdims=0)
    flow, device = popart.DataFlow(1, [loss]), popart.DeviceManager().createCpuDevice()
    model, optimizer = builder.getModelProto(), popart.ConstSGD(0.05)
    session = popart.TrainingSession(model, flow, loss, optimizer, device)
    session.prepareDevice()
    session.weightsFromHost()
    anchors = session.initAnchorArrays()
    return session.run, lambda: popart.PyStepIO({x: X}, anchors)


def session_run(job: Job, clock: Clock) -> None:
    run, new_io = tiny_session()
    io = new_io()
    repeat(lambda: run(io), job, clock)


def session_run_with_new_io(job: Job, clock: Clock) -> None:
    run, new_io = tiny_session()
    repeat(lambda: run(new_io()), job, clock)


def jit_model(job: Job, clock: Clock) -> None:
    model, example = WORKLOADS[job.model].model, job.arrays()[0][:1]
    apply, params = jax.jit(model.apply), jax.jit(model.init)(jax.random.key(0), example)
    repeat(lambda: apply(params, example).block_until_ready(), job, clock)


def predict(job: Job, clock: Clock) -> None:
    example, label = (array[:1] for array in job.arrays())
    estimator = make_estimator(job, None).train(lambda: [(example, label)])
    repeat(lambda: list(estimator.predict(lambda: [example])), job, clock)
