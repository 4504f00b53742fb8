"""What a pipeline's stages, outfeed and optimizer may do, on one JAX device and on several."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import configure, ipu_options

import ipu_ops
from ipu_ops import (
    Dataset,
    IPUInfeedQueue,
    IPUOutfeedMode,
    IPUOutfeedQueue,
    OptimizerFunctionOutput,
    Variable,
    compile,
    pipeline,
)
from ipu_ops.optimizers import SGD, CrossReplicaOptimizer, LossScaleOptimizer, MapGradientOptimizer


@pytest.fixture(params=["folded", "spread"])
def system(request):
    """Configures some IPUs. Spread stages recompute, which must repeat none of their effects."""

    def set_up(ipus):
        config = ipu_options(ipus, devices=1 if request.param == "folded" else max(ipus, 4))
        config.allow_recompute = True
        config.configure_ipu_system()

    set_up(2)
    return set_up


def counting(n=100):
    """An infeed of 1.0, 2.0, ..."""
    return IPUInfeedQueue(Dataset.from_tensor_slices(np.arange(1.0, n + 1)))


def descend(loss, *_, **__):
    return OptimizerFunctionOutput(SGD(1.0), loss)


def same(*values):
    return values


def run(stages, count=2, **options):
    """Returns the outfeed's contents, with lists in place of arrays."""
    options = {"infeed_queue": counting(), "outfeed_queue": IPUOutfeedQueue()} | options
    compile(lambda: pipeline(stages, count, **options))
    return contents(options["outfeed_queue"])


def contents(queue):
    return jax.tree.map(np.ndarray.tolist, queue.dequeue())


@pytest.mark.parametrize(
    ("last", "options", "expected"),
    [
        (same, {}, [1, 2, 3, 4]),
        (lambda x: (x, -x), {}, [[1, 2, 3, 4], [-1, -2, -3, -4]]),
        (lambda x: {"a": x, "b": 7}, {}, {"a": [1, 2, 3, 4], "b": [7, 7, 7, 7]}),
        (lambda x: x, {"accumulate_outfeed": True}, [[3, 7]]),
        (lambda x: {"a": x}, {"accumulate_outfeed": True}, {"a": [3, 7]}),
    ],
)
def test_outfeed_in_inference(system, last, options, expected):
    assert run([same, last], repeat_count=2, **options) == expected


@pytest.mark.parametrize(
    ("last", "options", "expected"),
    [
        (same, {}, [[1, 2, -6, -8]]),
        (lambda y: (y, y > 0), {}, [[1, 2, -6, -8], [True, True, False, False]]),
        (lambda y: {"loss": y}, {}, [{"loss": [1, 2, -6, -8]}]),
        (lambda y: (y, -y), {"outfeed_mask": [True, False]}, [[-1, -2, 6, 8]]),
        (lambda y: (y, -y), {"outfeed_loss": True}, [1, 2, -6, -8]),
        (same, {"outfeed_loss": True, "accumulate_outfeed": True}, [3, -14]),
        (same, {"accumulate_outfeed": True, "reduction_method": "mean"}, [[3, -3.5]]),
    ],
)
def test_outfeed_in_training(system, last, options, expected):
    w = Variable(1.0)
    options |= {"repeat_count": 2, "optimizer_function": descend}
    assert run([lambda x: w * x, last], **options) == expected


def test_a_last_outfeed_holds_the_last_micro_batch(system):
    assert run([same, same], 5, outfeed_queue=IPUOutfeedQueue(IPUOutfeedMode.LAST)) == 5


@pytest.mark.parametrize(
    ("dtype", "expected"), [(np.float16, np.inf), (None, 120_000), (lambda _: "int32", 120_000)]
)
def test_the_accumulated_outfeed_has_its_own_dtype(dtype, expected):
    configure(2)
    stages = [same, lambda _: np.float16(40_000)]
    assert run(stages, 3, accumulate_outfeed=True, accumulate_outfeed_dtype=dtype) == [[expected]]


