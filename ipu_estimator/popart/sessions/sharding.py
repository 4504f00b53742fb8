"""Replicated tensor sharding: the tensors of which each replica's device holds only a part."""

from ipu_estimator.popart.sessions.job import Job
from ipu_estimator.popart.settings.checked import converted
from ipu_estimator.popart.settings.locations import TensorLocation
from ipu_estimator.popart.settings.option_types import ReplicatedTensorSharding
from ipu_ops.extend import Category, shard_across_replicas


def shard_tensors(job: Job) -> None:
    """Marks the tensors that the session's options ask to shard. Call it in the trace."""
    options, weights = job.options, job.weights
    overrides = {
        id: converted(f"tensorLocationSettingsOverride[{id!r}]", TensorLocation, location)
        for id, location in options.tensorLocationSettingsOverride.items()
    }
    for id, variable in weights.stateful.items():
        settings = options.optimizerStateTensorLocationSettings
        settings = options.weightTensorLocationSettings if id in weights.variables else settings
        if id in overrides:
            if _is_sharded(overrides[id]):
                shard_across_replicas(variable)
        elif _is_sharded(settings.location):
            least = settings.minElementsForReplicatedTensorSharding
            shard_across_replicas(variable, min_elements=least)
    if _is_sharded((settings := options.accumulatorTensorLocationSettings).location):
        least = settings.minElementsForReplicatedTensorSharding
        shard_across_replicas(Category.ACCUMULATORS, min_elements=least)


def _is_sharded(location: TensorLocation) -> bool:
    return location.replicatedTensorSharding is ReplicatedTensorSharding.On
