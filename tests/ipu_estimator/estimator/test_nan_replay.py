"""The error for a loss or a weight that is not finite names its cause."""

import linecache
import re
import threading

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from estimator_support import Fetch, estimator, unsaved
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental import io_callback
from support import ipu_options

import ipu_ops
from ipu_estimator import (
    EstimatorSpec,
    IPUPipelineEstimator,
    IPUPipelineEstimatorSpec,
    IPURunConfig,
    NanLossDuringTrainingError,
    RunConfig,
    get_global_step,
    hooks,
)
from ipu_estimator.estimator.engine import journal, past_batches, replay
from ipu_ops import optimizers


def batches(count=12, **changes):
    """Batches of two ones. `at5=-1` changes the second number of batch 5."""
    data = np.ones((count, 2), "f4")
    for key, value in changes.items():
        data[int(key[2:]), 1] = value
    return lambda: ipu_ops.Dataset.from_tensor_slices(data)


def training(loss_fn, wrap=lambda optimizer: optimizer):
    def model_fn(features, mode):
        loss = jnp.sum(loss_fn(features, jnp.asarray(ipu_ops.get_variable("w", initializer=1.0))))
        optimizer = wrap(optimizers.CrossReplicaOptimizer(optimizers.SGD(0.01)))
        return EstimatorSpec(mode, loss=loss, train_op=optimizer.minimize(loss))

    return model_fn


def failure(model, input_fn, **options):
    with pytest.raises(NanLossDuringTrainingError) as caught:
        model.train(input_fn, **options)
    return str(caught.value)


def blamed(message):
    """Returns the text in this file of the innermost line of the first place in `message`."""
    place = re.search(r"(?:^  .*\n?)+", message, re.M)[0]
    *_, (file, number) = re.findall(r'File "(.*)", line (\d+)', place)
    assert file == __file__
    line = linecache.getline(file, int(number))
    assert line.strip() in message
    return line


def logarithm(x, w):
    return jnp.log(x * w)  # The culprit.


def in_jit(x, w):
    harmless = jnp.linalg.norm(x)
    return harmless + jax.jit(logarithm)(x, w)


def in_scan(x, w):
    return jax.lax.scan(lambda total, row: (total + 1, logarithm(row, w)), 0, x, reverse=True)[1]


def in_cond(x, w):
    return jax.lax.cond(x[0] > 0, logarithm, lambda x, w: jnp.sqrt(-x) * w, x, w)


def in_loops(x, w):
    y = jax.lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, logarithm(x, 1.0)), (0, x))[1]
    return ipu_ops.repeat(2, lambda y: jax.checkpoint(jnp.multiply)(y, w), [y])


def beside_masked_ones(x, w):
    hidden = jnp.where(x < -5, jnp.sqrt(x - 3), 0)
    both = jnp.stack([jnp.sqrt(-jnp.abs(x)), logarithm(x, 1.0)])
    masked = jax.nn.softmax(jnp.where(jnp.array([False, True]), x, -jnp.inf))
    return (hidden + masked + (2 * both)[1]) * w


def beside_a_product_that_xla_makes_a_select(x, w):
    return (jnp.log(x + 1) * (x > -1) + logarithm(x, 1.0)) * w


FORWARD = [logarithm, in_jit, in_scan, in_cond, in_loops]


@pytest.mark.parametrize(
    "loss_fn", [*FORWARD, beside_masked_ones, beside_a_product_that_xla_makes_a_select]
)
def test_a_nan_in_the_forward_pass(tmp_path, loss_fn):
    message = failure(unsaved(training(loss_fn), tmp_path, loop=4), batches(at6=-1))
    assert "began in step 6 on replica 0, where `log` made NaN from -" in message
    assert "The culprit" in blamed(message)
    assert "gradient" not in message


def root(x, w):
    return jnp.sqrt(x * w)  # The culprit.


def second_norm(x, w):
    first = jnp.linalg.norm(jnp.ones(2) * w)
    return first + jnp.linalg.norm(x[1] * jnp.ones(2) * w)  # The culprit.


@jax.custom_vjp
def bad_rule(x):
    return x


