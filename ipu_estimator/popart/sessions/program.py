"""Traces one run of a session as an `ipu_ops` program. Anchors are the tensors that it returns."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import ipu_ops
from ipu_estimator.popart import names
from ipu_estimator.popart.errors import popart_exception, poplar_runtime_error
from ipu_estimator.popart.optimizers.updater import Accumulator
from ipu_estimator.popart.sessions.feeds import Anchor, Feed, Inputs
from ipu_estimator.popart.sessions.forward import Forward
from ipu_estimator.popart.sessions.job import Job, parse_id, unknown_anchor
from ipu_estimator.popart.sessions.placement import NodePlacement
from ipu_estimator.popart.sessions.sharding import shard_tensors
from ipu_estimator.popart.sessions.stepio import IStepIO, Streams, Type
from ipu_estimator.popart.settings.option_types import MeanReductionStrategy
from ipu_ops.arrays import as_float
from ipu_ops.extend import Keep, PipelineOptions, Program, StepContext, StepLoop, check, instructing
from ipu_ops.onnx.graph import GraphNode, Values


class SessionProgram:
    """The program of one `Session.run`: a loop over micro-batches, with its inputs and outputs.

    Args:
        stepwise: Trace only one micro-batch, or one weight update's micro-batches if pipelined,
            and call that program repeatedly in a run.
        optimize_for_cpu: On a CPU, use the forms of convolution and pooling that are fastest there.

    Attributes:
        types: The shape and dtype of every tensor that a micro-batch computes.
    """

    def __init__(
        self,
        job: Job,
        placement: NodePlacement,
        *,
        stepwise: bool = False,
        optimize_for_cpu: bool = True,
    ) -> None:
        self._job, self.placement, self._stepwise = job, placement, stepwise
        self._calls = 1
        model, flow = job.model, job.flow
        self._inputs = Inputs(model.inputs)
        self._anchors = {name: Anchor(name, flow.art(name)) for name in flow.anchors()}
        self._feeds: list[Feed] = [self._inputs, *self._anchors.values()]
        self._forward = Forward(job, placement, optimize_for_cpu=optimize_for_cpu)
        self._trained = [job.weights.variables[name] for name in model.trained]
        self._accumulator: Accumulator | None = None
        self._values: Values = {}
        self.program = Program(
            self._trace,
            self._argument_types(),
            owner=SessionProgram,
            replicas=job.batching.replicas,
            enforce_memory=False,
            name="training" if model.training else "inference",
        )
        self.types = {name: Type(x.shape, x.dtype) for name, x in self._values.items()}
        self._values.clear()
        anchors = {name: anchor.type for name, anchor in self._anchors.items()}
        self.streams = Streams(
            model.inputs, anchors, model.streamable, model.broadcast, flow, job.batching
        )

    @functools.cached_property
    def stepwise(self) -> "SessionProgram":
        """A version of this program that delivers outputs before it reads the next inputs."""
        return SessionProgram(self._job, self.placement, stepwise=True)

    def run(self, io: IStepIO) -> None:
        io._start(self.streams)
        for feed in self._feeds:
            feed.open(io)
        try:
            for call in range(self._calls):
                self.program(*[np.int32(call)] * self._stepwise)
                self.program.wait()  # The device reads the caller's own arrays, and not copies.
        except BaseException:
            if self._accumulator:  # The next run must not start in the middle of a window.
                self._accumulator.reset()
            raise
        for feed in self._feeds:
            feed.close()

    def _argument_types(self) -> list[Type]:
        return [Type((), np.int32)] * self._stepwise

    def _receive(self) -> dict[str, jax.Array]:
        return self._inputs.dequeue()

    def _send(self, name: str, value: Any) -> None:
        self._anchors[name].enqueue(value)

    def _trace(self, call: Any = 0) -> tuple[list[Any], None]:
        shard_tensors(self._job)
        is_pipelined = bool(self.placement.stages)
        self._start = 0 if is_pipelined else call  # In micro-batches.
        loop = StepLoop(self._pipelined_step if is_pipelined else self._plain_step)
        steps = self._job.batching.steps
        if self._stepwise:
            per_call = self._job.batching.accumulation if is_pipelined else 1
            self._calls, steps = steps // per_call, per_call
        loop.add_steps(np.int32(steps), bound=steps)
        self._send_state(self._after_run)
        return [], None

    def _plain_step(self, context: StepContext) -> None:
        optimizer: Any = self._job.weights.updater
        if optimizer and (factor := self._job.batching.accumulation) > 1:
            optimizer = self._accumulator = Accumulator(optimizer, factor, dtype=self._sum_dtype)
        self._begin(context)
        self._stage(self._job.model.graph.steps)
        if self._job.model.training:
            self._train(lambda: optimizer.minimize(self._loss(), var_list=self._trained))
        self._end(context)

    def _pipelined_step(self, context: StepContext) -> None:
        job, updater = self._job, self._job.weights.updater
        ipus, nodes = self.placement.stage_ipus(), collections.defaultdict(list)
        for node in job.model.graph.steps:
            nodes[self.placement.stages.get(node, 0)].append(node)
        options = PipelineOptions(
            computational_stages=[
                functools.partial(self._stage, nodes[n]) for n in range(len(ipus))
            ],
            device_mapping=ipus,
            gradient_accumulation_count=job.batching.accumulation,
            gradient_accumulation_dtype=updater and self._sum_dtype,
            optimizer_function=lambda: ipu_ops.OptimizerFunctionOutput(
                updater, self._loss(), variables=self._trained
            ),
        )
        batch = context.pipeline(options)
        self._begin(context)
        outputs = batch.run_stages(())
        if job.model.training:
            self._train(lambda: batch.optimize(outputs))
        self._end(context)

    def _begin(self, context: StepContext) -> None:
        """Puts a micro-batch's inputs and the weights in `_values`, for every stage to read."""
        weights, self._index = self._job.weights, self._start + context.index
        self._values.update(weights.constants | self._receive())
        for name, variable in weights.stateful.items():
            if name in weights.variables or name in self._anchors:
                self._values[name] = jnp.asarray(variable)
        for name, read in weights.updater.tensors().items() if weights.updater else ():
            if name in self._anchors:
                self._values[name] = read()
        self._forward.watch(list(self._values), self._values)

    def _stage(self, steps: Sequence[GraphNode]) -> None:
        self._forward(steps, self._values)
        made = {name for step in steps for name in step.proto.output}
        for name, new in self._job.model.updates.items():
            if new in made:
                self._job.weights.variables[name].assign(self._values[new])

    def _sum_dtype(self, weight: ipu_ops.Variable) -> np.dtype:
        """Returns the dtype in which a weight's gradients accumulate.

        It is at least float32 with `MeanReductionStrategy.Running`, whose aim is to avoid overflow.
        """
        strategy = self._job.options.meanAccumulationAndReplicationReductionStrategy
        is_running = strategy is MeanReductionStrategy.Running
        assert self._job.weights.updater is not None
        dtype = self._job.weights.updater.accumulator_dtype(weight)
        return jnp.promote_types(dtype, np.float32) if is_running else dtype

    def _loss(self) -> jax.Array:
        job, terms = self._job, []
        assert job.weights.updater is not None
        for name, weight in job.model.objective.items():
            value = self._values[name]
            if value.size != 1 or not jnp.issubdtype(value.dtype, jnp.floating):
                raise popart_exception(
                    f"The loss {name!r} must be a float scalar, but is "
                    f"{value.dtype}{list(value.shape)}. Reduce it, for example with `identityloss`."
                )
            job.weights.updater.check_loss_dtype(value.dtype)
            terms.append(as_float(value).reshape(()) * (weight * job.loss_factor))
        return sum(terms[1:], terms[0])

    def _train(self, minimize: Callable[[], Any]) -> None:
        if not self._trained and (updater := self._job.weights.updater):
            self._differentiate(self._loss() * updater.loss_scale, [])
            return
        is_replicated = self._job.batching.replicas > 1
        with instructing(differentiate=self._differentiate, sum_replicas=is_replicated):
            minimize()

    def _differentiate(self, loss: jax.Array, variables: Sequence[ipu_ops.Variable]) -> list[Any]:
        """Returns the gradients of `variables`, and records the gradients that the run outputs."""
        ids = list(dict.fromkeys([*(v.name for v in variables), *self._job.model.gradients]))
        gradients = ipu_ops.gradients(loss, [self._values[name] for name in ids])
        for name, gradient in zip(ids, gradients, strict=True):
            if gradient is None and jnp.issubdtype(self._values[name].dtype, jnp.floating):
                gradient = jnp.zeros_like(self._values[name])  # No differentiable path exists.
            if gradient is not None:
                self._values[names.GRADIENT + name] = gradient
        # Widened, because in half precision the sum over replicas could overflow.
        return [as_float(self._values[names.GRADIENT + v.name]) for v in variables]

    def _end(self, context: StepContext) -> None:
        """Sends a micro-batch's outputs to the host, and checks for aborts, NaN and infinity."""
        for name in self._anchors:
            if not (self._after_update(name) or self._after_run(name)):
                self._send(name, self._value(name))
        for id, given in self._job.model.aborts.items():
            is_set = jnp.any(self._value(id)) if id else np.True_
            message = f"The model's `abort` on {given!r} stopped the run."
            check(~is_set, message, error=poplar_runtime_error)
        by_engine = self._job.is_on("debug.floatPointOpException")
        if self._job.options.enableFloatingPointChecks or by_engine:
            for id, x in self._values.items():
                if isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.floating):
                    message = f"A floating-point check found a NaN or an infinity in {id!r}."
                    check(jnp.isfinite(x).all(), message, error=poplar_runtime_error)
        context.after_update(lambda: self._send_state(self._after_update))

    def _after_run(self, name: str) -> bool:
        return name in self._job.weights.stateful and self._anchors[name].keep is Keep.LAST

    def _after_update(self, name: str) -> bool:
        is_each_batch = (
            self._job.model.training and not self._job.options.enableGradientAccumulation
        )
        return is_each_batch and name in self._job.weights.stateful and not self._after_run(name)

    def _send_state(self, is_due: Callable[[str], bool]) -> None:
        for name in filter(is_due, self._anchors):
            self._send(name, jnp.asarray(self._job.weights.stateful[name]))

    def _value(self, name: str) -> Any:
        if name in self._values:
            return self._values[name]
        kind, subject = parse_id(name)
        if kind == names.RESTORED and subject in self._job.model.ids:
            return self._value(subject)
        if (updater := self._job.weights.updater) and subject in self._job.model.trained:
            if kind == names.ACCUM:
                return self._running_sum(subject)
            if kind == names.ACCL_TO_UPDATE:
                velocity = updater.velocity(subject, self._running_sum(subject))
                if velocity is not None:
                    return velocity
        raise unknown_anchor(name, self._job.model)

    def _running_sum(self, weight: str) -> jax.Array:
        name, gradient = names.ACCUM + weight, self._values[names.GRADIENT + weight]
        if name not in self._values:
            wide = as_float(gradient)
            total = ipu_ops.get_variable(name, initializer=np.zeros(wide.shape, wide.dtype))
            wide += jnp.where(self._index % self._job.batching.accumulation, jnp.asarray(total), 0)
            total.assign(wide)
            self._values[name] = wide.astype(gradient.dtype)
        return self._values[name]


