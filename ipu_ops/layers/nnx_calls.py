"""Calls a method of an NNX module with the keywords that it takes, and acts on the others."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import flax.errors
import jax
from flax import nnx

from ipu_ops.layers.flat_modules import Arguments
from ipu_ops.state.names import naming
from ipu_ops.tracing.bodies import dry_run

_FOREIGN_RNGS = (
    "Drawing from an `nnx.Rngs` changes it, which works only where it was made. Leave it out, and "
    "the layer supplies keys that differ by step and replica."
)


class NnxCall:
    """The method that a layer's call names, and its arguments.

    Attributes:
        mutable: The filter for the variables to return beside the result, or `None`.
        variables: The variables that the caller holds, by path, which replace the module's own.
    """

    def __init__(self, module: nnx.Module, arguments: Arguments) -> None:
        self._args, self._kwargs = arguments[0], dict(arguments[1])
        self._method = self._kwargs.pop("method", None) or "__call__"
        self._parameters = inspect.signature(self._function(module)).parameters
        self._is_sequential = isinstance(module, nnx.Sequential) and self._method == "__call__"
        self.mutable = self._take("mutable")
        self.variables = dict(nnx.to_flat_state(self._take("variables") or nnx.State({})))

    def needs_rngs(self, *, has_streams: bool) -> bool:
        """Returns whether the method lacks its `rngs`, and has no other source of keys."""
        rngs = self._parameters.get("rngs")
        if self._kwargs.get("rngs") is not None:
            return False
        if rngs is None:  # In newer Flax, a `Sequential` takes it among its other keywords.
            return self._is_sequential and not has_streams
        position = list(self._parameters).index("rngs")
        is_given = rngs.kind != rngs.KEYWORD_ONLY and position <= len(self._args)
        return not is_given and (rngs.default is rngs.empty or not has_streams)

    def prepare(self, module: nnx.Module) -> None:
        """Sets the module's mode, and gives it the variables that the caller holds."""
        if (training := self._kwargs.get("training")) is not None:
            module.train() if training else module.eval()
        for (*parents, name), variable in self.variables.items():
            owner: Any = functools.reduce(_child, parents, module)
            copy = jax.tree.map(_same, variable)
            if isinstance(name, str) and not isinstance(owner, Mapping):
                setattr(owner, name, copy)
            else:
                owner[name] = copy

    def __call__(self, module: nnx.Module, key: jax.Array | None) -> Any:
        """Calls the method. `key` is for its `rngs`, if it `needs_rngs`."""
        kwargs: dict[str, Any] = self._kwargs | ({} if key is None else {"rngs": key})
        if "training" in kwargs and not self._accepts("training", module, kwargs):
            del kwargs["training"]
        try:
            if (rngs := kwargs.get("rngs")) is not None:
                kwargs["rngs"] = _as_rngs(rngs)
                if not self._accepts("rngs", module, kwargs):
                    _reseed(module, kwargs.pop("rngs"), rngs if isinstance(rngs, Mapping) else {})
            return self._function(module)(module, *self._args, **kwargs)
        except flax.errors.TraceContextError as error:
            if "Rng" in str(error):
                error.add_note(_FOREIGN_RNGS)
            raise

    def _function(self, module: nnx.Module) -> Callable[..., Any]:
        """Returns the method as a function of the module, whose class `adapt` may have replaced."""
        if callable(method := self._method):
            return method
        if any(method in vars(base) for base in type(module).__mro__):
            return getattr(type(module), method)
        return lambda module, *args, **kwargs: getattr(module, method)(*args, **kwargs)

    def _take(self, keyword: str) -> Any:
        return None if keyword in self._parameters else self._kwargs.pop(keyword, None)

    def _accepts(self, keyword: str, module: nnx.Module, kwargs: dict[str, Any]) -> bool:
        """Returns whether the method takes a keyword, by name or by passing on `**kwargs`."""
        if keyword in self._parameters or all(
            p.kind != p.VAR_KEYWORD for p in self._parameters.values()
        ):
            return keyword in self._parameters

        def attempt() -> tuple[list[Any], None]:
            known = [*self._parameters, *(["rngs"] if self._is_sequential else [])]
            others = {"training", "rngs"} - {keyword, *known}
            keywords = {name: x for name, x in kwargs.items() if name not in others}
            if keywords.get("rngs") is not None:
                keywords["rngs"] = _as_rngs(keywords["rngs"])
            args, keywords = jax.tree.map(_same, (self._args, keywords))  # Copies any `Rngs`.
            self._function(module)(nnx.clone(module), *args, **keywords)
            return [], None

        try:
            with naming(None):
                dry_run(attempt)
        except TypeError as error:
            return f"unexpected keyword argument {keyword!r}" not in str(error)
        return True


def _as_rngs(value: Any) -> Any:
    if isinstance(value, Mapping):
        return nnx.Rngs(**value)
    return nnx.Rngs(value) if isinstance(value, jax.Array) else value


def _reseed(module: nnx.Module, rngs: nnx.Rngs, keys: Mapping[str, Any]) -> None:
    """Restarts each of the module's streams from its namesake in `keys`, or else from `rngs`."""
    given = dict(rngs.items())
    streams = (node for _, node in nnx.iter_graph(module) if isinstance(node, nnx.RngStream))
    tags = sorted({stream.key.tag for stream in streams})
    if given:
        fallback = given.get("default", given[min(given)])
        seeds = {tag: keys[tag] if tag in keys else given.get(tag, fallback)() for tag in tags}
        nnx.reseed(module, policy="match_shape", **seeds)


def _child(node: Any, key: Any) -> Any:
    return (
        getattr(node, key) if isinstance(key, str) and not isinstance(node, Mapping) else node[key]
    )


def _same(value: Any) -> Any:
    return value
