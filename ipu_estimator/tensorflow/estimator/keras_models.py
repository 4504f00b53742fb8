"""Turns a compiled Keras model into an estimator."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf
import tf_keras

from ipu_estimator.aliases import publish
from ipu_estimator.estimator.base import choose_directory
from ipu_estimator.tensorflow.estimator.canned import optimizers
from ipu_estimator.tensorflow.estimator.canned.heads.metrics import as_ops
from ipu_estimator.tensorflow.estimator.estimators import Estimator
from ipu_estimator.tensorflow.estimator.specs import EstimatorSpec, ModeKeys
from ipu_estimator.tensorflow.estimator.warm_starts import WarmStartSettings
from ipu_estimator.tensorflow.private import keras_models as private
from ipu_estimator.tensorflow.private.exports import PredictOutput
from ipu_ops.files import as_path, staged

v1 = tf.compat.v1


def install() -> None:
    """Publishes the names."""
    first = functools.partial(model_to_estimator, checkpoint_format="saver")
    publish("tensorflow.keras.estimator", model_to_estimator)
    publish("tensorflow.compat.v1.keras.estimator", model_to_estimator=first)


def model_to_estimator(
    keras_model: tf_keras.Model | None = None,
    keras_model_path: str | os.PathLike[str] | None = None,
    custom_objects: Mapping[str, Any] | None = None,
    model_dir: Any = None,
    config: Any = None,
    checkpoint_format: str = "checkpoint",
    metric_names_map: Mapping[str, str] | None = None,
    export_outputs: Mapping[str, Callable[..., Any]] | None = None,
) -> Estimator:
    """Returns an estimator with the layers, optimizer, losses and metrics of a compiled model.

    It starts from the model's current weights, unless `model_dir` has a checkpoint, and does not
    change them. Features and labels are dicts by the names of the model's inputs and outputs, or
    are in their order. To weigh examples, give `{"features": ..., "sample_weights": ...}` as the
    features.

    Args:
        keras_model: The model. A subclass of `Model` needs a working `get_config`.
        keras_model_path: Instead of `keras_model`, a file for `tf.keras.models.load_model`.
        custom_objects: The classes and functions of your own that the model's config names.
        model_dir: As for `Estimator`. The first weights are written to its folder `keras`.
        config: As for `Estimator`.
        checkpoint_format: "checkpoint" stores variables by their place in the model, for
            `model.load_weights`. "saver" stores them by name.
        metric_names_map: New names for metrics, by the names that Keras gives them.
        export_outputs: For some of the model's outputs, the `ExportOutput` class of a signature.
    """
    if (keras_model is None) == (keras_model_path is None):
        raise ValueError("Specify exactly one of `keras_model` and `keras_model_path`.")
    if checkpoint_format not in ("checkpoint", "saver"):
        raise ValueError(
            f'checkpoint_format is "checkpoint" or "saver", not {checkpoint_format!r}.'
        )
    if keras_model is None:
        with private.SafeModeScope(True):  # Refuses the bytecode of a `Lambda` layer.
            keras_model = tf_keras.models.load_model(keras_model_path, custom_objects)
    recipe = _Recipe(keras_model, custom_objects or {})
    keeping_valid = private.keeping_valid(keras_model)
    model_dir = choose_directory(model_dir, config and config.model_dir)
    first_weights = str(as_path(model_dir) / "keras" / "keras_model.ckpt")
    if has_weights := keras_model.built and bool(keras_model.weights):
        with staged(as_path(model_dir) / "keras") as folder:
            keras_model.save_weights(str(folder / "keras_model.ckpt"), save_format="tf")

    def model_fn(features: Any, labels: Any, mode: str) -> EstimatorSpec:
        with keeping_valid(), tf_keras.utils.custom_object_scope(recipe.custom_objects):
            copy = _Copy(recipe, features, training=mode == ModeKeys.TRAIN)
            if has_weights:
                v1.train.init_from_checkpoint(first_weights, private.checkpoint_keys(copy.model))
            if mode == ModeKeys.PREDICT:
                fields = {"export_outputs": _signatures(copy.predictions, export_outputs or {})}
            elif mode == ModeKeys.EVAL:
                metrics = _renamed(copy.metrics(labels), metric_names_map or {})
                fields = {"loss": copy.loss(labels), "eval_metric_ops": metrics}
            else:
                loss = copy.loss(labels)
                fields = {"loss": loss, "train_op": copy.train_op(loss)}
            scaffold = copy.object_scaffold() if checkpoint_format == "checkpoint" else None
        return EstimatorSpec(mode, predictions=copy.predictions, scaffold=scaffold, **fields)

    # The warm start selects no variable by name, since `model_fn` matches them by their place.
    warm_start = WarmStartSettings(first_weights, []) if has_weights else None
    return Estimator(model_fn, model_dir, config, warm_start_from=warm_start)


class _Recipe:
    """All that it takes to make a model again in another graph, read from it once."""

    def __init__(self, model: tf_keras.Model, custom_objects: Mapping[str, Any]):
        if not getattr(model, "optimizer", None):
            raise ValueError(
                "The given keras model has not been compiled yet. Call `model.compile()` before "
                "`model_to_estimator()`."
            )
        if model.built and not all(isinstance(weight, tf.Variable) for weight in model.weights):
            raise NotImplementedError(
                "model_to_estimator cannot copy a layer's adapted vocabulary. Pass `vocabulary=` "
                "to the layer, or apply the layer in the input_fn."
            )
        if type(model).train_step is not tf_keras.Model.train_step:
            raise NotImplementedError(
                f"An estimator would not call the `train_step` of {type(model).__name__}. Write "
                "that step as a model_fn, or train with `model.fit`."
            )
        self.kind, self.config = type(model), model.get_config()
        self.custom_objects = dict(custom_objects)
        self.compiled = private.compile_arguments(model)
        self.make_optimizer = _optimizer_factory(private.unwrapped_optimizer(model))


def _optimizer_factory(optimizer: Any) -> Callable[[], Any]:
    if isinstance(optimizer, v1.train.Optimizer):
        return lambda: optimizer
    if isinstance(optimizer, tf_keras.optimizers.Optimizer):
        name = type(optimizer).__name__
        if (
            optimizer.weight_decay
            or optimizer.use_ema
            or name not in dir(tf_keras.optimizers.legacy)
        ):
            raise ValueError(
                f"An estimator trains with `tf.keras.optimizers.legacy`, which has no equal of "
                f"this {name}: it lacks `weight_decay`, `use_ema` and the newer classes. Compile "
                "the model with one of its optimizers."
            )
        optimizer = private.convert_to_legacy_optimizer(optimizer)
    kind, config = type(optimizers.checked(optimizer)), optimizer.get_config()
    return lambda: kind.from_config(dict(config))


class _Copy:
    """A model made from a recipe in the current graph, and called on the features."""

    def __init__(self, recipe: _Recipe, features: Any, *, training: bool):
        self.recipe, self.sample_weights = recipe, None
        if isinstance(features, Mapping) and features.keys() == {"features", "sample_weights"}:
            features, self.sample_weights = features["features"], features["sample_weights"]
        with private.SafeModeScope(False):  # The config comes from a live model, not a file.
            self.model = recipe.kind.from_config(recipe.config)
        self.inputs = _model_inputs(self.model, features)
        self.outputs = self.model(self.inputs, training=training)
        self.names = self.model.output_names or private.names_for_outputs(self.outputs)
        self.predictions = dict(zip(self.names, tf.nest.flatten(self.outputs), strict=True))

    def loss(self, labels: Any) -> tf.Tensor:
        compiled = self.recipe.compiled
        losses = private.LossesContainer(compiled["loss"], compiled["loss_weights"], self.names)
        added = self._of_this_call(self.model.get_losses_for)
        loss = losses(self._labels(labels), self.outputs, self.sample_weights, added)
        if loss is None:
            raise ValueError("The model has no loss. Give `compile` one, or call `add_loss`.")
        return loss

    def metrics(self, labels: Any) -> dict[str, Any]:
        given = [self.recipe.compiled[kind] for kind in ("metrics", "weighted_metrics")]
        metrics = private.MetricsContainer(*private.fresh_metrics(given), output_names=self.names)
        metrics.update_state(self._labels(labels), self.outputs, self.sample_weights)
        return {metric.name: as_ops(metric) for metric in metrics.metrics}

    def train_op(self, loss: tf.Tensor) -> tf.Operation:
        updates = self._of_this_call(self.model.get_updates_for)
        optimizer, variables = self.recipe.make_optimizer(), self.model.trainable_weights
        step = v1.train.get_or_create_global_step()
        with v1.name_scope("training"):  # The loss is already divided among the replicas.
            update = optimizers.minimize(
                optimizer, loss, variables, is_mean=False, global_step=step
            )
        self.model.optimizer = optimizer
        return tf.group(update, updates)

    def object_scaffold(self) -> Any:
        """A scaffold whose saver writes the keys that `model.save_weights` would."""
        self.model.estimator_global_step = v1.train.get_or_create_global_step()
        return v1.train.Scaffold(saver=v1.train.Saver(private.saveables(self.model)))

    def _of_this_call(self, get: Callable[[Any], list[Any]]) -> list[Any]:
        """Leaves out the losses or updates of the call on placeholders that built the model."""
        return [*get(None), *get(tf.nest.flatten(self.inputs))]

    def _labels(self, labels: Any) -> Any:
        if labels is None and self.recipe.compiled["loss"]:
            raise ValueError(
                "The model's loss needs labels. Return (features, labels) from input_fn."
            )
        if isinstance(labels, Mapping) and not isinstance(self.outputs, Mapping):
            _check_names(labels, self.names, "labels", optional=self._outputs_without_loss())
        return labels

    def _outputs_without_loss(self) -> list[str]:
        loss = self.recipe.compiled["loss"]
        return [name for name in self.names if isinstance(loss, Mapping) and not loss.get(name)]


def _model_inputs(model: tf_keras.Model, features: Any) -> Any:
    """The features in the form that the model's call takes."""
    if isinstance(features, Mapping) and (names := _input_order(model, features)):
        _check_names(features, names, "features")
        features = [features[name] for name in names]
        features = features[0] if len(features) == 1 else features
    if model.inputs:
        return features  # The model casts them to the dtypes of its inputs.

    def cast(x: Any) -> Any:
        return tf.cast(x, tf_keras.backend.floatx()) if x.dtype.is_floating else x

    return tf.nest.map_structure(cast, features)


