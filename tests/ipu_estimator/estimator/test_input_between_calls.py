"""What one call of an estimator leaves for the next: batches, orders and random numbers."""

import contextlib
import gc
import itertools
import logging
import sys
import weakref
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from estimator_support import Crash, CrashAt, estimator, numbers, summing
from hypothesis import given, settings
from hypothesis import strategies as st
from input_support import Counter, consume

import ipu_ops
from ipu_estimator import EstimatorSpec, ModeKeys, RunConfig, hooks
from ipu_estimator.estimator.engine.inputs import Input
from ipu_ops import Dataset, IPUInfeedQueue, IPUOutfeedQueue, errors

pytestmark = pytest.mark.filterwarnings("ignore:There is no checkpoint")

ITERATORS = {
    "generator": lambda: (n for n in itertools.count()),
    "no weak reference": itertools.count,
    "stateful": Counter,
}


def recording(directory, *args, **settings):
    """An estimator, and a function that gives what it has trained on since it was last called."""
    queue = IPUOutfeedQueue()

    def model_fn(features, mode):
        loss = ipu_ops.cross_replica_sum(features.sum() * 1.0)
        op = queue.enqueue(features) if mode == ModeKeys.TRAIN else None
        return EstimatorSpec(mode, features, loss, op)

    model = estimator(model_fn, directory, *args, **settings)
    return model, lambda: queue.dequeue().ravel().tolist()


def read(make, count, *, first_step=0, mode=ModeKeys.TRAIN, **config):
    with contextlib.closing(Input(make, RunConfig(**config), mode, None, first_step)) as data:
        data.open()
        return consume(data.reader, count)


@pytest.mark.parametrize(
    "wrap", [iter, IPUInfeedQueue, lambda it: Dataset.from_generator(lambda: it).map(abs)]
)
@pytest.mark.parametrize(("loop", "replicas"), [(1, 1), (4, 2)])
def test_an_open_predict_answers_the_current_request(tmp_path, wrap, loop, replicas):
    def requests():
        while True:
            yield np.float32([request])

    answers = estimator(summing, tmp_path, loop, replicas).predict(lambda: wrap(requests()))
    for request in range(5):
        assert next(answers) == request


@pytest.mark.parametrize(
    ("source", "is_on_demand"),
    [
        ([1, 2], False),
        (Dataset.range(3).map(abs).filter(bool), False),
        (Dataset.zip(Dataset.range(3), Dataset.from_generator(lambda: [1])).batch(1), True),
        (Dataset.range(3).flat_map(lambda _: Dataset.from_generator(lambda: [1])), True),
    ],
)
def test_only_a_source_with_a_generator_is_read_on_demand(source, is_on_demand):
    for mode in ModeKeys.PREDICT, ModeKeys.EVAL:
        with contextlib.closing(Input(lambda: source, RunConfig(), mode)) as data:
            data.open()
            assert data.is_on_demand == (is_on_demand and mode == ModeKeys.PREDICT)


@pytest.mark.parametrize("kind", ITERATORS)
def test_an_iterator_loses_nothing_between_calls(tmp_path, kind):
    iterator, (model, seen) = ITERATORS[kind](), recording(tmp_path, 2)
    model.train(lambda: iterator, steps=3).train(lambda: iterator, [hooks.StopAtStepHook(2)])
    assert seen() == [0, 1, 2, 3, 4]
    assert model.evaluate(lambda: iterator, steps=3)["loss"] == 6
    assert list(model.predict(lambda: iterator, num_predictions=3)) == [8, 9, 10]
    model.train(lambda: iterator, steps=1)
    assert (seen(), next(iterator)) == ([11], 12)


@pytest.mark.parametrize("kind", ITERATORS)
def test_after_an_error_an_iterator_gives_again_what_was_not_saved(tmp_path, kind):
    iterator, (model, seen) = ITERATORS[kind](), recording(tmp_path, 2, save_checkpoints_steps=4)
    model.train(lambda: iterator, steps=4)
    with pytest.raises(Crash):
        model.train(lambda: iterator, [CrashAt(10)])
    assert seen() == list(range(10))
    model.train(lambda: iterator, max_steps=12)
    assert seen() == [8, 9, 10, 11]


def test_an_iterator_that_was_first_evaluated_can_also_go_back(tmp_path):
    iterator, (model, seen) = itertools.count(), recording(tmp_path)
    model.evaluate(lambda: iterator, steps=2)
    with pytest.raises(Crash):
        model.train(lambda: iterator, [CrashAt(2)])
    model.train(lambda: iterator, steps=3)
    assert seen() == [2, 3, 2, 3, 4]


