"""Pipelines against known figures, plain loops, and the same stages without a pipeline."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import increasing, ipu_options

import ipu_ops
from ipu_ops import (
    IPUInfeedQueue,
    IPUOutfeedQueue,
    OptimizerFunctionOutput,
    PipelineSchedule,
    RecomputationMode,
    layers,
    optimizers,
)
from ipu_ops.nn import embedding_lookup

GROUPED, INTERLEAVED, SEQUENTIAL = PipelineSchedule
_, FROM_INPUTS, FROM_CHECKPOINTS = RecomputationMode


def configure(ipus, devices, recompute):
    config = ipu_options(ipus, devices)
    config.allow_recompute = bool(recompute)
    config.configure_ipu_system()


def variable(name, value):
    return ipu_ops.get_variable(name, initializer=value)


def dense(get, name, x):
    return x @ get(f"{name}/kernel", np.full((2, 2), 0.5)) + get(f"{name}/bias", np.full(2, 0.5))


def stages_a(get):
    def convolve(c, image, label):
        kernel = jnp.asarray(get("conv/kernel", np.full((1, 1, 2, 2), 0.5)))
        form = "NHWC", "HWIO", "NHWC"
        x = jax.lax.conv_general_dilated(image, kernel, (1, 1), "VALID", dimension_numbers=form)
        return x + get("conv/bias", np.full(2, 0.5)), c, label

    return [
        convolve,
        lambda x, c, label: (20 * x, c, label),
        lambda x, c, label: (dense(get, "a", x), c, label),
        lambda x, c, label: dense(get, "b", x).sum() + c + label,
    ]


def stages_b(get):
    def scale(x, c, label):
        if get is variable:
            ipu_ops.print_tensor(label)
        return 20 * x, c, label

    return [
        lambda c, image, label: (image, c, label),
        scale,
        lambda x, c, label: (dense(get, "a", x), c, label),
        lambda x, c, label: x.sum() + c + label,
    ]


def stages_c(get):
    return [
        lambda ids, y: (embedding_lookup(get("table", np.full((10, 1216), 10.01)), ids), y),
        lambda x, y: (x, y),
        lambda x, y: (x, y),
        lambda x, y: ipu_ops.losses.sparse_softmax_cross_entropy(y, x.sum(-1)),
    ]


def images():
    return increasing(7, [4, 4, 2]).batch(2).map(lambda v: (v / 7, v[0, 0, 0, 0]))


def ids():
    return increasing(10, [4]).batch(2).map(lambda v: (v.astype(np.int32), np.zeros(2, np.int32)))


@dataclasses.dataclass(frozen=True, eq=False)
class Case:
    stages: object
    dataset: object
    inputs: list
    schedule: PipelineSchedule
    count: int
    losses: dict
    weights: dict = dataclasses.field(default_factory=dict)


CASES = {
    "A": Case(
        *(stages_a, images, [10.01], INTERLEAVED, 20),
        losses={0: 805.4386, 1: 1173.1529, 19: 1357.01, 20: -1.483725e10, 39: -1.061909e10},
    ),
    "B": Case(
        *(stages_b, images, [10.01], GROUPED, 16),
        losses={0: 133.4386, 1: 501.1529, 16: -67168.20, 31: -44870.69},
        weights={"a/kernel": -85.9, "a/bias": -9.74},
    ),
    "C": Case(stages_c, ids, [], INTERLEAVED, 20, losses=dict.fromkeys(range(40), np.log(4))),
}


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]


def chain(stages, values):
    for stage in stages:
        values = stage(*values)
    return values


@functools.cache
def host_losses(case):
    """Two windows of gradient descent, with the gradients summed in Python."""
    batches = [[*case.inputs, *batch] for batch in case.dataset().take(2 * case.count)]
    weights, losses = {}, []
    jax.eval_shape(lambda batch: chain(case.stages(weights.setdefault), batch), batches[0])
    step = jax.jit(jax.value_and_grad(lambda w, b: chain(case.stages(lambda n, _: w[n]), b)))
    for window in batches[: case.count], batches[case.count :]:
        values, grads = zip(*(step(weights, batch) for batch in window), strict=True)
        weights = jax.tree.map(lambda w, *g: w - 0.01 * sum(map(np.asarray, g)), weights, *grads)
        losses += values
    return np.array(losses)


def check(case, losses):
    np.testing.assert_allclose(losses, host_losses(case), rtol=1e-6)
    np.testing.assert_allclose(losses[list(case.losses)], list(case.losses.values()), rtol=2e-6)
    weights = {weight.name: weight.numpy() for weight in ipu_ops.trainable_variables()}
    for name, value in case.weights.items():
        np.testing.assert_allclose(weights[name], value, rtol=1e-6)


def test_reference_pipeline(case, devices):
    configure(4, devices, recompute=True)
    outfeed = IPUOutfeedQueue()
    ipu_ops.pipeline(
        case.stages(variable),
        case.count,
        repeat_count=2,
        inputs=case.inputs,
        infeed_queue=IPUInfeedQueue(case.dataset()),
        outfeed_queue=outfeed,
        optimizer_function=lambda loss: OptimizerFunctionOutput(optimizers.SGD(0.01), loss),
        pipeline_schedule=case.schedule,
    )
    check(case, outfeed.dequeue()[0])


@pytest.mark.parametrize("calls", [1, 2])
@pytest.mark.parametrize(
    "wrapper",
    [optimizers.GradientAccumulationOptimizer, optimizers.GradientAccumulationOptimizerV2],
)
def test_reference_stages_under_ipu_shard(case, wrapper, calls):
    configure(4, devices=4 if calls == 1 else 1, recompute=True)
    infeed, outfeed = IPUInfeedQueue(case.dataset()), IPUOutfeedQueue()

    def step(*element):
        values = [*case.inputs, *element]
        for shard, stage in enumerate(case.stages(variable)):
            with ipu_ops.ipu_shard(shard):
                values = stage(*values)
        outfeed.enqueue(values)
        wrapper(optimizers.SGD(0.01), case.count).minimize(values)

    for _ in range(calls):
        ipu_ops.compile(lambda: ipu_ops.repeat(2 * case.count // calls, step, [], infeed))
    check(case, outfeed.dequeue())


def plain_training(weights, data, optimizer):
    """The data's axes are window, micro-batch and replica."""

    def losses(weights, x):
        for w in weights:
            x = jnp.sin(jnp.tanh(x @ w))
        return x.mean((-2, -1))

    def window(state, batches):
        weights, slots = state
        grads = jax.grad(lambda weights: losses(weights, batches).mean(1).sum())(weights)
        updates, slots = optimizer.update(grads, slots)
        return (optax.apply_updates(weights, updates), slots), losses(weights, batches)

    (weights, _), history = jax.lax.scan(window, (weights, optimizer.init(weights)), data)
    return weights, history