bad_rule.defvjp(lambda x: (x, x), lambda x, g: (g / x,))


def custom(x, w):
    return bad_rule(x * w)  # The culprit.


@pytest.mark.parametrize(
    ("loss_fn", "of", "step"),
    [(root, "`sqrt`", 3), (second_norm, "`sqrt`", 5), (custom, "this line", 5)],
)
def test_a_nan_in_the_gradient_of_the_step_before(tmp_path, loss_fn, of, step):
    message = failure(unsaved(training(loss_fn), tmp_path, loop=4), batches(**{f"at{step}": 0}))
    assert f"The loss is NaN at step {step + 1}" in message
    assert f"began in step {step} on replica 0, where `div` made inf" in message
    assert f"in the gradient of {of}" in message
    assert "The culprit" in blamed(message)
    assert "spread through variable 'w'" in message


def test_a_nan_that_where_hides_from_the_loss_but_not_from_the_gradient(tmp_path):
    model_fn = training(lambda x, w: jnp.where(x > 0, root(x, w), 0))
    message = failure(unsaved(model_fn, tmp_path, loop=4), batches(at1=-1))
    assert "began in step 1 on replica 0, where `sqrt` made NaN" in message
    assert "spoilt the gradient" in message


def test_an_infinity_that_waits_in_a_variable(tmp_path):
    def loss_fn(x, w):
        total = ipu_ops.get_variable("total", initializer=0.0, trainable=False)
        total.assign_add(jnp.exp(x[1]))  # The culprit.
        return w * jnp.where(x[1] == 7, total - total, 1)

    message = failure(unsaved(training(loss_fn), tmp_path, loop=4), batches(40, at9=100, at30=7))
    assert "began in step 9 on replica 0, where `exp` made inf from 100" in message
    assert "The culprit" in blamed(message)
    assert "In step 30, `sub` made NaN from inf and inf" in message


def test_a_mask_that_hides_a_whole_row(tmp_path):
    def loss_fn(x, w):
        masked = jnp.where(x[1] > 0, x * w, -jnp.inf)
        return jax.nn.softmax(masked)  # The culprit.

    message = failure(unsaved(training(loss_fn), tmp_path, loop=4), batches(at2=0))
    assert "began in step 2 on replica 0, where `sub` made NaN from -inf and -inf" in message
    assert "The culprit" in blamed(message)
    assert "-inf is a constant of the model" in message


def test_a_nan_in_an_initial_value(tmp_path):
    model_fn = training(lambda x, w: w * ipu_ops.get_variable("v", initializer=np.nan))
    assert "It was in variable 'v' before step 0" in failure(unsaved(model_fn, tmp_path), batches())


def test_a_nan_in_the_data_names_the_feature(tmp_path):
    def model_fn(features, labels, mode):
        return training(lambda _, w: features["age"] * w - labels)(features, mode)

    age = np.ones((8, 3), "f4")
    age[5, 2] = np.nan
    data = {"age": age, "aaa_unused": age * np.nan}, np.ones((8, 3), "f4")
    model = unsaved(model_fn, tmp_path, loop=2, replicas=2)
    message = failure(model, lambda: ipu_ops.Dataset.from_tensor_slices(data))
    assert "`features['age'][2]` is NaN in the batch of step 2 on replica 1" in message


def test_one_replica_spreads_it_through_a_sum(tmp_path, devices):
    model_fn = training(lambda x, w: ipu_ops.cross_replica_sum(logarithm(x, w)))
    model = unsaved(model_fn, tmp_path, loop=2, replicas=4, devices=devices)
    assert "began in step 1 on replica 2, where `log`" in failure(model, batches(16, at6=-1))


@settings(max_examples=8)
@given(bad=st.integers(0, 23), replicas=st.sampled_from([1, 2]), value=st.sampled_from([0, -1]))
def test_any_bad_batch_is_found(tmp_path_factory, bad, replicas, value):
    model = unsaved(training(root), tmp_path_factory.mktemp("run"), loop=4, replicas=replicas)
    message = failure(model, batches(28, **{f"at{bad}": value}))
    assert "began in step {} on replica {},".format(*divmod(bad, replicas)) in message


