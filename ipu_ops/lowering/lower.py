"""The last compiler pass, which turns a program's placeholder primitives (markers) into JAX."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, primitives

from ipu_ops.devices.layout import Layout
from ipu_ops.lowering import contraction, cpu
from ipu_ops.lowering import primitives as markers
from ipu_ops.lowering.bodies import CALLS, Atom, Body, contains, inner_bodies
from ipu_ops.lowering.channels import CONSOLE, Channels, channels_of
from ipu_ops.lowering.cpu import products
from ipu_ops.lowering.failures import Checks, Failure, checks_first
from ipu_ops.lowering.interpreter import Interpreter, forward, lookup, with_params
from ipu_ops.lowering.jax_control import THREADED
from ipu_ops.lowering.partitioned import PartitionedReplicas
from ipu_ops.lowering.printing import print_unordered
from ipu_ops.lowering.sharded import NOTHING_SHARDED, ShardedValues
from ipu_ops.lowering.variation import Variation

_PRODUCTS = primitives.dot_general_p, primitives.conv_general_dilated_p, products.oriented_product_p


class PureLowering(Interpreter):
    """Lowers the markers that may also occur inside `jax.lax` control flow, such as collectives.

    Args:
        failure: Records failed checks. If its `checks` is empty, `check` markers are not lowered.
        is_tuned: Whether to leave the CPU's rewrites to `ipu_ops.tuned`, which runs afterwards.
    """

    def __init__(self, layout: Layout, failure: Failure, is_tuned: bool = False) -> None:
        super().__init__()
        self._layout, self._failure, self._is_tuned = layout, failure, is_tuned
        self.replicas = failure.replicas
        self.rules = {
            **dict.fromkeys(CALLS, self.inline),
            **dict.fromkeys(markers.IDENTITIES, forward),
            markers.divisor_p: lambda _, _own, shared: shared,
            primitives.remat_p: self._recompute,
            markers.replica_index_p: with_params(self.replicas.index),
            markers.all_reduce_p: with_params(self.replicas.all_reduce),
            markers.all_gather_p: with_params(self.replicas.all_gather),
            markers.stack_replicas_p: lambda _, x: self.replicas.stack_fold(x),
            markers.reduce_scatter_p: with_params(self.replicas.reduce_scatter),
            markers.all_to_all_p: with_params(self.replicas.all_to_all),
            markers.print_p: with_params(functools.partial(print_unordered, self.replicas)),
            contraction.joint_product_p: self._joint_product,
        }
        if failure.checks:
            self.rules[markers.check_p] = self._check
        if layout.platform == "cpu" and not is_tuned:
            self.rules |= {primitive: with_params(rule) for primitive, rule in cpu.RULES.items()}
            self.rules[products.oriented_product_p] = with_params(products.multiply)
        self._local_rules = dict(self.rules)  # For equations that are inside a `shard_map`.
        if isinstance(self.replicas, PartitionedReplicas):
            self._guide_partitioner(self.replicas)

    def _guide_partitioner(self, replicas: PartitionedReplicas) -> None:
        """Adds rules for the equations in which a replica's data meets sharded weights."""

        def product(eqn: JaxprEqn, *operands: Any) -> Any:
            return replicas.keep_local(self._locally(eqn, *operands))

        def gather(eqn: JaxprEqn, table: Any, ids: Any) -> Any:
            return replicas.look_up(functools.partial(self._locally, eqn), table, ids)

        def stack(_: JaxprEqn, x: Any) -> Any:
            return replicas.constrain(replicas.stack_fold(x), 0)

        self.rules |= dict.fromkeys(_PRODUCTS, product)
        self.rules |= {primitives.gather_p: gather, markers.stack_replicas_p: stack}

    def _locally(self, eqn: JaxprEqn, *operands: Any) -> Any:
        return self._local_rules.get(eqn.primitive, self.default)(eqn, *operands)

    def run(self, body: Body, args: Sequence[Any]) -> list[Any]:
        return super().run(self._prepared(body), args)

    def _prepared(self, body: Body) -> Body:
        if self._layout.fold > 1:
            body = contraction.contract_replicas(body)
        if products.oriented_product_p in self.rules:
            body = products.orient(body)
        return body

    def default(self, eqn: JaxprEqn, *args: Any) -> Any:
        if self._failure.checks and eqn.primitive in THREADED and Checks.of([eqn]):
            return self._control_flow_with_checks(eqn, args)
        if any(contains(body.eqns, self.rules) for body in inner_bodies(eqn)):
            eqn = self._inner(Failure(Checks(), self.replicas, None)).retrace(eqn)
        return super().default(eqn, *args)

    def _inner(self, failure: Failure) -> "PureLowering":
        return PureLowering(self._layout, failure, self._is_tuned)

    def _check(self, eqn: JaxprEqn, *operands: Any) -> list[Any]:
        ok, details, guarded = eqn.params["check"].split(operands)
        self._failure.note(eqn.params["check"], self.or_inactive(ok), details)
        return guarded

    def _control_flow_with_checks(self, eqn: JaxprEqn, args: Sequence[Any]) -> list[Any]:
        checks = self._failure.checks

        def evaluate(body: Body, inputs: Sequence[Any], record: Any) -> tuple[list[Any], Any]:
            failure = Failure(checks, self.replicas, record)
            return self._inner(failure).run(body, inputs), failure.record

        results, record = THREADED[eqn.primitive](evaluate, eqn, args, checks.blank())
        self._failure.adopt(record, unless=self.or_inactive(False))
        return results

    def _joint_product(self, eqn: JaxprEqn, *operands: Any) -> Any:
        product, *rearrangements = eqn.params["chain"]

        def partial_sum(*stacks: Any) -> Any:
            result = self._locally(product, *map(contraction.join, stacks, eqn.params["axes"]))
            for rearrangement in rearrangements:
                result = self.default(rearrangement, result)
            return result

        total = self.replicas.sum_over_devices(partial_sum, *operands)
        return total / self.replicas.count if eqn.params["mean"] else total

    def _recompute(self, eqn: JaxprEqn, *args: Any) -> list[Any]:
        if eqn.params["differentiated"] and eqn.params["prevent_cse"]:
            args = lax.optimization_barrier(args)  # Or XLA would reuse the first computation.
        return self.inline(eqn, *args)


