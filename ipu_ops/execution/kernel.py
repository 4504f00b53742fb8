"""One `jax.jit` function of a program, with fixed-size buffers for its infeeds and outfeeds."""

import functools
import types
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ipu_ops import tuned
from ipu_ops.arrays import aligned_array
from ipu_ops.devices import hosts
from ipu_ops.devices.pages import releasing_freed_pages
from ipu_ops.execution.run import STATE_LOCK, Distribution, Run, Stored
from ipu_ops.execution.stopwatch import Part, dispatched, timed
from ipu_ops.execution.target import Target
from ipu_ops.execution.traffic import Port, Traffic
from ipu_ops.lowering.bodies import Atom
from ipu_ops.lowering.channels import Channels
from ipu_ops.lowering.cpu.compiler import compiler_options
from ipu_ops.lowering.failures import Checks, Failure
from ipu_ops.lowering.lower import Lowering
from ipu_ops.lowering.partitioned import PartitionedReplicas
from ipu_ops.lowering.replicas import Replicas


class InfeedData(NamedTuple):
    """The next elements of an infeed, not yet consumed: their number and their stacked leaves."""

    elements: int
    leaves: list[np.ndarray]


class Commit(NamedTuple):
    """Says which of a call's outputs is the new value of a cell, and how that value is laid out."""

    cell: int
    position: int
    distribution: Distribution
    form: Hashable


_NO_FEEDS: Mapping[int, Any] = types.MappingProxyType({})


