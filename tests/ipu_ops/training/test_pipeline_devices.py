"""With a JAX device for each stage, a pipeline really is one: in placement, order and memory."""

import gc
import time
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from compilations import compilations
from support import ipu_options

import ipu_ops
from ipu_ops import PipelineSchedule, RecomputationMode, extend
from ipu_ops.execution import pipeline as executor
from ipu_ops.lowering.schedule import PipelineForm
from ipu_ops.optimizers import AdamOptimizer, CrossReplicaOptimizer

WIDTH, DEPTH = 32, 3


def stage(number, mark=False):
    def run(x):
        for layer in range(DEPTH):
            w = ipu_ops.get_variable(f"stage{number}/w{layer}", initializer=np.eye(WIDTH))
            x = jnp.tanh(x @ w)
            x = ipu_ops.recomputation_checkpoint(x) if mark and layer == 0 else x
        return x

    return run


def train(count, *, batch=2, replicas=1, recompute=False, mark=False, optimizer=None, **options):
    config = ipu_options(4 * replicas, devices=4 * replicas)
    config.allow_recompute = recompute
    config.configure_ipu_system()
    infeed = ipu_ops.IPUInfeedQueue(ipu_ops.Dataset.from_tensors(np.ones((batch, WIDTH))).repeat())

    def optimize(x):
        opt = CrossReplicaOptimizer(optimizer() if optimizer else optax.sgd(0.01))
        return ipu_ops.OptimizerFunctionOutput(opt, x.mean())

    ipu_ops.compile(
        lambda: ipu_ops.pipeline(
            [stage(number, mark) for number in range(4)],
            count,
            infeed_queue=infeed,
            optimizer_function=optimize,
            outfeed_mask=[True],
            **options,
        )
    )
    assert infeed.deleter


def bytes_by_device():
    """What all live arrays hold, counting a buffer once however many arrays share it."""
    shards = (shard for array in jax.live_arrays() for shard in array.addressable_shards)
    buffers = {s.data.unsafe_buffer_pointer(): (s.device.id, s.data.nbytes) for s in shards}
    held = Counter()
    for device, size in buffers.values():
        held[device] += size
    return held


def clipped_adamw():
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))


@pytest.mark.parametrize(
    ("optimizer", "replicas"), [(AdamOptimizer, 1), (clipped_adamw, 1), (clipped_adamw, 2)]
)
@pytest.mark.usefixtures("quick_collections")
def test_weights_and_optimizer_state_are_only_on_their_stages_devices(optimizer, replicas):
    gc.collect()
    before = bytes_by_device()
    with ipu_ops.VariableStore() as store:
        train(4, optimizer=optimizer, replicas=replicas)
    arrays = {name: v._cell.stored.array for name, v in store.variables.items() if v.shape}
    assert len(arrays) == 3 * 4 * DEPTH  # The weights, and Adam's two moments.
    for name, array in arrays.items():
        number = int(name.split("stage")[1][0])
        assert {device.id for device in array.devices()} == set(range(number, 4 * replicas, 4))
    held = bytes_by_device() - before
    assert max(held.values()) <= 0.3 * sum(array.nbytes for array in arrays.values())


def test_inference_leaves_each_weight_with_its_stage():
    ipu_options(4, devices=4).configure_ipu_system()
    outfeed = ipu_ops.IPUOutfeedQueue()
    with ipu_ops.VariableStore() as store:
        stages = list(map(stage, range(4)))
        ipu_ops.pipeline(stages, 2, inputs=[np.ones((2, WIDTH))], outfeed_queue=outfeed)
    for name, variable in store.variables.items():
        assert [device.id for device in variable._cell.stored.array.devices()] == [int(name[5])]


@pytest.fixture
def on_dispatch(monkeypatch):
    """Calls a function with (task, micro-batch, dispatcher) after each task is dispatched."""
    original, listeners = executor._Dispatcher._try_dispatch, []

    def spy(dispatcher, run, number, allowed):
        if was_dispatched := original(dispatcher, run, number, allowed):
            for listener in listeners:
                micro_batch = dispatcher._next_micro_batch[number] - 1
                listener(dispatcher._pipeline.tasks[number], micro_batch, dispatcher)
        return was_dispatched

    monkeypatch.setattr(executor._Dispatcher, "_try_dispatch", spy)
    return listeners


@pytest.mark.parametrize("schedule", PipelineSchedule)
def test_tasks_are_dispatched_in_the_order_of_the_table(schedule, on_dispatch):
    seen = []
    on_dispatch.append(lambda task, m, _: seen.append((task.stage, task.backward, m)))
    train(9, pipeline_schedule=schedule)
    form = PipelineForm(tuple((i, i) for i in range(4)), schedule, training=True)
    ticks = {tuple(slot): tick for tick, slots in enumerate(form.table(9)) for slot in slots}
    # The last stage does its backward step in the same program as its forward one.
    assert sorted(seen) == sorted(slot for slot in ticks if slot[:2] != (3, True))
    assert [ticks[slot] for slot in seen] == sorted(ticks[slot] for slot in seen)


