"""Runs a Linen module with every random stream and collection that it asks for.

Linen silently replaces a missing stream with "params", which `nn.scan` may not split, and silently
drops values sown into an immutable collection. So `make_rng` and `sow` are intercepted.
"""

import dataclasses
import functools
import zlib
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import flax.linen as nn
import jax
from flax.errors import InvalidRngError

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


def _stream(key: jax.Array, name: str) -> jax.Array:
    if name == "params":
        return key
    return jax.random.fold_in(key, 1 if name == "dropout" else zlib.crc32(name.encode()) >> 1)
