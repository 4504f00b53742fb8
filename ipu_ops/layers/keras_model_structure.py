"""A Keras 3 model as a flat list of arrays."""

import contextlib
import copy
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras

from ipu_ops.layers import keras_model_private as private
from ipu_ops.layers.flat_modules import Applied, Arguments, Role, Trains


class KerasStructure:
    """Calls a model with other values for its weights. Its seeds are drawn anew for each call.

    Args:
        make: Returns a model like `model` for `export` to fill.

    Attributes:
        weights: Keras' variable for each path.
        frozen: The paths that Keras' own `trainable` flags exclude from training.
    """

    def __init__(self, model: keras.Layer, make: Callable[[], keras.Layer]) -> None:
        self._model, self._make = model, make
        self._layers = dict(_walk(model, "", set()))
        owned = list(_weights(self._layers))
        self.paths: Sequence[str] = [path for path, _, _ in owned]
        self.weights = [weight for _, _, weight in owned]
        self.roles: Sequence[Role] = [_role(layer, weight) for _, layer, weight in owned]
        self.frozen = frozenset(
            path
            for (path, layer, weight), role in zip(owned, self.roles, strict=True)
            if not (weight.trainable if role is Role.WEIGHT else layer.trainable)
        )
        stored = set(map(id, self.weights))
        self._seeds = [variable for variable in model.variables if id(variable) not in stored]
        self.draws = 1 if self._seeds else 0

    @staticmethod
    def is_built(model: keras.Layer) -> bool:
        return all(layer.built for _, layer in _walk(model, "", set()))

    @property
    def full_paths(self) -> Sequence[str]:
        return [weight.path for weight in self.weights]

    def is_spare(self, path: str) -> bool:
        return any(seed.path == path for seed in self._seeds)

    def apply(
        self, arrays: Sequence[Any], keys: Sequence[jax.Array], arguments: Arguments, trains: Trains
    ) -> Applied:
        args, kwargs = arguments
        seeds = [jax.random.bits(key, (len(self._seeds), 2), jnp.uint32) for key in keys]
        mapping = list(
            zip(self.weights + self._seeds, itertools.chain(arrays, *seeds), strict=True)
        )
        scope = keras.StatelessScope(mapping, collect_losses=True, initialize_variables=False)
        with scope, contextlib.ExitStack() as adapted:
            for prefix, layer in self._layers.items():
                adapted.enter_context(private.adapting(layer, prefix, trains))
            result = self._model(*args, **kwargs)
        if len(self._model.weights) != len(self.weights):
            raise ValueError(
                f"The model {self._model.name!r} made weights during its call. Make them in "
                "`build`, or call the model once on an example before giving it to the layer."
            )
        after = list(map(scope.get_current_value, self.weights))
        return Applied(result, after, {"add_loss": scope.losses})

    def export(self, arrays: Sequence[Any]) -> keras.Layer:
        if (model := self._make()) is self._model:  # The user's own, which must stay as it is.
            model = self._copy()
        for weight, array in zip(KerasStructure(model, self._make).weights, arrays, strict=True):
            weight.assign(array)
        return model

    def _copy(self) -> keras.Layer:
        classes = {type(layer).__name__: type(layer) for layer in self._layers.values()}
        try:
            with keras.saving.custom_object_scope(classes):
                return copy.deepcopy(self._model)
        except Exception as error:
            error.add_note(
                "`to_keras` copies the model through Keras' saving. If that cannot save it, give "
                "`layers.Keras` a function that makes or loads the model."
            )
            raise

    def merged_with(self, earlier: "KerasStructure") -> "KerasStructure":
        return self  # A model that is built has all its weights.


def _role(layer: keras.Layer, weight: keras.Variable) -> Role:
    if private.can_train(layer, weight):
        return Role.WEIGHT
    is_averaged = isinstance(layer, keras.layers.BatchNormalization) or weight.aggregation == "mean"
    return Role.STATISTIC if is_averaged else Role.STATE


def _walk(
    layer: keras.Layer, prefix: str, seen: set[int], unnamed: Sequence[str] = ()
) -> Iterator[tuple[str, keras.Layer]]:
    """Yields each layer once, after those inside it, with the prefix of its weights' paths.

    Args:
        unnamed: The kinds, such as `dense`, of the enclosing layers that have automatic names.
    """
    if re.fullmatch(rf"{(kind := private.kind_of(layer))}(_\d+)?", layer.name):
        unnamed = [*unnamed, kind]
    children = [child for child in private.sublayers(layer) if id(child) not in seen]
    seen.update(map(id, children))
    names = (_uncounted(child.name, private.kind_of(child), unnamed) for child in children)
    for name, child in zip(_distinct(names), children, strict=True):
        yield from _walk(child, f"{prefix}{name}/", seen, unnamed)
    yield prefix, layer


def _weights(layers: dict[str, keras.Layer]) -> Iterator[tuple[str, keras.Layer, keras.Variable]]:
    """Yields each weight once, with its path and the innermost layer that has it."""
    seen: set[int] = set()
    for prefix, layer in layers.items():
        own = [weight for weight in layer.weights if id(weight) not in seen]
        seen.update(map(id, own))
        names = (_uncounted(weight.name, "variable", [private.kind_of(layer)]) for weight in own)
        for name, weight in zip(_distinct(names), own, strict=True):
            yield prefix + name, layer, weight


def _uncounted(name: str, kind: str, unnamed: Sequence[str]) -> str:
    """Removes Keras' count of all that the process has made, which differs each time it builds.

    The count is in automatic names, and in those made from them, as by `f"{self.name}_query"`.

    >>> _uncounted("dense_7", "dense", []), _uncounted("block_2_query", "dense", ["block"])
    ('dense', 'block_query')
    """
    if re.fullmatch(rf"{kind}_\d+", name):
        return kind
    for outer in unnamed:
        name = re.sub(rf"^{outer}_\d+(?=_\D)", outer, name)
    return name


def _distinct(names: Iterable[str]) -> list[str]:
    """Numbers the repeats of a name as Keras does: `dense`, `dense_1` and so on."""
    taken: dict[str, None] = {}
    for name in names:
        numbered = itertools.chain([name], (f"{name}_{i}" for i in itertools.count(1)))
        taken[next(candidate for candidate in numbered if candidate not in taken)] = None
    return list(taken)
