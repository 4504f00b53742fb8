"""`builder.aiGraphcore`: the methods that add Graphcore's own operators."""

from collections.abc import Sequence
from typing import Any, TypeVar

from onnx import AttributeProto

from ipu_estimator.popart.enums import Enum
from ipu_estimator.popart.errors import check_type, popart_exception
from ipu_estimator.popart.keywords import old_debug_keywords, old_keywords
from ipu_estimator.popart.models.checks import check_count
from ipu_estimator.popart.models.opsets import NodeAdder
from ipu_estimator.popart.models.protos import make_attribute
from ipu_estimator.popart.models.tensor_info import element_type
from ipu_estimator.popart.settings.locations import CommGroup
from ipu_estimator.popart.settings.option_types import ReductionType
from ipu_ops.onnx.registry import GRAPHCORE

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


def _simple_operator(op_type: str, inputs: int) -> Any:

    def add(self: "AiGraphcore", args: Ids, debugContext: Any = "") -> str:
        return self._add(op_type, args, inputs, debugContext)[0]

    add.__name__, add.__doc__ = op_type.lower(), f"Adds Graphcore's `{op_type}`."
    add.__qualname__ = f"AiGraphcore.{add.__name__}"
    return add


def _with_old_keywords(cls: type[T]) -> type[T]:
    for name, call in list(vars(cls).items()):
        if not name.startswith("_"):
            setattr(cls, name, old_debug_keywords(call))
    return cls


