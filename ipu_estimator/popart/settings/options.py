"""A session's options."""

from dataclasses import field
from typing import Any

from ipu_estimator.popart.errors import popart_exception
from ipu_estimator.popart.settings.checked import Checked, converted
from ipu_estimator.popart.settings.option_types import (
    AccumulateOuterFragmentSchedule,
    Instrumentation,
    MeanReductionStrategy,
    MergeVarUpdateType,
    RecomputationType,
    ReductionType,
    ReplicatedTensorSharding,
    SubgraphCopyingStrategy,
    SyntheticDataMode,
    TensorStorage,
    VirtualGraphMode,
)


class TensorLocation(Checked):
    """Where a tensor is kept on an IPU system."""

    storage: TensorStorage = TensorStorage.OnChip
    replicatedTensorSharding: ReplicatedTensorSharding = ReplicatedTensorSharding.Off


class TensorLocationSettings(Checked):
    """Where the tensors of one kind are kept, if they are large enough."""

    location: TensorLocation = field(default_factory=TensorLocation)
    minElementsForOffChip: int = 2
    minElementsForReplicatedTensorSharding: int = 8192


class ExecutionPhaseSettings(Checked):
    """The number of execution phases, and of the IPUs that they alternate over."""

    phases: int = 0
    stages: int = 2


class BatchSerializationSettings(Checked):
    """A hint: the number of parts to compute a batch in."""

    factor: int = 0


class AccumulateOuterFragmentSettings(Checked):
    """A hint: how to schedule the updates that follow accumulation."""

    schedule: AccumulateOuterFragmentSchedule = AccumulateOuterFragmentSchedule.Serial
    excludedVirtualGraphs: list[int] = field(default_factory=list)


def _new(kind: Any) -> Any:
    return field(default_factory=kind)


class SessionOptions(Checked):
    """The options of a session, which copies them when it is made.

    The spellings of older releases show through the current ones, in any order of assignment.

    >>> options = SessionOptions()
    >>> options.enableVirtualGraphs = True
    >>> options.virtualGraphMode.name
    'Manual'
    """

    # These change results.
    enableGradientAccumulation: bool = False
    accumulationFactor: int = 1
    enableReplicatedGraphs: bool = False
    replicatedGraphCount: int = 1
    accumulationAndReplicationReductionType: ReductionType = ReductionType.Sum
    accumulationReductionType: ReductionType = field(default=ReductionType.Sum, kw_only=True)
    meanAccumulationAndReplicationReductionStrategy: MeanReductionStrategy = (
        MeanReductionStrategy.Post
    )
    enablePipelining: bool = False
    groupNormStridedChannelGrouping: bool = False
    constantWeights: bool = True
    enableFloatingPointChecks: bool = False
    compileEngine: bool = True
    disableGradAccumulationTensorStreams: bool = False

    # What `virtualGraphMode` and `syntheticDataMode` are worked out from.
    _virtual_graph_mode: VirtualGraphMode = VirtualGraphMode.Off
    enableVirtualGraphs: bool = False
    autoVirtualGraph: bool = False
    _synthetic_data_mode: SyntheticDataMode = SyntheticDataMode.Off
    ignoreData: bool = False

    # On an IPU, these change rounding.
    enableStochasticRounding: bool = False
    partialsTypeMatMuls: str = ""
    convolutionOptions: dict[str, str] = _new(dict)
    enableStableNorm: bool = False
    enableNonStableSoftmax: bool = False

    # These change memory use, cycle counts or reports.
    autoRecomputation: RecomputationType = RecomputationType.NoRecompute
    instrumentWithHardwareCycleCounter: bool = False
    hardwareInstrumentations: set[Instrumentation] = _new(lambda: {Instrumentation.Outer})
    engineOptions: dict[str, str] = _new(dict)
    executionPhaseSettings: ExecutionPhaseSettings = _new(ExecutionPhaseSettings)

    # On an IPU these would too, but here they are hints.
    explicitRecomputation: bool = False
    reportOptions: dict[str, str] = _new(dict)
    weightTensorLocationSettings: TensorLocationSettings = _new(TensorLocationSettings)
    optimizerStateTensorLocationSettings: TensorLocationSettings = _new(TensorLocationSettings)
    activationTensorLocationSettings: TensorLocationSettings = _new(TensorLocationSettings)
    accumulatorTensorLocationSettings: TensorLocationSettings = _new(TensorLocationSettings)

    # These are hints to Poplar.
    enableOutlining: bool = True
    outlineThreshold: float = 1.0
    enableOutliningCopyCostPruning: bool = True
    subgraphCopyingStrategy: SubgraphCopyingStrategy = SubgraphCopyingStrategy.OnEnterAndExit
    enableGroupedMatmuls: bool = False
    aliasZeroCopy: bool = False
    batchSerializationSettings: BatchSerializationSettings = _new(BatchSerializationSettings)
    accumulateOuterFragmentSettings: AccumulateOuterFragmentSettings = _new(
        AccumulateOuterFragmentSettings
    )
    mergeVarUpdate: MergeVarUpdateType = MergeVarUpdateType.Off
    decomposeGradSum: bool = False
    enableExplicitMainLoops: bool = False
    useHostCopyOps: bool = False
    enablePrefetchDatastreams: bool = True
    rearrangeAnchorsOnHost: bool = True
    groupHostSync: bool = False
    numIOTiles: int = 0
    enableFullyConnectedPass: bool = True
    lstmOptions: dict[str, str] = _new(dict)
    matmulOptions: dict[str, str] = _new(dict)
    gclOptions: dict[str, str] = _new(dict)
    opxAliasChecking: bool = False
    opxModifyChecking: bool = False
    strictOpVersions: bool = True
    enableEngineCaching: bool = False
    cachePath: str = "session_cache"
    logDir: str = ""
    logging: dict[str, str] = _new(dict)
    dotChecks: set[Any] = _new(set)
    dotOpNames: bool = False
    separateCallOpPdfs: bool = True

    @property
    def virtualGraphMode(self) -> VirtualGraphMode:
        if self._virtual_graph_mode is VirtualGraphMode.Off and self.enableVirtualGraphs:
            return VirtualGraphMode.Auto if self.autoVirtualGraph else VirtualGraphMode.Manual
        return self._virtual_graph_mode

    @virtualGraphMode.setter
    def virtualGraphMode(self, mode: VirtualGraphMode) -> None:
        self._virtual_graph_mode = converted("virtualGraphMode", VirtualGraphMode, mode)

    @property
    def syntheticDataMode(self) -> SyntheticDataMode:
        if self._synthetic_data_mode is SyntheticDataMode.Off and self.ignoreData:
            return SyntheticDataMode.Zeros
        return self._synthetic_data_mode

    @syntheticDataMode.setter
    def syntheticDataMode(self, mode: SyntheticDataMode) -> None:
        self._synthetic_data_mode = converted("syntheticDataMode", SyntheticDataMode, mode)

    @property
    def pingPongPhases(self) -> int:
        """The older name of `executionPhaseSettings.phases`."""
        return self.executionPhaseSettings.phases

    @pingPongPhases.setter
    def pingPongPhases(self, phases: int) -> None:
        self.executionPhaseSettings.phases = phases

    def _check(self, name: str, value: Any) -> None:
        if name in ("accumulationFactor", "replicatedGraphCount") and value < 1:
            raise popart_exception(f"{name} must be at least 1, got {value}.")
        if value is ReductionType.NoReduction:
            raise popart_exception(f"{name} must be Sum or Mean, got NoReduction.")
