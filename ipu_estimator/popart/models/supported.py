"""The list of the operators that a session can run."""

from typing import NamedTuple

from ipu_ops.onnx.registry import GRAPHCORE
from ipu_ops.onnx.support import supported_versions

_ABORT = GRAPHCORE, "Abort", 1  # A session runs it itself, so it is not in the registry.


class OperatorIdentifier(NamedTuple):
    """One version of an operator.

    Attributes:
        domain: Such as "ai.onnx" or "ai.graphcore".
        type: The operator's name in a model, such as "Conv".
        version: The first opset that has this version of the operator.
    """

    domain: str
    type: str
    version: int


def getSupportedOperations(includeInternal: bool = False) -> list[OperatorIdentifier]:
    """Returns each version of each operator that a session can run, in sorted order.

    >>> [op.version for op in getSupportedOperations(False) if op.type == "MatMul"]
    [1, 9, 13]

    Args:
        includeInternal: Whether to list the operators that only PopART's compiler adds, such as
            gradients. This library has none, so the list is the same.
    """
    versions = *supported_versions(), _ABORT
    return sorted(OperatorIdentifier(domain or "ai.onnx", op, n) for domain, op, n in versions)
