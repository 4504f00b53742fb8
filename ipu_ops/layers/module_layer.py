"""The base of the layers that wrap a module of Flax or Equinox, and keep its state in variables."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from ipu_ops import errors
from ipu_ops.arrays import as_array, as_float, is_array_data
from ipu_ops.layers.base import Layer, Trainable
from ipu_ops.layers.flat_modules import Applied, Arguments, Role, Structure, is_loss
from ipu_ops.layers.replica_axis import naming_replicas
from ipu_ops.precision import explicit_dtypes
from ipu_ops.state.extra_losses import ExtraLoss, mark_read, summed
from ipu_ops.state.initializers import Start, initial_key, starts_from
from ipu_ops.state.randomness import next_rng_key
from ipu_ops.state.snapshots import average_names
from ipu_ops.state.store import current_store
from ipu_ops.state.variables import Variable
from ipu_ops.tracing.collectives import cross_replica_mean
from ipu_ops.tracing.frames import current_frame


class VariableSource(Protocol):
    def get_variable_value(self, name: str) -> Any: ...


class ModuleLayer(Layer):
    """Runs a module that a subclass's `_flatten` presents as a list of arrays and a `Structure`."""

    def __init__(
        self,
        kind: str,
        name: str | None,
        *,
        variables: Mapping[Any, Any] | None,
        trainable: Trainable,
        replica_axis: Hashable | None,
    ) -> None:
        super().__init__(kind, name, variables=variables, trainable=trainable)
        self._replica_axis = replica_axis
        self._structure: Structure | None = None
        self._sown: dict[str, Any] = {}

    def _flatten(self, key: jax.Array, arguments: Arguments) -> tuple[list[Any], Structure]:
        """Returns the module's initial arrays and their `Structure`, given an example call."""
        raise NotImplementedError

    def _apply(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Calls the module with its variables' values, and stores those that it changes."""
        arguments = _on_device(args, kwargs)
        starts, structure = self._initialize(arguments)
        variables = self._declare(starts, structure)
        self._structure = structure.merged_with(self._structure) if self._structure else structure
        paths, roles = self._paths(structure), structure.roles
        before = list(map(jnp.asarray, variables))
        keys = [self._draw_key() for _ in range(structure.draws)]
        apply = functools.partial(structure.apply, before, keys, arguments, self._trains)
        with jax.named_scope(self.name), explicit_dtypes():
            applied = naming_replicas(self._replica_axis, apply)
        for path, role, variable, old, new in zip(
            paths, roles, variables, before, applied.arrays, strict=True
        ):
            if new is not old and (role is not Role.STATISTIC or self._trains(path)):
                variable.assign(_shared(new, variable) if role is Role.STATISTIC else new)
        self._keep_outputs(applied, dict(zip(paths, variables, strict=True)))
        return applied.result

    def _export(self, source: VariableSource | None, example: Arguments | None = None) -> Any:
        """Returns the module with the values in `source`, or in this layer's variables."""
        if source is not None and not hasattr(source, "get_variable_value"):
            raise TypeError(
                f"`source` must be an estimator, got {source!r:.80}. To read a checkpoint by its "
                "path, restore it with a `Saver` and leave `source` out."
            )
        structure = self._structure
        if structure is None or example:
            structure = self._initialize(_on_device(*example or ((), {})))[1]
        read = functools.partial(_served_value, source) if source else self._value_of
        names = [f"{self.name}/{path}" for path in self._paths(structure)]
        return structure.export([jnp.asarray(read(name)) for name in names])

    def _initialize(self, arguments: Arguments) -> tuple[list[Start], Structure]:
        def initialize() -> tuple[list[Any], Structure]:
            zeros = _map_arrays(lambda x: jnp.zeros(x.shape, x.dtype), arguments)
            flatten = functools.partial(self._flatten, initial_key(self.name), zeros)
            arrays, structure = naming_replicas(self._replica_axis, flatten, size=1)
            if self._pretrained is None and any(
                isinstance(x, jax.ShapeDtypeStruct) for x in arrays
            ):
                raise ValueError(
                    f"The module of layer {self.name!r} has shapes in place of arrays. Give the "
                    "layer their values as `variables=`."
                )
            return arrays, structure

        return starts_from(initialize)

    def _declare(self, starts: Sequence[Start], structure: Structure) -> list[Variable]:
        paths = self._paths(structure)
        aliases = dict(
            zip(paths, zip(structure.paths, structure.full_paths, strict=True), strict=True)
        )
        own = dict(zip(paths, starts, strict=True))
        if len(own) < len(paths):
            twice = next(path for path in paths if paths.count(path) > 1)
            raise ValueError(
                f"Two arrays of layer {self.name!r} have the path {twice!r}. Rename one."
            )
        chosen = self._pretrained_starts(own, aliases, structure.is_spare)
        return [
            self._variable(f"{self.name}/{path}", chosen[path], is_weight=role is Role.WEIGHT)
            for path, role in zip(paths, structure.roles, strict=True)
        ]

    def _keep_outputs(self, applied: Applied, variables: dict[str, Variable]) -> None:
        """Keeps what a call gave beside its result. `variables` are those it used, by path."""
        self._sown = applied.sown
        losses = [
            (name, ExtraLoss(self.name, f"{name!r} in the layer {self.name!r}", summed(leaf)))
            for name in filter(is_loss, applied.sown)
            for leaf in jax.tree.leaves(applied.sown[name])
        ]
        self._keep_losses([loss for _, loss in losses])
        mark_read([loss for name, loss in losses if name in applied.returned])

    def _draw_key(self) -> jax.Array:
        return next_rng_key()

    def _paths(self, structure: Structure) -> Sequence[str]:
        return structure.paths

    def _value_of(self, name: str) -> Any:
        variable = self._variables.get(name, current_store().variables.get(name))
        if variable is None:
            raise ValueError(
                f"There is no variable {name!r}. Run the layer first, or pass the estimator that "
                "trained it as `source`."
            )
        return jnp.asarray(variable) if current_frame() else variable.numpy()


def _served_value(source: VariableSource, name: str) -> Any:
    """Returns the value that the estimator predicts with, which may be a moving average."""
    value, (average, count) = source.get_variable_value(name), average_names(name)
    with contextlib.suppress(errors.NotFoundError, KeyError):
        if source.get_variable_value(count):
            return source.get_variable_value(average).astype(value.dtype)
    return value


def _shared(statistic: Any, variable: Variable) -> Any:
    is_float = jnp.issubdtype(variable.dtype, jnp.inexact)
    return cross_replica_mean(as_float(statistic)) if is_float else statistic


def _on_device(args: Sequence[Any], kwargs: dict[str, Any]) -> Arguments:
    args = tuple(as_array(x) if is_array_data(x) else x for x in args)
    return _map_arrays(lambda x: jnp.asarray(as_array(x)), (args, kwargs))


def _map_arrays(fn: Callable[[Any], Any], nest: Any) -> Any:
    def convert(leaf: Any) -> Any:
        return fn(leaf) if isinstance(leaf, jax.Array | np.ndarray) else leaf

    # NNX's `Rngs` is a pytree. A copy would leave the caller's to draw the same keys again.
    return jax.tree.map(convert, nest, is_leaf=lambda x: type(x).__name__ in ("Rngs", "RngStream"))
