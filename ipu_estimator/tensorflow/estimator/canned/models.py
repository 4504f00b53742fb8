"""The linear, DNN and baseline models, and the `model_fn` that adds their logits up."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import tensorflow as tf
import tf_keras

from ipu_estimator.tensorflow.estimator.canned import columns, optimizers
from ipu_estimator.tensorflow.estimator.canned.generations import Generation
from ipu_estimator.tensorflow.estimator.canned.heads import Head, is_mean, summarize
from ipu_estimator.tensorflow.estimator.specs import EstimatorSpec, ModeKeys
from ipu_estimator.tensorflow.graphs.placement import on_host
from ipu_estimator.tensorflow.private import columns as fc

v1 = tf.compat.v1
_logger = logging.getLogger("tensorflow")


@dataclasses.dataclass
class Build:
    """What the models of one `model_fn` call are given, and the updates that they ask for."""

    features: columns.Features
    units: int
    training: bool
    generation: Generation
    updates: list[tf.Operation] = dataclasses.field(default_factory=list)

    def variable(self, name: str, shape: Sequence[int], initializer: Any, **options: Any) -> Any:
        options.setdefault("partitioner", self.generation.layer_partitioner)
        return v1.get_variable(name, shape, initializer=initializer, use_resource=True, **options)

    @contextlib.contextmanager
    def column_scope(self, scope: str) -> Iterator[None]:
        """The scope of the variables that columns create by themselves."""
        partitioner = self.generation.column_partitioner
        with v1.variable_scope(scope, partitioner=partitioner, use_resource=True):
            yield

    def shared_scope(self, scope: str) -> contextlib.AbstractContextManager[None]:
        """The scope of the tables of `shared_embeddings`, which TensorFlow 2 puts at the root."""
        return self.column_scope(scope) if self.generation.scoped else contextlib.nullcontext()

    def summarize(self, model: str, tag: str, value: tf.Tensor) -> None:
        if self.training:
            summarize(f"{model}/{tag}" if self.generation.scoped else tag, value)

    def summarize_layer(self, model: str, layer: str, values: tf.Tensor) -> None:
        self.summarize(model, f"{layer}/fraction_of_zero_values", _zero_fraction([values]))
        self.summarize(model, f"{layer}/activation", values)


def _zero_fraction(tensors: Sequence[Any]) -> tf.Tensor:
    zeros = sum(tf.reduce_sum(tf.cast(tf.equal(t, 0), tf.float32)) for t in tensors)
    return zeros / tf.cast(sum(tf.size(t, tf.int64) for t in tensors), tf.float32)


@dataclasses.dataclass(frozen=True)
class Linear:
    """A weighted sum of feature columns."""

    name: ClassVar[str] = "linear"
    columns: Sequence[Any]
    combiner: str

    def __post_init__(self) -> None:
        if self.combiner not in ("sum", "mean", "sqrtn"):
            raise ValueError(f"sparse_combiner is 'sum', 'mean' or 'sqrtn', not {self.combiner!r}.")

    def logits(self, build: Build) -> tf.Tensor:
        is_current = all(map(fc.has_current_interface, self.columns))
        logits, weights, bias = (self._sum if is_current else self._sum_of_v1_columns)(build)
        bias = tf.convert_to_tensor(bias)
        build.summarize(self.name, "bias", bias[0] if build.units == 1 else bias)
        with on_host():  # The device would count through the whole table in every step.
            zero_fraction = _zero_fraction(weights)
        build.summarize(self.name, "fraction_of_zero_weights", zero_fraction)
        return logits

    def _sum(self, build: Build) -> tuple[tf.Tensor, list[Any], Any]:
        state = columns.ColumnState("linear/linear_model", build.generation.column_partitioner)
        for column in self.columns:
            columns.create_variables(column, state, units=build.units)
        name, zeros = f"{state.scope}/bias_weights", v1.zeros_initializer()
        bias = build.variable(name, [build.units], zeros, partitioner=state.partitioner)
        with build.shared_scope(self.name):
            terms = [
                columns.weighted_sum(column, build.features, state, self.combiner)
                for column in self.columns
            ]
        return tf.nn.bias_add(tf.add_n(terms), bias), list(state.variables.values()), bias

    def _sum_of_v1_columns(self, build: Build) -> tuple[tf.Tensor, list[Any], Any]:
        variables: dict[Any, list[Any]] = {}
        with build.column_scope(self.name):
            logits = v1.feature_column.linear_model(
                build.features.tensors,
                self.columns,
                build.units,
                self.combiner,
                cols_to_vars=variables,
            )
        [bias] = variables.pop("bias")
        return logits, [weight for weights in variables.values() for weight in weights], bias


@dataclasses.dataclass(frozen=True)
class DNN:
    """Fully connected layers over dense feature columns."""

    name: ClassVar[str] = "dnn"
    columns: Sequence[Any]
    hidden_units: Sequence[int]
    activation: Callable[[tf.Tensor], tf.Tensor] | str | None
    dropout: float | None
    batch_norm: bool

    def __post_init__(self) -> None:
        if self.hidden_units is None:
            raise ValueError("A DNN needs hidden_units: a list of layer sizes, such as [64, 32].")
        if (
            self.dropout is not None
            and not tf.is_tensor(self.dropout)
            and not 0 <= self.dropout < 1
        ):
            raise ValueError(f"dropout is a probability below 1, not {self.dropout}.")
        for column in filter(fc.has_current_interface, self.columns):
            if not isinstance(column, fc.DenseColumn):
                raise ValueError(
                    f"A DNN needs dense columns, and {column.name!r} is categorical. Wrap it in an "
                    "embedding_column or an indicator_column."
                )

    def logits(self, build: Build) -> tf.Tensor:
        x = self._inputs(build)
        for index, units in enumerate(self.hidden_units):
            layer = f"dnn/hiddenlayer_{index}"
            x = tf_keras.activations.get(self.activation)(_dense(build, layer, x, int(units)))
            if build.training and self.dropout is not None:
                x = tf.nn.dropout(x, rate=self.dropout)
            if self.batch_norm:
                x = _batch_norm(build, f"{layer}/batchnorm_{index}", x)
            build.summarize_layer(self.name, layer, x)
        logits = _dense(build, "dnn/logits", x, build.units)
        build.summarize_layer(self.name, "dnn/logits", logits)
        return logits

    def _inputs(self, build: Build) -> tf.Tensor:
        scope = "dnn/input_from_feature_columns"
        if not all(map(fc.has_current_interface, self.columns)):
            with build.column_scope(scope):
                return v1.feature_column.input_layer(build.features.tensors, self.columns)
        state = columns.ColumnState(f"{scope}/input_layer", build.generation.column_partitioner)
        for column in self.columns:
            columns.create_variables(column, state)
        with build.shared_scope(scope):
            return tf.concat(
                [columns.dense_values(c, build.features, state) for c in self.columns], 1
            )


def _dense(build: Build, scope: str, x: tf.Tensor, units: int) -> tf.Tensor:
    kernel = build.variable(f"{scope}/kernel", [x.shape[1], units], v1.glorot_uniform_initializer())
    bias = build.variable(f"{scope}/bias", [units], v1.zeros_initializer())
    return tf.nn.bias_add(tf.matmul(x, kernel), bias)


def _batch_norm(build: Build, scope: str, x: tf.Tensor, momentum: float = 0.999) -> tf.Tensor:
    ones, zeros, shape = v1.ones_initializer(), v1.zeros_initializer(), [x.shape[1]]
    gamma = build.variable(f"{scope}/gamma", shape, ones)
    beta = build.variable(f"{scope}/beta", shape, zeros)
    options = {"trainable": False, "partitioner": None, "aggregation": tf.VariableAggregation.MEAN}
    moments = averages = [
        build.variable(f"{scope}/moving_mean", shape, zeros, **options),
        build.variable(f"{scope}/moving_variance", shape, ones, **options),
    ]
    if build.training:
        moments = tf.nn.moments(x, [0])
        for average, moment in zip(averages, moments, strict=True):
            change = (average - moment) * (1 - momentum)
            build.updates.append(average.assign_sub(change, read_value=False))
    beta, gamma = tf.convert_to_tensor(beta), tf.convert_to_tensor(gamma)
    return tf.nn.batch_normalization(x, *moments, beta, gamma, 1e-3)


class Baseline:
    """The same logits for every example."""

    name: ClassVar[str] = "baseline"
    columns: Sequence[Any] = ()

    def logits(self, build: Build) -> tf.Tensor:
        features = tf.nest.flatten(build.features.tensors)
        if not features:
            raise ValueError("A baseline needs at least one feature, to know the batch size.")
        bias = build.variable(
            "baseline/bias", [build.units], v1.zeros_initializer(), partitioner=None
        )
        return tf.broadcast_to(bias, [tf.shape(features[0])[0], build.units])


Model = Linear | DNN | Baseline


def make_model_fn(
    head: Head, parts: Sequence[tuple[Model, Callable[[], Any]]], generation: Generation, scope: str
) -> Callable[..., EstimatorSpec]:
    """Returns the `model_fn` that gives `head` the sum of some models' logits.

    Args:
        head: Makes the predictions, the loss and the metrics.
        parts: Each model, with the function that makes its optimizer.
        generation: The conventions to follow.
        scope: The variable scope around the optimizers, if the generation has scopes.
    """
    if not generation.scoped:
        _warn_of_untrained_embeddings([column for model, _ in parts for column in model.columns])

    def model_fn(features: Any, labels: Any, mode: str, config: Any = None) -> EstimatorSpec:
        if not isinstance(features, Mapping):
            raise ValueError(f"features should be a dictionary of tensors, not {type(features)}.")
        training = mode == ModeKeys.TRAIN
        build = Build(columns.Features(features), head.logits_dimension, training, generation)
        logits, variables = [], []
        for model, _ in parts:
            logits.append(model.logits(build))
            variables.append(v1.trainable_variables(_in_current_scope(model.name)))
            if model.name == "linear" and not scope:
                build.summarize_layer(model.name, model.name, logits[-1])

        def train(loss: tf.Tensor) -> tf.Operation:
            with generation.training_scope(scope):
                return _step([make() for _, make in parts], variables, loss, head)

        return head.create_estimator_spec(
            features=features,
            mode=mode,
            logits=tf.add_n(logits),
            labels=labels,
            train_op_fn=train,
            update_ops=build.updates,
        )

    return model_fn


def _in_current_scope(name: str) -> str:
    return f"{v1.get_variable_scope().name}/{name}/".lstrip("/")


def _step(
    instances: Sequence[Any], variables: Sequence[Any], loss: tf.Tensor, head: Head
) -> tf.Operation:
    """Applies each optimizer to its variables, and adds 1 to the global step."""
    step, mean = v1.train.get_or_create_global_step(), is_mean(head.loss_reduction)
    # The first optimizer, if it is from Keras, has the global step for its own step count.
    counter = None if isinstance(instances[0], v1.train.Optimizer) else step
    updates = [
        optimizers.minimize(optimizer, loss, own, is_mean=mean, global_step=None if i else counter)
        for i, (optimizer, own) in enumerate(zip(instances, variables, strict=True))
    ]
    if counter is not None:
        return tf.group(updates)
    with tf.control_dependencies(updates):
        return v1.assign_add(step, 1).op


def _warn_of_untrained_embeddings(all_columns: Sequence[Any]) -> None:
    if names := [c.name for c in all_columns if isinstance(c, fc.SharedEmbeddingColumn)]:
        _logger.warning(
            "As in TensorFlow 2, the estimators of tf.estimator do not train the tables of the "
            "shared embeddings %s. Those of tf.compat.v1.estimator do.",
            names,
        )