def test_the_replay_draws_the_same_random_numbers(tmp_path):
    class Noisy(nn.Module):
        @nn.compact
        def __call__(self, x):
            noise = jax.random.uniform(self.make_rng("dropout"))
            return nn.Dense(1)(x) + jnp.log(noise - 0.1)  # The culprit.

    model_fn = training(lambda x, w: ipu_ops.layers.Flax(Noisy(), name="net")(x))
    message = failure(unsaved(model_fn, tmp_path, loop=50, replicas=2), batches(400))
    step = re.search(r"NaN at step (\d+)", message)[1]
    assert f"began in step {step} on replica" in message
    assert "(in net/Noisy)" in message
    assert "The culprit" in blamed(message)


@pytest.mark.parametrize("count", [16, 11])  # With 11, the last update is short of batches.
def test_gradient_accumulation(tmp_path, count):
    def weighted(x, w):
        return ipu_ops.losses.mean_squared_error(x, root(x, w), weights=x + 1)

    model_fn = training(weighted, lambda x: optimizers.GradientAccumulationOptimizerV2(x, 2))
    message = failure(estimator(model_fn, tmp_path, loop=4, replicas=2), batches(count, at9=0))
    assert "began in step 4 on replica 1, where `div` made inf" in message
    assert "The culprit" in blamed(message)


def test_a_pipeline(tmp_path, devices):
    def model_fn(mode):
        def first(x):
            return root(x, jnp.asarray(ipu_ops.get_variable("w", initializer=1.0)))

        return IPUPipelineEstimatorSpec(
            mode,
            [first, jnp.sum],
            gradient_accumulation_count=4,
            optimizer_function=lambda x: ipu_ops.OptimizerFunctionOutput(optimizers.SGD(0.01), x),
        )

    config = RunConfig(IPURunConfig(8, ipu_options(2, devices), num_shards=2))
    message = failure(IPUPipelineEstimator(model_fn, tmp_path, config), batches(16, at6=0))
    assert "began in step 6 on replica 0, where `div` made inf" in message
    assert "The culprit" in blamed(message)


def test_an_overflow_that_loss_scaling_skips_is_not_blamed(tmp_path):
    def loss_fn(x, w):
        return logarithm(x, 1.0) + (w.astype("f2") * 8).astype("f4")

    model_fn = training(loss_fn, optimizers.LossScaleOptimizer)
    message = failure(unsaved(model_fn, tmp_path, loop=4), batches(at1=-1))
    assert "began in step 1 on replica 0, where `log`" in message


def test_a_weight_that_is_not_finite_at_a_save(tmp_path):
    message = failure(estimator(training(root), tmp_path, loop=4), batches(8, at7=0))
    assert "'w' is not finite after step 7" in message
    assert "began in step 7 on replica 0, where `div` made inf" in message


class Assign(hooks.SessionRunHook):
    def __init__(self, variable, values):
        self.variable, self.values = variable, values

    def before_run(self, run_context):
        if (step := run_context.session.step) in self.values:
            self.variable.assign(self.values[step])


def test_what_hooks_assign_is_replayed_and_then_put_back(tmp_path):
    shift = ipu_ops.Variable(0.0, trainable=False)
    model = unsaved(training(lambda x, w: logarithm(x + shift, w)), tmp_path, loop=2)
    message = failure(model, batches(at5=0.25), hooks=[Assign(shift, {2: 1.0, 4: -0.5})])
    assert "began in step 5 on replica 0, where `log`" in message
    assert shift.numpy() == -0.5
    message = failure(model, batches(), hooks=[Assign(shift, {0: 0.0, 4: np.nan})])
    assert "began before step 4, when a hook assigned it" in message


