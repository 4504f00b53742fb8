"""The losses that layers add to a model's own: regularizers' penalties, and values from `sow`."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp

from ipu_ops.arrays import as_float
from ipu_ops.state.names import current_namespace
from ipu_ops.state.variables import Variable, cell_of
from ipu_ops.tracing.frames import current_frame
from ipu_ops.tracing.host import current_trace

Regularizer = Callable[[jax.Array], Any]


@dataclasses.dataclass(eq=False)
class ExtraLoss:
    """A scalar that one call of a layer adds to the loss.

    Attributes:
        source: The name of the layer, or of the weight if this is a weight's penalty.
        label: Describes the loss in errors.
        recompute: For a weight's penalty, a function that computes it from the weight's value now.
        weight: For a weight's penalty, the traced value that it was computed from.
        is_summed: Whether `total` has counted it.
    """

    source: str
    label: str
    value: Any
    recompute: Callable[[], jax.Array] | None = None
    weight: Any = None
    is_summed: bool = False
    trace: Any = dataclasses.field(default_factory=current_trace)

    @classmethod
    def of_weight(cls, weight: Variable, regularizer: Regularizer) -> Self:
        """Returns a weight's penalty. It is traced now, in the weight's own pipeline stage."""

        def penalty(value: Any) -> jax.Array:
            return summed(regularizer(as_float(value)))

        value = array = None
        if frame := current_frame():
            with frame.resumed():  # So that it outlives a `jax.checkpoint` around the layer.
                value = penalty(array := frame.read(cell_of(weight)))
        label = f"the regularizer of {weight.name!r}"
        return cls(weight.name, label, value, lambda: penalty(weight), array)

    def read(self) -> jax.Array:
        frame = current_frame()
        is_current = frame is not None and frame.owner_of(self.value) is frame
        return self.value if is_current or self.recompute is None else self.recompute()

    @property
    def is_out_of_reach(self) -> bool:
        """Whether the value was traced in a loop, branch or transformation that has ended."""
        if self.recompute or not isinstance(self.value, jax.core.Tracer):
            return False
        frame = current_frame()
        return self.trace is not current_trace() and not (frame and frame.owner_of(self.value))


def summed(value: Any) -> jax.Array:
    return jnp.sum(as_float(value))


def record(losses: Sequence[ExtraLoss]) -> None:
    """Adds the losses of one call of a layer to those of the program that is being traced.

    A weight has one penalty, however often it is used. Losses from the same source that `total` has
    counted belong to an earlier step, and are dropped.
    """
    if not losses or (namespace := current_namespace()) is None:
        return
    sources, known = {loss.source for loss in losses}, namespace.extra_losses
    stale = [x for x in known if x.source in sources and (x.recompute or x.is_summed)]
    unread = {loss for loss, _ in namespace.unread_losses}
    seen = {id(loss.weight) for loss in stale if loss.weight is not None and loss not in unread}
    mark_read(stale)
    known[:] = [*(loss for loss in known if loss not in stale), *losses]
    namespace.unread_losses += [(x, x.label) for x in losses if id(x.weight) not in seen]


def mark_read(losses: Collection[ExtraLoss]) -> None:
    """Tells optimizers, which refuse a loss that was forgotten, that the model has seen these."""
    if losses and (namespace := current_namespace()):
        read, unread = set(losses), namespace.unread_losses
        unread[:] = [(loss, label) for loss, label in unread if loss not in read]


def total(scope: str) -> jax.Array:
    """Returns the sum of the recorded losses whose source's name starts with `scope`."""
    if (namespace := current_namespace()) is None:
        raise RuntimeError(
            "`get_regularization_loss` works only in device code, where it knows which layers the "
            "program has called. On the host, use `sum(layer.losses)`."
        )
    chosen = [loss for loss in namespace.extra_losses if loss.source.startswith(scope)]
    unread = {loss for loss, _ in namespace.unread_losses}
    for loss in chosen:
        if loss in unread and loss.is_out_of_reach:
            raise ValueError(
                f"`get_regularization_loss` cannot reach {loss.label}, which was computed inside "
                "a loop, a branch or one of JAX's transformations. Read `layer.losses` there, and "
                "return what you need of it."
            )
    mark_read(chosen)
    for loss in chosen:
        loss.is_summed = True
    return sum((loss.read() for loss in chosen if not loss.is_out_of_reach), jnp.float32(0))
