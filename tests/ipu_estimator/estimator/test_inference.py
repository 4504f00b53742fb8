import gc
import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from estimator_support import Fetch, estimator, numbers, reader_threads, scalars, summing
from hypothesis import example, given, settings
from hypothesis import strategies as st

import ipu_ops
from ipu_estimator import EstimatorSpec, IPUEstimatorSpec, hooks, metrics
from ipu_ops import Dataset

pytestmark = pytest.mark.filterwarnings("ignore:There is no checkpoint")


def rows(*values):
    return lambda: Dataset.from_tensor_slices(np.float32(values)[:, None]).batch(2)


def test_replicated_evaluation_on_the_device(tmp_path, devices):
    def model_fn(features, mode):
        ops = {"feature_mean": metrics.mean(features)}
        return EstimatorSpec(mode, loss=jnp.max(features), eval_metric_ops=ops)

    model = estimator(model_fn, tmp_path, 1, 4, devices)
    with pytest.warns(UserWarning, match="freshly initialised"):
        results = model.evaluate(rows(1, 3, 5, 3, 1, 3, 5, 3), steps=1)
    assert results == {"feature_mean": 3, "loss": 4, "global_step": 0}
    assert all(isinstance(value, np.generic) for value in results.values())


def test_replicated_evaluation_on_the_host(tmp_path, devices):
    def on_host(features, labels):
        assert features.shape == labels.shape == (1, 4, 2)
        return {
            "accuracy": metrics.accuracy(labels, features),
            "precision": metrics.precision(labels, features),
            "recall": metrics.recall(labels, features),
            "recall_at_1": metrics.recall_at_k(labels, features, k=1),
            "recall_at_2": metrics.recall_at_k(labels, features, k=2),
            "mse": metrics.mean_squared_error(labels, features),
            "rmse": metrics.root_mean_squared_error(labels, features),
        }

    def model_fn(features, labels, mode):
        loss = ipu_ops.replication_index().astype(jnp.float32)
        return IPUEstimatorSpec(mode, loss=loss, eval_metrics=(on_host, [features, labels]))

    data = Dataset.from_tensor_slices(([0, 0, 0, 1] * 2, [0, 1] * 4)).batch(2)
    assert estimator(model_fn, tmp_path, 1, 4, devices).evaluate(lambda: data, steps=1) == {
        **{"accuracy": 0.75, "precision": 1, "recall": 0.5, "mse": 0.25, "rmse": 0.5},
        **{"recall_at_1": 0.5, "recall_at_2": 1, "loss": 1.5, "global_step": 0},
    }


def test_replicated_prediction(tmp_path, devices, caplog):
    hook = hooks.IPULoggingTensorHook(every_n_iter=1, replication_factor=4)

    def model_fn(features, mode):
        hook.log({"features": features})
        return EstimatorSpec(mode, predictions=jnp.max(features))

    caplog.set_level(logging.INFO, "ipu_estimator")
    model, data = estimator(model_fn, tmp_path, 1, 4, devices), rows(1, 3, 5, 3, 7, 3, 9, 3)
    singles = model.predict(data)
    assert [next(singles), next(singles)] == [3, 5]
    assert caplog.messages == []
    steps = model.predict(data, hooks=[hook], yield_single_examples=False)
    assert next(steps).tolist() == [3, 5, 7, 9]
    assert list(singles) == [7, 9]
    assert caplog.messages == [
        "features = [[[1.0] [3.0]] [[5.0] [3.0]] [[7.0] [3.0]] [[9.0] [3.0]]]"
    ]


def counting(features, mode, params):
    def tally(values):
        counts = (values.reshape(-1, 1) == jnp.arange(64)).sum(0)
        return {"counts": metrics.Metric(counts, np.asarray), "mean": metrics.mean(values)}

    where = {"eval_metrics": (tally, {"values": features})}
    if not params["on_host"]:
        where = {"eval_metric_ops": tally(features)}
    return IPUEstimatorSpec(mode, {"x": features}, jnp.mean(features), **where)


@settings(max_examples=12)
@example(sizes=[3] * 9 + [1] + [3] * 5 + [2], loop=2, replicas=4, devices=4, on_host=False)
@example(sizes=[3] * 5 + [2] + [3] * 10, loop=2, replicas=4, devices=4, on_host=True)
@example(sizes=[1, 3, 3], loop=1, replicas=2, devices=1, on_host=False)
@given(
    sizes=st.lists(st.sampled_from([3, 3, 3, 3, 2]), min_size=1, max_size=20),
    loop=st.integers(1, 4),
    replicas=st.sampled_from([1, 2, 4]),
    devices=st.sampled_from([1, 4]),
    on_host=st.booleans(),
)
def test_every_example_counts_once(tmp_path, sizes, loop, replicas, devices, on_host):
    count = sum(sizes)
    batches = np.split(np.arange(count), np.cumsum(sizes)[:-1])
    model = estimator(counting, tmp_path, loop, replicas, devices, {"on_host": on_host})
    results = model.evaluate(lambda: batches)
    assert results["counts"].tolist() == [1] * count + [0] * (64 - count)
    np.testing.assert_allclose([results["mean"], results["loss"]], (count - 1) / 2, rtol=1e-6)
    assert [item["x"] for item in model.predict(lambda: batches)] == list(range(count))


