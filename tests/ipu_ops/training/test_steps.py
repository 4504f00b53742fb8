import jax
import numpy as np
import pytest

import ipu_ops
from ipu_ops import extend, optimizers


@pytest.mark.parametrize("is_pipelined", [False, True])
@pytest.mark.parametrize(("count", "steps"), [(0, 0), (1, 0), (3, 2), (4, 4), (12, 8)])
def test_a_loop_runs_whole_windows_up_to_its_bound(is_pipelined, count, steps):
    w, sgd = ipu_ops.Variable(0.0), optimizers.GradientDescentOptimizer(1.0)

    def plain(context):
        optimizers.GradientAccumulationOptimizerV2(sgd, 2).minimize(-w)

    def pipelined(context):
        options = extend.PipelineOptions(
            computational_stages=[lambda: 1.0, lambda x: -w * x],
            device_mapping=[0, 0],
            gradient_accumulation_count=2,
            optimizer_function=lambda loss: ipu_ops.OptimizerFunctionOutput(sgd, loss),
        )
        batch = context.pipeline(options)
        batch.optimize(batch.run_stages(()))

    def trace(count):
        extend.StepLoop(pipelined if is_pipelined else plain).add_steps(count, bound=8)
        return [], None

    extend.Program(trace, [jax.ShapeDtypeStruct((), np.int32)], owner=None)(np.int32(count))
    assert w.numpy() == steps  # Each step's gradient is -1, and a window sums them.