def _input_order(model: tf_keras.Model, features: Mapping[str, Any]) -> list[str] | None:
    """The names of the model's positional inputs, or `None` if it takes the dict itself."""
    if model.inputs:
        return None if isinstance(model.input, Mapping) else model.input_names
    numbered = [f"input_{index + 1}" for index in range(len(features))]
    return numbered if set(numbered) == set(features) else None


def _check_names(
    given: Mapping[str, Any], names: Sequence[str], what: str, optional: Sequence[str] = ()
) -> None:
    if missing := [name for name in names if name not in given and name not in optional]:
        raise KeyError(f"The {what} have the keys {list(given)}, and lack the model's {missing}.")


def _renamed(metrics: dict[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    if unknown := [name for name in names if name not in metrics]:
        raise ValueError(f"metric_names_map has {unknown}, but the metrics are {list(metrics)}.")
    return {names.get(name, name): metric for name, metric in metrics.items()}


def _signatures(predictions: dict[str, Any], kinds: Mapping[str, Any]) -> dict[str, Any]:
    if unknown := [name for name in kinds if name not in predictions]:
        raise ValueError(f"export_outputs has {unknown}, but the outputs are {list(predictions)}.")
    own = {name: kind(predictions[name]) for name, kind in kinds.items()}
    return {"serving_default": PredictOutput(predictions), **own}