def test_evaluation_runs_the_steps_asked_for_and_starts_from_zero(tmp_path):
    model = estimator(summing, tmp_path, loop=2, replicas=2)
    assert [model.evaluate(numbers(99), steps)["mean"] for steps in (3, 1)] == [2.5, 0.5]


def test_host_metrics_of_a_short_batch_come_from_its_own_trace(tmp_path):
    def model_fn(features, mode):
        size = len(features)
        call = lambda x: {"mean": metrics.mean(x.reshape(-1, size))}, [features]
        return IPUEstimatorSpec(mode, loss=0, eval_metrics=call)

    assert estimator(model_fn, tmp_path, loop=2).evaluate(numbers(7, 3))["mean"] == 3


def test_evaluations_write_to_their_own_directories(tmp_path):
    model = estimator(summing, tmp_path, save_checkpoints_steps=2).train(numbers(4))
    model.evaluate(numbers(3))
    model.evaluate(numbers(3), checkpoint_path=tmp_path / "model.ckpt-2", name="early")
    assert scalars(tmp_path / "eval", "mean") == [(4, 7)]
    assert scalars(tmp_path / "eval", "loss") == [(4, 1)]
    assert scalars(tmp_path / "eval_early", "mean") == [(2, 2)]
    assert model.eval_dir("early") == str(tmp_path / "eval_early")


def test_inference_uses_the_mean_of_the_replicas_statistics(tmp_path, devices):
    def model_fn(features, mode):
        own = ipu_ops.get_variable("own", initializer=0.0, trainable=False)
        before = own + 0 * features
        loss = ipu_ops.cross_replica_sum(before)
        return EstimatorSpec(mode, before, loss, own.assign_add(features[0] + 1))

    model = estimator(model_fn, tmp_path, 1, 4, devices).train(numbers(8))
    assert list(model.predict(numbers(9))) == [np.mean([1 + 5, 2 + 6, 3 + 7, 4 + 8])] * 9


@pytest.mark.parametrize(
    ("replicas", "shapes"), [(1, [(2,), (2,), (2,), (1,)]), (2, [(2, 2), (1, 2), (1, 1)])]
)
def test_whole_steps_keep_their_axes(tmp_path, replicas, shapes):
    model = estimator(summing, tmp_path, 2, replicas)
    steps = list(model.predict(numbers(7, 2), yield_single_examples=False))
    assert [step.shape for step in steps] == shapes
    assert np.concatenate(steps, axis=None).tolist() == list(range(7))


def test_predict_filters_keys_caps_items_and_passes_no_labels(tmp_path):
    def model_fn(features, labels, mode):
        assert labels is None
        return EstimatorSpec(mode, {"x": features, "twice": 2 * features, "sum": features.sum()})

    model = estimator(model_fn, tmp_path, loop=2)
    data = Dataset.range(9).map(lambda x: (x, x)).batch(2).repeat()
    items = model.predict(lambda: data, ["twice", "absent"], num_predictions=3)
    assert list(items) == [{"twice": 0}, {"twice": 2}, {"twice": 4}]
    assert list(model.predict(lambda: data, num_predictions=0)) == []


def test_predict_runs_one_loop_at_a_time(tmp_path):
    calls, hook = [], Fetch()
    model = estimator(summing, tmp_path, loop=2)
    items = model.predict(lambda: calls.append(1) or numbers(99)(), hooks=[hook])
    assert calls == []
    loops = [len(hook.results) for _ in zip(range(5), items, strict=False)]
    assert loops == [1, 1, 2, 2, 3]


def test_interleaved_iterators_keep_their_own_weights_and_data(tmp_path, devices):
    model = estimator(summing, tmp_path, 1, 4, devices)
    early = model.train(numbers(4)).predict(numbers(11))
    assert next(early) == 6
    late = model.train(numbers(4)).predict(numbers(10))
    assert list(zip(early, late, strict=True)) == [(7 + i, 12 + i) for i in range(10)]


def test_an_open_iterator_outlasts_a_change_of_configuration(tmp_path):
    items = estimator(summing, tmp_path, 1, 4, 4).predict(numbers(10))
    assert next(items) == 0
    assert list(estimator(summing, tmp_path).predict(numbers(1))) == [0]
    assert list(items) == list(range(1, 10))


