import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from estimator_support import estimator
from numpy.testing import assert_allclose, assert_array_equal
from support import configure, ipu_options

import ipu_estimator
import ipu_ops
from ipu_estimator import EstimatorSpec, ModeKeys
from ipu_ops.layers import Equinox
from ipu_ops.optimizers import SGD, CrossReplicaOptimizer

X = (np.random.default_rng(0).normal(size=(4, 3, 2)) + np.arange(4)[:, None, None]).astype("f")
KEY = jax.random.key(0)


class Net(eqx.Module):
    hidden: eqx.nn.Linear
    norm: eqx.nn.BatchNorm
    activation: object
    order: jax.Array

    def __init__(self, key, axis_name="batch", mode="batch"):
        self.hidden = eqx.nn.Linear(2, 2, key=key)
        self.norm = eqx.nn.BatchNorm(2, axis_name, momentum=0.5, mode=mode)
        self.activation, self.order = jnp.tanh, jnp.array([1, 0])

    def __call__(self, x, state):
        x, state = self.norm(self.hidden(x), state)
        return self.activation(x)[self.order], state


class Calls(eqx.Module):
    def __call__(self, x, scale=1, *, key, inference=None):
        return x * scale, jax.random.key_data(key), inference


def batched(model, x, state):
    return jax.vmap(model, (0, None), (0, None), axis_name="batch")(x, state)


@eqx.filter_jit
def plain_step(model, state, x):
    def loss(model):
        y, new = batched(model, x, state)
        return jnp.sin(y).mean(), new

    grads, state = eqx.filter_grad(loss, has_aux=True)(model)
    return eqx.apply_updates(model, jax.tree.map(jnp.negative, grads)), state


def assert_same_arrays(*trees):
    for x, y in zip(*(jax.tree.leaves(eqx.filter(x, eqx.is_array)) for x in trees), strict=True):
        assert_allclose(x, y, atol=1e-4)


@pytest.mark.parametrize(
    ("axis_name", "mode", "replicas", "devices"),
    [("batch", "batch", 1, 1), (("batch", "devices"), "ema", 2, 2), (("d", "b"), "batch", 2, 1)],
)
def test_an_estimator_trains_predicts_and_exports_as_plain_equinox(
    tmp_path, axis_name, mode, replicas, devices
):
    def net(axis_name=axis_name, mode=mode):
        return eqx.nn.make_with_state(Net)(KEY, axis_name, mode)

    def model_fn(features, mode):
        y = Equinox(net(), "net")(features, training=mode == ModeKeys.TRAIN)
        loss = jnp.sin(y).mean()
        return EstimatorSpec(mode, y, loss, CrossReplicaOptimizer(SGD(1.0)).minimize(loss))

    trained = estimator(model_fn, tmp_path, 2, replicas, devices).train(lambda: list(X))
    model, state = net("batch")
    for x in X.reshape(-1, 3 * replicas, 2):
        model, state = plain_step(model, state, x)
    assert_same_arrays(Equinox(net(), "net").to_equinox(source=trained), (model, state))
    expected, _ = batched(eqx.nn.inference_mode(model), X[0], state)
    assert_allclose(list(trained.predict(lambda: [X[0]])), expected, atol=1e-4)
    path = trained.export_saved_model(tmp_path / "export", lambda: X[0, :2])
    assert_allclose(ipu_estimator.load_exported(path)(X[0]), expected, atol=1e-4)


def test_paths_roles_and_the_module_that_comes_back():
    layer = Equinox(lambda key: Net(key), "net")
    layer(X[0])
    assert {v.name.removeprefix("net/"): v.trainable for v in layer.variables} == {
        "hidden/weight": True,
        "hidden/bias": True,
        "norm/weight": True,
        "norm/bias": True,
        "norm/batch_counter": False,
        "norm/batch_state_index/0": False,
        "norm/batch_state_index/1": False,
        "order": False,
    }
    model, state = layer.to_equinox()
    assert (type(model.norm), state.get(model.norm.batch_counter)) == (eqx.nn.BatchNorm, 1)
    expected = Equinox((model, state))(X[1], inference=True)
    assert_allclose(layer(X[1], training=False), expected, atol=1e-6)