@pytest.mark.parametrize(("method", "expected"), [("sum", -21), ("mean", -7), ("running_mean", -7)])
def test_reduction_methods_with_counts_known_only_at_run_time(system, method, expected):
    w, infeed = Variable(0.0), counting()
    options = {"optimizer_function": descend, "outfeed_mask": [True], "reduction_method": method}

    @ipu_ops.function
    def train(count, repeats):
        pipeline(
            [lambda x: w * x, same], count, repeat_count=repeats, infeed_queue=infeed, **options
        )

    train(3, 2)
    assert float(w) == pytest.approx(expected)
    train(5, 0)
    train(1, 1)
    assert float(w) == pytest.approx(expected - 7)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"gradient_accumulation_dtype": np.float16}, np.inf),
        ({"gradient_accumulation_dtype": np.float16, "reduction_method": "running_mean"}, 40_000),
        ({}, 80_000),
        ({"gradient_accumulation_dtype": lambda _: np.float32}, 80_000),
    ],
)
def test_gradients_are_accumulated_in_the_buffers_dtype(options, expected):
    configure(2, devices=2)
    w, seen = Variable(np.float16(0)), IPUOutfeedQueue()

    class Recorder(ipu_ops.optimizers.Optimizer):
        def apply_gradients(self, pairs):
            seen.enqueue(pairs[0][0])

    def optimize(loss):
        return OptimizerFunctionOutput(Recorder(), loss)

    run([lambda _: w * 40_000, same], optimizer_function=optimize, **options)
    assert contents(seen) == [expected]


def test_a_run_time_count_of_zero_makes_no_update(system):
    w = Variable(1.0)

    def optimize(loss):
        return OptimizerFunctionOutput(optax.add_decayed_weights(1.0), loss)

    options = {"optimizer_function": optimize, "outfeed_mask": [True]}
    compile(lambda count: pipeline([lambda: 2 * w, same], count, **options), [0])
    assert float(w) == 1


def test_batch_serialization_lengthens_the_window_on_one_shard():
    w, options = Variable(1.0), {"batch_serialization_iterations": 3, "repeat_count": 2}
    (losses,) = run([lambda x: w * x, same], optimizer_function=descend, **options)
    assert losses == [*range(1, 7), *(-20 * x for x in range(7, 13))]


def test_pipeline_depth_is_the_accumulation_count():
    assert run([same, same], None, pipeline_depth=3, device_mapping=[0, 0]) == [1, 2, 3]


def test_a_stage_may_be_a_list_of_functions(system):
    system(4)
    a, b, c = Variable(1.0), Variable(2.0), Variable(3.0)
    stages = [
        [lambda x: a * x, lambda x: (b * x, x)],
        [lambda p, q, _: p * q, lambda p, q, x: c * x],
        [lambda p, q: p + q, lambda p, q: q],
    ]
    found = run(stages, device_mapping=[[0, 1], [2, 0], [3, 1]], optimizer_function=descend)
    assert found == [[5, 14], [3, 6]]
    assert (float(a), float(b), float(c)) == (1 - 10, 2 - 5, 3 - 3)


def test_dicts_become_keywords_and_integers_pass_through(system):
    system(4)
    w, dataset = Variable([1.0, 2.0]), Dataset.from_tensor_slices({"i": [1, 0, 1], "x": [1, 2, 4]})
    stages = [
        lambda c, x, i: {"y": c * w * x, "i": i, "nest": (x, {"c": c})},
        lambda i, nest, y: (y, i, nest),
        lambda y, i, nest: (y[i], nest),
    ]
    options = {"inputs": [2], "infeed_queue": IPUInfeedQueue(dataset)}
    found = run(stages, 3, optimizer_function=descend, **options)
    assert found == [[4, 4, 16], ([1, 2, 4], {"c": [2, 2, 2]})]
    assert w.numpy().tolist() == [1 - 4, 2 - 10]


def test_batch_statistics_move_with_each_micro_batch(system):
    data = np.random.default_rng(0).normal(size=(6, 4, 3))
    layer, mean = ipu_ops.layers.BatchNormalization(momentum=0.5, name="norm"), 0
    with ipu_ops.VariableStore() as store:
        infeed = IPUInfeedQueue(Dataset.from_tensor_slices(data))
        stages = [lambda x: layer(x, training=True), jnp.sin]
        run(stages, 3, repeat_count=2, infeed_queue=infeed, optimizer_function=descend)
    for batch in data:
        mean = (mean + batch.mean(0)) / 2
    (found,) = (value for name, value in store.variables.items() if "mean" in name)
    np.testing.assert_allclose(found.numpy(), mean, atol=1e-6)


def test_a_tied_variable_gets_the_sum_of_its_gradients(system):
    w, v = Variable(2.0), Variable(3.0)
    stages = [lambda x: w * x, lambda x: v * x, lambda x: w * x]
    assert run(stages, device_mapping=[0, 1, 0], optimizer_function=descend) == [[12, 24]]
    assert (float(w), float(v)) == (2 - 36, 3 - 12)


