"""The enumerations that options take."""

from ipu_estimator.popart.enums import Enum


class ReductionType(Enum):
    """How to reduce a loss's elements, or the gradients of micro-batches and replicas."""

    Sum = 0
    Mean = 1
    NoReduction = 2


class MeanReductionStrategy(Enum):
    """At what point gradients are divided to average them. It does not change the update."""

    Running = 0
    Post = 1
    PostAndLoss = 2


class VirtualGraphMode(Enum):
    """How nodes are assigned to IPUs: all to one, by `virtualGraph`, automatically, or by phase."""

    Off = 0
    Manual = 1
    Auto = 2
    ExecutionPhases = 3
    PingPong = ExecutionPhases


class RecomputationType(Enum):
    """Which activations the backward pass computes again. The choice does not change results."""

    NoRecompute = 0
    Standard = 1
    NormOnly = 2
    RecomputeAll = 3
    Pipeline = 4
    NONE = NoRecompute


class SyntheticDataMode(Enum):
    """Which generated data, if any, replaces the inputs that `run` is given."""

    Off = 0
    Zeros = 1
    RandomNormal = 2
    RandomUniform = 3


class Instrumentation(Enum):
    """Which cycles are counted: those of a whole run, or each IPU's for one micro-batch."""

    Outer = 0
    Inner = 1


class TensorStorage(Enum):
    """Whether a tensor lives in an IPU's own memory."""

    OnChip = 0
    OffChip = 1


class ReplicatedTensorSharding(Enum):
    """Whether each replica holds only its share of a tensor."""

    Off = 0
    On = 1


class IrSerializationFormat(Enum):
    """The format in which a session describes its graph."""

    JSON = 0


class InitType(Enum):
    """What the `init` operator fills its tensor with."""

    NoInit = 0
    Zero = 1
    NONE = NoInit


class SubgraphCopyingStrategy(Enum):
    """When the arguments of a subgraph are copied. It has no effect."""

    OnEnterAndExit = 0
    JustInTime = 1


class MergeVarUpdateType(Enum):
    """Which weights are updated together. It has no effect."""

    Off = 0
    All = 1
    AutoLoose = 2
    AutoTight = 3
    NONE = Off


class AccumulateOuterFragmentSchedule(Enum):
    """The order of the weight updates after gradient accumulation. It has no effect."""

    Scheduler = 0
    Serial = 1
    OverlapCycleOptimized = 2
    OverlapMemoryOptimized = 3


class DotCheck(Enum):
    """A point in compilation at which to draw the graph. It has no effect."""

    Fwd0 = 0
    Fwd1 = 1
    Bwd0 = 2
    PreAlias = 3
    Final = 4


class TileSet(Enum):
    """Which of an IPU's tiles hold a tensor. It has no effect."""

    Compute = 0
    IO = 1


class ExchangeStrategy(Enum):
    """How far a transfer from or to the host overlaps with computation. It has no effect."""

    JustInTime = 0
    OverlapInnerLoop = 1
    OverlapLoops = 2
    OverlapStep = 3


class ReplicatedStreamMode(Enum):
    """Whether each replica reads its own part of an input, or all replicas get the same data."""

    Replicate = 0
    Broadcast = 1


class CommGroupType(Enum):
    """Which replicas form a group: all, consecutive ones, evenly spaced ones, or each alone."""

    All = 0
    Consecutive = 1
    Orthogonal = 2
    Ungrouped = 3


class VariableRetrievalMode(Enum):
    """Which replicas' values of a weight the host gets. Only `OnePerGroup` is supported."""

    OnePerGroup = 0
    AllReduceReplicas = 1
    AllReplicas = 2


class ExecutionPhaseIOSchedule(Enum):
    """When an execution phase loads its tensors. It has no effect."""

    Preload = 0
    OnDemand = 1


class ExecutionPhaseSchedule(Enum):
    """The order of an execution phase's weight updates. It has no effect."""

    Interleaving = 0
    Batch = 1
    BatchClusteredIO = 2


class BatchSerializationTransformContext(Enum):
    """Whether a batch is split before or after differentiation. It has no effect."""

    Fwd = 0
    Bwd = 1
    Forward = Fwd
    Backward = Bwd


class BatchSerializationMethod(Enum):
    """Whether the parts of a split batch are unrolled or looped over. It has no effect."""

    UnrollDynamic = 0
    UnrollStatic = 1
    Loop = 2


class BatchSerializationBatchSchedule(Enum):
    """The order of work among the parts of a split batch. It has no effect."""

    Scheduler = 0
    Isomorphic = 1
    OverlapOnIo = 2
    OverlapOnCompute = 3


class AutodiffStitchStrategy(Enum):
    """Whether a subgraph's activations are returned or computed again. It has no effect."""

    RecomputeMinimal = 0
    RecomputeAllNonInputs = 1
    AddFwdOutputs = 2
    SafeAddFwdOutputs = 3
