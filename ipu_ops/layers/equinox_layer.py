"""`Equinox`, which wraps an Equinox module as a layer whose state lives in variables."""

import importlib.util

if importlib.util.find_spec("equinox") is None:
    raise ImportError(
        "`layers.Equinox` needs the `equinox` extra. Run `pip install equinox`, or from a clone "
        "`pip install '.[equinox]'`."
    )

from collections.abc import Hashable, Mapping
from typing import Any

import jax

from ipu_ops.layers.base import Trainable
from ipu_ops.layers.equinox import flatten, module_and_state
from ipu_ops.layers.equinox_calls import Batching, InAxes
from ipu_ops.layers.flat_modules import Arguments, Structure
from ipu_ops.layers.module_layer import ModuleLayer, VariableSource


class Equinox(ModuleLayer):
    """Runs an Equinox module on each example of a batch, keeping its arrays in variables.

    The variables are named by the module's paths, and made on the first call. Floating-point arrays
    are weights. The layer supplies the module's `key` and `state` arguments, and stores the new
    state, with batch statistics averaged over replicas.

    >>> import equinox as eqx
    >>> from ipu_ops import VariableStore
    >>> with VariableStore():
    ...     layer = Equinox(lambda key: eqx.nn.Linear(3, 2, key=key), name="net")
    ...     print(layer(jax.numpy.ones((4, 3))).shape, layer.variables)
    (4, 2) [<Variable 'net/weight' float32[2, 3]>, <Variable 'net/bias' float32[2]>]

    Args:
        module: A module, the `(module, state)` of `eqx.nn.make_with_state`, or a function that
            makes either from a key. A module supplies the initial values and is never changed. A
            function gets a key from the random seed and `name`.
        name: The prefix of its variables. The default comes from the module's class.
        variables: Initial values in place of the module's, as `{path: array}`.
        trainable: A bool, or a function of a path such as `layers/0/weight` that returns one.
        in_axes: The batch axis of every array argument, or a tuple with one for each positional
            argument, or a dict by position and keyword in which the default is 0. All examples get
            the whole of an argument whose axis is `None`. With `in_axes=None` the module is called
            once, with the whole batch.
        axis_name: The name of the axis of the examples, for `jax.lax.pmean` and its family.
        replica_axis: The name under which the module finds the axis of the replicas.
    """

    def __init__(
        self,
        module: Any,
        name: str | None = None,
        *,
        variables: Mapping[Any, Any] | None = None,
        trainable: Trainable = True,
        in_axes: InAxes = 0,
        axis_name: Hashable = "batch",
        replica_axis: Hashable | None = None,
    ) -> None:
        built = module_and_state(module)
        if built is None and (isinstance(module, type) or not callable(module)):
            raise TypeError(
                "Expected an instance of an Equinox module, a pair of one and its state, or a "
                f"function such as `lambda key: Model(key=key)`, got {module!r:.80}."
            )
        if in_axes is not None and replica_axis == axis_name:
            raise ValueError(
                f"`axis_name` names the examples and `replica_axis` the replicas, but both are "
                f"{axis_name!r}. Give them different names."
            )
        self._source, self._batching = module, Batching(in_axes, axis_name)
        kind = type(built[0]).__name__.lower() if built else "module"
        super().__init__(
            kind, name, variables=variables, trainable=trainable, replica_axis=replica_axis
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the module, and returns its result without the state.

        `training=` or `inference=` sets the mode of all submodules, and reaches the module itself
        under whichever of those names it takes. `method=` is the name of a method to run in place
        of `__call__`, or a function whose first argument is the module.
        """
        return self._apply(args, kwargs)

    def to_equinox(self, *, source: VariableSource | None = None) -> Any:
        """Returns a new module with the layer's values, or `(module, state)` if it has state.

        Args:
            source: An estimator, whose newest checkpoint is read. The default is this layer's own
                variables.
        """
        return self._export(source)

    def _flatten(self, key: jax.Array, arguments: Arguments) -> tuple[list[Any], Structure]:
        return flatten(self._source, key, self._batching)