@pytest.mark.parametrize("group", [1, 2])
def test_replicas_normalize_their_groups_batch_and_share_the_statistics(group):
    config = ipu_options(4)
    config.norms.experimental.distributed_batch_norm_replica_group_size = group
    config.configure_ipu_system()
    layer = Equinox(eqx.nn.BatchNorm(2, "batch", momentum=0, mode="batch"))

    def program(batches):
        y = layer(batches[ipu_ops.replication_index()])
        return ipu_ops.all_gather([y, layer.variables[-2]], 4)

    y, means = ipu_ops.compile(program, [X])
    pooled = X.reshape(4 // group, -1, 2)
    expected = (pooled - pooled.mean(1, keepdims=True)) / pooled.std(1, keepdims=True)
    assert_allclose(y, expected.reshape(X.shape), atol=1e-3)
    assert_allclose(means, np.tile(X.mean((0, 1)), (4, 1)), atol=1e-5)


def test_a_rule_freezes_a_norm_and_a_frozen_layer_may_run_under_a_transformation():
    layer = Equinox(Net(KEY), trainable=lambda path: path.startswith("hidden"))
    (y,) = ipu_ops.compile(jax.checkpoint(lambda x: layer(x, training=True)), [X[0]])
    assert_allclose(y, layer(X[0], training=False), atol=1e-6)
    assert len(layer.trainable_variables) == 2


def test_dropout_differs_by_example_step_and_replica():
    configure(2)
    layer = Equinox(eqx.nn.Sequential([eqx.nn.Dropout()]))
    masks = ipu_ops.compile(
        lambda x: [ipu_ops.all_gather(layer(x, training=True), 2) for _ in range(2)],
        [np.ones((3, 64))],
    )
    assert len(np.unique(np.reshape(masks, (12, 64)), axis=0)) == 12
    assert_array_equal(layer(np.ones((3, 64)), training=False), 1)


@pytest.mark.parametrize("key", [KEY, jax.random.key_data(KEY), jax.random.split(KEY, 2)])
def test_a_given_key_is_split_among_the_examples(key):
    _, keys, inference = Equinox(Calls())(X[0, :2], key=key, training=True)
    assert_array_equal(keys, jax.random.key_data(jax.random.split(KEY, 2)))
    assert inference is False


class Jitted(eqx.Module):
    inner: Calls

    @eqx.filter_jit
    def __call__(self, x, key):
        return self.inner(x, key=key)[1]


def test_a_jitted_method_and_a_submodule_get_keys():
    layer = Equinox(Jitted(Calls()))
    keys = np.concatenate([layer(X[0]), layer(X[0], method="inner")[1]])
    assert len(np.unique(keys, axis=0)) == 6


def test_in_axes_chooses_the_batched_arguments():
    x, scale = X[0], np.float32([2, 3])
    assert_array_equal(Equinox(Calls(), in_axes=(0, None))(x, scale)[0], x * scale)
    assert_array_equal(Equinox(Calls(), in_axes={"scale": None})(x, scale=scale)[0], x * scale)
    assert_array_equal(Equinox(Calls(), in_axes=1)(x, 2)[0], 2 * x.T)
    assert Equinox(Calls(), in_axes=None)(x)[1].shape == (2,)


def test_methods_shapes_and_pretrained_values():
    shapes = eqx.filter_eval_shape(eqx.nn.MLP, 2, 1, 1, 0, use_final_bias=False, key=KEY)
    layer = Equinox(shapes, variables={"layers/0/weight": [[1, 2]]})
    assert layer([[3, 4]], method="__call__") == 11
    assert layer([[3, 4]], method=lambda model, x, key: -model(x, key=key)) == -11
    with pytest.raises(ValueError, match="shapes in place of arrays"):
        Equinox(shapes)(X[0])


def test_an_id_outside_the_table_raises():
    layer = Equinox(eqx.nn.Sequential([eqx.nn.Embedding(weight=X[0])]))
    look_up = ipu_ops.function(layer)
    assert_array_equal(look_up([2, -1]), X[0, [2, 2]])
    for call in (layer, look_up):
        with pytest.raises(ipu_ops.errors.InvalidArgumentError, match=r"3 .* 'layers/0' of 3 rows"):
            call([0, 3])


def test_misuse_is_explained():
    model, state = eqx.nn.make_with_state(Net)(KEY)
    with pytest.raises(TypeError, match="instance of an Equinox module"):
        Equinox(Net)
    with pytest.raises(TypeError, match="must return an Equinox module"):
        Equinox(lambda key: None)(X)
    with pytest.raises(ValueError, match=r"Equinox\(\(module, state\)\)"):
        Equinox(model)(X[0])
    with pytest.raises(TypeError, match="Leave out the state"):
        Equinox((model, state))(X[0], state)
    with pytest.raises(ValueError, match="contradicts"):
        Equinox(Calls())(X, training=True, inference=True)
    with pytest.raises(ValueError, match="one example at a time"):
        Equinox(model.hidden)(X[0, 0])


def test_the_weights_that_come_out_predict_as_the_estimator_does(tmp_path):
    """They are the averages, and include the integer with which batch norm corrects its bias."""

    def model_fn(features, mode):
        y = Equinox(Net(KEY), "net")(features, training=mode == ModeKeys.TRAIN)
        loss = (y * features).mean()
        optimizer = ipu_ops.optimizers.MovingAverageOptimizer(SGD(1.0), 0.9)
        return EstimatorSpec(mode, y, loss, optimizer.minimize(loss))

    trained = estimator(model_fn, tmp_path / "a").train(lambda: list(X))
    expected = np.stack(list(trained.predict(lambda: [X[0]])))
    ipu_estimator.weights.save(trained, path := tmp_path / "net.safetensors")
    config = ipu_estimator.RunConfig()
    started = ipu_estimator.IPUEstimator(model_fn, tmp_path / "b", config, warm_start_from=path)
    assert_allclose(list(started.predict(lambda: [X[0]])), expected, atol=1e-6)
    module, state = Equinox(Net(KEY), "net").to_equinox(source=trained)
    run = jax.vmap(eqx.nn.inference_mode(module), (0, None), (0, None), axis_name="batch")
    assert_allclose(run(X[0], state)[0], expected, atol=1e-6)
