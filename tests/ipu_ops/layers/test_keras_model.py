import random

import jax.numpy as jnp
import keras
import numpy as np
import pytest
from keras3_support import assert_close
from support import configure, ipu_options

import ipu_estimator
import ipu_ops
from ipu_estimator import EstimatorSpec, IPURunConfig, ModeKeys, RunConfig
from ipu_ops import VariableStore, errors
from ipu_ops.layers import Keras
from ipu_ops.optimizers import SGD, CrossReplicaOptimizer

kl = keras.layers
X = (np.random.default_rng(0).normal(size=(4, 3, 2)) + np.arange(4)[:, None, None]).astype("f")


class Penalty(keras.Layer):
    def build(self, shape):
        self.scale = self.add_weight((), "ones")

    def call(self, x):
        self.add_loss(0.1 * keras.ops.mean(x**2))
        return x * self.scale


def network():
    keras.utils.set_random_seed(0)
    options = {"kernel_regularizer": "l2", "activity_regularizer": "l1"}
    hidden = kl.Dense(3, kernel_constraint="unit_norm", **options)
    norm = kl.BatchNormalization(momentum=0.5)
    return keras.Sequential([keras.Input((2,)), hidden, norm, Penalty(), kl.Dense(1, name="head")])


def paths(layer):
    return {v.name.removeprefix(f"{layer.name}/"): v.trainable for v in layer.variables}


def test_an_estimator_trains_resumes_predicts_and_exports_as_plain_keras(tmp_path):
    def model_fn(features, mode):
        layer = Keras(network(), "net")  # Keras numbers its layers anew in each trace.
        y = layer(features, training=mode == ModeKeys.TRAIN)
        loss = jnp.mean(y**2) + sum(layer.losses)
        return EstimatorSpec(mode, y, loss, CrossReplicaOptimizer(SGD(0.1)).minimize(loss))

    options = ipu_options(2)
    options.norms.experimental.distributed_batch_norm_replica_group_size = 2
    config = RunConfig(IPURunConfig(1, options, num_replicas=2), resume_input=False)
    trained = ipu_estimator.IPUEstimator(model_fn, tmp_path, config)
    trained.train(lambda: list(X[:2])).train(lambda: list(X[2:]))
    plain = network()
    plain.compile(keras.optimizers.SGD(0.1), "mse")
    plain.fit(X.reshape(12, 2), np.zeros(12), batch_size=6, shuffle=False, verbose=0)

    model = Keras(network, "net").to_keras(source=trained)
    assert_close(model.get_weights(), plain.get_weights())
    expected = plain.predict_on_batch(X[0])
    assert_close(np.stack(list(trained.predict(lambda: [X[0]]))), expected)
    path = trained.export_saved_model(tmp_path / "export", lambda: X[0, :2])
    assert_close(np.asarray(ipu_estimator.load_exported(path)(X[0])), expected)


class Block(keras.Model):
    def __init__(self):
        super().__init__()
        self.first, self.second = kl.Dense(2, use_bias=False), kl.Dense(2, use_bias=False)
        self.tied = keras.Sequential([self.first, Penalty(name=f"{self.name}_penalty")])
        self.last = kl.Dense(2, use_bias=False, name=f"{self.name}_out")

    def call(self, x):
        return self.last(self.tied(self.second(self.first(x))))


def test_paths_do_not_depend_on_the_models_made_before():
    def flat():
        return keras.Sequential([kl.Dense(2, use_bias=False), Block(), kl.Dense(1, name="head")])

    for _ in range(2):
        with VariableStore():
            (layer := Keras(flat))(X[0])
            assert [variable.name for variable in layer.variables] == [
                "model/dense/kernel",
                "model/block/dense/kernel",
                "model/block/dense_1/kernel",
                "model/block/sequential/block_penalty/variable",
                "model/block/block_out/kernel",
                "model/head/kernel",
                "model/head/bias",
            ]


def test_a_function_is_seeded_by_the_store_and_the_name():
    def initial(seed, name):
        with VariableStore(seed=seed):
            (layer := Keras(lambda: kl.Dense(2), name))(X[0])
            return layer.variables[0].numpy().tolist()

    state = random.getstate()
    assert initial(1, "a") == initial(1, "a") != initial(2, "a")
    assert initial(1, "a") != initial(1, "b")
    assert random.getstate() == state


