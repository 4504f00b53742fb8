import functools
import gc
import traceback

import numpy as np
import pytest
from estimator_support import Crash, estimator, numbers, reader_threads, summing, variables

import ipu_ops
from ipu_estimator import EstimatorSpec, IPUEstimator, RunConfig, hooks
from ipu_ops import Dataset, IPUInfeedQueue, IPUOutfeedQueue

pytestmark = pytest.mark.filterwarnings("ignore:There is no checkpoint")

X = np.arange(14.0).reshape(7, 2)
LABELS = np.arange(7, dtype=np.int64)
BATCHES = [({"x": X[i : i + 3]}, LABELS[i : i + 3]) for i in range(0, 7, 3)]


class Indexed:
    def __getitem__(self, index):
        return BATCHES[index]


SOURCES = {
    "dataset": lambda: Dataset.from_tensor_slices(({"x": X}, LABELS)).batch(3),
    "list": lambda: BATCHES,
    "tuple": lambda: tuple(BATCHES),
    "generator": lambda: (batch for batch in BATCHES),
    "indexed": Indexed,
    "pairs as lists": lambda: map(list, BATCHES),
    "strided": lambda: [({"x": np.asfortranarray(x["x"])}, y.tolist()) for x, y in BATCHES],
    "partial": functools.partial(lambda data, unused=None: data, data=BATCHES),
}


@pytest.mark.parametrize("source", SOURCES)
def test_any_iterable_of_wide_data_will_do(tmp_path, source):
    def model_fn(features, labels, mode):
        assert (features["x"].dtype, labels.dtype) == (np.float32, np.int32)
        return summing(features["x"].sum(1) * labels, mode)

    model = estimator(model_fn, tmp_path / "mon modèle [1]", loop=2).train(SOURCES[source])
    assert variables(model) == {"global_step": 3, "total": X.sum(1) @ LABELS}


def test_a_directory_with_spaces_and_accents(tmp_path):
    directory = tmp_path / "données d'été" / "run #1"
    model = IPUEstimator(summing, config=RunConfig(model_dir=directory)).train(numbers(3))
    assert model.latest_checkpoint() == str(directory / "model.ckpt-3")
    assert model.evaluate(numbers(3), name="é 1")["mean"] == 4
    assert len(list(directory.rglob("*tfevents*"))) == 2


def test_without_a_directory_a_temporary_one_is_made(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    model = IPUEstimator(summing, config=RunConfig())
    assert [model.model_dir] == [model.config.model_dir] == list(map(str, tmp_path.iterdir()))


def test_a_queue_goes_on_from_its_position_until_it_is_used_up(tmp_path, devices):
    queue = IPUInfeedQueue(numbers(20)())
    model = estimator(summing, tmp_path, 2, 4, devices)
    assert model.train(lambda: queue, steps=1).get_variable_value("total") == sum(range(4))
    assert model.train(lambda: queue, steps=2).get_variable_value("total") == sum(range(12))
    assert model.evaluate(lambda: queue)["loss"] == np.mean(range(12, 20))
    assert model.evaluate(lambda: queue)["loss"] == np.mean(range(20))
    _ = queue.deleter


def test_model_fn_fills_a_users_outfeed(tmp_path, devices):
    queue, drained = IPUOutfeedQueue(), []

    def model_fn(features, mode):
        queue.enqueue({"x": features})
        return summing(features, mode)

    class Drain(hooks.SessionRunHook):
        def after_run(self, run_context, run_values):
            drained.append(queue.dequeue()["x"][..., 0].tolist())

    model = estimator(model_fn, tmp_path, 2, 4, devices).train(numbers(12), [Drain()])
    assert drained == [[[0, 1, 2, 3], [4, 5, 6, 7]], [[8, 9, 10, 11]]]
    model.evaluate(numbers(6))
    assert [entry["x"].ravel().tolist() for entry in queue] == [[0, 1, 2, 3], [4], [5]]


def broken_input_fn():
    raise Crash("from the user")


def broken_generator():
    yield from np.arange(5.0)[:, None]
    raise Crash("from the user")


@pytest.mark.parametrize("input_fn", [broken_input_fn, broken_generator])
@pytest.mark.parametrize("method", ["train", "evaluate", "predict"])
def test_a_users_exception_keeps_its_traceback(tmp_path, method, input_fn):
    before, model = reader_threads(), estimator(summing, tmp_path, loop=2, replicas=2)
    with pytest.raises(Crash, match="from the user") as caught:
        list(getattr(model, method)(input_fn))
    assert traceback.extract_tb(caught.tb)[-1].name == input_fn.__name__
    assert reader_threads() <= before
    saved = 6 if (method, input_fn) == ("train", broken_generator) else 0
    assert list(model.predict(numbers(3))) == [saved, saved + 1, saved + 2]


def test_predictions_that_come_before_an_exception_are_yielded(tmp_path):
    items = []
    with pytest.raises(Crash):
        items.extend(estimator(summing, tmp_path, loop=4).predict(broken_generator))
    assert items == [0, 1, 2, 3, 4]


def test_a_generator_is_closed_when_training_stops(tmp_path, request):
    closed = []
    gc.disable()
    request.addfinalizer(gc.enable)

    def input_fn():
        try:
            while True:
                yield np.ones(1)
        finally:
            closed.append(True)

    def model_fn(features, mode):
        return EstimatorSpec(mode, loss=features, train_op=ipu_ops.cross_replica_sum(features))

    estimator(model_fn, tmp_path, save_checkpoints_secs=None).train(input_fn, steps=2)
    assert closed == [True]
