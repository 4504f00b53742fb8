"""`IPUStrategy`: a training loop of your own, with its steps on the device."""

import contextlib
import enum
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax

import ipu_ops
from ipu_estimator.keras.scopes import keras_on
from ipu_ops.arrays import as_arrays
from ipu_ops.extend import Device, instructing


class ReduceOp(enum.Enum):
    """How values are combined over replicas. A string such as `"sum"` is accepted in its place."""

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
        enable_keras_extensions: Whether Keras 3's `fit`, `evaluate` and `predict` run on the device
            when they are called in the scope. If false, they are plain Keras.
    """

    def __init__(
        self,
        ipu_device: str = "/device:IPU:0",
        cpu_device: str = "/device:CPU:0",
        enable_dataset_iterators: bool = True,
        enable_keras_extensions: bool = True,
    ) -> None:
        sum_gradients = functools.partial(instructing, sum_replicas=True)
        self._device = Device(
            ipu_device, makes_infeeds=enable_dataset_iterators, while_tracing=sum_gradients
        )
        if self._device.ordinal is None:
            raise ValueError(f"`ipu_device` must be like '/device:IPU:0', got {ipu_device!r}.")
        self._keras_device = self._device if enable_keras_extensions else None

    @property
    def num_replicas_in_sync(self) -> int:
        """Always 1, so that ported code can divide its loss by this number with no effect."""
        return 1

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Makes this strategy's device the default, for programs and for Keras 3's models.

        In the scope, `iter(dataset)` returns an infeed.
        """
        with self._device.scope(), keras_on(self._keras_device):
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
        return self._device.run(fn, args, kwargs or {})

    experimental_run_v2 = run

    def reduce(self, reduce_op: ReduceOp | str, value: Any, axis: int | None = None) -> Any:
        """Returns the sum or mean of `run`'s results over all replicas, and over `axis` if given.

        A value that was computed on the host, or by a collective such as `all_reduce`, counts once
        and not once per replica.
        """
        is_mean = _parse(reduce_op) is ReduceOp.MEAN
        combine = functools.partial(Device.reduce, mean=is_mean, axis=axis)
        return jax.tree.map(combine, value, is_leaf=_is_one_value)


IPUStrategyV1 = IPUStrategy


class ReplicaContext:
    """Lets a function under `IPUStrategy.run` combine values across replicas."""

    def all_reduce(self, reduce_op: ReduceOp | str, value: Any) -> Any:
        """Gives every replica the sum or mean, over all replicas, of each array in a nest."""
        is_sum = _parse(reduce_op) is ReduceOp.SUM
        collective = ipu_ops.cross_replica_sum if is_sum else ipu_ops.cross_replica_mean
        return jax.tree.map(collective, as_arrays(value))


def get_replica_context() -> ReplicaContext:
    """Returns a `ReplicaContext`. Outside device code, it acts as if there were one replica."""
    return ReplicaContext()


def _is_one_value(node: Any) -> bool:
    is_numbers = isinstance(node, list) and all(isinstance(x, int | float | list) for x in node)
    return is_numbers or isinstance(node, ipu_ops.Variable)


def _parse(reduce_op: Any) -> ReduceOp:
    try:
        return ReduceOp(reduce_op.upper() if isinstance(reduce_op, str) else reduce_op)
    except ValueError:
        raise ValueError(f"`reduce_op` must be ReduceOp.SUM or MEAN, got {reduce_op!r}.") from None
