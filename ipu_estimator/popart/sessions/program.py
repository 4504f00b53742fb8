"""Traces one run of a session as a program of the runtime."""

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
from ipu_estimator.popart.sessions.feeds import Anchor, Feed, Inputs
from ipu_estimator.popart.sessions.forward import Forward
from ipu_estimator.popart.sessions.job import Job, parse_id, unknown_anchor
from ipu_estimator.popart.sessions.placement import NodePlacement
from ipu_estimator.popart.sessions.stepio import IStepIO, Streams, Type
from ipu_estimator.popart.settings.option_types import MeanReductionStrategy
from ipu_ops import optimizers
from ipu_ops.arrays import as_float
from ipu_ops.lowering.primitives import Keep
from ipu_ops.onnx.graph import GraphNode, Values
from ipu_ops.program.program import Program
from ipu_ops.tracing.checks import check
from ipu_ops.tracing.control import trace_loop
from ipu_ops.tracing.frames import Tracing, require_frame
from ipu_ops.training.instructions import instructing
from ipu_ops.training.micro_batch import MicroBatch
from ipu_ops.training.pipeline_options import PipelineOptions


class _Accumulator(optimizers.GradientAccumulationOptimizerV2):
    _verify_usage = False  # A run has whole windows, but may be several calls of the program.


def _stop_unless(ok: Any, message: str) -> None:
    check(ok, message, error=poplar_runtime_error)


