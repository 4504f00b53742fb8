"""Where a session stores its tensors. Only the choice to shard them has an effect."""

from dataclasses import KW_ONLY

from ipu_estimator.popart.settings.checked import Checked, new
from ipu_estimator.popart.settings.option_types import (
    ReplicatedTensorSharding,
    TensorStorage,
    TileSet,
)


class TensorLocation(Checked):
    """Where a tensor is stored.

    With `replicatedTensorSharding` on, the JAX devices of all replicas divide the tensor among
    them. The other attributes have no effect.
    """

    storage: TensorStorage = TensorStorage.OnChip
    replicatedTensorSharding: ReplicatedTensorSharding = ReplicatedTensorSharding.Off
    _: KW_ONLY
    loadTileSet: TileSet = TileSet.Compute
    storageTileSet: TileSet = TileSet.Compute
    shardingDomain: object = None


class TensorLocationSettings(Checked):
    """The location of all weights, all optimizer state or all accumulators.

    A tensor of fewer than `minElementsForReplicatedTensorSharding` elements is not sharded.
    """

    location: TensorLocation = new(TensorLocation)
    minElementsForOffChip: int = 2
    minElementsForReplicatedTensorSharding: int = 8192
