"""An ONNX model in onnxruntime, which by default has all its graph optimizations on."""

import numpy as np
import onnxruntime
from worker import Clock, Job


def infer(job: Job, clock: Clock) -> None:
    session = onnxruntime.InferenceSession(job.model, providers=["CPUExecutionProvider"])
    pairs = zip(session.get_inputs(), job.arrays(), strict=True)
    inputs, outputs = {value.name: array[0] for value, array in pairs}, session.get_outputs()
    while True:
        clock.tick(np.abs(session.run([outputs[0].name], inputs)[0]).mean())
