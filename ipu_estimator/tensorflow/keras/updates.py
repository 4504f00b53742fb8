"""Makes a model's optimizers update its weights once for several steps."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
import tensorflow as tf

import ipu_ops
from ipu_estimator.tensorflow.graphs.markers import has_runtime, runtime_call
from ipu_estimator.tensorflow.ipu.accumulation import AccumulatingOptimizer, merged_gradients
from ipu_estimator.tensorflow.ipu.optimizers import Applier, CrossReplicaOptimizer
from ipu_estimator.tensorflow.ipu.pipelining import accumulate_in_pipeline
from ipu_estimator.tensorflow.ipu.slices import map_values
from ipu_estimator.tensorflow.ipu.updates import GradsAndVars, GraphUpdate
from ipu_estimator.tensorflow.keras.options import Accumulation, Method
from ipu_estimator.tensorflow.keras.patching import around_method
from ipu_ops.contexts import setting
from ipu_ops.extend import StepContext
from ipu_ops.optimizers import GradientAccumulationOptimizerV2

Apply: TypeAlias = Callable[[GradsAndVars], Any]

_last_replicas = contextvars.ContextVar[Any]("last_replicas", default=None)


def averaging(apply: Apply) -> Apply:
    """Returns a function that gives `apply` the replicas' mean gradients, and not their sums."""
    return CrossReplicaOptimizer(Applier(apply)).apply_gradients


def accumulate(
    pairs: GradsAndVars, inner: Applier, accumulation: Accumulation, *, in_pipeline: bool = False
) -> Any:
    """Adds one step's gradients to those that `inner` gets every `accumulation.count` steps."""

    def narrowed(totals: GradsAndVars) -> Any:
        cast = [(g if g is None else tf.cast(g, var.dtype), var) for g, var in totals]
        done = inner.apply_gradients(cast)
        return tf.no_op() if done is None else done

    if accumulation.method is Method.SUM and has_runtime():
        (weight,) = runtime_call(_step_weight, like=[tf.ones([])], name="step_weight").outputs

        def weighted(gradient: Any) -> Any:
            return map_values(lambda x: x * tf.cast(weight, x.dtype), gradient)

        pairs = [(g if g is None else weighted(g), var) for g, var in merged_gradients(pairs)]
    update = Applier(narrowed, inner.reduces_first)
    update = CrossReplicaOptimizer(update) if accumulation.normalizes else update
    return _Accumulator(update, accumulation, in_pipeline).apply_gradients(pairs)


def ending_on(replicas: Any) -> contextlib.AbstractContextManager[None]:
    """Returns the context for tracing a step of an update in which some replicas lack a batch.

    The runtime then accumulates each step's mean gradient. So that the update still gets the sum
    over all batches, each step is weighted by its number of replicas.

    Args:
        replicas: The number of replicas in the last step, over which the optimizer sums.
    """
    return setting(_last_replicas, replicas)


def _step_weight() -> list[Any]:
    one, last = jnp.float32(1), _last_replicas.get()
    return [one if last is None else ipu_ops.cross_replica_sum(one) / last]


class _Accumulator(AccumulatingOptimizer):
    def __init__(self, opt: Any, accumulation: Accumulation, in_pipeline: bool) -> None:
        wrap: Any = functools.partial(_RuntimeAccumulator, accumulation, in_pipeline)
        super().__init__(opt, wrap, "accumulation")
        self._dtype = accumulation.dtype


class _RuntimeAccumulator(NamedTuple):
    """Leaves the accumulation to the runtime's pipeline, or to its accumulating optimizer."""

    accumulation: Accumulation
    in_pipeline: bool
    update: GraphUpdate
    dtype: Any = None

    def apply_gradients(self, pairs: GradsAndVars, captured: Sequence[Any]) -> None:
        if self.in_pipeline and StepContext.current().micro_batch:
            accumulate_in_pipeline(self.update, self.dtype, pairs, captured=captured)
            return
        # An optimizer that is made in the trace has the same buffers for every shape of batch.
        GradientAccumulationOptimizerV2(
            self.update,
            self.accumulation.count,
            replicated_optimizer_state_sharding=self.accumulation.shards_state,
            dtype=self.dtype,
            reduction_method=self.accumulation.method,
        ).apply_gradients(pairs, captured=captured)


@contextlib.contextmanager
def intercepting(
    model: tf.keras.Model, handle: Callable[[GradsAndVars, Applier], Any]
) -> Iterator[None]:
    """Makes `apply_gradients` call `handle(pairs, applier)`, for each optimizer of a model.

    Those are the optimizers among its attributes. One that another of them calls is left alone.
    """
    found = list(_optimizers_in(vars(model)))
    waiting = {id(optimizer) for optimizer in found}

    def apply_gradients(method: Any, optimizer: Any, /, *args: Any, **options: Any) -> Any:
        if id(optimizer) not in waiting:
            return method(optimizer, *args, **options)
        pairs, *rest = args or [options.pop("grads_and_vars")]
        waiting.clear()
        is_summing = _sums_first(optimizer) and not (rest or options)
        applier = Applier(lambda totals: method(optimizer, totals, *rest, **options), is_summing)
        result = handle(list(pairs), applier)
        waiting.update(map(id, found))
        return result

    with contextlib.ExitStack() as patches:
        for kind in set(map(type, found)):
            patches.enter_context(around_method(kind, "apply_gradients", apply_gradients))
        yield


def _sums_first(optimizer: Any) -> bool:
    """Keras's own optimizers start by summing the gradients over a strategy's replicas."""
    parts = type(optimizer), getattr(optimizer, "gradient_aggregator", type(optimizer))
    return all(getattr(part, "__module__", "").startswith("tf_keras.") for part in parts)


def _optimizers_in(value: Any) -> Iterator[Any]:
    if hasattr(type(value), "apply_gradients"):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _optimizers_in(item)