class SingleStepProgram(SessionProgram):
    """A run of one micro-batch on one replica, which needs neither a loop nor feeds.

    The inputs are the program's arguments, and the anchors are its results.
    """

    def run(self, io: IStepIO) -> None:
        io._step(self.streams, self.program)  # noqa: SLF001
        # The device reads the caller's own arrays. A sole kernel has finished if its results have.
        if not (self._anchors and self.program.direct):
            self.program.wait()

    def _argument_types(self) -> list[Type]:
        return list(self._job.model.inputs.values())

    def _receive(self) -> dict[str, jax.Array]:
        return self._arguments

    def _send(self, name: str, value: Any) -> None:
        self._anchors[name].type = Type(value.shape, value.dtype)
        self._results[name] = jnp.array(value)  # A copy, since an input's array may be an anchor's.

    def _trace(self, *inputs: Any) -> tuple[list[Any], None]:
        shard_tensors(self._job)
        self._arguments = dict(zip(self._job.model.inputs, inputs, strict=True))
        self._results: dict[str, jax.Array] = {}
        context = StepContext()
        self._start = context.index = 0
        context.trace(self._plain_step)
        self._send_state(self._after_run)
        self._arguments.clear()
        return [self._results.pop(name) for name in self._anchors], None


def session_program(job: Job, placement: NodePlacement) -> SessionProgram:
    """Returns the program with which a session runs."""
    is_single = job.batching.steps == job.batching.replicas == 1 and not placement.stages
    return (SingleStepProgram if is_single else SessionProgram)(job, placement)