def test_a_new_iterator_resumes_after_the_batches_of_all_earlier_calls(tmp_path):
    iterator, (model, seen) = itertools.count(), recording(tmp_path, save_checkpoints_steps=2)
    with pytest.raises(Crash):
        model.train(lambda: iterator, steps=4).train(lambda: iterator, [CrashAt(6)])
    model.train(itertools.count, max_steps=8)
    assert seen() == list(range(8))


def test_an_iterator_that_is_too_far_past_the_checkpoint_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("ipu_ops.feeds.history._KEPT_CHUNKS", 2)
    iterator, (model, _) = itertools.count(), recording(tmp_path)
    with pytest.raises(Crash):
        model.train(lambda: iterator, [CrashAt(3)])
    with pytest.raises(errors.FailedPreconditionError, match=r"batch 0.*batch 3.*resume_input"):
        model.train(lambda: iterator, steps=1)


@pytest.mark.parametrize(
    "wrap", [lambda it: map(abs, it), lambda it: Dataset.from_generator(lambda: it)]
)
def test_a_new_wrapper_of_one_iterator_loses_nothing_after_steps(tmp_path, wrap):
    iterator, (model, seen) = itertools.count(), recording(tmp_path, 2, 2)
    for _ in range(3):
        model.train(lambda: wrap(iterator), steps=3)
    assert seen() == list(range(18))


@settings(max_examples=40)
@given(st.sampled_from(list(ITERATORS)), st.lists(st.tuples(st.booleans(), st.integers(1, 9))))
def test_calls_and_queues_share_an_iterator_in_order(kind, calls):
    iterator, found = ITERATORS[kind](), []
    for is_queue, count in calls:
        if is_queue:
            found += consume(IPUInfeedQueue(iterator)._reader(), count)
        else:
            found += read(lambda: iterator, count)
    assert found == list(range(len(found)))


def test_an_iterator_with_a_state_is_wound_back():
    counter = Counter()
    assert (read(lambda: counter, 5), counter.get_state()) == ([0, 1, 2, 3, 4], {"next": 5})
    counter.set_state({"next": 2})
    assert read(lambda: counter, 2) == [2, 3]


