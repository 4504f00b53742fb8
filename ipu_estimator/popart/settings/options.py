"""A session's options."""

from dataclasses import KW_ONLY, field
from typing import Any

from ipu_estimator.popart.errors import popart_exception
from ipu_estimator.popart.settings.checked import Checked, at_least, converted, new
from ipu_estimator.popart.settings.hints import (
    AccumulateOuterFragmentSettings,
    BatchSerializationSettings,
    Hints,
)
from ipu_estimator.popart.settings.locations import TensorLocation, TensorLocationSettings
from ipu_estimator.popart.settings.option_types import (
    ExecutionPhaseIOSchedule,
    ExecutionPhaseSchedule,
    Instrumentation,
    MeanReductionStrategy,
    MergeVarUpdateType,
    RecomputationType,
    ReductionType,
    SubgraphCopyingStrategy,
    SyntheticDataMode,
    VirtualGraphMode,
)

_ONE_PROCESS = "Run all replicas in one session, with `replicatedGraphCount`."
_FIXED_SCALING = "Set the optimizer's `lossScaling`, which `updateOptimizerFromHost` can change."

# The options that must keep their defaults, and what to do instead.
_UNSUPPORTED = {
    "enableDistributedReplicatedGraphs": _ONE_PROCESS,
    "globalReplicaOffset": _ONE_PROCESS,
    "hostAllReduce": _ONE_PROCESS,
    "hostAllReduceRemoteBuffer": _ONE_PROCESS,
    "hostWeightUpdate": _ONE_PROCESS,
    "enableAutomaticLossScaling": _FIXED_SCALING,
    "enableLoadAndOffloadRNGState": "Restart the random stream with `setRandomSeed`.",
    "createImplicitPipeliningFwdOnlyProgram": "Make an InferenceSession of the same model.",
    "updatableNamedBuffers": "Change initializers with `writeWeights` and `weightsFromHost`.",
}


class ExecutionPhaseSettings(Checked):
    """Splits a model into `phases` consecutive parts, which take turns on `stages` IPUs."""

    phases: int = at_least(0, default=0)
    stages: int = at_least(1, default=2)
    weightIOSchedule: ExecutionPhaseIOSchedule = ExecutionPhaseIOSchedule.Preload
    activationIOSchedule: ExecutionPhaseIOSchedule = ExecutionPhaseIOSchedule.Preload
    optimizerStateIOSchedule: ExecutionPhaseIOSchedule = ExecutionPhaseIOSchedule.OnDemand
    accumulatorIOSchedule: ExecutionPhaseIOSchedule = ExecutionPhaseIOSchedule.Preload
    schedule: ExecutionPhaseSchedule = ExecutionPhaseSchedule.Interleaving


class AutomaticLossScalingSettings(Checked):
    """Settings for automatic loss scaling, which is not supported. Enabling it raises an error."""

    enabled: bool = False
    toTrackTensors: object = None
    binEdgeLocation: float = 0.125
    thresholdUpperCountProportion: float = 1e-7
    updatePeriod: int = 1
    gradientTensorTrackingMethod: object = None

    def _check(self, name: str, value: Any) -> None:
        if name == "enabled" and value:
            raise popart_exception(f"Automatic loss scaling is not supported. {_FIXED_SCALING}")


