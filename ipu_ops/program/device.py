"""`Device`: runs Python functions on the replicas of one IPU device, from eager code."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from ipu_ops.data.dataset import iterating_with
from ipu_ops.devices.system import ipu_count, parse_device
from ipu_ops.feeds.infeed import started_infeed
from ipu_ops.program.replica_results import over_replicas
from ipu_ops.program.signatures import Static
from ipu_ops.program.traces import Traces
from ipu_ops.tracing.device_scope import current_ordinal, ipu_scope


class Device:
    """Runs functions on all replicas of one IPU device, and caches their compiled programs.

    >>> int(Device("/device:IPU:0").run(lambda x: x + 1, [1], {}))
    2

    Args:
        name: Such as `"/device:IPU:0"`.
        makes_infeeds: Whether `iter(dataset)` returns an infeed inside `scope`.
        while_tracing: Returns a context manager, which is entered while a function is traced.

    Attributes:
        ordinal: The number in `name`, or `None` if it names the CPU.
    """

    def __init__(
        self,
        name: str,
        *,
        makes_infeeds: bool = True,
        while_tracing: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext,
    ) -> None:
        self.name, self.ordinal = name, parse_device(name)
        self._make_iterator = started_infeed if makes_infeeds else None
        self._while_tracing = while_tracing
        self._traces_of = functools.lru_cache(maxsize=128, typed=True)(self._new_traces)

    @property
    def ipus(self) -> int:
        """The number of IPUs that the current configuration gives this device."""
        return ipu_count(self.ordinal or 0)

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Makes this the device of the programs that are compiled or called in the block."""
        with ipu_scope(self.name), iterating_with(self._make_iterator):
            yield

    def run(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Returns `ipu_ops.function(fn)(*args, **kwargs)`, computed on this device."""
        try:
            traces = self._traces_of(fn)
        except TypeError:  # It cannot be hashed.
            traces = self._traces_of(Static(fn))
        if current_ordinal() == self.ordinal:  # Entering a scope costs half a dispatch.
            return traces.call(args, kwargs)
        with self.scope():
            return traces.call(args, kwargs)

    reduce = staticmethod(over_replicas)

    def _new_traces(self, key: Any) -> Traces:
        fn: Any = key.value if isinstance(key, Static) else key

        @functools.wraps(fn, updated=())  # So that unnamed layers belong to `fn`'s code.
        def on_replica(*args: Any, **kwargs: Any) -> Any:
            with self.scope(), self._while_tracing():
                return fn(*args, **kwargs)

        return Traces(on_replica)