@pytest.mark.parametrize(
    ("middle", "expected"),
    [(jax.lax.stop_gradient, (1, -2)), (lambda x: x.astype(int), (1, -2)), (same, (-2, -2))],
)
def test_a_stage_that_no_gradient_reaches_keeps_its_weights(system, middle, expected):
    w, v = Variable(1.0), Variable(1.0)
    stages = [lambda x: w * x, middle, lambda x: v * x, same]
    run(stages, device_mapping=[0, 1, 1, 0], optimizer_function=descend)
    assert (float(w), float(v)) == expected


def test_a_loss_that_reaches_no_variable_is_no_error(system):
    w = Variable(1.0)
    assert run([lambda x: (x, w), same], optimizer_function=descend) == [[1, 2], [1, 1]]
    assert float(w) == 1


def test_inputs_are_constant_and_need_no_infeed(system):
    v = Variable(3)

    def first(c):
        v.assign_add(1)
        return c

    assert run([first, same], inputs=[v], infeed_queue=None, repeat_count=2) == [3, 3, 3, 3]
    assert int(v) == 7


def test_stages_may_close_over_device_values_and_take_no_arguments(system):
    w, outfeed = Variable(1.0), IPUOutfeedQueue()

    def program(c):
        d = c + 1
        stages = [lambda: w * d, lambda x: (x * c, d)]
        pipeline(stages, 2, outfeed_queue=outfeed, optimizer_function=descend)
        return w * d

    assert compile(program, [2.0]) == [-33]
    assert contents(outfeed) == [[6, 6], [3, 3]]


@pytest.mark.parametrize("training", [False, True])
def test_an_early_stage_reads_what_a_late_one_assigned(system, training):
    w, total = Variable(1.0), Variable(1.0, trainable=False)

    def last(y):
        total.assign(y)
        return y

    stages = [lambda x: x * total * w, same, last]
    found = run(
        stages, 4, device_mapping=[0, 1, 0], optimizer_function=descend if training else None
    )
    assert np.ravel(found).tolist() == [1, 2, 6, 24]
    assert (float(total), float(w)) == (24, 1 - 33 * training)


def test_stages_on_different_shards_may_count_in_one_integer(system):
    calls, size = Variable(0, trainable=False), Variable(0, trainable=False)

    def stage(x, *seen):
        calls.assign_add(1)
        size.assign_add(x.astype(int))
        return x, *seen, calls, size

    assert run([stage, stage], 3)[1:] == [[1, 3, 5], [1, 4, 9], [2, 4, 6], [2, 6, 12]]


def test_a_stage_prints_and_enqueues_once_for_each_micro_batch(system, capsys):
    w, seen = Variable(1.0), IPUOutfeedQueue()

    def first(x):
        ipu_ops.print_tensor(y := w * x, "y")
        return y * y, seen.enqueue(y)

    assert run([first, same], 3, optimizer_function=descend) == [[1, 4, 9]]
    assert capsys.readouterr().out.splitlines() == ["y: 1.0", "y: 2.0", "y: 3.0"]
    assert contents(seen) == [1, 2, 3]


def test_collectives_in_a_stage_are_differentiated(system):
    system(4)
    w = Variable(1.0)
    stages = [lambda x: ipu_ops.cross_replica_sum(w * x) ** 2, ipu_ops.cross_replica_mean]

    def optimize(loss):
        return OptimizerFunctionOutput(CrossReplicaOptimizer(SGD(1.0)), loss)

    assert run(stages, optimizer_function=optimize) == [[[9, 9], [49, 49]]]
    assert float(w) == 1 - 2 * (9 + 49)


def test_loops_and_branches_in_a_stage_are_differentiated(system):
    w, v = Variable(2.0), Variable(1.0)

    def first(x):
        y = ipu_ops.repeat(2, lambda y: y * w, [x])
        return ipu_ops.cond(x > 1, lambda: y * w, lambda: y)

    def second(x):
        return jax.lax.scan(lambda y, _: (y * v, None), x, length=3)[0]

    assert run([first, second], optimizer_function=descend) == [[4, 16]]
    assert (float(w), float(v)) == (2 - (4 + 24), 1 - 3 * 20)


