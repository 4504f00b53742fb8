"""The names of `tf.estimator.tpu`, and the ops of `tf.tpu` that its models use."""

from typing import Any

import numpy as np
import tensorflow as tf

from ipu_estimator.aliases import publish
from ipu_estimator.tensorflow.estimator.tpu_config import (
    InputPipelineConfig,
    RunConfig,
    TPUClusterResolver,
    TPUConfig,
)
from ipu_estimator.tensorflow.estimator.tpu_estimator import TPUEstimator, TPUEstimatorSpec
from ipu_estimator.tensorflow.ipu import collectives
from ipu_estimator.tensorflow.private.distribute import replace_tpu_sum, tpu_shard_count


def cross_replica_sum(x: Any, group_assignment: Any = None, name: str | None = None) -> Any:
    """Returns the sum of `x` over all replicas, or within this replica's group.

    The sum of `IndexedSlices` over all replicas is sparse too.

    Args:
        group_assignment: A list of the replicas in each group. All groups have one size.
    """
    if group_assignment is None and isinstance(x, tf.IndexedSlices):
        return collectives.sum_of_gradients([x])[0]
    if group_assignment is None:
        return collectives.cross_replica_sum(x, name=name)
    groups, count = np.asarray(tf.get_static_value(group_assignment)), tpu_shard_count()
    if groups.ndim != 2 or sorted(groups.flat) != list(range(count)):
        raise ValueError(
            f"`group_assignment` must be a constant that puts each of the {count} replicas in one "
            f"group, got {group_assignment!r:.80}."
        )
    group_of = np.argsort(groups, axis=None) // groups.shape[1]
    members = tf.gather(groups[group_of], collectives.replication_index())
    return tf.reduce_sum(tf.gather(collectives.all_gather(x, count), members), 0, name=name)


def install() -> None:
    """Publishes the names."""
    classes = InputPipelineConfig, RunConfig, TPUConfig, TPUEstimator, TPUEstimatorSpec
    publish("tensorflow.compat.v1.estimator.tpu", *classes)
    publish("tensorflow.compat.v1.tpu", cross_replica_sum)
    replace_tpu_sum(cross_replica_sum)
    publish("tensorflow.distribute.cluster_resolver", TPUClusterResolver)  # `import` gives a copy.
    for root in (tf, tf.compat.v1, tf.compat.v2):
        publish(root.distribute.cluster_resolver.__name__, TPUClusterResolver)
