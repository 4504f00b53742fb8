"""Validates a session's arguments, and collects what is needed to trace its program."""

import difflib
from collections.abc import Sequence

import onnx

from ipu_estimator.popart import names
from ipu_estimator.popart.errors import popart_exception
from ipu_estimator.popart.models.tensor_info import InputShapeInfo
from ipu_estimator.popart.optimizers.descriptions import Optimizer
from ipu_estimator.popart.optimizers.updater import Updater
from ipu_estimator.popart.sessions.losses import Loss, add_losses
from ipu_estimator.popart.sessions.model import Model
from ipu_estimator.popart.sessions.saved_state import SavedState
from ipu_estimator.popart.sessions.stepio import Batching
from ipu_estimator.popart.sessions.weights import Weights
from ipu_estimator.popart.settings.dataflow import DataFlow
from ipu_estimator.popart.settings.devices import is_true
from ipu_estimator.popart.settings.option_types import MeanReductionStrategy, ReductionType
from ipu_estimator.popart.settings.options import SessionOptions
from ipu_ops.onnx.loading import find_messages

_BACKWARD = names.GRADIENT, names.ACCUM, names.ACCL_TO_UPDATE


class Job:
    """Everything needed to trace a session's program, except the placement of nodes on IPUs.

    The constructor modifies `proto`, and creates variables in the current `VariableStore`.

    Attributes:
        loss_factor: The loss's multiplier: `1 / replicas` if the mean over replicas is taken by
            scaling the loss, and otherwise 1.
    """

    def __init__(
        self,
        proto: onnx.ModelProto,
        flow: DataFlow,
        options: SessionOptions,
        shapes: InputShapeInfo | None,
        loss: str | Sequence[Loss],
        optimizer: Optimizer | None,
    ) -> None:
        self.flow, self.options = flow, options
        self.batching = Batching(
            flow.batchesPerStep(),
            options.accumulationFactor if options.enableGradientAccumulation else 1,
            options.replicatedGraphCount if options.enableReplicatedGraphs else 1,
        )
        state = SavedState.take_from(proto)
        if optimizer is None:
            _check_inference(flow, options)
        if isinstance(loss, str):
            objective = {loss: 1.0}
        else:
            objective = add_losses(proto.graph, loss, self.batching.replicas)
        if options.groupNormStridedChannelGrouping:
            _stride_groups(proto.graph)
        parsed = list(map(parse_id, flow.anchors()))
        anchored = {name for _, name in parsed}
        gradients = dict.fromkeys(name for kind, name in parsed if kind in _BACKWARD)
        model = Model(proto, shapes, anchored, gradients, objective if optimizer else {})
        _check_ids(model, flow, is_training=optimizer is not None)

        is_constant = options.constantWeights and optimizer is None
        mutable = dict.fromkeys([*(() if is_constant else model.floats), *model.updates])
        self.model, self.weights = model, Weights(model.graph.initializers, mutable)
        divisor, self.loss_factor = _mean_factors(options, self.batching)
        if optimizer is not None:
            trained = {name: self.weights.variables[name] for name in model.trained}
            rounds = options.enableStochasticRounding or self.is_on("prng.enableStochasticRounding")
            self.weights.updater = Updater(optimizer, trained, divisor=divisor, stochastic=rounds)
            self.weights.reset({}, state, ignore_unknown=False)

    def is_on(self, engine_option: str) -> bool:
        """Returns whether the session's `engineOptions` turn a boolean option on."""
        return is_true(self.options.engineOptions.get(engine_option))


def parse_id(name: str) -> tuple[str, str]:
    """Splits an id such as "Gradient___w" into its reserved prefix (or "") and the rest, "w"."""
    for prefix in (*_BACKWARD, names.RESTORED):
        if name.startswith(prefix):
            subject = name.removeprefix(prefix)
            is_old = prefix == names.ACCL_TO_UPDATE
            return prefix, subject.removeprefix(names.GRADIENT) if is_old else subject
    return "", name


def unknown_anchor(name: str, model: Model) -> popart_exception:
    kind, subject = parse_id(name)
    hint = f"The nearest ids are {difflib.get_close_matches(subject, model.ids, cutoff=0)}."
    if kind == names.GRADIENT:
        hint = f"It needs training, and a path from a float tensor {subject!r} to the loss."
    return popart_exception(f"The anchor {name!r} is not a tensor of this session. {hint}")


def _check_inference(flow: DataFlow, options: SessionOptions) -> None:
    if not flow.nAnchors():
        raise popart_exception("An inference session needs an anchor, or it would compute nothing.")
    if options.enableGradientAccumulation:
        raise popart_exception(
            "`enableGradientAccumulation` is for training. Here, raise the batches per step."
        )


def _check_ids(model: Model, flow: DataFlow, *, is_training: bool) -> None:
    if is_training and not model.objective:
        raise popart_exception("A training session needs a `loss`: the id of a scalar.")
    if unknown := model.objective.keys() - model.ids:
        raise popart_exception(f"The loss {min(unknown)!r} is not a tensor of the model.")
    for name in flow.anchors():
        kind, subject = parse_id(name)
        if kind in _BACKWARD and subject not in model.differentiated:
            raise unknown_anchor(name, model)


def _mean_factors(options: SessionOptions, batching: Batching) -> tuple[int, float]:
    """Returns the gradient divisor and loss multiplier for the averaging that `options` set."""
    if options.accumulationAndReplicationReductionType is not ReductionType.Mean:
        is_mean = options.accumulationReductionType is ReductionType.Mean
        return batching.accumulation if is_mean else 1, 1
    if options.meanAccumulationAndReplicationReductionStrategy is MeanReductionStrategy.PostAndLoss:
        return batching.accumulation, 1 / batching.replicas
    return batching.accumulation * batching.replicas, 1


def _stride_groups(graph: onnx.GraphProto) -> None:
    for node in list(find_messages(graph, onnx.NodeProto)):
        if (node.domain, node.op_type) == ("ai.graphcore", "GroupNormalization"):
            node.attribute.append(onnx.helper.make_attribute("strided_channel_grouping", 1))