class SessionOptions(Hints):
    """The options of a session. Changing them does not affect a session that already exists.

    Setting an option of an older PopART release also sets the option that replaced it.

    >>> options = SessionOptions()
    >>> options.enableVirtualGraphs = True
    >>> options.virtualGraphMode.name
    'Manual'
    """

    # These change results.
    enableGradientAccumulation: bool = False
    accumulationFactor: int = at_least(1, default=1)
    enableReplicatedGraphs: bool = False
    replicatedGraphCount: int = at_least(1, default=1)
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

    # The properties `virtualGraphMode` and `syntheticDataMode` are computed from these.
    _virtual_graph_mode: VirtualGraphMode = VirtualGraphMode.Off
    enableVirtualGraphs: bool = False
    autoVirtualGraph: bool = False
    _synthetic_data_mode: SyntheticDataMode = SyntheticDataMode.Off
    ignoreData: bool = False

    enableStochasticRounding: bool = False

    # These permit lower precision on an IPU, and have no effect here.
    partialsTypeMatMuls: str = ""
    convolutionOptions: dict[str, str] = new(dict)
    enableStableNorm: bool = False
    enableNonStableSoftmax: bool = False

    # These change memory use, cycle counts or reports.
    autoRecomputation: RecomputationType = RecomputationType.NoRecompute
    instrumentWithHardwareCycleCounter: bool = False
    hardwareInstrumentations: set[Instrumentation] = new(lambda: {Instrumentation.Outer})
    engineOptions: dict[str, str] = new(dict)
    executionPhaseSettings: ExecutionPhaseSettings = new(ExecutionPhaseSettings)

    # These change memory use or reports on an IPU, and have no effect here.
    explicitRecomputation: bool = False
    reportOptions: dict[str, str] = new(dict)

    # These can shard tensors, except that activations already belong to one replica each.
    weightTensorLocationSettings: TensorLocationSettings = new(TensorLocationSettings)
    optimizerStateTensorLocationSettings: TensorLocationSettings = new(TensorLocationSettings)
    activationTensorLocationSettings: TensorLocationSettings = new(TensorLocationSettings)
    accumulatorTensorLocationSettings: TensorLocationSettings = new(TensorLocationSettings)

    # These tune Poplar's compiler, and have no effect here.
    enableOutlining: bool = True
    outlineThreshold: float = 1.0
    enableOutliningCopyCostPruning: bool = True
    subgraphCopyingStrategy: SubgraphCopyingStrategy = SubgraphCopyingStrategy.OnEnterAndExit
    enableGroupedMatmuls: bool = False
    aliasZeroCopy: bool = False
    batchSerializationSettings: BatchSerializationSettings = new(BatchSerializationSettings)
    accumulateOuterFragmentSettings: AccumulateOuterFragmentSettings = new(
        AccumulateOuterFragmentSettings
    )
    mergeVarUpdate: MergeVarUpdateType = MergeVarUpdateType.Off
    decomposeGradSum: bool = False
    enableExplicitMainLoops: bool = False
    useHostCopyOps: bool = False
    enablePrefetchDatastreams: bool = True
    rearrangeAnchorsOnHost: bool = True
    groupHostSync: bool = False
    numIOTiles: int = at_least(0, default=0)
    enableFullyConnectedPass: bool = True
    lstmOptions: dict[str, str] = new(dict)
    matmulOptions: dict[str, str] = new(dict)
    gclOptions: dict[str, str] = new(dict)
    opxAliasChecking: bool = False
    opxModifyChecking: bool = False
    strictOpVersions: bool = True
    enableEngineCaching: bool = False
    cachePath: str = "session_cache"
    logDir: str = ""
    logging: dict[str, str] = new(dict)
    dotChecks: set[Any] = new(set)
    dotOpNames: bool = False
    separateCallOpPdfs: bool = True

    _: KW_ONLY
    tensorLocationSettingsOverride: dict[str, TensorLocation] = new(dict)
    disableOptimizerStateTensorStreams: bool = False
    compilationProgressLogger: object = None
    compilationProgressTotal: int = 100

    # These features are not supported, so the options must keep their defaults.
    enableDistributedReplicatedGraphs: bool = False
    globalReplicationFactor: int = 1  # As in PopART, it counts only if the above is on.
    globalReplicaOffset: int = 0
    hostAllReduce: bool = False
    hostAllReduceRemoteBuffer: bool = False
    hostWeightUpdate: bool = False
    automaticLossScalingSettings: AutomaticLossScalingSettings = new(AutomaticLossScalingSettings)
    enableAutomaticLossScaling: bool = False
    enableLoadAndOffloadRNGState: bool = False
    createImplicitPipeliningFwdOnlyProgram: bool = False
    updatableNamedBuffers: list[str] = new(list)

    def enableExplicitIR(self, enable: bool) -> None:
        """Sets `useHostCopyOps`, `enableExplicitMainLoops` and `explicitRecomputation` together.

        These options tune PopART's compiler, and have no effect here.
        """
        self.useHostCopyOps = self.enableExplicitMainLoops = self.explicitRecomputation = enable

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

    @property
    def batchSerializationFactor(self) -> int:
        """The older name of `batchSerializationSettings.factor`."""
        return self.batchSerializationSettings.factor

    @batchSerializationFactor.setter
    def batchSerializationFactor(self, factor: int) -> None:
        self.batchSerializationSettings.factor = factor

    def _check(self, name: str, value: Any) -> None:
        if name == "compilationProgressLogger" and not (value is None or callable(value)):
            raise TypeError(f"{name} must be a function of two integers, got {value!r:.80}.")
        if name in _UNSUPPORTED and value:
            raise popart_exception(f"The option `{name}` is not supported. {_UNSUPPORTED[name]}")
        if value is ReductionType.NoReduction:
            raise popart_exception(f"{name} must be Sum or Mean, got NoReduction.")
