"""The session options that tune or debug Poplar's compiler. They are checked and stored.

None of them changes what is computed, not even those that permit lower precision on an IPU.
"""

from dataclasses import KW_ONLY

from ipu_estimator.popart.settings.checked import Checked, at_least, new
from ipu_estimator.popart.settings.option_types import (
    AccumulateOuterFragmentSchedule,
    AutodiffStitchStrategy,
    BatchSerializationBatchSchedule,
    BatchSerializationMethod,
    BatchSerializationTransformContext,
)


class BatchSerializationSettings(Checked):
    """The number of parts to compute a batch in. It has no effect."""

    factor: int = at_least(0, default=0)
    concatOnVirtualGraphChange: bool = True
    concatOnExecutionPhaseChange: bool = True
    concatOnPipelineStageChange: bool = True
    transformContext: BatchSerializationTransformContext = BatchSerializationTransformContext.Fwd
    method: BatchSerializationMethod = BatchSerializationMethod.UnrollDynamic
    batchSchedule: BatchSerializationBatchSchedule = BatchSerializationBatchSchedule.Isomorphic


class AccumulateOuterFragmentSettings(Checked):
    """How to schedule the weight updates after gradient accumulation. It has no effect."""

    schedule: AccumulateOuterFragmentSchedule = AccumulateOuterFragmentSchedule.Serial
    excludedVirtualGraphs: list[int] = new(list)


class AutodiffSettings(Checked):
    """How a subgraph's backward pass gets its activations. It has no effect."""

    stitchStrategy: AutodiffStitchStrategy = AutodiffStitchStrategy.RecomputeAllNonInputs


class ReplicatedCollectivesSettings(Checked):
    """Which exchanges between replicas to merge. It has no effect."""

    prepareScheduleForMergingCollectives: bool = False
    mergeAllReduceCollectives: bool = False
    mergeReduceScatterCollectives: bool = False
    mergeAllGatherCollectives: bool = False


class DeveloperSettings(Checked):
    """Which parts of compilation are timed in the log. It has no effect."""

    timePartitionLoggerThresholdPercentage: float = 1.0


class Hints(Checked):
    """The keyword-only options of `SessionOptions` that are stored but have no effect."""

    _: KW_ONLY

    # Scheduling and outlining.
    autodiffSettings: AutodiffSettings = new(AutodiffSettings)
    delayVarUpdates: bool = True
    enableConstantFoldingOfMultipleConsumers: bool = True
    enableSerializedMatmuls: bool = True
    kahnTieBreaker: str = "greedy"
    looseThresholdAtPeak: int = 8000
    mergeVarUpdateMemThreshold: int = 1_000_000
    outlineSequenceBreakCost: float = 10_000.0
    scheduleNonWeightUpdateGradientConsumersEarly: bool = False
    stashAllTensorsInferencePipeline: bool = False
    swapLimitScheduler: int = 10**9
    timeLimitScheduler: float = 1e9
    transitiveClosureOptimizationThreshold: int = 100_000
    useLoopCandidateCreator: bool = False
    virtualGraphSplitRatios: list[float] = new(list)

    # Transfers and memory.
    bufferingDepthMap: dict[str, int] = new(dict)
    defaultBufferingDepth: int = 1
    defaultPrefetchBufferingDepth: int = 1
    enableEfficientOverlapIOTopoCons: bool = False
    enableMergeExchange: bool = True
    enableVariablesCaching: bool = True
    prefetchBufferingDepthMap: dict[str, int] = new(dict)
    rearrangeStreamsOnHost: bool = False
    replicatedCollectivesSettings: ReplicatedCollectivesSettings = new(
        ReplicatedCollectivesSettings
    )

    # Limits of an IPU. Here 64-bit types are native, and a session refuses custom operators.
    customCodeletCompileFlags: str = ""
    customCodelets: list[str] = new(list)
    enableSupportedDataTypeCasting: bool = True
    ensureFp32LossScaleTensor: bool = False
    throwIfLog2ScaleTensorNotInRange: bool = True

    # Debugging the compiler.
    developerSettings: DeveloperSettings = new(DeveloperSettings)
    enableInplaceAmbiguityChecking: bool = False
    exportPoplarComputationGraph: bool = False
    exportPoplarVertexGraph: bool = False
    finalDotOp: int = 10_000
    firstDotOp: int = 0
    serializedPoprithmsAnnealGraphsDir: str = ""
    serializedPoprithmsShiftGraphsDir: str = ""
