"""Training takes any sequence of batch shapes, and every example counts."""

import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compilations import compilations
from estimator_support import Crash, CrashAt, estimator, numbers, scalars, summing, variables
from hypothesis import given, settings
from hypothesis import strategies as st
from layouts_support import LAYOUTS, Layout, assert_weights, in_groups, predict, train_plainly

import ipu_ops
from ipu_estimator import EstimatorSpec, IPUEstimatorSpec, get_global_step, hooks, summary
from ipu_ops import Dataset, errors, optimizers


def batches_of(shapes):
    rng = np.random.default_rng(0)
    return [tuple(rng.normal(size=(2, *shape)).astype("f")) for shape in shapes]


def squared_error(predictions, labels, b):
    return jnp.mean((predictions - labels) ** 2) + 0.1 * jnp.sum(b**2)


def mean_over_examples(params, batches):
    losses = [squared_error(predict(params, x), y, params["b"]) for x, y in batches]
    return jnp.average(jnp.stack(losses), weights=np.array([len(x) for x, _ in batches]))


def check_against_plain_loop(layout, directory, shapes):
    batches = batches_of(shapes)
    model = layout.estimator(directory, squared_error).train(lambda: batches)
    expected = train_plainly(mean_over_examples, in_groups(batches, layout.group))
    assert_weights(model, expected)
    assert model.get_variable_value("global_step") == -(-len(batches) // layout.replicas)
    loss = model.evaluate(lambda: batches)["loss"]
    np.testing.assert_allclose(loss, mean_over_examples(expected, batches), rtol=1e-5)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_each_update_is_that_of_its_examples_as_one_batch(tmp_path, layout):
    full, short, long = (4, 3), (1, 3), (4, 5)
    mixed = [full, short, *[full] * (layout.group - 2)]
    shapes = [*[full] * layout.group, *mixed, *[long] * layout.group, full, long, short]
    check_against_plain_loop(
        layout, tmp_path, [*shapes, *[full] * (len(shapes) % layout.group == 0)]
    )


@settings(max_examples=8)
@given(st.lists(st.sampled_from([(4, 3), (4, 3), (1, 3), (4, 5)]), min_size=1, max_size=10))
def test_any_sequence_of_shapes(tmp_path_factory, shapes):
    check_against_plain_loop(Layout(2, 2), tmp_path_factory.mktemp("run"), shapes)


def test_shapes_that_were_seen_before_compile_nothing(tmp_path):
    model = Layout(2, 2).estimator(tmp_path, squared_error)
    first, second = (4, 3), (2, 5)
    model.train(lambda: batches_of([first] * 4 + [first, second] * 2 + [second] * 4 + [second]))
    with compilations() as compiled:
        model.train(lambda: batches_of([first, second, second, second] + [second] * 4 + [first]))
    assert compiled == []


@pytest.mark.parametrize(("count", "batch", "replicas"), [(23, 8, 2), (1, 8, 4), (13, 2, 4)])
def test_a_cross_replica_sum_counts_each_example_once(tmp_path, count, batch, replicas):
    model = estimator(summing, tmp_path, 3, replicas).train(numbers(count + 1, batch))
    assert model.get_variable_value("total") == sum(range(count + 1))


def test_an_endless_stream_of_unlike_batches_gives_a_step_for_each_pair(tmp_path):
    data = Dataset.from_tensor_slices(np.ones(5, "f")).batch(2).repeat()
    model = estimator(summing, tmp_path, 4, 2).train(lambda: data, steps=9)
    assert model.get_variable_value("total") == 6 * 5


def test_a_window_that_the_data_cuts_short_is_summed_and_applied(tmp_path):
    def model_fn(features, mode):
        loss = jnp.sum(ipu_ops.get_variable("w", initializer=0.0) * features)
        inner = optimizers.GradientAccumulationOptimizerV2(optimizers.SGD(1.0), 2)
        optimizer = optimizers.GradientAccumulationOptimizerV2(inner, 2)
        return EstimatorSpec(mode, loss=loss, train_op=optimizer.minimize(loss))

    model = estimator(model_fn, tmp_path, 4).train(numbers(9, 2))
    assert model.get_variable_value("w") == -sum(range(9))
    model.train(lambda: Dataset.from_tensors(np.ones(2)).repeat(), max_steps=12)
    assert model.get_variable_value("w") == -sum(range(9)) - 7 * 2


def test_each_replica_keeps_its_own_state_index_and_random_numbers(tmp_path, devices):
    def model_fn(features, mode):
        own = ipu_ops.get_variable("own", initializer=np.zeros(3), trainable=False)
        draw = jax.random.uniform(ipu_ops.next_rng_key())
        step = jnp.stack([features.sum(), ipu_ops.replication_index(), draw])
        seen = ipu_ops.get_variable("seen", initializer=np.zeros((4, 3)), trainable=False)
        own.assign_add(step)
        mine = jax.nn.one_hot(ipu_ops.replication_index(), 4)[:, None] * own
        return EstimatorSpec(mode, loss=0.0, train_op=seen.assign(ipu_ops.cross_replica_sum(mine)))

    def seen(name, sizes):
        model = estimator(model_fn, tmp_path / name, 2, 4, devices)
        return model.train(lambda: [np.full(n, 2 / n) for n in sizes]).get_variable_value("seen")

    even = seen("even", [2] * 12)
    np.testing.assert_allclose(seen("uneven", [2, 1, 2, 2] + [2] * 4 + [1, 1, 2, 4]), even)
    assert even[:, :2].tolist() == [[6, 0], [6, 3], [6, 6], [6, 9]]


def test_a_run_resumes_exactly_between_uneven_updates(tmp_path):
    batches = batches_of([(4, 3), (4, 3), (1, 3)] * 7)
    layout = Layout(2, 2, windows_per_loop=1)
    whole = layout.estimator(tmp_path / "whole", squared_error).train(lambda: batches)
    broken = layout.estimator(tmp_path / "broken", squared_error, save_checkpoints_steps=2)
    with pytest.raises(Crash):
        broken.train(lambda: batches, [CrashAt(4)])
    np.testing.assert_equal(variables(broken.train(lambda: batches)), variables(whole))


def test_hooks_summaries_and_host_calls_see_an_uneven_step_once(tmp_path, caplog):
    calls = []

    def model_fn(features, mode):
        summary.scalar("first", features[0])
        loss = features.mean()
        log = hooks.LoggingTensorHook({"loss": loss}, every_n_iter=1)
        call = lambda step, x: calls.append((int(step), x.tolist())), [get_global_step(), features]
        return IPUEstimatorSpec(
            mode, loss=loss, train_op=loss, host_call=call, training_hooks=[log]
        )

    with caplog.at_level(logging.INFO, "ipu_estimator"):
        estimator(model_fn, tmp_path, 1, 3, save_summary_steps=1).train(numbers(11, 2))
    assert calls == [(0, [0, 1]), (1, [6, 7])]
    assert scalars(tmp_path, "first") == [(0, 2), (1, 8)]
    assert [value for _, value in scalars(tmp_path, "loss")] == [2.5, 8]
    assert any(message.startswith("loss = 6.5") for message in caplog.messages)


def fixed_size(features, mode):
    return summing(features.reshape(2), mode)


def gathering(features, mode):
    return summing(ipu_ops.all_gather(features, 2)[ipu_ops.replication_index()], mode)


@pytest.mark.parametrize(
    ("model_fn", "count", "error", "message"),
    [
        (fixed_size, 7, TypeError, "drop_remainder=True"),
        (gathering, 7, errors.InvalidArgumentError, "collectives depend on the shape"),
        (gathering, 6, errors.InvalidArgumentError, "has batches for only 1"),
    ],
)
def test_a_batch_that_the_model_cannot_take_is_refused_after_a_save(
    tmp_path, model_fn, count, error, message
):
    model = estimator(model_fn, tmp_path, 5, 2)
    with pytest.raises(error, match=message):
        model.train(numbers(count, 2))
    assert variables(model) == {"global_step": 1, "total": 6}


def mean_of_x(features, mode):
    return EstimatorSpec(mode, loss=features["x"].mean(), train_op=0.0)


def evaluated(model_fn, directory, batches):
    with pytest.warns(UserWarning, match="freshly initialised"):
        return estimator(model_fn, directory).evaluate(lambda: batches)["loss"]


@pytest.mark.parametrize("key", ["a", "z"])
def test_an_array_without_a_batch_axis_does_not_set_the_batch_size(tmp_path, key):
    batches = [{"x": x, key: np.eye(3)} for x in (np.zeros(8), np.full(1, 9.0))]
    assert evaluated(mean_of_x, tmp_path, batches) == 1


def test_labels_settle_the_batch_size_and_without_them_a_doubt_is_refused(tmp_path):
    graphs = [{"edges": np.zeros(5), "x": np.zeros(2)}, {"edges": np.zeros(2), "x": np.ones(7)}]
    with pytest.raises(ValueError, match="unclear how many examples"):
        estimator(mean_of_x, tmp_path, replicas=2).train(lambda: graphs)
    labelled = list(zip(graphs, [np.zeros(3), np.zeros(1)], strict=True))

    def model_fn(features, labels, mode):
        return mean_of_x(features, mode)

    assert evaluated(model_fn, tmp_path / "labelled", labelled) == 0.25


def test_ids_may_outgrow_32_bits_in_the_middle_of_the_data(tmp_path):
    def model_fn(features, mode):
        total = ipu_ops.get_variable("total", (), np.int64, trainable=False)
        op = total.assign_add(ipu_ops.cross_replica_sum(features.astype(np.int64).sum()))
        return EstimatorSpec(mode, features + 1, 0.0, op)

    batches = [np.array(ids) for ids in ([1, 2], [3, 4], [5, 6], [2**60 + 1, 7], [2**40])]
    model = estimator(model_fn, tmp_path, 2, 2).train(lambda: batches)
    assert model.get_variable_value("total") == np.concatenate(batches).sum()
    assert list(model.predict(lambda: batches)) == (np.concatenate(batches) + 1).tolist()


def test_a_loss_that_counts_the_examples_of_all_replicas_is_not_weighted_twice(tmp_path):
    def by_hand(predictions, labels, b):
        total = jnp.sum(jnp.mean((predictions - labels) ** 2, axis=1))
        return total / ipu_ops.cross_replica_mean(len(labels)) + 0.1 * jnp.sum(b**2)

    batches = batches_of([(4, 3), (1, 3), (4, 3), (4, 3), (2, 3)])
    model = Layout(2, 2).estimator(tmp_path, by_hand).train(lambda: batches)
    assert_weights(model, train_plainly(mean_over_examples, in_groups(batches, 4)))