def test_abandoned_iterators_leave_no_thread(tmp_path):
    before, model = reader_threads(), estimator(summing, tmp_path)
    dropped, closed, capped = (
        model.predict(lambda: numbers(3)().repeat(), num_predictions=n) for n in (None, None, 1)
    )
    assert [next(dropped), next(closed), *capped] == [0, 0, 0]
    assert len(reader_threads() - before) == 2
    del dropped
    closed.close()
    assert reader_threads() <= before


def test_predictions_can_feed_the_same_model(tmp_path):
    model = estimator(summing, tmp_path, loop=2).train(numbers(2))

    def first_pass():
        return model.predict(numbers(20), yield_single_examples=False)

    assert list(model.predict(first_pass)) == list(range(2, 22))
    begun = first_pass()
    assert next(begun) == 1
    assert list(model.predict(lambda: begun)) == list(range(3, 22))


def test_weights_are_sent_again_only_when_they_have_changed(tmp_path, monkeypatch):
    class Spoil(hooks.SessionRunHook):
        def end(self, session):
            ipu_ops.get_variable("total").assign(100.0)

    model, other = estimator(summing, tmp_path), estimator(summing, tmp_path)
    other.train(numbers(3))
    assert list(model.predict(numbers(1))) == [3]
    with monkeypatch.context() as patch:
        patch.delattr("jax.device_put")
        patch.delattr("threading.Thread.start")
        assert list(model.predict(numbers(1), hooks=[Spoil()])) == [3]
    assert list(model.predict(numbers(1))) == [3]
    other.train(numbers(4))
    assert list(model.predict(numbers(1))) == [9]


def test_features_alone_may_come_in_a_list_as_from_pytorch(tmp_path):
    batches = [[np.float32([1, 2])], [np.float32([3])]]
    assert list(estimator(summing, tmp_path).predict(lambda: batches)) == [1, 2, 3]


def test_the_types_of_the_results(tmp_path):
    results = estimator(summing, tmp_path).evaluate(numbers(2))
    types = {name: type(value) for name, value in results.items()}
    assert types == {"mean": np.float64, "loss": np.float32, "global_step": np.int64}


def test_an_evaluation_that_may_never_end_is_logged(tmp_path, caplog):
    model, endless = estimator(summing, tmp_path), lambda: numbers(2)().repeat()
    model.evaluate(endless, steps=3)
    model.evaluate(numbers(2))
    assert caplog.messages == []
    model.evaluate(endless, hooks=[hooks.StopAtStepHook(3)])
    (message,) = caplog.messages
    assert "repeats for ever. Pass `steps`" in message


def test_the_lack_of_a_checkpoint_is_blamed_on_the_caller(tmp_path):
    model = estimator(summing, tmp_path)
    with pytest.warns(UserWarning, match="freshly initialised") as caught:
        model.evaluate(numbers(1)), next(model.predict(numbers(1)))
    assert [warning.filename for warning in caught] == [__file__] * 2


@pytest.mark.usefixtures("quick_collections")
def test_only_the_last_call_and_open_ones_keep_weights(tmp_path):
    def model_fn(features, mode):
        return EstimatorSpec(mode, features + ipu_ops.get_variable("w", initializer=np.ones(77))[0])

    def copies():
        gc.collect()
        return sum(array.shape == (77,) for array in jax.live_arrays())

    model = estimator(model_fn, tmp_path)
    still_open = model.predict(numbers(3))
    assert next(still_open) == 1
    for size in (2, 3, 4, 2):
        assert list(model.predict(numbers(size, size))) == list(range(1, size + 1))
        assert copies() == 2
    assert list(still_open) == [2, 3]


@pytest.mark.parametrize("loop", [7, 1000])
def test_metric_sums_neither_wrap_nor_round(tmp_path, loop):
    def model_fn(features, mode):
        states = {"int": np.int32(2**22), "float": np.float32(99999), "half": np.float16(1)}
        ops = {name: metrics.Metric(state, lambda total: total) for name, state in states.items()}
        return EstimatorSpec(mode, loss=features.sum(), eval_metric_ops=ops)

    results = estimator(model_fn, tmp_path, loop, 2).evaluate(numbers(1001))
    assert [results[name] / 1001 for name in ("int", "float", "half")] == [2**22, 99999, 1]


def test_an_open_predict_answers_each_request_in_any_layout(tmp_path):
    request = [None]

    def requests():
        while True:
            yield request[0]

    def model_fn(features, mode):
        return EstimatorSpec(mode, 2 * features)

    answers = estimator(model_fn, tmp_path, 5, 2).predict(requests)
    for number in range(4):
        request[0] = np.float32([number])
        assert next(answers) == 2 * number