def test_the_replay_repeats_nothing(tmp_path, capsys):
    queue, fetch, seen = ipu_ops.IPUOutfeedQueue(), Fetch(), []

    def loss_fn(x, w):
        seen.append("traced")
        ipu_ops.print_tensor(x[0], "x")
        jax.jit(lambda x: jax.debug.callback(lambda _: seen.append("called"), x))(x)
        queue.enqueue(x)
        return root(x, w)

    model = estimator(training(loss_fn), tmp_path, loop=4, save_checkpoints_steps=4)
    with pytest.raises(NanLossDuringTrainingError, match="began in step 5"):
        model.train(batches(at5=0), hooks=[fetch])
    assert seen == ["traced"] + ["called"] * 8
    assert capsys.readouterr().out.count("x: ") == len(queue.dequeue()) == 8
    assert len(fetch.results) == 1
    assert model.latest_checkpoint().endswith("-4")


@pytest.fixture
def large(monkeypatch):
    """Makes every model and every batch too large to keep."""
    monkeypatch.setattr(journal, "STATE_BYTES", 4)
    monkeypatch.setattr(journal, "BATCH_BYTES", 1)


def generator(seed):
    rng = np.random.default_rng(seed)
    return (rng.uniform(1, 2, 2).astype("f4") * (step != 9) for step in range(12))


@pytest.mark.usefixtures("large")
@pytest.mark.parametrize("interval", [None, 4])
def test_a_large_model_starts_from_its_checkpoint_or_its_initial_values(tmp_path, interval):
    model = estimator(training(root), tmp_path, loop=4, save_checkpoints_steps=interval)
    assert "began in step 9 on replica 0" in failure(model, lambda: generator(0))


@pytest.mark.parametrize("budget", [2**25, 4096])  # The second renews the copy in every loop.
def test_batches_that_cannot_be_read_again_are_kept(tmp_path, monkeypatch, budget):
    monkeypatch.setattr(journal, "BATCH_BYTES", budget)
    monkeypatch.setattr(journal, "_COPY_SHARE", np.inf)
    shared = generator(None)
    model = unsaved(training(root), tmp_path, loop=2)
    assert "began in step 9 on replica 0" in failure(model, lambda: shared)


@pytest.mark.usefixtures("large")
def test_an_inexact_replay_names_no_place(tmp_path):
    model, shared = unsaved(training(root), tmp_path, loop=4), generator(0)
    for input_fn, reason in [
        (lambda: generator(None), "gave other losses"),
        (lambda: shared, "cannot be read again"),
    ]:
        message = failure(model, input_fn)
        assert message.startswith("The loss is NaN at step 10.")
        assert reason in message
        assert "File" not in message


@pytest.mark.usefixtures("large")
def test_a_live_source_that_has_nothing_more_does_not_hang(tmp_path, monkeypatch):
    monkeypatch.setattr(past_batches, "_PATIENCE_SECONDS", 0.1)
    shared, over = generator(0), threading.Event()

    def live():
        yield from shared
        over.wait()

    message = failure(unsaved(training(root), tmp_path, loop=4), live, steps=12)
    over.set()
    assert "gave other batches" in message


@pytest.mark.usefixtures("large")
def test_shuffled_data_is_read_again_in_the_same_order_after_a_resume(tmp_path):
    data = np.linspace(1, 2, 80, dtype="f4").reshape(40, 2)

    def input_fn():
        return ipu_ops.Dataset.from_tensor_slices(data).shuffle(40).map(np.abs).repeat()

    def loss_fn(x, w):
        return root(x * (get_global_step() != 9), w)

    model = estimator(training(loss_fn), tmp_path, loop=4, resume_input=True)
    assert "began in step 9 on replica 0" in failure(model.train(input_fn, steps=4), input_fn)


def test_a_callback_with_a_result_is_not_called_again(tmp_path):
    def loss_fn(x, w):
        return logarithm(io_callback(lambda x: x, jax.typeof(x), x), w)

    assert "`io_callback`" in failure(unsaved(training(loss_fn), tmp_path), batches(at1=-1))


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
def test_a_failing_replay_hides_nothing(tmp_path, monkeypatch, error):
    def fail(*_):
        raise error

    monkeypatch.setattr(replay.Replay, "of_loss", fail)
    message = failure(unsaved(training(logarithm), tmp_path, loop=4), batches(at6=-1))
    assert message.startswith("The loss is NaN at step 6.")
    assert "The cause was not found" in message
