"""`Flax`, which wraps a Flax module as a layer whose state lives in variables."""

import importlib
from collections.abc import Hashable, Mapping
from typing import Any, ClassVar

import jax

from ipu_ops.layers.base import Trainable
from ipu_ops.layers.flat_modules import Arguments, Structure
from ipu_ops.layers.module_layer import ModuleLayer, VariableSource
from ipu_ops.state.extra_losses import mark_read


class Flax(ModuleLayer):
    """Runs a Flax module, keeping its parameters and statistics in variables.

    The variables are named by the module's paths, and made on the first call. Each call stores new
    batch statistics, averaged over replicas, and supplies random keys that differ by step and
    replica.

    >>> import flax.linen as nn
    >>> from ipu_ops import VariableStore
    >>> with VariableStore():
    ...     layer = Flax(nn.Dense(2), name="net")
    ...     y = layer(jax.numpy.ones((4, 3)))
    >>> sorted(variable.name for variable in layer.variables)
    ['net/bias', 'net/kernel']

    Args:
        module: A Linen module, an NNX module, or a factory `lambda rngs: Model(rngs=rngs)`. An NNX
            module supplies the initial values and is never changed. A Linen module or a factory is
            initialized from the random seed and `name`. Linen's `init` gets zeros in place of the
            first call's array arguments.
        name: The prefix of its variables. The default comes from the module's class.
        variables: Initial values for all the variables: a Linen variables dict, an NNX state, or
            `{path: array}`. A checkpoint's values still take their place.
        trainable: A bool, or a function of a path such as `layer_0/query/kernel` that returns one.
        replica_axis: The name under which the module finds the axis of the replicas, as in
            `jax.lax.pmean(x, name)`. Flax's `BatchNorm` does not need it.
    """

    _default_name: ClassVar[str] = ""

    def __init__(
        self,
        module: Any,
        name: str | None = None,
        *,
        variables: Mapping[Any, Any] | None = None,
        trainable: Trainable = True,
        replica_axis: Hashable | None = None,
    ) -> None:
        packages = {cls.__module__.rpartition(".")[0] for cls in type(module).__mro__}
        self._module, self._is_linen = module, "flax.linen" in packages
        is_module = self._is_linen or "flax.nnx" in packages
        is_foreign = any(package.startswith(("equinox", "keras")) for package in packages)
        if not is_module and (is_foreign or isinstance(module, type) or not callable(module)):
            raise TypeError(
                "Expected an instance of a Linen or NNX module, or a factory such as "
                f"`lambda rngs: Model(rngs=rngs)`, got {module!r:.80}. For the other libraries, "
                "use `layers.Equinox` or `layers.Keras`."
            )
        # Each half of Flax takes a while to import, and a program rarely needs both.
        half = "linen" if self._is_linen else "nnx"
        self._flatten_module = importlib.import_module(f"ipu_ops.layers.{half}").flatten
        kind = self._default_name or (type(module).__name__.lower() if is_module else "module")
        super().__init__(
            kind, name, variables=variables, trainable=trainable, replica_axis=replica_axis
        )

    @property
    def sown(self) -> dict[str, Any]:
        """The values that the last call recorded with Flax's `sow`, by `"<collection>/<path>"`."""
        mark_read(self._losses)
        return dict(self._sown)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the module. For NNX, `training=` also selects train or eval mode.

        These keywords are the layer's own, and work as in Linen's `apply`:

        - `method`: A method, submodule or function to run in place of `__call__`.
        - `rngs`: Keys to use in place of the layer's.
        - `mutable`: The collections, or for NNX a filter, to return as `(result, state)`.
        - `variables`: Such a state, to use in place of the layer's own. It is not stored.
        - `capture_intermediates`: For Linen, adds each submodule's output to the state.
        """
        return self._apply(args, kwargs)

    def to_flax(self, *args: Any, source: VariableSource | None = None, **kwargs: Any) -> Any:
        """Returns the weights as a variables dict if the module is Linen, or as a new NNX module.

        Args:
            *args: With `**kwargs`, the arguments of an example call. They are needed only for a
                Linen module, and only if this layer has never been called.
            source: An estimator, whose newest checkpoint is read. The default is this layer's own
                variables.
        """
        if self._structure is None and self._is_linen and not (args or kwargs):
            raise ValueError(
                f"Layer {self.name!r} has not run, so its variables are unknown. Pass the "
                "arguments of an example call, as in `to_flax(features)`."
            )
        return self._export(source, (args, kwargs) if args or kwargs else None)

    def _flatten(self, key: jax.Array, arguments: Arguments) -> tuple[list[Any], Structure]:
        return self._flatten_module(self._module, key, arguments)