class SessionProgram:
    """A loop of micro-batches with its feeds. It is traced at once, in the session's store.

    Args:
        stepwise: Trace the shortest loop that can be, and call it many times in a run.

    Attributes:
        types: That of every tensor that a micro-batch computes.
    """

    def __init__(self, job: Job, placement: NodePlacement, *, stepwise: bool = False) -> None:
        self._job, self.placement, self._stepwise = job, placement, stepwise
        self._calls = 1
        model, flow = job.model, job.flow
        self._inputs = Inputs(model.inputs)
        self._anchors = {name: Anchor(name, flow.art(name)) for name in flow.anchors()}
        self._feeds: list[Feed] = [self._inputs, *self._anchors.values()]
        self._forward = Forward(
            placement, job.options.autoRecomputation, job.wanted.gradients, training=model.training
        )
        self._accumulator: optimizers.Optimizer | None = None
        self._values: Values = {}
        tracing = Tracing(replicas=job.batching.replicas)
        self.program = Program(
            self._trace,
            [Type((), np.int32)] * stepwise,
            owner=SessionProgram,
            tracing=tracing,
            name="training" if model.training else "inference",
        )
        self.program.has_own_device = True
        self.types = {name: Type(x.shape, x.dtype) for name, x in self._values.items()}
        self._values.clear()
        anchors = {name: anchor.type for name, anchor in self._anchors.items()}
        self.streams = Streams(model.inputs, anchors, model.streamable, flow, job.batching)

    @functools.cached_property
    def stepwise(self) -> "SessionProgram":
        """The same run, in which the host gets each step's outputs before it gives more inputs."""
        return SessionProgram(self._job, self.placement, stepwise=True)

    def run(self, io: IStepIO) -> None:
        io._start(self.streams)
        for feed in self._feeds:
            feed.open(io)
        try:
            for call in range(self._calls):
                # It must finish, since the device reads the caller's own arrays.
                jax.block_until_ready(self.program(*[np.int32(call)] * self._stepwise))
        except BaseException:
            self._drop_partial_window()
            raise
        for feed in self._feeds:
            feed.close()

    def _trace(self, call: Any = 0) -> tuple[list[Any], None]:
        count, body = self._pipelined() if self.placement.stages else self._plain()
        self._start = 0 if self.placement.stages else call  # In micro-batches.
        if self._stepwise:
            self._calls, count = count, 1
        done = ipu_ops.repeat(count, lambda done: (done + 1, body()), [np.int32(0)])
        self._send_state(self._after_run)
        return [done], None

    def _plain(self) -> tuple[int, Callable[[], None]]:
        optimizer: Any = self._job.weights.updater
        if optimizer and (factor := self._job.batching.accumulation) > 1:
            optimizer = self._accumulator = _Accumulator(optimizer, factor, dtype=self._sum_dtype)

        def micro_batch() -> None:
            self._begin()
            self._stage(self._job.model.graph.steps)
            if self._job.model.training:
                self._train(lambda: optimizer.minimize(self._loss(), var_list=self._trained))
            self._end()
            self._send_state(self._after_update)

        return self._job.batching.steps, micro_batch

    def _pipelined(self) -> tuple[int, Callable[[], None]]:
        job, updater = self._job, self._job.weights.updater
        ipus, steps = self.placement.stage_ipus(), collections.defaultdict(list)
        for step in job.model.graph.steps:
            steps[self.placement.stages.get(step, 0)].append(step)
        is_one_window = not (job.model.training or self._stepwise)
        depth = job.batching.batches if is_one_window else job.batching.accumulation
        options = PipelineOptions(
            computational_stages=[
                functools.partial(self._stage, steps[n]) for n in range(len(ipus))
            ],
            device_mapping=ipus,
            gradient_accumulation_count=depth,
            gradient_accumulation_dtype=updater and self._sum_dtype,
            optimizer_function=lambda: ipu_ops.OptimizerFunctionOutput(
                updater, self._loss(), variables=self._trained
            ),
        )

        def micro_batch() -> tuple[list[Any], MicroBatch]:
            batch = MicroBatch(options)
            self._begin()
            outputs = batch.run_stages(())
            if job.model.training:
                self._train(lambda: batch.optimize(outputs))
            self._end()
            return [], batch

        def window() -> None:
            traced = trace_loop(micro_batch, [])
            traced.extra.run_window(traced, np.int32(depth), bound=depth, drain=0)
            self._send_state(self._after_update)

        return job.batching.steps // depth, window

    def _begin(self) -> None:
        """Starts the table of values. All stages share it, so a weight may span IPUs."""
        weights = self._job.weights
        self._values.update(weights.constants | self._inputs.dequeue())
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

    @property
    def _trained(self) -> list[ipu_ops.Variable]:
        return [self._job.weights.variables[name] for name in self._job.model.trained]

    def _sum_dtype(self, weight: ipu_ops.Variable) -> np.dtype:
        """A running mean is asked for so that nothing overflows, which a wide sum ensures too."""
        strategy = self._job.options.meanAccumulationAndReplicationReductionStrategy
        is_running = strategy is MeanReductionStrategy.Running
        assert self._job.weights.updater is not None
        dtype = self._job.weights.updater.accumulator_dtype(weight)
        return jnp.promote_types(dtype, np.float32) if is_running else dtype

    def _loss(self) -> jax.Array:
        job, terms = self._job, []
        assert job.weights.updater is not None
        for name, weight in job.wanted.objective.items():
            value = self._values[name]
            if value.size != 1 or not jnp.issubdtype(value.dtype, jnp.floating):
                raise popart_exception(
                    f"The loss {name!r} must be a float scalar, but is "
                    f"{value.dtype}{list(value.shape)}. Reduce it, for example with `identityloss`."
                )
            scale = job.weights.updater.loss_scaling(value.dtype) * weight * job.loss_factor
            terms.append(jnp.reshape(value * jnp.asarray(scale, value.dtype), ()))
        return sum(terms[1:], terms[0])

    def _train(self, minimize: Callable[[], Any]) -> None:
        if not self._trained:
            self._differentiate(self._loss(), [])
            return
        is_replicated = self._job.batching.replicas > 1
        with instructing(differentiate=self._differentiate, sum_replicas=is_replicated):
            minimize()

    def _differentiate(self, loss: jax.Array, variables: Sequence[ipu_ops.Variable]) -> list[Any]:
        """Finds the anchored gradients in the same backward pass as the optimizer's."""
        ids = list(dict.fromkeys([*(v.name for v in variables), *self._job.wanted.gradients]))
        gradients = ipu_ops.gradients(loss, [self._values[name] for name in ids])
        for name, gradient in zip(ids, gradients, strict=True):
            if gradient is None and jnp.issubdtype(self._values[name].dtype, jnp.floating):
                gradient = jnp.zeros_like(self._values[name])  # Such as through a comparison.
            if gradient is not None:
                self._values[names.GRADIENT + name] = gradient
        # Widened, because in half precision the sum over replicas could overflow.
        return [as_float(self._values[names.GRADIENT + v.name]) for v in variables]

    def _end(self) -> None:
        for name, anchor in self._anchors.items():
            if not (self._after_update(name) or self._after_run(name)):
                anchor.enqueue(self._value(name))
        for id, given in self._job.model.aborts.items():
            is_set = jnp.any(self._value(id)) if id else np.True_
            _stop_unless(~is_set, f"The model's `abort` on {given!r} stopped the run.")
        for id, x in self._values.items() if self._job.options._checks_floats else ():
            if isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.floating):
                message = f"A floating-point check found a NaN or an infinity in {id!r}."
                _stop_unless(jnp.isfinite(x).all(), message)

    def _after_run(self, name: str) -> bool:
        return name in self._job.weights.stateful and self._anchors[name].keep is Keep.LAST

    def _after_update(self, name: str) -> bool:
        is_each_batch = (
            self._job.model.training and not self._job.options.enableGradientAccumulation
        )
        return is_each_batch and name in self._job.weights.stateful and not self._after_run(name)

    def _send_state(self, is_due: Callable[[str], bool]) -> None:
        for name in filter(is_due, self._anchors):
            self._anchors[name].enqueue(jnp.asarray(self._job.weights.stateful[name]))

    def _value(self, name: str) -> Any:
        """What an anchor's id means in this micro-batch."""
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
            index = self._start + require_frame("A session").index
            wide += jnp.where(index % self._job.batching.accumulation, jnp.asarray(total), 0)
            total.assign(wide)
            self._values[name] = wide.astype(gradient.dtype)
        return self._values[name]

    def _drop_partial_window(self) -> None:
        """So that after an error, the next run does not start in the middle of an update."""
        if self._accumulator and (updater := self._job.weights.updater):
            for variable in set(self._accumulator.variables()) - set(updater.variables()):
                variable.assign(np.zeros(variable.shape, variable.dtype))
