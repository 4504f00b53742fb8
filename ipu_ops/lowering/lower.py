"""The last pass: one replica's view of a program, in plain JAX."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, primitives

from ipu_ops.devices.layout import Layout
from ipu_ops.lowering import contraction, cpu
from ipu_ops.lowering import primitives as markers
from ipu_ops.lowering.bodies import CALLS, Body, contains, inner_bodies, map_jaxprs
from ipu_ops.lowering.channels import CONSOLE, Channels, channels_of
from ipu_ops.lowering.cpu import products
from ipu_ops.lowering.interpreter import Interpreter, Rule, abstract, forward
from ipu_ops.lowering.printing import print_unordered
from ipu_ops.lowering.replicas import Replicas
from ipu_ops.lowering.variation import Variation


def _with_params(rule: Callable[..., Any]) -> Rule:
    return lambda eqn, *args: rule(*args, **eqn.params)


class PureLowering(Interpreter):
    """Lowers what may stand anywhere, inside JAX's own `scan`, `cond` and `while_loop` too."""

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self._layout = layout
        self.replicas = Replicas(layout)
        rewrites: Mapping[Any, Any] = cpu.RULES if layout.platform == "cpu" else {}
        self.rules = {
            **dict.fromkeys(CALLS, self.inline),
            **dict.fromkeys((markers.assign_p, markers.detach_p, markers.borrowed_key_p), forward),
            **{primitive: _with_params(rule) for primitive, rule in rewrites.items()},
            primitives.remat_p: self._recompute,
            markers.replica_index_p: _with_params(self.replicas.index),
            markers.all_reduce_p: _with_params(self.replicas.all_reduce),
            markers.all_gather_p: _with_params(self.replicas.all_gather),
            markers.print_p: _with_params(functools.partial(print_unordered, self.replicas)),
        }
        self.rules[contraction.joint_product_p] = self._joint_product
        self.rules[contraction.finish_reduction_p] = self._finish_reduction
        if layout.platform == "cpu":
            self.rules[products.oriented_product_p] = _with_params(products.multiply)

    def run(self, body: Body, args: Sequence[Any]) -> list[Any]:
        if self.replicas.fold > 1:
            body = contraction.contract_replicas(body)
        if products.oriented_product_p in self.rules:
            body = products.orient(body)
        return super().run(body, args)

    def default(self, eqn: JaxprEqn, *args: Any) -> Any:
        if any(contains(body.eqns, self.rules) for body in inner_bodies(eqn)):
            params = {name: map_jaxprs(self._lower, value) for name, value in eqn.params.items()}
            eqn = eqn.replace(params=params)
        return super().default(eqn, *args)

    def _lower(self, jaxpr: Any) -> Any:
        return PureLowering(self._layout).retrace(jaxpr)

    def _joint_product(self, eqn: JaxprEqn, *operands: Any) -> Any:
        product = eqn.params["product"]
        joined = map(contraction.join, map(self.replicas.stack_fold, operands), eqn.params["axes"])
        return self.rules.get(product.primitive, self.default)(product, *joined)

    def _finish_reduction(self, eqn: JaxprEqn, partial: Any) -> Any:
        total = self.replicas.sum_devices(partial)
        return total / self.replicas.count if eqn.params["mean"] else total

    def _recompute(self, eqn: JaxprEqn, *args: Any) -> list[Any]:
        if eqn.params["differentiated"] and eqn.params["prevent_cse"]:
            args = lax.optimization_barrier(args)  # Or XLA would reuse the first computation.
        return self.inline(eqn, *args)


class Lowering(PureLowering):
    """Also lowers the library's loops and branches, threading the feeds and prints through them.

    Replicas stay in step. Where a predicate differs between them, the code runs if any replica
    needs it, and the others discard the results. So a collective never waits for an absent
    replica, and one cursor serves each feed.
    """

    def __init__(self, layout: Layout, variation: Variation, channels: Channels) -> None:
        super().__init__(layout)
        self._variation = variation
        self._channels = channels
        self.rules |= {
            markers.loop_p: lambda eqn, *args: self.loop(eqn, jnp.int32(0), *args)[1],
            markers.branch_p: self._branch,
            markers.dequeue_p: lambda eqn: channels.dequeue(eqn.params["feed"]),
            markers.enqueue_p: lambda eqn, *xs: channels.enqueue(xs, self.active, **eqn.params),
            markers.print_p: lambda eqn, x, on: channels.print(x, self.narrowed(on), **eqn.params),
        }

    def loop(self, eqn: JaxprEqn, start: Any, *operands: Any) -> tuple[Any, list[Any]]:
        """Runs a loop from iteration `start`, and returns where it stopped and the carry."""
        body, form = eqn.params["body"], eqn.params["form"]
        stop, constants, initial = form.split(operands)
        diverges = form.conditional and eqn.outvars[0] in self._variation
        used = channels_of([eqn])

        def is_running(state: Any) -> Any:
            index, carry, _ = state
            if not form.conditional:
                return index < stop
            wanted = self.replicas.any(self.narrowed(carry[0])) if diverges else carry[0]
            return (index < stop) & wanted

        def iterate(state: Any) -> Any:
            index, carry, channel_state = state
            self._channels.restore(channel_state)
            with self.only_where(self.narrowed(carry[0]) if diverges else self.active):
                results = self.run(body, [index, *constants, *carry])
            if diverges:
                results = _select(carry[0], results, carry)
            return index + 1, results, self._channels.save(used)

        state = start, initial, self._channels.save(used)
        index, carry, channel_state = lax.while_loop(is_running, iterate, state)
        self._channels.restore(channel_state)
        return index, carry

    def _branch(self, eqn: JaxprEqn, predicate: Any, *operands: Any) -> list[Any]:
        on_false, on_true = (
            functools.partial(self.run, body, operands) for body in eqn.params["branches"]
        )
        diverges = eqn.invars[0] in self._variation
        # XLA updates a buffer in place only on the true side. On the other it copies all of it.
        if not diverges and not contains(eqn.params["branches"][0].eqns, [markers.enqueue_p]):
            return self._either(eqn, predicate, on_true, on_false)

        def nothing() -> list[Any]:
            return [jnp.zeros(kind.shape, kind.dtype) for kind in map(abstract, eqn.outvars)]

        def if_any(flag: Any, side: Callable[[], list[Any]]) -> list[Any]:
            if not diverges:
                return self._either(eqn, flag, side, nothing)
            with self.only_where(self.narrowed(flag)):
                return self._either(eqn, self.replicas.any(self.active), side, nothing)

        results = self._channels.side_by_side(
            channels_of([eqn]) - {CONSOLE},
            lambda: if_any(predicate, on_true),
            lambda: if_any(jnp.logical_not(predicate), on_false),
        )
        return _select(predicate, *results)

    def _either(self, eqn: JaxprEqn, uniform: Any, *sides: Callable[[], list[Any]]) -> list[Any]:
        used = channels_of([eqn])

        def take(side: Callable[[], list[Any]], channel_state: Any) -> Any:
            self._channels.restore(channel_state)
            return side(), self._channels.save(used)

        first, second = (functools.partial(take, side) for side in sides)
        results, channel_state = lax.cond(uniform, first, second, self._channels.save(used))
        self._channels.restore(channel_state)
        return results


def _select(flag: Any, on_true: Sequence[Any], on_false: Sequence[Any]) -> list[Any]:
    return [jnp.where(flag, a, b) for a, b in zip(on_true, on_false, strict=True)]
