"""The loss objects of early PopART, which add nodes to a model when a session is made."""

from collections.abc import Sequence
from typing import Any, Self

import onnx
from onnx import helper

from ipu_estimator.popart.errors import check_type, popart_exception
from ipu_estimator.popart.models.annotations import PIPELINE_STAGE, VIRTUAL_GRAPH
from ipu_estimator.popart.sessions.model import tensor_ids
from ipu_estimator.popart.settings.option_types import ReductionType

_OBJECTIVE = "Objective___"


class Loss:
    """Adds a tensor with one value for each sample. Its reduction only scales the gradient."""

    _op_type: str

    def __init__(
        self, inputs: Sequence[str], output: str, reduction: ReductionType, **attributes: Any
    ) -> None:
        check_type("reduction", reduction, ReductionType)
        self._inputs, self._output, self._reduction = list(inputs), output, reduction
        self._attributes = attributes
        self._tags: dict[str, int] = {}

    def input(self, index: int) -> str:
        return self._inputs[index]

    def output(self, index: int) -> str:
        return [self._output][index]

    def virtualGraph(self, index: int) -> Self:
        self._tags[VIRTUAL_GRAPH] = index
        return self

    def pipelineStage(self, index: int) -> Self:
        self._tags[PIPELINE_STAGE] = index
        return self

    def _node(
        self, op_type: str, inputs: Sequence[str], output: str, **attributes: Any
    ) -> onnx.NodeProto:
        attributes |= self._tags
        return helper.make_node(op_type, inputs, [output], domain="ai.graphcore", **attributes)

    def _per_sample(self) -> onnx.NodeProto:
        attributes = self._attributes | {"reduction": "Sample"}
        return self._node(self._op_type, self._inputs, self._output, **attributes)

    def _reduced(self, output: str, reduction: str) -> onnx.NodeProto:
        return self._node("IdentityLoss", [self._output], output, reduction=reduction)


class NllLoss(Loss):
    """`NllLoss(probabilities, labels, output[, ignore_index], reduction=Sum)`."""

    _op_type = "Nll"

    def __init__(
        self,
        probabilities: str,
        labels: str,
        output: str,
        ignore_index: int | ReductionType | None = None,
        reduction: ReductionType = ReductionType.Sum,
    ) -> None:
        if isinstance(ignore_index, ReductionType):
            reduction = ignore_index
            ignore_index = None
        super().__init__([probabilities, labels], output, reduction, ignoreIndex=ignore_index)

    def _reduced(self, output: str, reduction: str) -> onnx.NodeProto:
        if reduction == "Sum" or self._attributes["ignoreIndex"] is None:
            return super()._reduced(output, reduction)
        # The mean is over the samples that are kept, which only the labels tell.
        return self._node("Nll", self._inputs, output, reduction=reduction, **self._attributes)


class L1Loss(Loss):
    """`L1Loss(input, output, lambda, reduction=Sum)`: `lambda * abs(input)`, summed by sample."""

    _op_type = "L1"

    def __init__(
        self,
        input: str,
        output: str,
        lambda_: float | None = None,
        reduction: ReductionType = ReductionType.Sum,
        **keywords: float,
    ) -> None:
        factor = keywords.pop("lambda", lambda_)
        if factor is None or keywords:
            raise TypeError("L1Loss takes `input`, `output`, `lambda` and `reduction`.")
        super().__init__([input], output, reduction, **{"lambda": float(factor)})


class IdentityLoss(Loss):
    """`IdentityLoss(input, output, reduction=Sum)`: the input, summed by sample."""

    _op_type = "IdentityLoss"

    def __init__(
        self, input: str, output: str, reduction: ReductionType = ReductionType.Sum
    ) -> None:
        super().__init__([input], output, reduction)


def add_losses(graph: onnx.GraphProto, losses: Sequence[Loss], replicas: int) -> dict[str, float]:
    """Adds their nodes, and returns the weight in the objective of each scalar that they make."""
    ids, terms = tensor_ids(graph), {}
    for loss in losses:
        if not isinstance(loss, Loss):
            raise popart_exception(
                f"A list of losses must hold Loss objects, got {loss!r:.80}. Give a tensor's id "
                "by itself, and not in a list."
            )
        if loss._output in ids:
            raise popart_exception(
                f"The id {loss._output!r} of a loss is taken by a tensor or by another loss. Give "
                "each loss an output of its own."
            )
        ids.add(loss._output)
        is_mean, term = loss._reduction is ReductionType.Mean, _OBJECTIVE + loss._output
        graph.node.extend([loss._per_sample(), loss._reduced(term, "Mean" if is_mean else "Sum")])
        terms[term] = 1 / replicas if is_mean else 1.0
    for loss in losses:
        if unknown := set(loss._inputs) - ids:
            raise popart_exception(
                f"The loss {loss._output!r} reads {min(unknown)!r}, which the model does not have."
            )
    return terms
