"""The tables of rules that replace ops on the device, and of guards that check their inputs.

A rule takes the original op, the new values of its `device_inputs`, and a `Call`. It adds ops to
the default graph, and returns the new values of the op's outputs. A guard takes the same.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

import tensorflow as tf

from ipu_estimator.tensorflow.graphs.walking import body_ops

Tensors: TypeAlias = Sequence[tf.Tensor]


class Call(Protocol):
    def __call__(
        self, fn: Callable[..., Sequence[Any]], arguments: Tensors, like: Tensors
    ) -> Tensors:
        """Runs a JAX function on the device. The parameters are those of `runtime_call`."""

    def key(self) -> tf.Tensor:
        """Returns the data of a random key that all ops share in one step or loop iteration."""

    def replicas(self) -> int | None:
        """Returns `extend.most_replicas()`. The ops are compiled again when that changes."""


Rule: TypeAlias = Callable[[tf.Operation, Tensors, Call], Sequence[Any]]
Guard: TypeAlias = Callable[[tf.Operation, Tensors, Call], None]
Inputs: TypeAlias = int | Callable[[tf.Operation], Tensors] | None


@dataclasses.dataclass(frozen=True)
class _Rewrite:
    rule: Rule
    applies: Callable[[tf.Operation], bool]
    inputs: Inputs


_REWRITES: dict[str, list[_Rewrite]] = {}
_GUARDS: dict[str, Guard] = {}


def rewrites(
    *op_types: str, when: Callable[[tf.Operation], bool] = bool, inputs: Inputs = None
) -> Callable[[Rule], Rule]:
    """Registers the decorated rule for ops of these types. The latest that applies is used.

    Args:
        when: Says whether the rule applies to an op.
        inputs: How many of the op's first inputs the rule takes, or a function that returns the
            tensors that it takes. By default it takes all inputs.
    """

    def register(rule: Rule) -> Rule:
        for op_type in op_types:
            _REWRITES.setdefault(op_type, []).insert(0, _Rewrite(rule, when, inputs))
        return rule

    return register


def guards(*op_types: str) -> Callable[[Guard], Guard]:
    """Registers the decorated guard, which runs before each op of these types."""

    def register(guard: Guard) -> Guard:
        _GUARDS.update(dict.fromkeys(op_types, guard))
        return guard

    return register


def rule_for(op: tf.Operation) -> Rule | None:
    """Returns the rule that replaces `op` on the device, or `None` if there is none."""
    return rewrite.rule if (rewrite := _rewrite_for(op)) else None


def _rewrite_for(op: tf.Operation) -> _Rewrite | None:
    return next((x for x in _REWRITES.get(op.type, ()) if x.applies(op)), None)


def guard_for(op: tf.Operation) -> Guard | None:
    """Returns the guard of `op`. A gradient has none, since its forward op had the same inputs."""
    return _GUARDS.get(op.type) if not is_gradient(op) else None


def is_gradient(op: tf.Operation) -> bool:
    """Returns whether TensorFlow's differentiation made `op`, which its name shows."""
    return "gradient_tape/" in op.name or "_grad/" in op.name.partition("gradients")[2]


def device_inputs(op: tf.Operation) -> Tensors:
    """Returns the inputs that `op` needs on the device. An assertion's message is not one."""
    if (inputs := rewrite.inputs if (rewrite := _rewrite_for(op)) else None) is None:
        return op.inputs
    return inputs(op) if callable(inputs) else op.inputs[:inputs]


def device_body(body: tf.Graph) -> list[tf.Operation]:
    """Returns the ops that the device runs for a function."""
    return body_ops(body, lambda op: [*device_inputs(op), *op.control_inputs])
