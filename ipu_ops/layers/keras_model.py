"""`Keras`, which wraps a Keras 3 model as a layer whose state lives in variables."""

import importlib.util

if importlib.util.find_spec("keras") is None:
    raise ImportError(
        "`layers.Keras` needs the `keras` extra. Run `pip install keras`, or from a clone "
        "`pip install '.[keras]'`."
    )

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import keras
import numpy as np

if not hasattr(keras, "StatelessScope"):
    raise ImportError(
        "`layers.Keras` needs Keras 3, but `import keras` gives Keras 2 here. Install the `keras` "
        "extra, and run the program without `ipu-estimator python` or `ipu_estimator.tensorflow`."
    )

from jax.experimental import multihost_utils

from ipu_ops.devices import hosts
from ipu_ops.layers.base import Trainable
from ipu_ops.layers.flat_modules import Applied, Arguments, Structure
from ipu_ops.layers.keras_model_private import seeded
from ipu_ops.layers.keras_model_structure import KerasStructure
from ipu_ops.layers.module_layer import ModuleLayer, VariableSource
from ipu_ops.state.extra_losses import ExtraLoss, summed
from ipu_ops.state.initializers import Start
from ipu_ops.state.registry import current_registry
from ipu_ops.state.variables import Variable
from ipu_ops.tracing.frames import current_frame
from ipu_ops.tracing.host import on_host


class Keras(ModuleLayer):
    """Runs a Keras 3 model or layer, keeping its weights in variables.

    The variables are named by the paths of Keras' layers, and made on the first call. Each call
    stores new batch statistics, averaged over replicas, and gives dropout random numbers that
    differ by step and replica. Optimizers apply the weights' constraints.

    Args:
        model: A model or layer on Keras' JAX back end, or a function of no arguments that makes
            one. A model supplies the initial values, and is never changed. In a function,
            the initializers are seeded from the random seed and `name`.
        name: The prefix of its variables. The default comes from the model's class.
        variables: Initial values in place of the model's, as `{path: array}`.
        trainable: A bool, or a function of a path such as `dense/kernel` that returns one. What is
            frozen in Keras stays frozen.
    """

    def __init__(
        self,
        model: keras.Layer | Callable[[], keras.Layer],
        name: str | None = None,
        *,
        variables: Mapping[Any, Any] | None = None,
        trainable: Trainable = True,
    ) -> None:
        if (backend := keras.config.backend()) != "jax":
            raise ValueError(
                f"`layers.Keras` needs Keras' JAX back end, not {backend!r}. Set the environment "
                "variable KERAS_BACKEND=jax before Keras is imported."
            )
        is_model = isinstance(model, keras.Layer)
        is_factory = callable(model) and not hasattr(model, "trainable_weights")
        if not (is_model or is_factory):
            raise TypeError(
                "Expected a model or layer of Keras 3, or a function of no arguments that makes "
                f"one, got {model!r:.80}."
            )
        self._source = model
        self._made: tuple[int, keras.Layer] | None = None  # A factory's model, and its seed.
        self._frozen: frozenset[str] = frozenset()
        kind = type(model).__name__.lower() if is_model else "model"
        super().__init__(kind, name, variables=variables, trainable=trainable, replica_axis=None)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the model. Dropout and batch statistics apply only with `training=True`."""
        return self._apply(args, kwargs)

    def to_keras(self, *args: Any, source: VariableSource | None = None, **kwargs: Any) -> Any:
        """Returns a copy of the model, or a new one from its function, with the layer's values.

        Args:
            *args: With `**kwargs`, the arguments of an example call. They are needed only if the
                model is not built, and this layer has never been called.
            source: An estimator, whose newest checkpoint is read. The default is this layer's own
                variables.
        """
        if current_frame():
            raise RuntimeError("`to_keras` cannot run in device code. Call it between runs.")
        return self._export(source, (args, kwargs) if args or kwargs else None)

    def _flatten(self, key: jax.Array, arguments: Arguments) -> tuple[list[Any], Structure]:
        seed = int(current_registry().key_data(self.name).view(np.uint64)[0])
        make = functools.partial(self._built, seed, jax.tree.map(_symbolic, arguments))
        if not self._made or self._made[0] != seed:
            self._made = seed, make()
        structure = KerasStructure(self._made[1], make)
        return [weight.value for weight in structure.weights], structure

    def _built(self, seed: int, arguments: Arguments) -> keras.Layer:
        """Returns the model, or a new one from the factory, with all its weights created."""
        args, kwargs = arguments
        with on_host(), seeded(seed):
            model = self._source if isinstance(self._source, keras.Layer) else self._source()
            if not isinstance(model, keras.Layer):
                raise TypeError(f"The function must return a Keras 3 model, got {model!r:.80}.")
            if (args or kwargs) and not KerasStructure.is_built(model):
                model(*args, **kwargs)
        if not model.built:
            raise ValueError(
                f"The model of layer {self.name!r} is not built, so its weights are unknown. Pass "
                "the arguments of an example call, as in `to_keras(features)`."
            )
        return model

    def _declare(self, starts: Sequence[Start], structure: Structure) -> list[Variable]:
        assert isinstance(structure, KerasStructure)
        if structure.frozen != self._frozen:  # Keras' own `trainable` has changed.
            self._frozen = structure.frozen
            self._variables.clear()
        if isinstance(self._source, keras.Layer) and current_frame() and hosts.count() > 1:
            starts = [(aval, functools.partial(_from_chief, compute)) for aval, compute in starts]
        return super()._declare(starts, structure)

    def _keep_outputs(self, applied: Applied, variables: dict[str, Variable]) -> None:
        assert isinstance(self._structure, KerasStructure)
        label = f"an activity regularizer or `add_loss` in the layer {self.name!r}"
        losses = [ExtraLoss(self.name, label, summed(x)) for x in applied.sown["add_loss"]]
        for variable, weight in zip(variables.values(), self._structure.weights, strict=True):
            variable.constraint = weight.constraint or variable.constraint
            if weight.regularizer and variable.trainable:
                losses.append(ExtraLoss.of_weight(variable, weight.regularizer))
        self._keep_losses(losses)

    def _trains(self, path: str) -> bool:
        return path not in self._frozen and super()._trains(path)


def _symbolic(value: Any) -> Any:
    if not isinstance(value, jax.Array):
        return value
    shape = [size if isinstance(size, int) else None for size in value.shape]  # Free in an export.
    return keras.KerasTensor(shape, value.dtype.name)


def _from_chief(compute: Callable[[], Any]) -> Any:
    """Unless Keras was seeded, each process of a job has drawn its own initial value."""
    return multihost_utils.broadcast_one_to_all(np.asarray(compute()))
