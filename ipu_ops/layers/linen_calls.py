"""Runs a Linen module with every random stream and collection that it asks for.

Linen silently replaces a missing stream with "params", which `nn.scan` may not split, and silently
drops values sown into an immutable collection. So `make_rng` and `sow` are intercepted.
"""

import dataclasses
import difflib
import functools
import zlib
from collections.abc import Callable, Mapping
from typing import Any, Self, TypeAlias, TypeVar

import flax.linen as nn
import jax
from flax import traverse_util
from flax.core.scope import in_filter, union_filters
from flax.errors import InvalidRngError

from ipu_ops.layers.flat_modules import Arguments

T = TypeVar("T")

KeyPath: TypeAlias = tuple[str, ...]
"""The keys that lead to a value in a variables dict, starting with its collection."""


@dataclasses.dataclass
class UsageTracker:
    """Records the random streams and collections that a Linen module and its submodules use.

    Attributes:
        streams: The names of the random streams.
        sown: The path of every value that was passed to `sow`.
        dropped: The sown paths that Linen did not store in the last run.
    """

    streams: set[str] = dataclasses.field(default_factory=lambda: {"params", "dropout"})
    sown: set[KeyPath] = dataclasses.field(default_factory=set)
    dropped: set[KeyPath] = dataclasses.field(default_factory=set)

    @property
    def collections(self) -> set[str]:
        return {place[0] for place in self.sown}

    def run(self, call: Callable[[dict[str, jax.Array]], T], key: jax.Array) -> T:
        """Returns `call(rngs)`, retrying whenever it asks for a new random stream or collection."""
        while True:
            given, self.dropped = (self.streams.copy(), self.collections), set()
            try:
                with nn.intercept_methods(self._watch):
                    result = call({name: _stream(key, name) for name in sorted(self.streams)})
            except InvalidRngError:
                if given[0] == self.streams:
                    raise
            if given == (self.streams, self.collections):
                return result

    def _watch(self, call: Callable[..., T], args: Any, kwargs: Any, context: Any) -> T:
        module = context.module
        if module.scope is None or "make_rng" in vars(module):
            return call(*args, **kwargs)
        # Linen lets no interceptor see these methods, so they are shadowed for this one call.
        shadows = {
            "make_rng": functools.partial(self._make_rng, module.make_rng),
            "sow": functools.partial(self._sow, module.sow, module.path),
        }
        vars(module).update(shadows)
        try:
            return call(*args, **kwargs)
        finally:
            for name in shadows:
                del vars(module)[name]

    def _make_rng(self, make_rng: Callable[[str], jax.Array], name: str = "params") -> jax.Array:
        self.streams.add(name)
        return make_rng(name)

    def _sow(
        self, sow: Callable, path: KeyPath, col: str, name: str, *args: Any, **kwargs: Any
    ) -> bool:
        self.sown.add((col, *path, name))
        if not (is_stored := sow(col, name, *args, **kwargs)):
            self.dropped.add((col, *path, name))
        return is_stored


@dataclasses.dataclass(frozen=True)
class LinenCall:
    """The arguments of a layer's call, with the keywords of Linen's `apply` set apart.

    Attributes:
        variables: The collections that the caller holds, which replace the layer's own.
        mutable: The filter for the collections to return beside the result.
    """

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    variables: Mapping[str, Any]
    rngs: Mapping[str, Any]
    mutable: Any
    capture: Any

    @classmethod
    def of(cls, arguments: Arguments) -> Self:
        args, kwargs = arguments[0], dict(arguments[1])
        variables, rngs = kwargs.pop("variables", None) or {}, kwargs.pop("rngs", None)
        mutable, capture = kwargs.pop("mutable", False), kwargs.pop("capture_intermediates", False)
        if not isinstance(rngs, Mapping):
            rngs = {} if rngs is None else {"params": rngs}
        mutable = union_filters(mutable, "intermediates") if capture else mutable
        return cls(args, kwargs, variables, rngs, mutable, capture)

    def holds(self, collection: str) -> bool:
        """Returns whether the caller keeps a collection, which the layer then does not store."""
        return collection in self.variables or (collection == "cache" and self.returns(collection))

    def returns(self, collection: str) -> bool:
        return in_filter(self.mutable, collection)

    def apply(
        self, module: nn.Module, flat: dict[KeyPath, Any], usage: UsageTracker, key: jax.Array
    ) -> tuple[Any, dict[str, Any]]:
        """Returns the module's result for the variables `flat`, and its mutable collections."""

        def call(keys: dict[str, jax.Array]) -> Any:
            own = sorted({path[0] for path in flat} - {"params"} | usage.collections)
            return module.apply(
                {**traverse_util.unflatten_dict(flat), **self.variables},
                *self.args,
                **self.kwargs,
                # Linen draws any stream that is not given from "params".
                rngs={**self.rngs} if "params" in self.rngs else {**keys, **self.rngs},
                mutable=union_filters(own, self.mutable),
                capture_intermediates=self.capture,
            )

        result = usage.run(call, key)
        for name in self.rngs.keys() - usage.streams:  # The layer's own key would hide a typo.
            if meant := difflib.get_close_matches(name, usage.streams - self.rngs.keys(), 1, 0.8):
                raise ValueError(f"The module has no random stream {name!r}. Is it {meant[0]!r}?")
        return result


def _stream(key: jax.Array, name: str) -> jax.Array:
    if name == "params":
        return key
    return jax.random.fold_in(key, 1 if name == "dropout" else zlib.crc32(name.encode()) >> 1)
