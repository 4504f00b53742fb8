"""Builds a new program of `job.size` parts in each loop. XLA's compile time does not count."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from worker import Clock, Job

import ipu_ops
from ipu_estimator import popart

X = np.ones((4, 8), np.float32)


def timed(build: Callable[[int], None]) -> Callable[[Job, Clock], None]:
    @functools.wraps(build)
    def contender(job: Job, clock: Clock) -> None:
        def listen(event: str, seconds: float, **_: Any) -> None:
            if event.endswith("backend_compile_duration"):
                clock.exclude(seconds)

        jax.monitoring.register_event_duration_secs_listener(listen)
        while True:
            with ipu_ops.VariableStore():
                build(job.size)
            clock.tick(0)

    return contender


@timed
def layers(count: int) -> None:
    def step(x: jax.Array) -> Any:
        for _ in range(count):
            x = ipu_ops.layers.Dense(8, "tanh")(x)
        return ipu_ops.optimizers.SGD(0.1).minimize(x.sum())

    ipu_ops.function(step)(X)


@timed
def variables(count: int) -> None:
    weights = [ipu_ops.Variable(X[0], name=f"w{i}") for i in range(count)]

    def step(x: jax.Array) -> Any:
        return ipu_ops.optimizers.SGD(0.1).minimize(sum((w * x).sum() for w in weights))

    ipu_ops.function(step)(X)


@timed
def nodes(count: int) -> None:
    builder = popart.Builder()
    x = builder.addInputTensor(popart.TensorInfo("FLOAT", X.shape))
    for _ in range(count // 2):
        weights = builder.addInitializedInputTensor(np.eye(8, dtype=np.float32))
        x = builder.aiOnnx.tanh([builder.aiOnnx.matmul([x, weights])])
    device = popart.DeviceManager().createCpuDevice()
    session = popart.InferenceSession(builder.getModelProto(), popart.DataFlow(1, [x]), device)
    session.prepareDevice()