class Kernel:
    """Compiles `fn(lowering, *inputs)` for all replicas on first use, and runs it.

    Args:
        inputs, outputs: Jaxpr variables that give the types and replica axes of `fn`'s values.
        traffic: An upper bound on the elements that `fn` dequeues and enqueues, to size buffers.
        checks: The runtime checks in `fn`.
        donated: For each input whose buffer XLA may reuse, the position of the output that gets it.
        commits: For each cell (variable) that `fn` assigns, the position of its value in `outputs`.
        placed: The inputs that are sure to be on the target's devices already.

    Attributes:
        outputs: The outputs in the order in which a call returns them.
        commits: A `Commit` for each cell that a call stores.
        is_plain: Whether it has no feeds, prints or checks, and so only maps arrays to arrays.
    """

    def __init__(
        self,
        fn: Callable[..., list[Any]],
        inputs: Sequence[Atom],
        outputs: Sequence[Atom],
        *,
        target: Target,
        traffic: Traffic,
        checks: Checks,
        donated: Mapping[int, int],
        commits: Mapping[int, int],
        placed: Collection[Atom] = (),
    ) -> None:
        self._fn, self._inputs, self._outputs, self._target = fn, inputs, outputs, target
        self.inputs, self._donated = inputs, sorted(donated)
        self._unplaced = [
            (i, x, target.sharding(x)) for i, x in enumerate(inputs) if x not in placed
        ]
        # In a single process, XLA takes a NumPy array as it is.
        self._host_type = None if target.layout.spans_hosts else np.ndarray
        # JAX gives donated buffers to the first outputs of their types, so those must come first.
        heirs = [donated[position] for position in self._donated]
        self._order = list(dict.fromkeys([*heirs, *range(len(outputs))]))
        self.outputs = [outputs[position] for position in self._order]
        place = {position: i for i, position in enumerate(self._order)}
        self.commits = [
            Commit(cell, place[i], target.distribution(outputs[i]), target.form(outputs[i]))
            for cell, i in commits.items()
        ]
        self._layout, self._traffic, self._checks = target.layout, traffic, checks
        capacities = {port: n if port.is_buffered else 1 for port, n in traffic.uses.items()}
        self._infeeds = {port: n for port, n in capacities.items() if port.keep is None}
        self._outfeeds = {port: n for port, n in capacities.items() if port.keep is not None}
        self._delivers = bool(self._outfeeds or traffic.prints or checks)
        self.is_plain = not (self._delivers or self._infeeds)
        # Each array that XLA returns costs microseconds, so it returns no count that is known.
        self._is_counted = bool(checks or traffic.prints or not traffic.fixed)
        self._known_counts = {port.feed: count for port, count in traffic.uses.items()}

    def __call__(
        self,
        run: Run,
        args: Sequence[Any],
        peeked: Mapping[int, InfeedData] = _NO_FEEDS,
        dequeues: Mapping[int, int] | None = None,
        may_run_out: bool = False,
    ) -> list[Any]:
        """Calls XLA once, stores assigned variables, advances the infeeds and returns the outputs.

        Args:
            dequeues: The number of dequeues from each infeed, if known in advance. The infeeds
                can then advance without waiting for the device.
            may_run_out: Whether the kernel might dequeue more than `peeked` holds. If it does, its
                results are discarded and the infeed's error is raised.
        """
        executable, args = self.executable, [*args]
        for i, atom, sharding in self._unplaced:
            x = args[i]
            if type(x) is not self._host_type and getattr(x, "sharding", 0) is not sharding:
                args[i] = self._target.put(x, atom)
        buffers = self._infeed_buffers(peeked) if peeked else {}
        record = run.records.get(self, self._blank_record) if self._delivers else None
        with STATE_LOCK:
            if may_run_out or not run.is_alone():
                for position in self._donated:
                    args[position] = jnp.copy(args[position])
            results = executable(*args, buffers, record)
            dispatched(results)
            outputs, counts, outfeeds, record = results
            counts = counts or self._known_counts
            if may_run_out:
                self._check_enough_data(run, peeked, counts)
            for cell, i, distribution, form in self.commits:
                run.cells[cell].stored = Stored(outputs[i], distribution, None, form)
        for feed in peeked:
            steps = int(counts[feed]) if dequeues is None else dequeues[feed]
            run.feeds[feed].advance(steps * self._layout.replicas)
        if self._delivers:
            run.records[self] = record
            run.later(self._deliver, run, counts, outfeeds, record)
        return outputs

    def _deliver(
        self, run: Run, counts: Any, outfeeds: Mapping[int, Sequence[Any]], record: Any
    ) -> None:
        """Waits for a call to finish, fills the outfeeds, and raises if a check failed."""
        if run.failures:
            return
        for feed, leaves in outfeeds.items():
            if entries := int(counts[feed]):
                views = [np.asarray(x)[:entries] for x in leaves]  # Waiting counts as compute time.
                with timed(Part.OUTFEED):
                    run.feeds[feed].receive([view.copy() for view in views])
        if self._traffic.prints:
            jax.block_until_ready(counts)
        if self._checks and (error := self._checks.error_in(record)):
            run.failures.append(error)
            raise error

    def _check_enough_data(self, run: Run, peeked: Mapping[int, InfeedData], counts: Any) -> None:
        for feed, data in peeked.items():
            needed = int(counts[feed]) * self._layout.replicas
            if needed > data.elements:
                run.feeds[feed].require(data.elements, needed=needed, consumed=0)

    def _infeed_buffers(self, peeked: Mapping[int, InfeedData]) -> dict[int, list[Any]]:
        return {port.feed: self._pad(peeked[port.feed], n) for port, n in self._infeeds.items()}

    def _pad(self, data: InfeedData, capacity: int) -> list[Any]:
        replicas = self._layout.replicas
        steps = data.elements // replicas
        buffers = []
        for leaf in data.leaves:
            rows = leaf[: steps * replicas].reshape(steps, replicas, *leaf.shape[1:])
            if steps < capacity:
                rows, used = aligned_array((capacity, *rows.shape[1:]), rows.dtype, np.zeros), rows
                rows[:steps] = used
            buffers.append(self._target.shard(rows, 1))
        return buffers

    @functools.cached_property
    def _blank_record(self) -> jax.Array | None:
        blank = self._checks.blank()
        return None if blank is None else hosts.put(blank, self._layout.sharding(None))

    @functools.cached_property
    def executable(self) -> jax.stages.Compiled:
        with timed(Part.COMPILE), releasing_freed_pages():
            return self._compile()

    def _compile(self) -> jax.stages.Compiled:
        layout, target = self._layout, self._target
        shapes, is_partitioned = target.sharded.shapes, target.sharded.is_partitioned
        replicas = PartitionedReplicas(layout, shapes) if is_partitioned else Replicas(layout)
        # XLA cannot partition a native kernel, and initial values must not depend on the route.
        is_tuned = tuned.is_available(layout.platform) and not (is_partitioned or target.runs_once)
        input_axes = tuple(map(target.axis, self._inputs))
        output_vars = [self._outputs[position] for position in self._order]
        output_axes = list(map(target.axis, output_vars))

        def on_device(*args: Any) -> Any:
            *inputs, infeeds, record = args

            def on_replica(*inputs: Any) -> Any:
                outfeeds = _buffers(self._outfeeds, replicas.fold, jnp.zeros)
                failure = Failure(self._checks, replicas, record)
                channels = Channels(replicas, infeeds, outfeeds, failure)
                lowering = Lowering(layout, target.variation, channels, target.sharded, is_tuned)
                outputs = self._fn(lowering, *inputs)
                ordered = [outputs[position] for position in self._order]
                counts = channels.counts if self._is_counted else {}
                return ordered, counts, channels.outfeeds, failure.shared()

            result_axes = output_axes, None, None, None
            return replicas.over_fold(on_replica, input_axes, result_axes)(*inputs)

        axes = (*input_axes, 1, None), (output_axes, None, 1, None)
        whole, by_replica = layout.sharding(None), layout.sharding(1)
        outfed = whole if layout.spans_hosts else by_replica  # Each process gets every entry.
        # `over_devices` is a `shard_map`. `over_fold` is a `vmap` over one device's replicas.
        jitted = jax.jit(
            replicas.over_devices(tuned.tune(on_device) if is_tuned else on_device, *axes),
            in_shardings=(*map(target.sharding, self._inputs), by_replica, whole),
            out_shardings=(list(map(target.sharding, output_vars)), whole, outfed, whole),
            donate_argnums=self._donated,
        )
        infeeds = _buffers(self._infeeds, layout.replicas, jax.ShapeDtypeStruct)
        traced = jitted.trace(*map(self._abstract, self._inputs), infeeds, self._checks.blank())
        options = compiler_options(traced.jaxpr) if layout.platform == "cpu" else {}
        if target.runs_once and layout.platform == "cpu":
            # Higher LLVM levels double the compile time of random initializers, for no gain.
            options = options | {"xla_backend_optimization_level": 1}
        return traced.lower().compile(options or None)

    def _abstract(self, var: Atom) -> jax.ShapeDtypeStruct:
        copies = (self._layout.replicas,) if var in self._target.variation else ()
        return jax.ShapeDtypeStruct((*copies, *var.aval.shape), var.aval.dtype)


def _buffers(ports: Mapping[Port, int], replicas: int, make: Callable[..., Any]) -> Any:
    return {
        port.feed: [make((capacity, replicas, *aval.shape), aval.dtype) for aval in port.avals]
        for port, capacity in ports.items()
    }
