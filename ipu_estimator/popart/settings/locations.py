"""Where a session stores its tensors. Only the choice to shard them has an effect."""

from typing import Any

from ipu_estimator.popart.errors import popart_exception
from ipu_estimator.popart.settings.checked import Checked, at_least, bind_by_type, new
from ipu_estimator.popart.settings.option_types import (
    CommGroupType,
    ReplicatedTensorSharding,
    TensorStorage,
    TileSet,
    VariableRetrievalMode,
)


class CommGroup(Checked):
    """How replicas are divided into groups, such as those in which `replicatedallreduce` sums."""

    type: CommGroupType = CommGroupType.All
    replicaGroupSize: int = at_least(0, default=0)


class TensorLocation(Checked):
    """Where a tensor is stored.

    With `replicatedTensorSharding` on, the JAX devices of all replicas divide the tensor among
    them. The other attributes have no effect.

    Pass any attributes by keyword, or by position, where a value's type says which attribute it is.
    Of two `TileSet`s, the first is `loadTileSet` and the second `storageTileSet`.

    >>> location = TensorLocation(TensorStorage.OffChip, ReplicatedTensorSharding.On)
    >>> location.replicatedTensorSharding.name, location.loadTileSet.name
    ('On', 'Compute')
    """

    storage: TensorStorage
    loadTileSet: TileSet
    storageTileSet: TileSet
    replicatedTensorSharding: ReplicatedTensorSharding
    shardingDomain: CommGroup

    def __init__(self, *values: Any, **named: Any) -> None:
        defaults = {
            "storage": TensorStorage.OnChip,
            "loadTileSet": TileSet.Compute,
            "storageTileSet": TileSet.Compute,
            "replicatedTensorSharding": ReplicatedTensorSharding.Off,
            "shardingDomain": CommGroup(),
        }
        vars(self).update(bind_by_type("TensorLocation", defaults, values, named))


class TensorLocationSettings(Checked):
    """The location of all weights, all optimizer state, all accumulators or all activations.

    A tensor of fewer than `minElementsForReplicatedTensorSharding` elements is not sharded.
    `location` also takes a `TensorStorage`.
    """

    location: TensorLocation = new(TensorLocation)
    minElementsForOffChip: int = at_least(0, default=2)
    minElementsForReplicatedTensorSharding: int = at_least(0, default=8192)

    def __setattr__(self, name: str, value: Any) -> None:
        is_storage = name == "location" and isinstance(value, TensorStorage)
        super().__setattr__(name, TensorLocation(value) if is_storage else value)


class VariableSettings:
    """Which replicas share a weight. Only the defaults, one value for all replicas, are supported.

    It takes a `CommGroup` as `sharedVariableDomain`, and a `VariableRetrievalMode` as
    `retrievalMode`. Another type of group, or another mode, raises `popart_exception`.
    """

    def __init__(self, *values: Any, **named: Any) -> None:
        one = VariableRetrievalMode.OnePerGroup
        defaults = {"sharedVariableDomain": CommGroup(), "retrievalMode": one}
        group, mode = bind_by_type("VariableSettings", defaults, values, named).values()
        if group.type is not CommGroupType.All or mode is not one:
            raise popart_exception(
                "All replicas share one value of each weight, so VariableSettings must have "
                f"CommGroupType.All and VariableRetrievalMode.OnePerGroup, not {group.type} and "
                f"{mode}. For weights that differ between groups, make a session for each group."
            )
