"""`Flax`, which wraps a Flax module as a layer whose state lives in variables."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from ipu_ops.arrays import as_array, as_float, is_array_data
from ipu_ops.layers.base import Layer
from ipu_ops.layers.flat_modules import Arguments, Role, Structure, is_loss
from ipu_ops.precision import explicit_dtypes
from ipu_ops.state.initializers import initial_key, starts_from
from ipu_ops.state.names import current_namespace
from ipu_ops.state.randomness import next_rng_key
from ipu_ops.state.store import current_store
from ipu_ops.state.variables import Variable
from ipu_ops.tracing.collectives import cross_replica_mean
from ipu_ops.tracing.frames import current_frame


class VariableSource(Protocol):
    def get_variable_value(self, name: str) -> Any: ...


class Flax(Layer):
    """Runs a Flax module, keeping its parameters and statistics in variables.

    The variables are named by the module's paths, and made on the first call. Each call stores new
    batch statistics, averaged over replicas, and supplies random keys that differ by step and
    replica.

    >>> import flax.linen as nn
    >>> from ipu_ops import VariableStore
    >>> with VariableStore():
    ...     layer = Flax(nn.Dense(2), name="net")
    ...     y = layer(np.ones((4, 3)))
    >>> sorted(variable.name for variable in layer.variables)
    ['net/bias', 'net/kernel']

    Args:
        module: A Linen module, an NNX module, or a factory `lambda rngs: Model(rngs=rngs)`. An NNX
            module supplies the initial values and is never changed. A Linen module or a factory is
            initialized from the random seed and `name`. Linen's `init` gets zeros in place of the
            first call's array arguments.
        name: The prefix of its variables. The default comes from the module's class.
    """

    _default_name: ClassVar[str] = ""

    def __init__(self, module: Any, name: str | None = None) -> None:
        packages = {cls.__module__.rpartition(".")[0] for cls in type(module).__mro__}
        self._module, self._is_linen = module, "flax.linen" in packages
        is_module = self._is_linen or "flax.nnx" in packages
        if not is_module and (isinstance(module, type) or not callable(module)):
            raise TypeError(
                "Expected an instance of a Linen or NNX module, or a factory such as "
                f"`lambda rngs: Model(rngs=rngs)`, got {module!r:.80}."
            )
        # Each half of Flax takes a while to import, and a program rarely needs both.
        half = "linen" if self._is_linen else "nnx"
        self._flatten = importlib.import_module(f"ipu_ops.layers.{half}").flatten
        kind = type(module).__name__.lower() if is_module else "module"
        super().__init__(self._default_name or kind, name)
        self._structure: Structure | None = None
        self._sown: dict[str, Any] = {}

    @property
    def sown(self) -> dict[str, Any]:
        """The values that the last call recorded with Flax's `sow`, by `"<collection>/<path>"`."""
        if namespace := current_namespace():
            unread = namespace.unread_losses
            unread[:] = [(sown, label) for sown, label in unread if sown is not self._sown]
        return dict(self._sown)

    @property
    def losses(self) -> list[jax.Array]:
        """The losses that the last call recorded with `sow`, each summed. Add them to your loss.

        A recorded value is a loss if its collection or its name ends in "loss" or "losses".
        """
        values = [value for name, value in self.sown.items() if is_loss(name)]
        return [jnp.sum(as_float(leaf)) for leaf in jax.tree.leaves(values)]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the module. For NNX, `training=` also selects train or eval mode.

        `method=` names a method to run in place of `__call__`.
        """
        arguments = _on_device(args, kwargs)
        starts, structure = self._initialize(arguments)
        names, roles = self._names(structure), structure.roles
        variables = [
            self._variable(name, start, is_weight=role is Role.WEIGHT)
            for name, start, role in zip(names, starts, roles, strict=True)
        ]
        self._structure = structure.merged_with(self._structure) if self._structure else structure
        before = list(map(jnp.asarray, variables))
        with jax.named_scope(self.name), explicit_dtypes():
            result, after, sown = structure.apply(
                before, self._draw_key, arguments, is_frozen=not self.trainable
            )
        for variable, old, new, role in zip(variables, before, after, roles, strict=True):
            if new is not old:
                self._assign(variable, new, role)
        self._keep_sown(sown)
        return result

    def to_flax(self, *args: Any, source: VariableSource | None = None, **kwargs: Any) -> Any:
        """Returns the weights as a variables dict if the module is Linen, or as a new NNX module.

        Args:
            *args: With `**kwargs`, the arguments of an example call. They are needed only for a
                Linen module, and only if this layer has never been called.
            source: An estimator, whose newest checkpoint is read. The default is this layer's own
                variables.
        """
        if source is not None and not hasattr(source, "get_variable_value"):
            raise TypeError(
                f"`source` must be an estimator, got {source!r:.80}. To read a checkpoint by its "
                "path, restore it with a `Saver` and leave `source` out."
            )
        structure = self._structure
        if structure is None and self._is_linen and not (args or kwargs):
            raise ValueError(
                f"Layer {self.name!r} has not run, so its variables are unknown. Pass the "
                "arguments of an example call, as in `to_flax(features)`."
            )
        if structure is None or args or kwargs:
            structure = self._initialize(_on_device(args, kwargs))[1]
        read = source.get_variable_value if source else self._value_of
        return structure.export([jnp.asarray(read(name)) for name in self._names(structure)])

    def _assign(self, variable: Variable, value: Any, role: Role) -> None:
        if role is Role.STATISTIC and jnp.issubdtype(variable.dtype, jnp.inexact):
            value = cross_replica_mean(as_float(value))
        if self.trainable or role is not Role.STATISTIC:
            variable.assign(value)

    def _keep_sown(self, sown: dict[str, Any]) -> None:
        self._sown, loss = sown, next(filter(is_loss, sown), None)
        if loss and (namespace := current_namespace()):
            namespace.unread_losses.append((sown, f"{loss!r} in the layer {self.name!r}"))

    def _draw_key(self) -> jax.Array:
        return next_rng_key()

    def _names(self, structure: Structure) -> list[str]:
        return [f"{self.name}/{path}" for path in structure.paths]

    def _initialize(self, arguments: Arguments) -> tuple[list[Any], Structure]:
        def initialize() -> tuple[list[Any], Structure]:
            zeros = _map_arrays(lambda x: jnp.zeros(x.shape, x.dtype), arguments)
            return self._flatten(self._module, initial_key(self.name), zeros)

        return starts_from(initialize)

    def _value_of(self, name: str) -> Any:
        variable = self._variables.get(name, current_store().variables.get(name))
        if variable is None:
            raise ValueError(
                f"There is no variable {name!r}. Run the layer first, or pass the estimator that "
                "trained it as `source`."
            )
        return jnp.asarray(variable) if current_frame() else variable.numpy()


def _on_device(args: Sequence[Any], kwargs: dict[str, Any]) -> Arguments:
    args = tuple(as_array(x) if is_array_data(x) else x for x in args)
    return _map_arrays(lambda x: jnp.asarray(as_array(x)), (args, kwargs))


def _map_arrays(fn: Callable[[Any], Any], nest: Any) -> Any:
    return jax.tree.map(lambda x: fn(x) if isinstance(x, jax.Array | np.ndarray) else x, nest)
