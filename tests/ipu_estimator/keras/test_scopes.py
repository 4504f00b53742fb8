"""When Keras runs on the device, when it does not, and what it refuses."""

import logging
import subprocess
import sys

import keras
import numpy as np
import pytest
from keras3_support import X, Y, assert_close, classifier
from support import configure

import ipu_ops
from ipu_estimator import IPUStrategy


class Replicas(keras.layers.Layer):
    """Gives the number of replicas that it runs on."""

    def call(self, x):
        return ipu_ops.cross_replica_sum(keras.ops.ones_like(x))


def test_only_calls_in_a_scope_with_extensions_use_the_replicas(caplog):
    def replicas():
        return int(model.predict(X, verbose=0).max())

    configure([2, 4])
    model = keras.Sequential([keras.Input((3,)), Replicas()])
    with caplog.at_level(logging.INFO, "ipu_ops"), IPUStrategy("/device:IPU:1").scope():
        assert replicas() == 4
        with IPUStrategy(enable_keras_extensions=False).scope():
            assert replicas() == 1
        with IPUStrategy().scope():
            assert replicas() == 2
    assert replicas() == 1
    assert "Compiling Keras' predict_step for 4 replicas." in caplog.messages


IMPORTS_KERAS_LATE = """
import sys
sys.modules["tensorflow"] = None  # Keras would import it, which takes seconds.
import numpy as np
import ipu_estimator, ipu_ops

config = ipu_ops.IPUConfig()
config.auto_select_ipus = 2
config.configure_ipu_system()
with ipu_estimator.IPUStrategy().scope(), ipu_estimator.IPUStrategy().scope():
    assert "keras" not in sys.modules
    import keras

    model = keras.Sequential([keras.layers.Lambda(ipu_ops.cross_replica_sum, output_shape=(1,))])
    assert model.predict(np.ones((1, 1)), verbose=0) == 2
assert not [x for x in sys.meta_path if "ipu_estimator" in type(x).__module__]
assert "ipu_estimator" not in type(keras.__loader__).__module__
"""


def test_keras_may_be_imported_inside_the_scope():
    subprocess.run([sys.executable, "-c", IMPORTS_KERAS_LATE], check=True)


@pytest.mark.parametrize(
    ("setting", "value", "message"),
    [
        ("keras.config.backend", lambda: "torch", "not 'torch'.*KERAS_BACKEND=jax"),
        ("keras.__version__", "3.9.2", "Keras 3.16 or later, not 3.9.2"),
        ("keras.config.is_nnx_enabled", lambda: True, "NNX mode"),
        ("keras.distribution.distribution", object, "Drop the `keras.distribution`"),
        ("keras.Model.run_eagerly", True, "run_eagerly=True"),
    ],
)
def test_what_cannot_run_on_the_device_is_refused(monkeypatch, setting, value, message):
    model = classifier()
    monkeypatch.setattr(setting, value)
    with IPUStrategy().scope(), pytest.raises(ValueError, match=f"{message}.*outside the scope"):
        model.fit(X, Y)


class OwnFunction(keras.Sequential):
    def make_train_function(self, force=False):
        self.train_function = lambda state, batches: self.train_step(state, next(batches))


class LosesState(keras.Sequential):
    def train_step(self, state, data):
        return {}, state[:2]


class OwnRandomness(keras.Sequential):
    def call(self, x):
        return super().call(x) * ipu_ops.replication_index()


@pytest.mark.parametrize(
    ("kind", "x", "message"),
    [
        (OwnFunction, X, "model's own `make_train_function`"),
        (LosesState, X, r"lists of \[2, 0, 2, 2\] arrays, but the lists have \[2, 0\]"),
        (OwnRandomness, X, "would give each replica its own '.*kernel'"),
        (keras.Sequential, X[:, :2], "incompatible|Invalid input shape"),
    ],
)
def test_a_refused_model_keeps_its_weights(kind, x, message):
    configure(2)
    model = kind([keras.Input((3,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    weights = model.get_weights()
    with IPUStrategy().scope(), pytest.raises((TypeError, ValueError), match=message):
        model.fit(x, Y, verbose=0)
    assert_close(model.get_weights(), weights)


def test_strings_are_refused():
    with IPUStrategy().scope(), pytest.raises(TypeError, match=r"`batch\[0\]` is ndarray of <U1"):
        classifier().predict((np.array([["a"] * 3]),) for _ in range(2))
