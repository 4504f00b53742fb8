"""Calls an Equinox module on each example of a batch, with a key and its state."""

import dataclasses
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeAlias

import equinox as eqx
import jax
import numpy as np

from ipu_ops.arrays import is_key
from ipu_ops.layers.flat_modules import Arguments

InAxes: TypeAlias = int | Sequence[int | None] | Mapping[int | str, int | None] | None

_PER_EXAMPLE = (
    "`layers.Equinox` calls its module on one example at a time, without the batch axis. To give "
    "the module the whole of one argument, or the whole batch, use `in_axes`."
)


@dataclasses.dataclass(frozen=True)
class Batching:
    """The layer's `in_axes` and `axis_name`."""

    in_axes: InAxes
    axis_name: Hashable

    def __post_init__(self) -> None:
        if not all(axis is None or isinstance(axis, int) for axis in self._axes().values()):
            raise TypeError(
                f"`in_axes` must be an integer or `None`, or a tuple or dict of those, got "
                f"{self.in_axes!r:.80}."
            )

    @property
    def bound_name(self) -> Hashable | None:
        """The name of the axis of the examples, or `None` if the module gets the whole batch."""
        return None if self.in_axes is None else self.axis_name

    def map(self, fn: Callable[..., tuple[Any, Any]], arguments: Arguments) -> tuple[Any, Any]:
        """Maps `fn(arguments, index)`, whose second result must be the same for all examples.

        If no argument has a batch axis, `fn` is called once, with the index `None`.
        """
        args, kwargs = arguments
        if isinstance(self.in_axes, Sequence) and len(self.in_axes) != len(args):
            raise ValueError(
                f"`in_axes` has {len(self.in_axes)} entries, but the layer was called with "
                f"{len(args)} positional arguments."
            )
        axes = (
            tuple(self._axes_in(x, position) for position, x in enumerate(args)),
            {name: self._axes_in(x, name) for name, x in kwargs.items()},
        )
        if not jax.tree.leaves(axes):
            return fn(arguments, None)
        mapped = eqx.filter_vmap(
            lambda example: fn(example, jax.lax.axis_index(self.axis_name)),
            in_axes=(axes,),
            out_axes=(eqx.if_array(0), None),
            axis_name=self.axis_name,
        )
        try:
            return mapped(arguments)
        except (TypeError, ValueError) as error:
            error.add_note(_PER_EXAMPLE)
            raise

    def _axes(self) -> Mapping[Any, Any]:
        """Returns the axes by position or keyword. The key `...` gives that of all others."""
        if isinstance(self.in_axes, Mapping):
            return {...: 0, **self.in_axes}
        if isinstance(self.in_axes, Sequence):
            return {...: 0, **dict(enumerate(self.in_axes))}
        return {...: self.in_axes}

    def _axes_in(self, argument: Any, place: int | str) -> Any:
        axis = self._axes().get(place, self._axes()[...])
        return jax.tree.map(lambda x: axis if eqx.is_array(x) and x.ndim else None, argument)


def call(
    module: Any,
    adapted: Callable[[Any], Any],
    state: eqx.nn.State | None,
    key: jax.Array,
    arguments: Arguments,
    batching: Batching,
) -> tuple[Any, eqx.nn.State | None]:
    """Returns the result of `adapted(module)` for a batch, and the new state if it returned one."""
    args, kwargs = arguments[0], dict(arguments[1])
    method, offered = kwargs.pop("method", None), _take_mode(kwargs)
    if state is not None and any(isinstance(x, eqx.nn.State) for x in (*args, *kwargs.values())):
        raise TypeError("Leave out the state. The layer supplies it, and stores the new one.")
    if offered:
        module = eqx.nn.inference_mode(module, offered["inference"])
    module = adapted(module)
    fn = eqx.Partial(method, module) if callable(method) else getattr(module, method or "__call__")
    parameters = _parameters(fn)
    if _is_raw_key(kwargs.get("key")):
        kwargs["key"] = jax.random.wrap_key_data(kwargs["key"])

    def on_example(example: Arguments, index: Any) -> tuple[Any, Any]:
        def own(x: Any) -> Any:  # This equals `jax.random.split(x, batch_size)[index]`.
            return jax.random.fold_in(x, index) if index is not None and is_key(x) else x

        shared = jax.tree.map(lambda x: is_key(x) and not x.ndim, (args, kwargs))
        example = jax.tree.map(lambda x, is_shared: own(x) if is_shared else x, example, shared)
        positional, keywords = _completed(example, parameters, state, offered | {"key": own(key)})
        return _without_state(fn(*positional, **keywords))

    return batching.map(on_example, (args, kwargs))


def _parameters(fn: Any) -> list[inspect.Parameter]:
    """Returns the parameters of a function, module or method, also under `eqx.filter_jit`."""
    if isinstance(fn, eqx.Partial):
        return _parameters(fn.func)[len(fn.args) :]
    if isinstance(fn, eqx.Module) and callable(fn) and not hasattr(fn, "__wrapped__"):
        return _parameters(fn.__call__)
    return list(inspect.signature(fn).parameters.values())


def _take_mode(kwargs: dict[str, Any]) -> dict[str, bool]:
    """Removes `training` and `inference` from `kwargs`, and returns both if either was given."""
    training, inference = kwargs.pop("training", None), kwargs.pop("inference", None)
    if training is not None and inference is not None and bool(training) == bool(inference):
        raise ValueError(f"{training=} contradicts {inference=}. Pass only one of them.")
    if training is None and inference is None:
        return {}
    inference = not training if inference is None else bool(inference)
    return {"training": not inference, "inference": inference}


def _completed(
    arguments: Arguments,
    parameters: Sequence[inspect.Parameter],
    state: eqx.nn.State | None,
    offered: Mapping[str, Any],
) -> tuple[list[Any], dict[str, Any]]:
    """Adds `state`, and each of `offered` that the method takes and the caller has left out."""
    args, kwargs, is_positional = list(arguments[0]), dict(arguments[1]), True
    for position, parameter in enumerate(parameters):
        is_positional &= parameter.kind < parameter.VAR_POSITIONAL
        is_given = is_positional and position < len(args)
        if state is not None and _is_state(parameter):
            if is_positional and position <= len(args):
                args.insert(position, state)
            else:
                kwargs[parameter.name] = state
        elif parameter.name in offered and not is_given:
            kwargs.setdefault(parameter.name, offered[parameter.name])
    return args, kwargs


def _is_state(parameter: inspect.Parameter) -> bool:
    return parameter.name == "state" or parameter.annotation in (eqx.nn.State, "eqx.nn.State")


def _without_state(result: Any) -> tuple[Any, eqx.nn.State | None]:
    items = result if type(result) is tuple else (result,)
    states = [item for item in items if isinstance(item, eqx.nn.State)]
    if not states:
        return result, None
    rest = tuple(item for item in items if not isinstance(item, eqx.nn.State))
    return rest[0] if len(rest) == 1 else rest, states[-1]


def _is_raw_key(value: Any) -> bool:
    return eqx.is_array(value) and (value.shape, value.dtype) == ((2,), np.uint32)
