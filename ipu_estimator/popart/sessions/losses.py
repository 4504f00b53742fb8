"""The loss objects of early PopART, which add nodes to a model when a session is made."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Self

import onnx
from onnx import helper

from ipu_estimator.popart.errors import check_type, popart_exception
from ipu_estimator.popart.models.annotations import PIPELINE_STAGE, VIRTUAL_GRAPH
from ipu_estimator.popart.sessions.model import tensor_ids
from ipu_estimator.popart.settings.option_types import ReductionType

_OBJECTIVE = "Objective___"


@dataclasses.dataclass
class LossSpec:
    """The operator that a `Loss` adds to a model. `tags` place it on an IPU or a pipeline stage."""

    op_type: str
    inputs: list[str]
    output: str
    reduction: ReductionType
    attributes: dict[str, Any]
    tags: dict[str, Any] = dataclasses.field(default_factory=dict)

    def nodes(self, scalar: str) -> list[onnx.NodeProto]:
        """Returns a node for the per-sample loss, and one for its reduction, named `scalar`."""
        make: Any = functools.partial(helper.make_node, domain="ai.graphcore", **self.tags)
        loss = functools.partial(make, self.op_type, self.inputs, **self.attributes)
        reduction = "Mean" if self.reduction is ReductionType.Mean else "Sum"
        if reduction == "Mean" and self.attributes.get("ignoreIndex") is not None:
            reduced = loss([scalar], reduction=reduction)  # Only the labels say what is ignored.
        else:
            reduced = make("IdentityLoss", [self.output], [scalar], reduction=reduction)
        return [loss([self.output], reduction="Sample"), reduced]


class Loss:
    """A loss that outputs one value per sample. `reduction` affects only the gradient's scale."""

    _op_type: str

    def __init__(
        self, inputs: Sequence[str], output: str, reduction: ReductionType, **attributes: Any
    ) -> None:
        check_type("reduction", reduction, ReductionType)
        self.spec = LossSpec(self._op_type, list(inputs), output, reduction, attributes)

    def input(self, index: int) -> str:
        return self.spec.inputs[index]

    def output(self, index: int) -> str:
        return [self.spec.output][index]

    def virtualGraph(self, index: int) -> Self:
        self.spec.tags[VIRTUAL_GRAPH] = index
        return self

    def pipelineStage(self, index: int) -> Self:
        self.spec.tags[PIPELINE_STAGE] = index
        return self


class NllLoss(Loss):
    """A loss that is the negative log of each label's probability.

    The fourth positional argument can be either `ignore_index` or `reduction`.
    """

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
            reduction, ignore_index = ignore_index, None
        super().__init__([probabilities, labels], output, reduction, ignoreIndex=ignore_index)


class L1Loss(Loss):
    """A loss that sums `lambda_ * abs(input)` in each sample. The keyword `lambda` works too."""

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
    """A loss that sums the elements of `input` within each sample."""

    _op_type = "IdentityLoss"

    def __init__(
        self, input: str, output: str, reduction: ReductionType = ReductionType.Sum
    ) -> None:
        super().__init__([input], output, reduction)


def add_losses(graph: onnx.GraphProto, losses: Sequence[Loss], replicas: int) -> dict[str, float]:
    """Adds the losses' nodes to a graph. Returns each one's factor in the total, by scalar id."""
    ids, terms = tensor_ids(graph), {}
    for loss in losses:
        if not isinstance(loss, Loss):
            raise popart_exception(
                f"A list of losses must hold Loss objects, got {loss!r:.80}. Give a tensor's id "
                "by itself, and not in a list."
            )
        if (output := loss.spec.output) in ids:
            raise popart_exception(
                f"The id {output!r} of a loss is taken by a tensor or by another loss. Give "
                "each loss an output of its own."
            )
        ids.add(output)
        graph.node.extend(loss.spec.nodes(scalar := _OBJECTIVE + output))
        terms[scalar] = 1 / replicas if loss.spec.reduction is ReductionType.Mean else 1.0
    for spec in (loss.spec for loss in losses):
        if unknown := set(spec.inputs) - ids:
            raise popart_exception(
                f"The loss {spec.output!r} reads {min(unknown)!r}, which the model does not have."
            )
    return terms