class Lowering(PureLowering):
    """Lowers a whole program for one replica, including its loops, branches, feeds and prints.

    If a predicate differs between replicas, all run the code that any of them needs, and the rest
    discard the results. So a collective never waits for an absent replica, and all replicas are at
    the same position in each feed. Once a runtime check fails, no loop starts another iteration.
    """

    def __init__(
        self,
        layout: Layout,
        variation: Variation,
        channels: Channels,
        sharded: ShardedValues = NOTHING_SHARDED,
        is_tuned: bool = False,
    ) -> None:
        super().__init__(layout, channels.failure, is_tuned)
        self._variation, self._sharded = variation, sharded
        self._channels = channels
        self.rules |= {
            markers.assign_p: lambda eqn, value: self._laid_out(eqn.outvars, [value])[0],
            markers.loop_p: self._whole_loop,
            markers.branch_p: self._branch,
            markers.dequeue_p: lambda eqn: channels.dequeue(eqn.params["feed"]),
            markers.enqueue_p: lambda eqn, *xs: channels.enqueue(xs, self.active, **eqn.params),
            markers.print_p: lambda eqn, x, on: channels.print(x, self.masked(on), **eqn.params),
        }

    def step(self, body: Body, args: Sequence[Any], before: Mapping[int, Any]) -> list[Any]:
        """Lowers `body` so that, if a check fails, it returns the old state and enqueues nothing.

        The checks run first, and the rest runs in a `cond` on their result. XLA can then update the
        weights in place, whereas selecting between old and new weights would copy them.

        Args:
            before: Maps the position of each result that is state to its value before `body` runs.
        """
        if not Checks.of(body.eqns):
            return self.run(body, args)
        body, used = self._prepared(body), channels_of(body.eqns)
        env = body.environment(args)
        checking, rest = checks_first(body)

        def finish() -> list[Any]:
            for eqn, cursor in dequeued:  # XLA would copy an element to pass it into the branch.
                leaves = self._channels.element(eqn.params["feed"], cursor)
                env.update(zip(eqn.outvars, leaves, strict=True))
            self.execute(rest, env)
            return lookup(env, body.outvars)

        def undo() -> list[Any]:
            return [before[i] if i in before else _zeros(x) for i, x in enumerate(body.outvars)]

        channel_state, dequeued = self._channels.save(used), list[tuple[JaxprEqn, Any]]()
        for eqn in checking:
            if eqn.primitive is markers.dequeue_p:
                dequeued.append((eqn, self._channels.counts[eqn.params["feed"]]))
            self.execute([eqn], env)
        failed = self._failure.happened()
        results = self._cond(rest, ~failed, finish, undo) if before else finish()
        self._channels.roll_back(failed, channel_state)
        return results

    def loop(self, eqn: JaxprEqn, start: Any, *operands: Any) -> tuple[Any, list[Any]]:
        """Runs a loop from iteration `start`, and returns the next iteration and the carry."""
        body, form = eqn.params["body"], eqn.params["form"]
        stop, constants, initial = form.split(operands)
        diverges = form.conditional and eqn.outvars[0] in self._variation
        used, failure = channels_of([eqn]), self._failure

        def is_running(state: Any) -> Any:
            index, carry, channel_state = state
            self._channels.restore(channel_state)
            running = (index < stop) & ~failure.happened() if failure.checks else index < stop
            if not form.conditional:
                return running
            return running & (self.replicas.any(self.masked(carry[0])) if diverges else carry[0])

        def iterate(state: Any) -> Any:
            index, carry, channel_state = state
            self._channels.restore(channel_state)
            with self.only_where(self.masked(carry[0]) if diverges else self.active):
                args = self._laid_out(body.invars, [index, *constants, *carry])
                results = self.step(body, args, dict(enumerate(form.split(args)[2])))
            if diverges:
                results = _select(carry[0], results, carry)
            return index + 1, self._laid_out(eqn.outvars, results), self._channels.save(used)

        state = start, initial, self._channels.save(used)
        index, carry, channel_state = lax.while_loop(is_running, iterate, state)
        self._channels.restore(channel_state)
        if form.conditional and failure.checks:  # Or the host would ask for the next chunk.
            carry = [carry[0] & ~failure.happened(), *carry[1:]]
        return index, carry

    def _laid_out(self, atoms: Sequence[Atom], values: Sequence[Any]) -> list[Any]:
        """Gives each cell's value its layout, which XLA might otherwise change inside a loop."""
        if not isinstance(replicas := self.replicas, PartitionedReplicas):
            return list(values)
        return [
            replicas.constrain(x, self._sharded.axis(atom)) if atom in self._sharded else x
            for atom, x in zip(atoms, values, strict=True)
        ]

    def _whole_loop(self, eqn: JaxprEqn, *operands: Any) -> list[Any]:
        cursors = self._channels.infeed_cursors() if eqn.params["form"].looks_ahead else {}
        _, carry = self.loop(eqn, jnp.int32(0), *operands)
        self._channels.counts.update(cursors)
        return carry

    def _branch(self, eqn: JaxprEqn, predicate: Any, *operands: Any) -> list[Any]:
        on_false, on_true = (
            functools.partial(self.run, body, operands) for body in eqn.params["branches"]
        )
        diverges = eqn.invars[0] in self._variation
        # XLA updates a buffer in place only on the true side. On the other it copies all of it.
        if not diverges and not contains(eqn.params["branches"][0].eqns, [markers.enqueue_p]):
            return self._cond([eqn], predicate, on_true, on_false)

        def nothing() -> list[Any]:
            return list(map(_zeros, eqn.outvars))

        def if_any(flag: Any, side: Callable[[], list[Any]]) -> list[Any]:
            if not diverges:
                return self._cond([eqn], flag, side, nothing)
            with self.only_where(self.masked(flag)):
                return self._cond([eqn], self.replicas.any(self.active), side, nothing)

        results = self._channels.run_branches(
            channels_of([eqn]) - {CONSOLE},
            lambda: if_any(predicate, on_true),
            lambda: if_any(jnp.logical_not(predicate), on_false),
        )
        return _select(predicate, *results)

    def _cond(
        self, eqns: Sequence[JaxprEqn], uniform: Any, *sides: Callable[[], list[Any]]
    ) -> list[Any]:
        used = channels_of(eqns)

        def take(side: Callable[[], list[Any]], channel_state: Any) -> Any:
            self._channels.restore(channel_state)
            return side(), self._channels.save(used)

        first, second = (functools.partial(take, side) for side in sides)
        results, channel_state = lax.cond(uniform, first, second, self._channels.save(used))
        self._channels.restore(channel_state)
        return results


def _select(flag: Any, on_true: Sequence[Any], on_false: Sequence[Any]) -> list[Any]:
    return [jnp.where(flag, a, b) for a, b in zip(on_true, on_false, strict=True)]


def _zeros(atom: Atom) -> Any:
    return jnp.zeros(atom.aval.shape, atom.aval.dtype)
