"""The enumerations that options take."""

from ipu_estimator.popart.enums import Enum


class ReductionType(Enum):
    """How a loss joins its elements, or training the gradients of micro-batches and replicas."""

    Sum = 0
    Mean = 1
    NoReduction = 2


class MeanReductionStrategy(Enum):
    """Where a mean of gradients is divided. The update is the same."""

    Running = 0
    Post = 1
    PostAndLoss = 2


class VirtualGraphMode(Enum):
    """How nodes are placed on IPUs: all on one, by their tags, by cost, or by their phases."""

    Off = 0
    Manual = 1
    Auto = 2
    ExecutionPhases = 3
    PingPong = ExecutionPhases


class RecomputationType(Enum):
    """Which activations the backward pass computes again. Results are the same."""

    NoRecompute = 0
    Standard = 1
    NormOnly = 2
    RecomputeAll = 3
    Pipeline = 4
    NONE = NoRecompute


class SyntheticDataMode(Enum):
    """What inputs are made on the device, in place of those from the host."""

    Off = 0
    Zeros = 1
    RandomNormal = 2
    RandomUniform = 3


class Instrumentation(Enum):
    """Whose cycles are counted: those of a whole run, or of each IPU's part of one batch."""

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
    """A hint: when the arguments of a subgraph are copied."""

    OnEnterAndExit = 0
    JustInTime = 1


class MergeVarUpdateType(Enum):
    """A hint: which weights are updated together."""

    Off = 0
    All = 1
    AutoLoose = 2
    AutoTight = 3
    NONE = Off


class AccumulateOuterFragmentSchedule(Enum):
    """A hint: the order of the updates that follow accumulation."""

    Scheduler = 0
    Serial = 1
    OverlapCycleOptimized = 2
    OverlapMemoryOptimized = 3


class DotCheck(Enum):
    """A hint: a point in compilation at which to draw the graph."""

    Fwd0 = 0
    Fwd1 = 1
    Bwd0 = 2
    PreAlias = 3
    Final = 4


class TileSet(Enum):
    """A hint: which of an IPU's tiles hold a tensor."""

    Compute = 0
    IO = 1


class ExecutionPhaseIOSchedule(Enum):
    """A hint: when a phase loads its tensors."""

    Preload = 0
    OnDemand = 1


class ExecutionPhaseSchedule(Enum):
    """A hint: the order of a phase's updates."""

    Interleaving = 0
    Batch = 1
    BatchClusteredIO = 2


class BatchSerializationTransformContext(Enum):
    """A hint: whether a batch is cut before or after the backward pass is made."""

    Fwd = 0
    Bwd = 1
    Forward = Fwd
    Backward = Bwd


class BatchSerializationMethod(Enum):
    """A hint: whether the parts of a batch are unrolled or looped over."""

    UnrollDynamic = 0
    UnrollStatic = 1
    Loop = 2


class BatchSerializationBatchSchedule(Enum):
    """A hint: the order of work among the parts of a batch."""

    Scheduler = 0
    Isomorphic = 1
    OverlapOnIo = 2
    OverlapOnCompute = 3


class AutodiffStitchStrategy(Enum):
    """A hint: whether a subgraph's activations are returned or computed again."""

    RecomputeMinimal = 0
    RecomputeAllNonInputs = 1
    AddFwdOutputs = 2
    SafeAddFwdOutputs = 3