def test_pretrained_weights_never_change():
    model = network()
    before, expected = model.get_weights(), np.asarray(model(X[0]))
    layer = Keras(model)
    assert_close(np.asarray(layer(X[0])), expected)
    given = {variable.path: variable.numpy() + 1 for variable in model.variables}
    (other := Keras(model, variables=given))(X[0])
    assert_close([v.numpy() for v in other.variables], [np.asarray(x + 1)[()] for x in before])
    assert_close(model.get_weights(), before)
    assert_close(other.to_keras().get_weights(), [x + 1 for x in before])
    assert_close(model.get_weights(), before)


@pytest.mark.parametrize("frozen_in_keras", [True, False])
def test_frozen_parts_keep_their_weights_statistics_and_regularizers_out(frozen_in_keras):
    model = network()
    layer = Keras(model, trainable=frozen_in_keras or (lambda path: path.startswith("head/")))
    for part in model.layers[:-1]:
        part.trainable = not frozen_in_keras
    assert_close(layer(X[0], training=True), model(X[0], training=False))
    assert [path for path, trains in paths(layer).items() if trains] == ["head/kernel", "head/bias"]
    assert_close([v.numpy() for v in layer.variables], [x[()] for x in model.get_weights()])
    assert len(layer.losses) == 2  # The activity's, and `add_loss`.

    model.trainable = layer.trainable = True
    layer(X[0], training=True)
    assert (len(layer.trainable_variables), len(layer.losses)) == (7, 3)


def test_replicas_draw_their_own_dropout_and_share_statistics():
    configure(4, 2)
    layer = Keras(keras.Sequential([kl.Dropout(0.5), kl.Dropout(0.5)]))
    norm = Keras(kl.BatchNormalization(momentum=0.0))

    def step():
        norm(jnp.asarray(X)[ipu_ops.replication_index()], training=True)
        return ipu_ops.all_gather(layer(jnp.ones((1, 400)), training=True)[0] > 0, 4)

    masks = np.concatenate([ipu_ops.compile(step)[0] for _ in range(2)])
    assert len(np.unique(masks, axis=0)) == 8
    assert 0.2 < masks.mean() < 0.3  # The two layers' masks differ.
    assert_close([v.numpy() for v in norm.variables[2:]], [X.mean((0, 1)), X.var(1).mean(0)])
    assert (layer(X[0]) == X[0]).all()


def test_masks_pass_between_layers_and_bad_ids_are_refused():
    ids, embedding = np.array([[1, 2, 0]]), Keras(kl.Embedding(3, 2, mask_zero=True), "words")
    pooled = Keras(kl.GlobalAveragePooling1D())
    (mean,) = ipu_ops.compile(lambda ids: pooled(embedding(ids)), [ids])
    assert_close(mean[0], embedding.variables[0].numpy()[1:].mean(0))
    with pytest.raises(errors.InvalidArgumentError, match=r"id 3 is outside .* 3 rows"):
        ipu_ops.compile(embedding, [ids + 1])


def test_a_loss_that_is_left_out_is_refused():
    layer = Keras(kl.Dense(1, kernel_regularizer="l2"), "net")
    with pytest.raises(ValueError, match=r"'net/kernel'.*layer\.losses"):
        ipu_ops.compile(lambda x: SGD(0.1).minimize(layer(x).sum()), [X[0]])


def test_mistakes_are_named(monkeypatch):
    with pytest.raises(TypeError, match="model or layer of Keras 3"):
        Keras(kl.Dense)
    with pytest.raises(TypeError, match="must return a Keras 3 model, got 3"):
        Keras(lambda: 3)(X[0])
    with pytest.raises(ValueError, match=r"not built.*to_keras\(features\)"):
        Keras(kl.Dense(1)).to_keras()
    monkeypatch.setattr(keras.config, "backend", lambda: "tensorflow")
    with pytest.raises(ValueError, match=r"not 'tensorflow'.*KERAS_BACKEND=jax"):
        Keras(network)