def test_a_pipeline_may_be_in_loops_and_branches(system):
    w, infeed, outfeed = Variable(1.0), counting(), IPUOutfeedQueue()
    options = {"infeed_queue": infeed, "outfeed_queue": outfeed, "optimizer_function": descend}

    def body(i, total):
        def train():
            return pipeline([lambda c, x: c * w * x, same], 2, inputs=[i], **options)

        ipu_ops.cond(i != 2, train, lambda: None)
        return i + 1, total + w

    assert compile(lambda: ipu_ops.repeat(3, body, [1, 0.0])) == [4, -2 - 2 - 23]
    assert contents(outfeed) == [[1, 2, -18, -24]]


def test_two_pipelines_may_map_a_variable_differently(system):
    w, outfeed = Variable(1.0), IPUOutfeedQueue()
    stages, options = [lambda: 2 * w, same], {"optimizer_function": descend, "outfeed_mask": [True]}

    def program():
        pipeline(stages, 2, **options)
        pipeline(stages, 1, device_mapping=[1, 0], **options)
        pipeline(stages, 1, device_mapping=[1, 1], outfeed_queue=outfeed)

    compile(program)
    assert contents(outfeed) == [-10]


def test_an_infeed_that_runs_out_leaves_whole_windows(system):
    w, infeed, outfeed = Variable(0.0), counting(5), IPUOutfeedQueue()
    stages = [lambda x: (w * x, x), same]
    options = {"infeed_queue": infeed, "outfeed_queue": outfeed, "optimizer_function": descend}
    with pytest.raises(ipu_ops.errors.OutOfRangeError):
        run(stages, repeat_count=3, **options)
    seen = run(stages, 1, **options)[1]
    assert seen in ([1], [1, 2, 3], [1, 2, 3, 4, 5])
    assert float(w) == -sum(seen)


def test_the_rate_comes_from_the_last_micro_batch_of_a_window(system):
    w = Variable(0.0)

    def optimize(loss, rate):
        return OptimizerFunctionOutput(SGD(2 * rate), loss)

    run([lambda x: (w * x, x), same], repeat_count=2, optimizer_function=optimize)
    assert float(w) == -(4 * 3 + 8 * 7)


def test_the_optimizer_function_may_use_any_stages_weights(system):
    w, v = Variable([1.0, 2.0]), Variable(1.0)

    def optimize(y):
        return OptimizerFunctionOutput(SGD(1.0), y + (w * w).sum())

    run([lambda x: (w * x).sum(), lambda y: v * y], optimizer_function=optimize)
    assert (w.numpy().tolist(), float(v)) == ([1 - 3 - 4, 2 - 3 - 8], 1 - 9)


def test_the_optimizer_gets_its_arguments(system):
    w, frozen, step = Variable(0.0), Variable(1.0), Variable(0, trainable=False)

    def optimize(loss):
        opt = MapGradientOptimizer(SGD(1.0), lambda grad, _: jnp.minimum(grad, 2.5))
        options = {"variables": [w], "apply_gradients_kwargs": {"global_step": step}}
        return OptimizerFunctionOutput(opt, loss, **options)

    run([lambda x: w * x, lambda y: frozen * y], repeat_count=2, optimizer_function=optimize)
    assert (float(w), float(frozen), int(step)) == (-8, 1, 2)


def test_loss_scaling_skips_a_window_that_overflows(system):
    system(4)
    weights = [Variable([1.0, 1.0]) for _ in range(4)]
    opt = LossScaleOptimizer(CrossReplicaOptimizer(optax.sgd(0.125, 0.5)), initial_scale=2.0**15)
    stages = [lambda x, w=w: w.astype(jnp.float16) * x.astype(jnp.float16) for w in weights]
    infeed = IPUInfeedQueue(Dataset.from_tensors(2.0).repeat())

    def optimize(y):
        return OptimizerFunctionOutput(opt, y.sum())

    run(stages, repeat_count=2, infeed_queue=infeed, optimizer_function=optimize)
    assert float(opt.loss_scale) == 2**14
    assert [w.numpy().tolist() for w in weights] == [[0.5, 0.5]] * 4


def test_two_replicas_of_four_stages_drift_apart_without_a_collective(system):
    system(8)
    w = Variable(1.0)
    stages = [same, lambda x: w * x, same, same]
    options = {"repeat_count": 2, "optimizer_function": descend}
    assert run(stages, **options) == [[[1, 2], [3, 4], [-15, -30], [-21, -40]]]
    assert run(stages, 1) == [[-15, -19 * 2]]
