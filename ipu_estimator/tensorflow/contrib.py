"""The parts of TensorFlow 1's `tf.contrib` that TensorFlow 2 can supply exactly."""

import contextlib
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from ipu_estimator.aliases import publish
from ipu_estimator.estimator.specs import ModeKeys
from ipu_estimator.tensorflow.hparams import HParams
from ipu_estimator.tensorflow.private import old_paths
from ipu_estimator.tensorflow.private.optimizers import LazyAdamOptimizer

v1 = tf.compat.v1
Regularizer = Callable[[tf.Tensor], tf.Tensor | None]

_TPU = ["compat.v1.estimator.tpu", "compat.v1.tpu"]
# The modules whose members have moved, each with the places below `tf` where they are now.
_MOVED = {
    "cluster_resolver": ["distribute.cluster_resolver"],
    "data": ["compat.v1.data.experimental"],
    "estimator": ["compat.v1.estimator", "compat.v1.estimator.experimental"],
    "rnn": ["compat.v1.nn.rnn_cell"],
    "tpu": _TPU,
    "tpu.python.tpu": _TPU,
    "tpu.python.tpu.tpu_config": _TPU,
    "tpu.python.tpu.tpu_estimator": _TPU,
    "tpu.python.tpu.tpu_optimizer": _TPU,
}
# What to use for common members that have no exact equivalent.
_REPLACEMENTS = {
    "distribute": "`tf.distribute`, with a list of devices for `num_gpus`",
    "layers.batch_norm": "`tf.layers.batch_normalization`, whose defaults and names differ",
    "layers.conv2d": "`tf.layers.conv2d`, whose padding, activation and variable names differ",
    "layers.embed_sequence": "`tf.nn.embedding_lookup`",
    "layers.optimize_loss": "the `minimize` of a `tf.train` optimizer",
    "slim": "the package `tf_slim`",
}
# The standard deviation of a unit normal distribution that is cut off at -2 and 2.
_TRUNCATED_DEVIATION = 0.87962566103423978
_XAVIER, _ZEROS = v1.glorot_uniform_initializer(), v1.zeros_initializer()


def install() -> None:
    _module("")
    for name, places in _MOVED.items():
        _module(f".{name}", places=places)
    _module(
        ".layers",
        apply_regularization,
        flatten,
        fully_connected,
        l1_regularizer,
        l2_regularizer,
        layer_norm,
        variance_scaling_initializer,
        xavier_initializer,
        xavier_initializer_conv2d=xavier_initializer,
    )
    _module(
        ".framework",
        v1.train.get_global_step,
        v1.train.get_or_create_global_step,
        v1.train.init_from_checkpoint,
        v1.train.list_variables,
        v1.train.load_checkpoint,
        v1.train.load_variable,
        nest=tf.nest,
    )
    _module(".learn", ModeKeys)
    _module(".lookup", *old_paths.LOOKUP_TABLES, places=["compat.v1.lookup"])
    _module(".opt", LazyAdamOptimizer)
    _module(".training", HParams, v1.train.checkpoints_iterator)
    publish("tensorflow.contrib.rnn", v1.nn.static_rnn, v1.nn.static_bidirectional_rnn)


def check_import(parts: Sequence[str], names: Sequence[str]) -> None:
    """Raises `ImportError` for what is gone, with the explanation that Python would drop."""
    try:
        module = functools.reduce(getattr, parts, tf.contrib)
        for name in set(names) - {"*"}:
            getattr(module, name)
    except AttributeError as error:
        raise ImportError(str(error)) from None


def _module(path: str, *members: Any, places: Sequence[str] = (), **named: Any) -> None:
    def find(name: str) -> Any:
        for place in () if name.startswith("_") else places:
            with contextlib.suppress(AttributeError):
                return operator.attrgetter(f"{place}.{name}")(tf)
        other = _REPLACEMENTS.get(f"{path}.{name}"[1:], "`tf.keras` or a part of `tf.compat.v1`")
        raise AttributeError(
            f"`tf.contrib{path}.{name}` is gone: TensorFlow 2 removed `tf.contrib`, and "
            f"ipu-estimator supplies only a part of it. Use {other}."
        )

    publish(f"tensorflow.contrib{path}", *members, __getattr__=find, **named)


def l1_regularizer(scale: Any, scope: str | None = None) -> Regularizer:
    """Returns a function that gives `scale` times the sum of the weights' magnitudes."""
    return _regularizer(scale, lambda w: tf.reduce_sum(tf.abs(w)), scope or "l1_regularizer")


def l2_regularizer(scale: Any, scope: str | None = None) -> Regularizer:
    """Returns a function that gives `scale` times half the sum of the squared weights."""
    return _regularizer(scale, tf.nn.l2_loss, scope or "l2_regularizer")


def _regularizer(scale: Any, penalty: Regularizer, name: str) -> Regularizer:
    if isinstance(scale, int | float) and scale < 0:
        raise ValueError(f"A regularizer's scale must not be negative, but is {scale}.")
    if isinstance(scale, int | float) and scale == 0:
        return lambda weights: None

    def regularize(weights: tf.Tensor) -> tf.Tensor:
        return tf.multiply(tf.cast(scale, weights.dtype.base_dtype), penalty(weights), name=name)

    return regularize


