"""The table of a schedule, and the tasks that follow it."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ipu_options

import ipu_ops
from ipu_ops import PipelineSchedule, RecomputationMode
from ipu_ops.lowering.bodies import walk
from ipu_ops.lowering.primitives import is_pipeline
from ipu_ops.lowering.schedule import PipelineForm
from ipu_ops.lowering.stages import split_stages
from ipu_ops.program.program import Program

GROUPED, INTERLEAVED, SEQUENTIAL = PipelineSchedule
AUTO, FROM_INPUTS, FROM_CHECKPOINTS = RecomputationMode

sizes = given(stages=st.integers(2, 8), count=st.integers(1, 20))


def table(stages, schedule, count, training=True):
    return list(PipelineForm(tuple((i, i) for i in range(stages)), schedule, training).table(count))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("schedule", PipelineSchedule)
@sizes
def test_each_step_runs_once_and_after_what_it_needs(schedule, training, stages, count):
    ticks = table(stages, schedule, count, training)
    when = {slot: tick for tick, slots in enumerate(ticks) for slot in slots}
    path = [(stage, False) for stage in range(stages)]
    path += [(stage, True) for stage in reversed(range(stages))] * training
    assert sum(map(len, ticks)) == len(when) == len(path) * count
    times = np.array([[when[*step, m] for step in path] for m in range(count)])
    assert (np.diff(times, axis=0) > 0).all()
    assert (np.diff(times, axis=1) > 0).all()
    assert all(len({slot.stage for slot in slots}) == len(slots) for slots in ticks)


@pytest.mark.parametrize("schedule", PipelineSchedule)
@settings(max_examples=50)
@sizes
def test_a_stage_stashes_up_to_its_bound(schedule, stages, count):
    slots = list(itertools.chain(*table(stages, schedule, count)))
    for k in range(stages):
        stashed = np.cumsum([-1 if slot.backward else 1 for slot in slots if slot.stage == k])
        bound = {GROUPED: 2 * (stages - 1 - k) + 1, INTERLEAVED: stages - k, SEQUENTIAL: 1}
        assert stashed.max() == min(bound[schedule], count)


@sizes
def test_each_schedule_has_its_pattern(stages, count):
    for slots in table(stages, GROUPED, count):
        assert len({slot.backward for slot in slots}) <= 1
    for slots in table(stages, INTERLEAVED, count):
        assert len({(slot.stage + slot.backward) % 2 for slot in slots}) == 1
    assert {len(slots) for slots in table(stages, SEQUENTIAL, count)} == {1}


@pytest.mark.parametrize("schedule", [GROUPED, INTERLEAVED])
@pytest.mark.parametrize("training", [True, False])
def test_a_full_pipeline_keeps_every_stage_busy(schedule, training):
    ticks = table(4, schedule, 40, training)
    assert {len(slots) for slots in ticks[14:-14]} == {4}


@pytest.mark.parametrize(
    ("allowed", "schedule", "mode", "widths"),
    [
        (False, GROUPED, FROM_INPUTS, {3, 5, 7}),
        (True, GROUPED, None, {3}),
        (True, INTERLEAVED, AUTO, {3}),
        (True, SEQUENTIAL, AUTO, {3, 5}),
        (True, GROUPED, FROM_CHECKPOINTS, {3, 5}),
    ],
)
def test_recomputation_decides_what_is_stashed(allowed, schedule, mode, widths):
    config = ipu_options(2)
    config.allow_recompute = allowed
    config.configure_ipu_system()
    a, b = ipu_ops.Variable(np.ones((3, 5))), ipu_ops.Variable(np.ones((5, 7)))

    def program():
        ipu_ops.pipeline(
            [lambda x: jnp.tanh(ipu_ops.recomputation_checkpoint(x @ a) @ b), jnp.var],
            4,
            infeed_queue=ipu_ops.IPUInfeedQueue(ipu_ops.Dataset.from_tensors(np.ones((11, 3)))),
            optimizer_function=lambda loss: ipu_ops.OptimizerFunctionOutput(
                ipu_ops.optimizers.SGD(1.0), loss
            ),
            outfeed_mask=[True],
            pipeline_schedule=schedule,
            recomputation_mode=mode,
        )
        return [], None

    (loop,) = filter(is_pipeline, walk(Program(program, [], owner=None).graph.body.eqns))
    forward, _, backward = split_stages(loop.params["body"], loop.params["form"])
    stashed = set(forward.body.outvars) & set(backward.body.invars)
    assert {var.aval.shape for var in stashed} == {(11, width) for width in widths}
