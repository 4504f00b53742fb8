"""Slips, which must not pass in silence."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest
from estimator_support import estimator, numbers, unsaved
from flax.errors import CallCompactUnboundModuleError

import ipu_ops
from ipu_estimator import EstimatorSpec, IPUPipelineEstimatorSpec, get_global_step
from ipu_ops import errors, layers, losses, optimizers


@pytest.mark.parametrize("forgotten", [lambda opt: opt, lambda opt: opt.minimize])
def test_an_update_that_is_never_called_is_refused(forgotten):
    with pytest.raises(TypeError, match=r"optimizer\.minimize\(loss\)"):
        EstimatorSpec("train", loss=1.0, train_op=forgotten(ipu_ops.optimizers.SGD()))


def test_a_weight_made_outside_the_model_is_refused(tmp_path):
    outside = ipu_ops.Variable(1.0, name="outside")

    def model_fn(features, mode):
        loss = (outside * features).sum()
        return EstimatorSpec(mode, loss=loss, train_op=loss)

    with pytest.raises(ValueError, match=r"'outside'.*neither trained nor saved"):
        unsaved(model_fn, tmp_path).train(numbers(2))


def test_a_queue_in_the_place_of_inputs_is_named():
    with pytest.raises(TypeError, match="infeed_queue="):
        ipu_ops.repeat(2, lambda x: None, ipu_ops.IPUInfeedQueue([1.0, 2.0]))


def regression(update, dtype=jnp.float32):
    """A `model_fn` whose `train_op` is `update(loss)`. It averages the loss, as if to log it."""

    def model_fn(features, mode):
        w = ipu_ops.get_variable("w", initializer=[1.0, 2.0])
        loss = ((w.astype(dtype) * features.astype(dtype) - 9) ** 2).astype(jnp.float32).mean()
        return EstimatorSpec(mode, loss=ipu_ops.cross_replica_mean(loss), train_op=update(loss))

    return model_fn


def scaled(loss_scale):
    return lambda loss: optimizers.LossScaleOptimizer(optimizers.SGD(), loss_scale).minimize(loss)


@pytest.mark.parametrize(
    "update", [lambda loss: loss, lambda loss: optimizers.SGD(0.0).minimize(loss), scaled(2.0**30)]
)
def test_training_that_changes_no_weight_is_reported_once(update, tmp_path, caplog):
    model = estimator(regression(update, jnp.float16), tmp_path, save_checkpoints_steps=2)
    model.train(numbers(6))
    (message,) = caplog.messages
    assert message.startswith("No trainable variable changed from step 0 to step 2.")


def test_replicas_that_drift_apart_are_refused_whatever_else_they_share(tmp_path):
    model_fn = regression(lambda loss: optimizers.SGD().minimize(loss))
    model = estimator(model_fn, tmp_path, replicas=2, save_checkpoints_steps=1)
    with pytest.raises(ValueError, match=r"different values of 'w' at step 1.*CrossReplicaOpt"):
        model.train(numbers(6))
    assert model.get_variable_value("global_step") == 0


def sharded_update(w, gradient):
    own = ipu_ops.reduce_scatter(gradient, 2, "COLLECTIVE_OP_MEAN")
    return w.assign_sub(ipu_ops.all_gather(own, 2).ravel())


def averaged_every_other_step(w, gradient):
    local = w - gradient
    is_due = get_global_step() % 2 == 1
    return w.assign(ipu_ops.cond(is_due, lambda: ipu_ops.cross_replica_mean(local), lambda: local))


@pytest.mark.parametrize("update", [sharded_update, averaged_every_other_step])
def test_replicas_may_keep_in_step_in_any_way(tmp_path, update):
    def model_fn(features, mode):
        w = ipu_ops.Variable(np.zeros(2), name="w")
        return EstimatorSpec(mode, loss=0.0, train_op=update(w, features))

    model = estimator(model_fn, tmp_path, 2, 2).train(numbers(16, 2))
    assert model.get_variable_value("w").tolist() == [-28, -32]


def test_sound_training_is_not_reported(tmp_path, caplog):
    def update(loss):
        inner = optimizers.CrossReplicaOptimizer(optimizers.SGD())
        return optimizers.LossScaleOptimizer(inner, 8.0).minimize(loss)

    model = estimator(regression(update, jnp.float16), tmp_path, 1, 2, save_checkpoints_steps=1)
    model.train(numbers(6)).train(numbers(6))
    assert caplog.messages == []
    assert model.get_variable_value("w")[0] > 1


def test_a_label_out_of_range_is_named(tmp_path):
    def model_fn(features, mode):
        loss = losses.sparse_softmax_cross_entropy(jnp.array([2]), features * jnp.ones((1, 2)))
        return EstimatorSpec(mode, loss=loss, train_op=loss)

    with pytest.raises(errors.InvalidArgumentError, match="label 2 is not one of the 2 classes"):
        unsaved(model_fn, tmp_path).train(numbers(1))


def two_stages(first):
    def model_fn(features, mode):
        return IPUPipelineEstimatorSpec(mode, [first, lambda x: x], 2, device_mapping=[0, 0])

    return model_fn


@pytest.mark.filterwarnings("ignore:There is no checkpoint")
def test_an_error_in_a_stage_says_what_the_stage_was_given(tmp_path):
    model = unsaved(two_stages(lambda x, y: layers.Dense(1)(x)), tmp_path)
    batch = {"ids": np.ones((4, 3))}, np.arange(4)
    with pytest.raises(TypeError, match=r"a dict with the keys \['ids'\]") as caught:
        next(model.predict(lambda: [batch]))
    given = "Stage 0 of the pipeline was given ({ids: float32[4, 3]}, int32[4])."
    assert given in caught.value.__notes__


@pytest.mark.filterwarnings("ignore:There is no checkpoint")
def test_a_stage_that_needs_labels_is_told_to_give_them_a_default(tmp_path):
    model = unsaved(two_stages(lambda x, y: x), tmp_path)
    with pytest.raises(TypeError, match=r"Stage 0 .*\(x, y\).*`labels=None`"):
        next(model.predict(numbers(1)))


def test_a_bare_linen_module_points_to_the_layer():
    with pytest.raises(CallCompactUnboundModuleError, match=r"layers\.Flax\(module\)"):
        ipu_ops.compile(nn.Dense(2).__call__, [np.ones((1, 2))])


def test_a_keras_optimizers_name_points_to_those_that_exist():
    with pytest.raises(AttributeError, match=r"'Adam'.*AdamOptimizer.*optax"):
        _ = optimizers.Adam


def test_labels_that_are_none_are_explained(tmp_path):
    def model_fn(features, labels):
        return losses.sparse_softmax_cross_entropy(labels, features["x"])

    with pytest.raises(ValueError, match=r"`labels` is None.*\(features, labels\)"):
        unsaved(model_fn, tmp_path).train(lambda: [{"x": np.ones((2, 2)), "y": np.ones(2, int)}])


def test_a_path_is_no_source_for_to_flax():
    with pytest.raises(TypeError, match=r"must be an estimator.*Saver"):
        layers.Dense(1).to_flax(np.ones((1, 1)), source="model.ckpt-3")
