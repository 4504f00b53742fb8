"""Every kind of input gives the batches that it gives plain Keras, each of them once."""

import itertools

import keras
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras3_support import X, Y, assert_as_plain, assert_close, classifier, scoped_result
from support import configure

from ipu_estimator import IPUStrategy
from ipu_estimator.keras.batches import Shares
from ipu_ops import Dataset

pytestmark = pytest.mark.filterwarnings("ignore:`shuffle=True` was passed")
BATCHES = [(X[i : i + 6], Y[i : i + 6]) for i in range(0, 22, 6)]


@given(st.integers(1, 20), st.integers(1, 9))
def test_shares_are_equally_long_and_join_to_the_batch(rows, replicas):
    batch = {"x": np.arange(rows * 2.0).reshape(rows, 2), "scalar": np.array(3), "none": None}
    shares = Shares.of(batch, replicas)
    assert shares.arrays[1].shape == (replicas, -(-rows // replicas), 2)
    assert_close(shares.whole(), batch)


class Rotating(keras.utils.PyDataset):
    """Its order changes at the end of each epoch, so reading too far ahead would show."""

    turns = 0

    def __len__(self):
        return len(BATCHES)

    def __getitem__(self, index):
        return BATCHES[(index + self.turns) % len(BATCHES)]

    def on_epoch_end(self):
        self.turns += 1


def reusing_its_arrays():
    x, y = np.zeros((6, 3)), np.zeros(6, np.int64)
    for x[:], y[:] in itertools.cycle(BATCHES[:3]):
        yield x, y


def from_tensorflow():
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices((X, Y)).batch(6).filter(lambda x, y: True)


@pytest.fixture(scope="module")
def retrain():
    """Trains one model again from the start, so that the tests compile it only once."""
    model = classifier()
    initial = model.get_weights()

    def train(*data, **options):
        model.set_weights(initial)
        history = model.fit(*data, epochs=3, verbose=0, **{"shuffle": False} | options).history
        return history, model.get_weights()

    return train


@pytest.mark.parametrize(
    ("make_input", "options"),
    [
        (lambda: [pd.DataFrame(X, dtype=float), pd.Series(Y)], {"batch_size": 6, "shuffle": True}),
        (lambda: [X, Y], {"batch_size": 6, "steps_per_epoch": 2, "validation_split": 0.45}),
        (lambda: [Rotating()], {"class_weight": {0: 3.0, 1: 0.5}}),
        (lambda: [Rotating()], {"steps_per_epoch": 2}),
        (lambda: [from_tensorflow()], {}),
    ],
    ids=["frames", "split", "class_weight", "part_of_an_epoch", "unknown_length"],
)
def test_keras_own_kinds_of_input(retrain, make_input, options):
    configure(4)
    assert_as_plain(lambda: retrain(*make_input(), **options))


def test_a_generator_may_reuse_its_arrays(retrain):
    configure(4)
    ours = scoped_result(lambda: retrain(reusing_its_arrays(), steps_per_epoch=3))
    # Keras keeps the first two batches to look at, so the first is overwritten by then.
    batches = itertools.chain([BATCHES[1]], itertools.islice(itertools.cycle(BATCHES[:3]), 1, 9))
    assert_close(ours, retrain((batch for batch in batches), steps_per_epoch=3))


def test_our_datasets(retrain):
    configure(4)
    dataset, weights = Dataset.from_tensor_slices((X, Y)).batch(6), {0: 3.0, 1: 0.5}
    ours = scoped_result(lambda: retrain(dataset, class_weight=weights, validation_data=dataset))
    assert_close(ours, retrain(X, Y, 6, class_weight=weights, validation_data=(X, Y)))
    with pytest.raises(ValueError, match="leave `y` out"):
        scoped_result(lambda: retrain(dataset, Y))


def test_predictions_keep_their_order_over_many_executions():
    configure(2, 2)
    x = np.arange(1000 * 3, dtype=np.float32).reshape(1000, 3)
    model = keras.Sequential([keras.Input((3,)), keras.layers.Rescaling(2.0)])
    with IPUStrategy().scope():
        assert_close(model.predict(x, 3, verbose=0), 2 * x)
        assert_close(model.predict(x, 3, steps=150, verbose=0), 2 * x[:450])


def test_the_progress_bar_counts_input_of_unknown_length(capsys):
    unbuilt = keras.Sequential([keras.layers.Rescaling(2.0)])
    with IPUStrategy().scope():
        predictions = unbuilt.predict((x,) for x, _ in BATCHES[:3] * 50)
    assert_close(predictions, np.tile(2 * X[:18], (50, 1)))
    assert "150/150" in capsys.readouterr().out


def test_an_error_in_the_input_leaves_the_weights_of_the_steps_before_it():
    def failing():
        yield from BATCHES[:3]
        raise OSError("The disk has gone.")

    def program():
        model = classifier()
        with pytest.raises(OSError, match="disk has gone"):
            model.fit(failing(), verbose=0)
        return model.get_weights(), model.optimizer.iterations.numpy()

    assert assert_as_plain(program)[1] == 3


def test_a_batch_callback_can_choose_the_next_batch(retrain):
    def program():
        chosen = [0]
        batches = (BATCHES[chosen[-1]] for _ in itertools.count())
        choose = keras.callbacks.LambdaCallback(on_batch_begin=lambda i, logs: chosen.append(i))
        return retrain(batches, steps_per_epoch=3, callbacks=[choose])

    configure(4)
    assert_as_plain(program)