@_with_old_keywords
class AiGraphcore:
    """Adds operators of the domain `ai.graphcore` to a builder's graph.

    Each method takes input ids as the list `args`, and returns the output's id, or a list of ids if
    there are several outputs. docs/reference/popart-operators.md says what each operator computes.
    """

    def __init__(self, adder: NodeAdder) -> None:
        self._adder = adder

    atan2 = _simple_operator("Atan2", 2)
    bitwiseand = _simple_operator("BitwiseAnd", 2)
    bitwisenot = _simple_operator("BitwiseNot", 1)
    bitwiseor = _simple_operator("BitwiseOr", 2)
    bitwisexnor = _simple_operator("BitwiseXnor", 2)
    bitwisexor = _simple_operator("BitwiseXor", 2)
    copyvarupdate = _simple_operator("CopyVarUpdate", 2)
    detach = _simple_operator("Detach", 1)
    expm1 = _simple_operator("Expm1", 1)
    fmod = _simple_operator("Fmod", 2)
    gelu = _simple_operator("Gelu", 1)
    geluerf = _simple_operator("GeluErf", 1)
    log1p = _simple_operator("Log1p", 1)
    nop = _simple_operator("Nop", 1)
    remainder = _simple_operator("Remainder", 2)
    round = _simple_operator("Round", 1)
    swish = _simple_operator("Swish", 1)

    def identityloss(
        self, args: Ids, reduction: ReductionType = ReductionType.Mean, debugContext: Any = ""
    ) -> str:
        """Adds a loss that is the tensor `args[0]` itself, reduced as `reduction` says."""
        return self._loss("IdentityLoss", args, 1, debugContext, reduction)

    def l1loss(
        self,
        args: Ids,
        lambda_: float,
        reduction: ReductionType = ReductionType.Mean,
        debugContext: Any = "",
    ) -> str:
        """Adds the loss `lambda_ * abs(args[0])`, reduced as `reduction` says."""
        return self._loss("L1", args, 1, debugContext, reduction, **{"lambda": float(lambda_)})

    def nllloss(
        self,
        args: Ids,
        reduction: ReductionType = ReductionType.Mean,
        ignoreIndex: int | None = None,
        inputIsLogProbability: bool = False,
        debugContext: Any = "",
    ) -> str:
        """Adds the loss `-log(p[..., label])`. `args` is `[p, labels]`, with probabilities `p`."""
        options = {"ignoreIndex": ignoreIndex, "inputIsLogProbability": int(inputIsLogProbability)}
        return self._loss("Nll", args, 2, debugContext, reduction, **options)

    def ctcloss(
        self,
        args: Ids,
        reduction: ReductionType = ReductionType.Mean,
        blank: int = 0,
        outDataType: str = "UNDEFINED",
        debugContext: Any = "",
    ) -> str:
        """Adds the CTC loss. `args` is `[log_probabilities, targets, lengths, target_lengths]`.

        Their shapes are `[time, batch, classes]`, `[batch, longest target]`, `[batch]`, `[batch]`.
        """
        kind = element_type(outDataType)
        return self._loss("Ctc", args, 4, debugContext, reduction, blank=blank, outDataType=kind)

    @old_keywords(beamWidth="beam_width", topPaths="top_paths")
    def ctcbeamsearchdecoder(
        self,
        args: Ids,
        blank: int = 0,
        beam_width: int = 100,
        top_paths: int = 1,
        debugContext: Any = "",
    ) -> list[str]:
        """Finds the most probable labels. `args` is `[log_probabilities, lengths]`, as for CTC.

        Returns the negative log probabilities and the lengths, each `[batch, top_paths]`, and the
        labels, `[batch, top_paths, time]`.
        """
        search = {"blank": blank, "beam_width": beam_width, "top_paths": top_paths}
        return self._add("CtcBeamSearchDecoder", args, 2, debugContext, 3, **search)

    def groupnormalization(
        self, args: Ids, num_groups: int, epsilon: float = 1e-5, debugContext: Any = ""
    ) -> list[str]:
        """Adds group normalization of `args = [x, scale, bias]`. Returns `[y, mean, 1 / std]`."""
        attributes = {"num_groups": num_groups, "epsilon": float(epsilon)}
        return self._add("GroupNormalization", args, 3, debugContext, 3, **attributes)

    def lstm(self, args: Ids, outputFullSequence: int = 1, debugContext: Any = "") -> list[str]:
        """Adds an LSTM, and returns the ids of its output and of its last cell state.

        `args` is `[x, weights]`, optionally followed by bias, initial state and sequence lengths.
        """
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
        """Adds a convolution for each `[x, weights]` or `[x, weights, bias]` in `args`.

        The tuning arguments after `strides` have no effect.
        """
        convolutions = [self._check_inputs("MultiConv", ids, (2, 3)) for ids in args]
        inputs = [name for ids in convolutions for name in (*ids, "")[:3]]  # "" skips the bias.
        lists = {"dilations": dilations, "inDilations": inDilations, "strides": strides}
        lists |= {"pads": pads, "outPads": outPads}
        joined = {name: [n for row in rows for n in row] or None for name, rows in lists.items()}
        count = len(args)
        return self._add(
            "MultiConv", inputs, len(inputs), debugContext, count, numConvs=count, **joined
        )

    def scale(self, args: Ids, scale: float, debugContext: Any = "") -> str:
        """Multiplies the tensor `args[0]` by the number `scale`."""
        return self._add("Scale", args, 1, debugContext, scale=float(scale))[0]

    def scaledadd(
        self, args: Ids, scale0: float = 1.0, scale1: float = 1.0, debugContext: Any = ""
    ) -> str:
        """Computes `scale0 * a + scale1 * b`. `args` is `[a, b]` or `[a, b, scale0, scale1]`."""
        scales = {"scale0": float(scale0), "scale1": float(scale1)}
        return self._add("ScaledAdd", args, (2, 4), debugContext, 1, **scales)[0]

    def shapeddropout(
        self, args: Ids, shape: Ints, ratio: float = 0.5, debugContext: Any = ""
    ) -> str:
        """Applies dropout to the tensor `args[0]`, broadcasting a mask of `shape` over it."""
        return self._add("ShapedDropout", args, 1, debugContext, shape=shape, ratio=float(ratio))[0]

    def init(
        self,
        shape: Ints,
        data_type: Any,
        init_type: Any,
        batch_axis: Any = -1,
        debugContext: Any = "",
    ) -> str:
        """Adds a tensor of zeros with the given shape and type."""
        if isinstance(batch_axis, str):  # PopART has a second form, without the axis.
            batch_axis, debugContext = -1, batch_axis
        types = {"data_type": element_type(data_type), "init_type": int(init_type)}
        return self._add(
            "Init", [], 0, debugContext, 1, shape=shape, batch_axis=batch_axis, **types
        )[0]

    def reshape(self, arg: str, shape: Ints, debugContext: Any = "") -> str:
        """Reshapes the tensor `arg`, which is given as a single id and not as a list."""
        return self._add("Reshape", [arg], 1, debugContext, shape=shape)[0]

    def subsample(self, args: Ids, strides: Ints, debugContext: Any = "") -> str:
        """Computes `x[::strides[0], ::strides[1], ...]` of the tensor `x = args[0]`."""
        if any(stride < 1 for stride in strides):
            raise popart_exception(f"Subsample's strides must be positive, but got {strides}.")
        return self._add("Subsample", args, 1, debugContext, strides=strides)[0]

    def reverse(self, args: Ids, dimensions: Ints, debugContext: Any = "") -> str:
        """Flips the tensor `args[0]` along each of `dimensions`."""
        return self._add("Reverse", args, 1, debugContext, dimensions=dimensions)[0]

    def depthtospace(
        self, args: Ids, blocksize: int, mode: str = "DCR", debugContext: Any = ""
    ) -> str:
        """Adds ONNX's `DepthToSpace` of opset 11, which moves channels into spatial blocks."""
        return self._add("DepthToSpace", args, 1, debugContext, blocksize=blocksize, mode=mode)[0]

    def dynamicslice(
        self, args: Ids, axes: Ints, sizes: Ints, noOverlap: int = 0, debugContext: Any = ""
    ) -> str:
        """Slices `x` along `axes`, taking `sizes` from `offsets` on. `args` is `[x, offsets]`."""
        window = {"axes": axes, "sizes": sizes, "noOverlap": int(noOverlap)}
        return self._add("DynamicSlice", args, 2, debugContext, 1, **window)[0]

    def dynamicupdate(
        self, args: Ids, axes: Ints, sizes: Ints, noOverlap: int = 0, debugContext: Any = ""
    ) -> str:
        """Returns `x` with its slice at `offsets` replaced by `y`. `args` is `[x, offsets, y]`."""
        window = {"axes": axes, "sizes": sizes, "noOverlap": int(noOverlap)}
        return self._add("DynamicUpdate", args, 3, debugContext, 1, **window)[0]

    def dynamicadd(self, args: Ids, axes: Ints, sizes: Ints, debugContext: Any = "") -> str:
        """Returns `x` with `y` added to its slice at `offsets`. `args` is `[x, offsets, y]`."""
        return self._add("DynamicAdd", args, 3, debugContext, axes=axes, sizes=sizes)[0]

    def dynamiczero(self, args: Ids, axes: Ints, sizes: Ints, debugContext: Any = "") -> str:
        """Returns `x` with its slice at `offsets` set to zero. `args` is `[x, offsets]`."""
        return self._add("DynamicZero", args, 2, debugContext, axes=axes, sizes=sizes)[0]

    def sequenceslice(self, args: Ids, zeroUnused: int = 0, debugContext: Any = "") -> str:
        """Returns the tensor `target` with ranges of rows copied into it from the tensor `source`.

        `args` is `[source, target, range lengths, starts in source, starts in target]`.
        """
        return self._add("SequenceSlice", args, 5, debugContext, zeroUnused=int(zeroUnused))[0]

    def scatterreduce(
        self,
        args: Ids,
        axis_size: int,
        axis: int = -1,
        reduction: ScatterReduction = ScatterReduction.Sum,
        debugContext: Any = "",
    ) -> str:
        """Reduces the elements of `data` that share an index into `axis_size` bins along `axis`.

        `args` is `[data, indices]`.
        """
        how = _reduction_name(reduction, ScatterReduction).lower()
        attributes = {"axis_size": axis_size, "axis": axis, "reduction": how}
        return self._add("ScatterReduce", args, 2, debugContext, 1, **attributes)[0]

    def reducemedian(
        self, args: Ids, axes: Ints | None = None, keepdims: int = 1, debugContext: Any = ""
    ) -> list[str]:
        """Returns `[values, indices]` of the lower median of the tensor `args[0]` along `axes`."""
        return self._add("ReduceMedian", args, 1, debugContext, 2, axes=axes, keepdims=keepdims)

    def call(self, args: Ids, num_outputs: int, callee: Any, debugContext: Any = "") -> list[str]:
        """Passes `args` to the subgraph that the builder `callee` made, and returns its outputs."""
        inputs = [name for name in callee.getInputTensorIds() if not callee.isInitializer(name)]
        if (outputs := len(callee.getOutputTensorIds())) != num_outputs:
            raise popart_exception(
                f"Call was given num_outputs={num_outputs}, but the callee has {outputs} outputs."
            )
        return self._add("Call", args, len(inputs), debugContext, num_outputs, callee=callee)

    def packedDataBlock(
        self,
        args: Ids,
        maxSequenceLengths: Ints,
        resultSize: int,
        callbackBatchSize: int,
        callback: Any,
        debugContext: Any = "",
    ) -> str:
        """Runs the subgraph `callback` on padded batches of packed sequences, and packs the result.

        `args` has `data, offsets, lengths` for each of `maxSequenceLengths`, and then the result's
        `offsets, lengths`.
        """
        longest = make_attribute("maxSequenceLengths", maxSequenceLengths, AttributeProto.INTS)
        sizes = {"resultSize": resultSize, "callbackBatchSize": callbackBatchSize}
        attributes = {"maxSequenceLengths": longest, "callback": callback} | {
            name: make_attribute(name, size, AttributeProto.INT) for name, size in sizes.items()
        }
        if not hasattr(callback, "getOutputTensorIds"):
            raise popart_exception(
                f"`callback` must come from `createSubgraphBuilder()`, but got {callback!r:.80}."
            )
        check_count("PackedDataBlock", "callback outputs", len(callback.getOutputTensorIds()), 1, 1)
        inputs = 3 * len(longest.ints) + 2
        return self._add("PackedDataBlock", args, inputs, debugContext, 1, **attributes)[0]

    def replicatedallreduce(
        self, args: Ids, commGroup: CommGroup | None = None, debugContext: Any = ""
    ) -> str:
        """Sums the tensor `args[0]` over the replicas in `commGroup`, by default all of them."""
        check_type("commGroup", commGroup, CommGroup | None)
        group = commGroup and [int(commGroup.type), commGroup.replicaGroupSize]
        attributes = {"__collectiveCommGroup": group}
        return self._add("ReplicatedAllReduce", args, 1, debugContext, 1, **attributes)[0]

    def printtensor(
        self, args: Ids, print_gradient: int = 1, debugContext: Any = "", title: str = ""
    ) -> str:
        """Returns `args[0]`, which runs print to stderr under `title` or else the tensor's id."""
        title = title or self._check_inputs("PrintTensor", args, 1)[0]
        attributes = {"print_gradient": int(print_gradient), "title": title}
        return self._add("PrintTensor", args, 1, debugContext, 1, **attributes)[0]

    def abort(self, args: Ids = (), debugContext: Any = "") -> None:
        """Makes a run raise `poplar_runtime_error` if `args` is empty or `args[0]` is nonzero."""
        self._add("Abort", args, (0, 1), debugContext, 0)

    def _loss(self, op: str, args: Ids, inputs: int, name: Any, reduction: Any, **more: Any) -> str:
        return self._add(op, args, inputs, name, reduction=_reduction_name(reduction), **more)[0]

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
        ids = self._check_inputs(op_type, args, inputs)
        return self._adder.add_node(
            op_type, ids, outputs, attributes, domain=GRAPHCORE, debug_context=debug_context
        )

    def _check_inputs(self, op_type: str, args: Ids, allowed: int | tuple[int, int]) -> list[str]:
        ids = self._adder.check_ids(args, op_type)
        least, most = (allowed, allowed) if isinstance(allowed, int) else allowed
        check_count(op_type, "inputs", len(ids), least, most)
        return ids


def _reduction_name(reduction: Any, kind: type[Enum] = ReductionType) -> str:
    check_type("reduction", reduction, kind)
    return "None" if reduction.name == "NoReduction" else reduction.name