def test_an_iterator_goes_on_after_its_own_error():
    iterator = map(lambda n: 6 // n, [1, 2, 0, 3, 6])  # noqa: C417
    with pytest.raises(ZeroDivisionError):
        read(lambda: iterator, 5)
    assert read(lambda: iterator, 5) == [2, 1]
    with pytest.raises(errors.OutOfRangeError, match="used up"):
        read(lambda: iterator, 1)


def test_a_loader_that_rewinds_itself_starts_again():
    class Loader:
        def __iter__(self):
            self.numbers = itertools.count()
            return self

        def __next__(self):
            return next(self.numbers)

    loader = Loader()
    assert [read(lambda: loader, 3) for _ in range(2)] == [[0, 1, 2]] * 2


@pytest.mark.parametrize("wrap", [iter, lambda it: map(abs, it)])
def test_an_iterator_is_freed_once_the_user_drops_it(wrap):
    generator = (n for n in itertools.count())
    alive, held = weakref.ref(generator), [wrap(generator)]
    assert read(lambda: held[0], 2) == [0, 1]
    del generator, held[0]
    read(itertools.count, 1)
    gc.collect()
    assert alive() is None


def test_two_queues_of_one_iterator_take_turns_in_a_program():
    iterator = itertools.count()
    a, b = IPUInfeedQueue(iterator), IPUInfeedQueue(iterator)
    assert ipu_ops.compile(lambda: [next(a), next(b), next(a)]) == [0, 1, 2]
    _ = a.deleter, b.initializer
    assert ipu_ops.compile(lambda: next(b)) == [3]


@pytest.mark.parametrize(("run_seed", "own_seed"), [(1, None), (None, 1), (1, 1)])
def test_each_call_has_its_own_shuffle_and_equal_runs_are_equal(tmp_path, run_seed, own_seed):
    def input_fn():
        return Dataset.range(12).shuffle(12, own_seed).batch(4)

    def orders(name, hooks):
        model, seen = recording(tmp_path / name, tf_random_seed=run_seed, save_checkpoints_steps=1)
        for epoch in range(1, 4):
            with contextlib.suppress(Crash):
                model.train(input_fn, hooks if epoch == 2 else ())
            if hooks and epoch == 2:
                model.train(input_fn)
        return np.reshape(seen(), (3, 12)).tolist()

    unbroken = orders("unbroken", [])
    assert len({tuple(order) for order in unbroken}) == 3
    assert all(sorted(order) == list(range(12)) for order in unbroken)
    assert orders("resumed", [CrashAt(4)]) == unbroken


def test_a_seeded_shuffle_splits_the_data_in_one_place_at_every_step():
    data = Dataset.range(20).shuffle(20, seed=1)
    held_out = read(lambda: data.take(5), 20, mode=ModeKeys.EVAL)
    epochs = [read(lambda: data.skip(5).shuffle(15, 2), 20, first_step=step) for step in (0, 7)]
    assert epochs[0] != epochs[1]
    assert all(sorted(epoch + held_out) == list(range(20)) for epoch in epochs)


@pytest.mark.parametrize(("seed", "distinct"), [(None, 3), (0, 1)])
def test_inference_draws_new_random_numbers_unless_it_is_seeded(tmp_path, seed, distinct):
    def model_fn(features, mode):
        noise = jax.random.uniform(ipu_ops.next_rng_key(), (1,))
        return EstimatorSpec(mode, noise, noise, noise)

    model = estimator(model_fn, tmp_path, tf_random_seed=seed).train(numbers(1))
    assert len({next(model.predict(numbers(1))) for _ in range(3)}) == distinct
    assert len({model.evaluate(numbers(1))["loss"] for _ in range(3)}) == distinct


def test_train_says_when_it_has_nothing_to_do(tmp_path, caplog):
    model = estimator(summing, tmp_path).train(numbers(3))
    with caplog.at_level(logging.WARNING):
        model.train(numbers(3), max_steps=2)
    assert "is 3, and `max_steps` is 2" in caplog.messages[-1]


@pytest.mark.parametrize("method", ["evaluate", "predict"])
def test_a_checkpoint_path_cannot_be_a_url(tmp_path, method):
    with pytest.raises(ValueError, match="`checkpoint_path` is nfz://b/model, but"):
        getattr(estimator(summing, tmp_path), method)(numbers(1), checkpoint_path="nfz://b/model")


def test_weights_that_were_never_saved_are_not_replaced_by_initial_ones(tmp_path):
    model = estimator(summing, tmp_path, save_checkpoints_secs=None).train(numbers(3))
    with pytest.raises(ValueError, match=r"step 3.*disables checkpoints"):
        model.evaluate(numbers(1))


def test_a_generator_does_not_run_in_the_store_of_the_model_that_calls_it(tmp_path):
    def batches():
        yield ipu_ops.get_variable("scale", initializer=[2.0]).numpy()

    class Evaluate(hooks.SessionRunHook):
        def after_run(self, run_context, run_values):
            losses.append(model.evaluate(batches)["loss"])

    losses, model = [], estimator(summing, tmp_path)
    model.train(numbers(1), [Evaluate()])
    assert (losses, model.get_variable_names()) == ([2], ["global_step", "total"])


def test_consumed_batches_are_kept_only_for_an_iterator_that_the_user_holds():
    held = itertools.count()
    for make, kept in (lambda: held, 3), (itertools.count, 0):
        with contextlib.closing(Input(make, RunConfig())) as data:
            data.open()
            consume(data.reader, 3)
            assert len(data.reader.history.kept) == kept


def test_an_open_predict_turns_off_the_read_ahead_that_tf_data_adds(tmp_path, monkeypatch):
    def options():
        on = {"inject_prefetch": True, "map_and_batch_fusion": True, "map_parallelization": True}
        return SimpleNamespace(experimental_optimization=SimpleNamespace(**on))

    class Requests:
        """Like a `tf.data` dataset, it is one element ahead unless its options forbid that."""

        def __init__(self, options):
            self.is_ahead = any(vars(options.experimental_optimization).values())

        def cardinality(self):
            return -2

        def with_options(self, options):
            return Requests(options)

        def __iter__(self):
            ahead = [request] * self.is_ahead
            while True:
                ahead.append(request)
                yield np.float32([ahead.pop(0)])

    data = SimpleNamespace(Dataset=Requests, Options=options)
    monkeypatch.setitem(sys.modules, "tensorflow", SimpleNamespace(data=data))
    answers = estimator(summing, tmp_path).predict(lambda: Requests(options()))
    for request in range(3):
        assert next(answers) == request
