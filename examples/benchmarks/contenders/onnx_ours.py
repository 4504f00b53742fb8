"""An ONNX model in `popart.InferenceSession`, with one batch for each `run`."""

from pathlib import Path

import numpy as np
import onnx
from onnx_models import popart_step
from worker import Clock, Job


def infer(job: Job, clock: Clock) -> None:
    graph = onnx.load(job.model).graph
    inputs = dict(zip([value.name for value in graph.input], job.arrays(), strict=True))
    step = popart_step(Path(job.model), inputs, graph.output[0].name, batches=1)
    while True:
        clock.tick(np.abs(step()).mean())
