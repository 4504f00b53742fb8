"""`IPUStrategy`: a training loop of your own, with its steps on the device."""

import contextlib
import enum
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax

import ipu_ops
from ipu_ops.arrays import as_arrays
from ipu_ops.data.dataset import iterating_with
from ipu_ops.devices import parse_device
from ipu_ops.feeds.infeed import started_infeed
from ipu_ops.program.compiling import Static
from ipu_ops.program.replica_results import over_replicas
from ipu_ops.tracing.device_scope import current_ordinal
from ipu_ops.training.instructions import instructing


class ReduceOp(enum.Enum):
    """How values are combined. Wherever one is asked for, its name will do, in any case."""

    SUM = "SUM"
    MEAN = "MEAN"


class IPUStrategy:
    """Runs functions on all replicas of an IPU device, from eager code.

    >>> from ipu_ops import Variable, VariableStore, optimizers
    >>> strategy = IPUStrategy()
    >>> with VariableStore(), strategy.scope():
    ...     w, optimizer = Variable(1.0), optimizers.SGD(0.25)
    ...     def step(target):
    ...         optimizer.minimize((w - target) ** 2)
    ...         return w
    ...     [float(strategy.run(step, args=[3.0])) for _ in range(2)]
    [2.0, 2.5]

    Args:
        ipu_device: The configured device to run on, which decides the number of replicas.
        enable_dataset_iterators: Whether `iter(dataset)` in the scope makes an infeed.
        cpu_device: Has no effect.
        enable_keras_extensions: Has no effect.
    """

    def __init__(
        self,
        ipu_device: str = "/device:IPU:0",
        cpu_device: str = "/device:CPU:0",
        enable_dataset_iterators: bool = True,
        enable_keras_extensions: bool = True,
    ) -> None:
        self._ordinal = parse_device(ipu_device)
        if self._ordinal is None:
            raise ValueError(f"`ipu_device` must be like '/device:IPU:0', got {ipu_device!r}.")
        self._device = ipu_device
        self._make_iterator = started_infeed if enable_dataset_iterators else None
        self._compiled = functools.lru_cache(maxsize=128)(self._replicated)

    @property
    def num_replicas_in_sync(self) -> int:
        """Always 1, whatever the device has, so that code which divides a loss by it is inert."""
        return 1

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Makes this strategy's device the default, and `iter(dataset)` an infeed."""
        with ipu_ops.ipu_scope(self._device), iterating_with(self._make_iterator):
            yield

    def run(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        """Runs `fn(*args, **kwargs)` on all replicas, each with the same arguments.

        `fn` is traced as by `ipu_ops.function`. Optimizers in it sum their gradients over replicas,
        unless a `CrossReplica` wrapper is around them.

        Returns:
            Replica 0's results in `fn`'s own structure, as NumPy arrays that also have `.numpy()`.
        """
        if not callable(fn):
            raise TypeError(f"`fn` must be a function to run, got {type(fn).__name__}.")
        if not isinstance(args, (list, tuple)):
            raise TypeError(
                f"`args` must be a list or tuple of `fn`'s arguments, got {type(args).__name__}. "
                "Write `args=[x]` for a single one."
            )
        compiled = self._compiled(Static(fn))
        if current_ordinal() == self._ordinal:  # Entering a scope costs half a dispatch.
            return compiled(*args, **(kwargs or {}))
        with self.scope():
            return compiled(*args, **(kwargs or {}))

    experimental_run_v2 = run

    def reduce(self, reduce_op: ReduceOp | str, value: Any, axis: int | None = None) -> Any:
        """The sum or mean of a nest of `run`'s results, over all replicas and along any `axis`.

        A value that a collective has combined already counts once, as does one from the host.
        """
        is_mean = _parse(reduce_op) is ReduceOp.MEAN
        combine = functools.partial(over_replicas, mean=is_mean, axis=axis)
        return jax.tree.map(combine, value, is_leaf=_is_one_value)

    def _replicated(self, static: Static) -> Callable[..., Any]:
        fn: Any = static.value

        @functools.wraps(fn, updated=())  # So that unnamed layers belong to `fn`'s code.
        def on_replica(*args: Any, **kwargs: Any) -> Any:
            with self.scope(), instructing(sum_replicas=True):
                return fn(*args, **kwargs)

        return ipu_ops.function(on_replica)


IPUStrategyV1 = IPUStrategy


class ReplicaContext:
    """What `get_replica_context` returns."""

    def all_reduce(self, reduce_op: ReduceOp | str, value: Any) -> Any:
        """Gives every replica the sum or mean, over all replicas, of each array in a nest."""
        is_sum = _parse(reduce_op) is ReduceOp.SUM
        collective = ipu_ops.cross_replica_sum if is_sum else ipu_ops.cross_replica_mean
        return jax.tree.map(collective, as_arrays(value))


def get_replica_context() -> ReplicaContext:
    """The running replica's view of the others. On the host there are no others."""
    return ReplicaContext()


def _is_one_value(node: Any) -> bool:
    is_numbers = isinstance(node, list) and all(isinstance(x, int | float | list) for x in node)
    return is_numbers or isinstance(node, ipu_ops.Variable)


def _parse(reduce_op: Any) -> ReduceOp:
    try:
        return ReduceOp(reduce_op.upper() if isinstance(reduce_op, str) else reduce_op)
    except ValueError:
        raise ValueError(f"`reduce_op` must be ReduceOp.SUM or MEAN, got {reduce_op!r}.") from None