@settings(max_examples=6)
@given(
    mapping=st.lists(st.integers(0, 3), min_size=2, max_size=5),
    schedule=st.sampled_from(PipelineSchedule),
    count=st.integers(1, 9),
    replicas=st.sampled_from([2, 1, 4]),
    recompute=st.sampled_from([None, FROM_INPUTS, FROM_CHECKPOINTS]),
    devices=st.sampled_from([4, 8, 1]),
)
@example([0, 1, 2, 3], GROUPED, 8, 2, None, 8)
@example([3, 1, 3, 1, 0], INTERLEAVED, 3, 2, FROM_CHECKPOINTS, 4)
@example([0, 2, 2], SEQUENTIAL, 2, 2, FROM_INPUTS, 1)
def test_layout_does_not_change_training(mapping, schedule, count, replicas, recompute, devices):
    configure(replicas << max(mapping).bit_length(), devices, recompute)
    rng = np.random.default_rng(0)
    starts = [rng.normal(size=(2 + i, 3 + i)).astype(np.float32) for i in range(len(mapping))]
    data = rng.normal(size=(2, count, replicas, 3, 2)).astype(np.float32)
    optimizer, outfeed = optax.sgd(0.1, momentum=0.9), IPUOutfeedQueue()

    def stage(w, x):
        return jnp.sin(ipu_ops.recomputation_checkpoint(jnp.tanh(x @ w)))

    with ipu_ops.VariableStore():
        weights = list(map(ipu_ops.Variable, starts))
        ipu_ops.pipeline(
            [functools.partial(stage, w) for w in weights],
            count,
            repeat_count=2,
            infeed_queue=IPUInfeedQueue(ipu_ops.Dataset.from_tensor_slices(data.reshape(-1, 3, 2))),
            outfeed_queue=outfeed,
            outfeed_loss=True,
            optimizer_function=lambda x: OptimizerFunctionOutput(
                optimizers.CrossReplicaOptimizer(optimizer), x.mean()
            ),
            device_mapping=mapping,
            pipeline_schedule=schedule,
            recomputation_mode=recompute,
        )
    expected, losses = plain_training(starts, data, optimizer)
    np.testing.assert_allclose(outfeed.dequeue().ravel(), losses.ravel(), atol=1e-5)
    for weight, value in zip(weights, expected, strict=True):
        np.testing.assert_allclose(weight.numpy(), value, atol=1e-5)


def noisy_stages():
    def stage(x):
        x = layers.Dropout(0.3)(layers.Dense(6, "tanh")(x), training=True)
        return layers.Dropout(0.3)(ipu_ops.recomputation_checkpoint(x), training=True)

    return [stage, stage, lambda x: jnp.mean(stage(x) ** 2)]


def weights_after(program):
    with ipu_ops.VariableStore() as store:
        ipu_ops.compile(lambda: program(IPUInfeedQueue(increasing(5, [4, 6]))))
    return {name: weight.numpy() for name, weight in store.variables.items() if weight.trainable}


@pytest.fixture(scope="module")
def unpipelined_weights():
    def step(x):
        for stage in noisy_stages():
            x = stage(x)
        optimizers.GradientAccumulationOptimizerV2(optimizers.SGD(0.1), 5).minimize(x)

    configure(1, 1, recompute=False)
    return weights_after(lambda infeed: ipu_ops.repeat(10, step, [], infeed))


@pytest.mark.parametrize(
    ("schedule", "recompute", "devices"),
    [
        (INTERLEAVED, FROM_INPUTS, 1),
        (GROUPED, None, 4),
        (GROUPED, FROM_CHECKPOINTS, 8),
        (INTERLEAVED, FROM_INPUTS, 4),
        (SEQUENTIAL, FROM_CHECKPOINTS, 4),
    ],
)
def test_layout_does_not_change_dropout(unpipelined_weights, schedule, recompute, devices):
    configure(4, devices, recompute)
    weights = weights_after(
        lambda infeed: ipu_ops.pipeline(
            noisy_stages(),
            5,
            repeat_count=2,
            infeed_queue=infeed,
            optimizer_function=lambda loss: OptimizerFunctionOutput(optimizers.SGD(0.1), loss),
            outfeed_mask=[True],
            pipeline_schedule=schedule,
            recomputation_mode=recompute,
        )
    )
    assert len(weights) == 6
    for name, value in unpipelined_weights.items():
        np.testing.assert_allclose(weights[name], value, atol=1e-6)
