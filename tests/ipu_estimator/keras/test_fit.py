"""Keras 3 in an `IPUStrategy`'s scope gives what plain Keras gives."""

import functools

import jax
import keras
import numpy as np
import pytest
from keras3_support import (
    X,
    Y,
    assert_as_plain,
    assert_close,
    classifier,
    plain_result,
    scoped_result,
)
from support import configure, ipu_options

from ipu_estimator import IPUStrategy
from ipu_ops.execution import kernel

layers = keras.layers


class Largest(keras.metrics.Metric):
    """A metric that could not be found by adding up the replicas' own."""

    def __init__(self):
        super().__init__(name="largest")
        self.value = self.add_variable((), "zeros")

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.value.assign(keras.ops.maximum(self.value, keras.ops.max(y_pred)))

    def result(self):
        return self.value.value


def everything():
    """Batches of 10, 10 and 2: none divides among four replicas, and the last leaves two idle."""
    hidden = layers.Dense(
        8, kernel_regularizer="l2", activity_regularizer="l1", kernel_constraint="unit_norm"
    )
    middle = hidden, layers.BatchNormalization(momentum=0.5), layers.Dropout(0.3)
    optimizer = keras.optimizers.SGD(0.1, momentum=0.5, global_clipnorm=0.5)
    model = classifier(
        *middle, optimizer=optimizer, metrics=[Largest()], weighted_metrics=["accuracy"]
    )
    weights = np.linspace(0, 2, len(X))
    history = model.fit(X, Y, 10, 2, 0, sample_weight=weights, validation_data=(X[:7], Y[:7]))
    state = [variable.numpy() for variable in model.variables + model.optimizer.variables]
    return history.history, state, model.predict(X[:5], 5, verbose=0)


@functools.cache
def everything_in_plain_keras():
    return plain_result(everything)


@pytest.mark.parametrize(
    ("replicas", "jax_devices", "sharded"), [(1, 1, None), (4, 1, None), (4, 2, "weights")]
)
def test_layout_does_not_change_weights_metrics_or_predictions(replicas, jax_devices, sharded):
    config = ipu_options(replicas, jax_devices)
    config.shard_across_replicas = sharded
    config.optimizations.minimum_remote_tensor_size = 0
    config.configure_ipu_system()
    assert_close(scoped_result(everything), everything_in_plain_keras())


def test_each_device_computes_on_its_share_of_the_batch(monkeypatch):
    compiled, compile = [], kernel.Kernel._compile
    monkeypatch.setattr(
        kernel.Kernel, "_compile", lambda self: compiled.append(compile(self)) or compiled[-1]
    )
    configure(4, 4)
    model = classifier(layers.Dense(13))
    with IPUStrategy().scope():
        model.fit(X[:20], Y[:20], 20, verbose=0)
    text = "".join(program.as_text() for program in compiled)
    assert "f32[5,13]" in text and "all-reduce" in text
    assert "f32[20,13]" not in text
    assert {len(variable.value.devices()) for variable in model.variables} == {1}


def test_masks_several_outputs_and_dicts():
    ids = np.random.default_rng(0).integers(0, 4, (6, 5))
    inputs, targets = {"ids": ids, "x": X[:6]}, {"tags": ids % 2, "size": X[:6, :1]}

    def program():
        given = {name: keras.Input(x.shape[1:], name=name) for name, x in inputs.items()}
        tags = layers.Dense(2, "softmax")(layers.Embedding(4, 3, mask_zero=True)(given["ids"]))
        model = keras.Model(given, {"tags": tags, "size": layers.Dense(1)(given["x"])})
        summed = keras.losses.MeanSquaredError(reduction="sum")
        model.compile("sgd", {"tags": "sparse_categorical_crossentropy", "size": summed})
        history = model.fit(inputs, targets, 3, verbose=0).history
        return history, model.get_weights(), model.predict(inputs, 3, verbose=0)

    configure(2, 2)
    assert_as_plain(program)


def test_methods_for_one_batch_alternate_with_plain_keras():
    def program(scope):
        keras.utils.set_random_seed(0)
        model, results = classifier(), []
        for _ in range(2):
            with scope():
                results += [model.train_on_batch(X, Y, class_weight={0: 2.0, 1: 0.5})]
                results += [model.test_on_batch(X, Y), model.predict_on_batch(X)]
                model.layers[0].bias.assign([1.0, -1.0])
                results += [model.test_on_batch(X, Y)]
            results += [model.train_on_batch(X, Y)]
        return results, model.get_weights()

    configure(4)
    plain = IPUStrategy(enable_keras_extensions=False)
    assert_close(program(IPUStrategy().scope), program(plain.scope))


class SignDescent(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = layers.Dense(1)

    def call(self, x):
        return self.dense(x)

    def train_step(self, state, data):
        def loss_of(weights):
            return abs(self.stateless_call(weights, state[1], data[0])[0] - data[1]).max()

        loss, gradients = jax.value_and_grad(loss_of)(state[0])
        weights = [w - 0.1 * jax.numpy.sign(g) for w, g in zip(state[0], gradients, strict=True)]
        return {"worst": loss}, (weights, *state[1:])


def test_a_custom_train_step_of_an_unbuilt_model():
    def program():
        model = SignDescent()
        model.compile("sgd")
        return model.fit(X, X[:, :1], 11, epochs=2, verbose=0).history, model.get_weights()

    configure(4, 4)
    assert_as_plain(program)


def test_callbacks_change_the_rate_save_and_restore(tmp_path):
    def program():
        model, path = classifier(), tmp_path / "modèle.keras"
        callbacks = [
            keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 1.5),
            keras.callbacks.ReduceLROnPlateau(patience=1),
            keras.callbacks.ModelCheckpoint(path, save_best_only=True),
            keras.callbacks.EarlyStopping(patience=2, restore_best_weights=True),
        ]
        opposite = X, 1 - (X[:, 0] > 0)
        history = model.fit(X, 1 * (X[:, 0] > 0), 11, 9, 0, callbacks, validation_data=opposite)
        saved = keras.saving.load_model(path)
        return history.history, model.get_weights(), saved.get_weights()

    configure(2)
    history, weights, saved = assert_as_plain(program)
    assert len(history["loss"]) == 3
    assert_close(weights, saved)


@pytest.mark.parametrize("steps_per_execution", [1, 3])
def test_batch_callbacks_see_each_execution_and_can_stop(steps_per_execution):
    def program():
        model, seen = classifier(steps_per_execution=steps_per_execution), []

        def record(batch, logs):
            seen.append((batch, logs["loss"], watcher.model.get_weights()))
            watcher.model.optimizer.learning_rate = 1 / (batch + 2)
            model.stop_training = batch >= 5

        watcher = keras.callbacks.LambdaCallback(on_train_batch_end=record)
        model.fit(X, Y, 2, verbose=0, callbacks=[watcher], steps_per_epoch=9)
        return seen

    assert len(assert_as_plain(program)) == 6 // steps_per_execution


def test_freezing_and_reconfiguring_between_calls():
    def program():
        model = classifier(layers.Dense(2))
        for replicas in 1, 2:
            configure(replicas, replicas)
            model.fit(X, Y, 22, verbose=0)
        model.layers[0].trainable = False
        model.compile("sgd", "sparse_categorical_crossentropy")
        model.fit(X, Y, 22, verbose=0)
        return model.get_weights()

    assert_as_plain(program)
