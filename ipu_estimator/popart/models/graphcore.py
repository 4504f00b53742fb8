"""`builder.aiGraphcore`: the calls that add Graphcore's own operators."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from ipu_estimator.popart.enums import Enum
from ipu_estimator.popart.errors import check_type, popart_exception
from ipu_estimator.popart.keywords import old_debug_keywords
from ipu_estimator.popart.models.checks import check_count
from ipu_estimator.popart.models.tensor_info import element_type
from ipu_estimator.popart.settings.option_types import ReductionType
from ipu_ops.onnx.registry import GRAPHCORE

if TYPE_CHECKING:
    from ipu_estimator.popart.models.builder import Builder

T = TypeVar("T")
Ids = Sequence[str]
Ints = Sequence[int]


class ScatterReduction(Enum):
    """How `scatterreduce` combines the elements that share an index."""

    Sum = 0
    Max = 1
    Min = 2
    Mul = 3
    NoReduction = 4


class CommGroupType(Enum):
    """Which replicas form a group: all, neighbours, evenly spaced ones, or each by itself."""

    All = 0
    Consecutive = 1
    Orthogonal = 2
    Ungrouped = 3


@dataclasses.dataclass
class CommGroup:
    """The groups of replicas for `replicatedallreduce`."""

    type: CommGroupType = CommGroupType.All
    replicaGroupSize: int = 0


def _plain(op_type: str, inputs: int) -> Any:
    """The call for an operator that has one output and no attributes."""

    def add(self: "AiGraphcore", args: Ids, debugContext: Any = "") -> str:
        return self._add(op_type, args, inputs, debugContext)[0]

    add.__name__, add.__doc__ = op_type.lower(), f"Adds Graphcore's `{op_type}`."
    add.__qualname__ = f"AiGraphcore.{add.__name__}"
    return add


def _missing(name: str, instead: str) -> Any:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise popart_exception(f"aiGraphcore.{name} is not supported. {instead}.")

    return refuse


def _with_old_keywords(cls: type[T]) -> type[T]:
    for name, call in list(vars(cls).items()):
        if not name.startswith("_"):
            setattr(cls, name, old_debug_keywords(call))
    return cls


@_with_old_keywords
class AiGraphcore:
    """Adds operators of the domain `ai.graphcore` to a builder's graph.

    A call takes a list of tensor ids, and returns the output's id, or a list if the operator has
    several. docs/popart-operators.md says what each computes.
    """

    def __init__(self, builder: "Builder") -> None:
        self._builder = builder

    atan2 = _plain("Atan2", 2)
    bitwiseand = _plain("BitwiseAnd", 2)
    bitwisenot = _plain("BitwiseNot", 1)
    bitwiseor = _plain("BitwiseOr", 2)
    bitwisexnor = _plain("BitwiseXnor", 2)
    bitwisexor = _plain("BitwiseXor", 2)
    copyvarupdate = _plain("CopyVarUpdate", 2)
    detach = _plain("Detach", 1)
    expm1 = _plain("Expm1", 1)
    fmod = _plain("Fmod", 2)
    gelu = _plain("Gelu", 1)
    geluerf = _plain("GeluErf", 1)
    log1p = _plain("Log1p", 1)
    nop = _plain("Nop", 1)
    remainder = _plain("Remainder", 2)
    round = _plain("Round", 1)
    swish = _plain("Swish", 1)
    ctcbeamsearchdecoder = _missing(
        "ctcbeamsearchdecoder", "Anchor the log-probabilities and decode them on the host"
    )
    packedDataBlock = _missing("packedDataBlock", "Unpack the sequences with sequenceslice")

    def identityloss(
        self, args: Ids, reduction: ReductionType = ReductionType.Mean, debugContext: Any = ""
    ) -> str:
        """`x`, reduced over all its elements."""
        return self._add("IdentityLoss", args, 1, debugContext, reduction=_spelled(reduction))[0]

    def l1loss(
        self,
        args: Ids,
        lambda_: float,
        reduction: ReductionType = ReductionType.Mean,
        debugContext: Any = "",
    ) -> str:
        """`lambda_ * abs(x)`, reduced over all its elements."""
        attributes: dict[str, Any] = {"lambda": float(lambda_), "reduction": _spelled(reduction)}
        return self._add("L1", args, 1, debugContext, **attributes)[0]

    def nllloss(
        self,
        args: Ids,
        reduction: ReductionType = ReductionType.Mean,
        ignoreIndex: int | None = None,
        inputIsLogProbability: bool = False,
        debugContext: Any = "",
    ) -> str:
        """`-log(p[label])` of `[p, labels]`, where `p` holds probabilities with classes last."""
        attributes: dict[str, Any] = {
            "reduction": _spelled(reduction),
            "ignoreIndex": ignoreIndex,
            "inputIsLogProbability": int(inputIsLogProbability),
        }
        return self._add("Nll", args, 2, debugContext, **attributes)[0]

    def ctcloss(
        self,
        args: Ids,
        reduction: ReductionType = ReductionType.Mean,
        blank: int = 0,
        outDataType: str = "UNDEFINED",
        debugContext: Any = "",
    ) -> str:
        """The CTC loss of `[logp[T, N, C], targets[N, S], lengths[N], target_lengths[N]]`."""
        attributes: dict[str, Any] = {
            "reduction": _spelled(reduction),
            "blank": blank,
            "outDataType": element_type(outDataType),
        }
        return self._add("Ctc", args, 4, debugContext, **attributes)[0]

    def groupnormalization(
        self, args: Ids, num_groups: int, epsilon: float = 1e-5, debugContext: Any = ""
    ) -> list[str]:
        """Takes `[x, scale, bias]`, and gives `[y, mean, inverse standard deviation]`."""
        attributes = {"num_groups": num_groups, "epsilon": float(epsilon)}
        return self._add("GroupNormalization", args, 3, debugContext, 3, **attributes)

    def lstm(self, args: Ids, outputFullSequence: int = 1, debugContext: Any = "") -> list[str]:
        """Takes `[x, weights, bias?, state?, lengths?]`, and gives `[y, final cell state]`."""
        full = int(outputFullSequence)
        return self._add("LSTM", args, (2, 5), debugContext, 2, output_full_sequence=full)

    def multiconv(
        self,
        args: Sequence[Ids],
        dilations: Sequence[Ints] = (),
        inDilations: Sequence[Ints] = (),
        pads: Sequence[Ints] = (),
        outPads: Sequence[Ints] = (),
        strides: Sequence[Ints] = (),
        availableMemoryProportions: Any = (),
        partialsTypes: Any = (),
        planType: Any = None,
        perConvReservedTiles: Any = None,
        cycleBackOff: Any = None,
        enableConvDithering: Any = (),
        debugContext: Any = "",
    ) -> list[str]:
        """Convolves each `[x, w, bias?]`. The arguments after `strides` have no effect."""
        convolutions = [self._counted("MultiConv", ids, (2, 3)) for ids in args]
        inputs = [name for ids in convolutions for name in (*ids, "")[:3]]  # "" skips the bias.
        lists = {"dilations": dilations, "inDilations": inDilations, "strides": strides}
        lists |= {"pads": pads, "outPads": outPads}
        joined = {name: [n for row in rows for n in row] or None for name, rows in lists.items()}
        count = len(args)
        return self._add(
            "MultiConv", inputs, len(inputs), debugContext, count, numConvs=count, **joined
        )

    def scale(self, args: Ids, scale: float, debugContext: Any = "") -> str:
        """`scale * x`."""
        return self._add("Scale", args, 1, debugContext, scale=float(scale))[0]

    def scaledadd(
        self, args: Ids, scale0: float = 1.0, scale1: float = 1.0, debugContext: Any = ""
    ) -> str:
        """`scale0 * a + scale1 * b`. A third and a fourth input replace the scales."""
        scales = {"scale0": float(scale0), "scale1": float(scale1)}
        return self._add("ScaledAdd", args, (2, 4), debugContext, 1, **scales)[0]

    def shapeddropout(
        self, args: Ids, shape: Ints, ratio: float = 0.5, debugContext: Any = ""
    ) -> str:
        """Dropout with a mask of `shape`, which is broadcast."""
        return self._add("ShapedDropout", args, 1, debugContext, shape=shape, ratio=float(ratio))[0]

    def init(
        self,
        shape: Ints,
        data_type: Any,
        init_type: Any,
        batch_axis: Any = -1,
        debugContext: Any = "",
    ) -> str:
        """A tensor of zeros."""
        if isinstance(batch_axis, str):  # PopART has a second form, without the axis.
            batch_axis, debugContext = -1, batch_axis
        types = {"data_type": element_type(data_type), "init_type": int(init_type)}
        return self._add(
            "Init", [], 0, debugContext, 1, shape=shape, batch_axis=batch_axis, **types
        )[0]

    def reshape(self, arg: str, shape: Ints, debugContext: Any = "") -> str:
        """Reshapes one tensor, whose id is not in a list."""
        return self._add("Reshape", [arg], 1, debugContext, shape=shape)[0]

    def subsample(self, args: Ids, strides: Ints, debugContext: Any = "") -> str:
        """`x[::strides[0], ::strides[1], ...]`."""
        if any(stride < 1 for stride in strides):
            raise popart_exception(f"Subsample's strides must be positive, but got {strides}.")
        return self._add("Subsample", args, 1, debugContext, strides=strides)[0]

    def reverse(self, args: Ids, dimensions: Ints, debugContext: Any = "") -> str:
        """Flips `x` along each of `dimensions`."""
        return self._add("Reverse", args, 1, debugContext, dimensions=dimensions)[0]

    def depthtospace(
        self, args: Ids, blocksize: int, mode: str = "DCR", debugContext: Any = ""
    ) -> str:
        """ONNX's `DepthToSpace` of opset 11."""
        return self._add("DepthToSpace", args, 1, debugContext, blocksize=blocksize, mode=mode)[0]

    def dynamicslice(
        self, args: Ids, axes: Ints, sizes: Ints, noOverlap: int = 0, debugContext: Any = ""
    ) -> str:
        """Reads a window of `[x, offsets]`."""
        window = {"axes": axes, "sizes": sizes, "noOverlap": int(noOverlap)}
        return self._add("DynamicSlice", args, 2, debugContext, 1, **window)[0]

    def dynamicupdate(
        self, args: Ids, axes: Ints, sizes: Ints, noOverlap: int = 0, debugContext: Any = ""
    ) -> str:
        """Replaces a window of `[x, offsets, y]` with `y`."""
        window = {"axes": axes, "sizes": sizes, "noOverlap": int(noOverlap)}
        return self._add("DynamicUpdate", args, 3, debugContext, 1, **window)[0]

    def dynamicadd(self, args: Ids, axes: Ints, sizes: Ints, debugContext: Any = "") -> str:
        """Adds `y` to a window of `[x, offsets, y]`."""
        return self._add("DynamicAdd", args, 3, debugContext, axes=axes, sizes=sizes)[0]

    def dynamiczero(self, args: Ids, axes: Ints, sizes: Ints, debugContext: Any = "") -> str:
        """Zeroes a window of `[x, offsets]`."""
        return self._add("DynamicZero", args, 2, debugContext, axes=axes, sizes=sizes)[0]

    def sequenceslice(self, args: Ids, zeroUnused: int = 0, debugContext: Any = "") -> str:
        """Copies runs of rows: `[source, target, lengths, source starts, target starts]`."""
        return self._add("SequenceSlice", args, 5, debugContext, zeroUnused=int(zeroUnused))[0]

    def scatterreduce(
        self,
        args: Ids,
        axis_size: int,
        axis: int = -1,
        reduction: ScatterReduction = ScatterReduction.Sum,
        debugContext: Any = "",
    ) -> str:
        """Combines the elements of `[data, indices]` into `axis_size` places along `axis`."""
        how = _spelled(reduction, ScatterReduction).lower()
        attributes = {"axis_size": axis_size, "axis": axis, "reduction": how}
        return self._add("ScatterReduce", args, 2, debugContext, 1, **attributes)[0]

    def reducemedian(
        self, args: Ids, axes: Ints | None = None, keepdims: int = 1, debugContext: Any = ""
    ) -> list[str]:
        """Gives `[values, indices]` of the lower median."""
        return self._add("ReduceMedian", args, 1, debugContext, 2, axes=axes, keepdims=keepdims)

    def call(
        self, args: Ids, num_outputs: int, callee: "Builder", debugContext: Any = ""
    ) -> list[str]:
        """Runs the graph of the builder `callee`, and gives its outputs."""
        inputs = [name for name in callee.getInputTensorIds() if not callee.isInitializer(name)]
        if (outputs := len(callee.getOutputTensorIds())) != num_outputs:
            raise popart_exception(
                f"Call was given num_outputs={num_outputs}, but the callee has {outputs} outputs."
            )
        return self._add("Call", args, len(inputs), debugContext, num_outputs, callee=callee)

    def replicatedallreduce(
        self, args: Ids, commGroup: CommGroup | None = None, debugContext: Any = ""
    ) -> str:
        """The sum of `x` over this replica's group, which by default is all replicas."""
        group = commGroup and [int(commGroup.type), commGroup.replicaGroupSize]
        attributes = {"__collectiveCommGroup": group}
        return self._add("ReplicatedAllReduce", args, 1, debugContext, 1, **attributes)[0]

    def printtensor(
        self, args: Ids, print_gradient: int = 1, debugContext: Any = "", title: str = ""
    ) -> str:
        """Gives `x`, and prints it to standard error under `title`, or else under its id."""
        title = title or self._counted("PrintTensor", args, 1)[0]
        attributes = {"print_gradient": int(print_gradient), "title": title}
        return self._add("PrintTensor", args, 1, debugContext, 1, **attributes)[0]

    def abort(self, args: Ids = (), debugContext: Any = "") -> None:
        """Makes `run` raise `poplar_runtime_error`: always, or when the input is not zero."""
        self._add("Abort", args, (0, 1), debugContext, 0)

    def _add(
        self,
        op_type: str,
        args: Ids,
        inputs: int | tuple[int, int],
        debug_context: Any,
        outputs: int = 1,
        /,
        **attributes: Any,
    ) -> list[str]:
        ids = self._counted(op_type, args, inputs)
        return self._builder._add_node(
            op_type, ids, outputs, attributes, domain=GRAPHCORE, debug_context=debug_context
        )

    def _counted(self, op_type: str, args: Ids, allowed: int | tuple[int, int]) -> list[str]:
        ids = self._builder._checked_ids(args, op_type)
        least, most = (allowed, allowed) if isinstance(allowed, int) else allowed
        check_count(op_type, "inputs", len(ids), least, most)
        return ids


def _spelled(reduction: Any, kind: type[Enum] = ReductionType) -> str:
    """A reduction as a node's attribute has it."""
    check_type("reduction", reduction, kind)
    return "None" if reduction.name == "NoReduction" else reduction.name