def apply_regularization(regularizer: Regularizer, weights_list: Any = None) -> tf.Tensor:
    """Returns the summed penalties of the weights, and adds that to the regularization losses."""
    weights = weights_list or v1.get_collection(v1.GraphKeys.WEIGHTS)
    if not weights:
        raise ValueError("There are no weights to regularize. Give them as `weights_list`.")
    penalties = [regularizer(weight) for weight in weights]
    total = tf.add_n([tf.constant(0.0) if penalty is None else penalty for penalty in penalties])
    v1.add_to_collection(v1.GraphKeys.REGULARIZATION_LOSSES, total)
    return total


def variance_scaling_initializer(
    factor: float = 2.0,
    mode: str = "FAN_IN",
    uniform: bool = False,
    seed: int | None = None,
    dtype: tf.DType = tf.float32,
) -> Any:
    """Returns an initializer whose variance is about `factor` over the fan that `mode` names."""
    # `contrib` made up for truncation with a factor of 1.3, where TensorFlow 2 uses the exact one.
    scale = factor if uniform else factor * 1.3 * _TRUNCATED_DEVIATION**2
    distribution = "uniform" if uniform else "truncated_normal"
    return v1.variance_scaling_initializer(scale, mode.lower(), distribution, seed, dtype)


def xavier_initializer(
    uniform: bool = True, seed: int | None = None, dtype: tf.DType = tf.float32
) -> Any:
    """Returns Glorot and Bengio's initializer."""
    return variance_scaling_initializer(1.0, "FAN_AVG", uniform, seed, dtype)


def flatten(inputs: Any, outputs_collections: Any = None, scope: str | None = None) -> tf.Tensor:
    """Merges all axes but the first."""
    with tf.name_scope(scope or "Flatten"):
        return _collected(v1.layers.Flatten()(tf.convert_to_tensor(inputs)), outputs_collections)


def fully_connected(
    inputs: Any,
    num_outputs: int,
    activation_fn: Callable[[tf.Tensor], tf.Tensor] | None = tf.nn.relu,
    normalizer_fn: Callable[..., tf.Tensor] | None = None,
    normalizer_params: dict[str, Any] | None = None,
    weights_initializer: Any = _XAVIER,
    weights_regularizer: Regularizer | None = None,
    biases_initializer: Any = _ZEROS,
    biases_regularizer: Regularizer | None = None,
    reuse: Any = None,
    variables_collections: Any = None,
    outputs_collections: Any = None,
    trainable: bool = True,
    scope: Any = None,
) -> tf.Tensor:
    """A dense layer on the last axis, with `fully_connected/weights` and `biases`."""
    inputs = tf.convert_to_tensor(inputs)
    variable = functools.partial(_model_variable, inputs.dtype, variables_collections, trainable)
    with v1.variable_scope(scope, "fully_connected", [inputs], reuse=reuse):
        shape = inputs.shape[-1:].concatenate([num_outputs])
        weights = variable("weights", shape, weights_initializer, weights_regularizer)
        outputs = tf.matmul(inputs, weights)
        if normalizer_fn:
            outputs = normalizer_fn(outputs, **normalizer_params or {})
        elif biases_initializer is not None:
            outputs += variable("biases", [num_outputs], biases_initializer, biases_regularizer)
        return _collected(activation_fn(outputs) if activation_fn else outputs, outputs_collections)


def layer_norm(
    inputs: Any,
    center: bool = True,
    scale: bool = True,
    activation_fn: Callable[[tf.Tensor], tf.Tensor] | None = None,
    reuse: Any = None,
    variables_collections: Any = None,
    outputs_collections: Any = None,
    trainable: bool = True,
    begin_norm_axis: int = 1,
    begin_params_axis: int = -1,
    scope: Any = None,
) -> tf.Tensor:
    """Normalizes over the axes from `begin_norm_axis`, with `LayerNorm/beta` and `gamma`."""
    inputs = tf.convert_to_tensor(inputs)
    variable = functools.partial(_model_variable, inputs.dtype, variables_collections, trainable)
    shape = inputs.shape[begin_params_axis:]
    with v1.variable_scope(scope, "LayerNorm", [inputs], reuse=reuse):
        beta = variable("beta", shape, _ZEROS) if center else None
        gamma = variable("gamma", shape, v1.ones_initializer()) if scale else None
        axes = list(range(inputs.shape.rank))[begin_norm_axis:]
        mean, variance = tf.nn.moments(inputs, axes, keepdims=True)
        epsilon = 1e-3 if inputs.dtype == tf.float16 else 1e-12
        outputs = tf.nn.batch_normalization(inputs, mean, variance, beta, gamma, epsilon)
        return _collected(activation_fn(outputs) if activation_fn else outputs, outputs_collections)


def _model_variable(
    dtype: tf.DType,
    collections: Any,
    trainable: bool,
    name: str,
    shape: Any,
    initializer: Any,
    regularizer: Regularizer | None = None,
) -> tf.Variable:
    extra = collections.get(name) if isinstance(collections, dict) else collections
    keys = [v1.GraphKeys.GLOBAL_VARIABLES, v1.GraphKeys.MODEL_VARIABLES, *(extra or ())]
    return v1.get_variable(name, shape, dtype, initializer, regularizer, trainable, keys)


def _collected(outputs: tf.Tensor, collections: Any) -> tf.Tensor:
    v1.add_to_collections(collections or (), outputs)
    return outputs