def test_random_numbers_do_not_make_stages_wait_for_each_other(on_dispatch):
    seen = []
    on_dispatch.append(lambda task, m, _: seen.append((task.stage, m)))
    ipu_options(4, devices=4).configure_ipu_system()
    stages = [lambda x: x + jax.random.uniform(ipu_ops.next_rng_key())] * 4
    ipu_ops.pipeline(stages, 4, inputs=[0.0], outfeed_queue=ipu_ops.IPUOutfeedQueue())
    assert seen.index((0, 3)) < seen.index((3, 0))


@pytest.fixture
def peak(on_dispatch, monkeypatch, quick_collections):
    """Trains, and gives the most that the second stage's device held, in activations of a layer."""
    batch = 512
    monkeypatch.setattr(executor, "_AHEAD_BYTES", 0)  # As if the activations were large.

    def measure(count, **options):
        gc.collect()
        before, held = bytes_by_device()[1], []
        on_dispatch[:] = [lambda task, *_: task.stage == 1 and held.append(bytes_by_device()[1])]
        with ipu_ops.VariableStore():
            train(count, batch=batch, **options)
        return (max(held) - before) / (batch * WIDTH * 4)

    return measure


def test_schedules_and_recomputation_lower_the_peak(peak):
    grouped = peak(12)
    interleaved = peak(12, pipeline_schedule=PipelineSchedule.Interleaved)
    sequential = peak(12, pipeline_schedule=PipelineSchedule.Sequential)
    recomputed = peak(12, recompute=True)
    mode = RecomputationMode.RecomputeAndBackpropagateInterleaved
    checkpointed = peak(12, recompute=True, mark=True, recomputation_mode=mode)
    assert sequential < interleaved < 0.75 * grouped
    assert recomputed < checkpointed < grouped
    assert recomputed < 0.5 * grouped


def test_the_peak_does_not_grow_with_the_accumulation_count(peak):
    assert peak(48) == pytest.approx(peak(12), rel=0.05)


def test_compilation_does_not_grow_with_the_accumulation_count():
    def programs(count):
        with ipu_ops.VariableStore(), compilations() as names:
            train(count, batch=7)
        return len(names)

    assert programs(3) >= programs(31) > 0


def test_gradients_accumulate_in_place(on_dispatch):
    sums = {}
    on_dispatch.append(lambda *args: sums.update({id(x): x for x in args[2]._carry}))
    train(5)
    donated = [x for x in sums.values() if np.shape(x) == (WIDTH, WIDTH) and x.is_deleted()]
    assert len(donated) >= 4 * 4 * DEPTH


def test_xla_sees_enough_work_in_each_task_to_run_it_on_another_thread(on_dispatch):
    pipelines = set()
    on_dispatch.append(lambda *args: pipelines.add(args[2]._pipeline))
    ipu_options(2, devices=2).configure_ipu_system()
    ipu_ops.pipeline([jnp.negative] * 2, 2, inputs=[1.0], outfeed_queue=ipu_ops.IPUOutfeedQueue())
    (pipeline,) = pipelines
    assert min(kernel.executable.cost_analysis()["flops"] for kernel in pipeline.kernels) > 1000


def test_a_failed_window_leaves_a_stages_variables_whole():
    ipu_options(2, devices=2).configure_ipu_system()
    total = ipu_ops.Variable(np.zeros(4, np.float32))
    rows = np.float32([1, 2, 3, 4, 5, -1, 7, 8])
    infeed, outfeed = ipu_ops.IPUInfeedQueue(list(rows)), ipu_ops.IPUOutfeedQueue()

    def count(x):
        total.assign_add(jnp.full(4, x))
        return x

    def require_positive(x):
        extend.check(x > 0, "negative", error=ValueError)
        return x

    @ipu_ops.function
    def run():
        ipu_ops.pipeline([count, require_positive], 4, infeed_queue=infeed, outfeed_queue=outfeed)

    run()
    with pytest.raises(ValueError, match="negative"):
        run()
    np.testing.assert_array_equal(total.numpy(), [10] * 4)
    np.testing.assert_array_equal(outfeed.dequeue(), [1, 2, 3, 4, 5])


def test_an_input_may_wait_for_the_output_of_an_earlier_micro_batch():
    ipu_options(2, devices=2).configure_ipu_system()
    outfeed, results = ipu_ops.IPUOutfeedQueue(), []

    def numbers():
        for number in range(8):
            deadline = time.monotonic() + 60
            while len(results) < number - 1:
                assert time.monotonic() < deadline
                results.extend(np.ravel(outfeed.dequeue()))
                time.sleep(0.001)
            yield np.float32(number)

    infeed = ipu_ops.IPUInfeedQueue(numbers())
    ipu_ops.pipeline([jnp.negative] * 2, 8, infeed_queue=infeed, outfeed_queue=outfeed)
    assert [*results, *np.ravel(outfeed.dequeue())] == list(range(8))
