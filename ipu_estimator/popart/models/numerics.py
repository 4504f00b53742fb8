"""Compares the changes that two training runs made to the same weights."""

import numpy as np

from ipu_estimator.popart.errors import popart_exception
from ipu_estimator.popart.models import files
from ipu_estimator.popart.models.protos import is_float
from ipu_ops.onnx.loading import ModelSource


class NumericsReport:
    """Compares the weight changes of two trainings: from model `A0` to `A1`, and `B0` to `B1`.

    With `dA = A1 - A0` and `dB = B1 - B0`, the error of each float initializer of `A0` is
    `|dA - dB|^2 / (|dA| |dB| + 1e-8)`. Initializers that `A0` lacks are ignored.
    """

    def __init__(self, A0: ModelSource, A1: ModelSource, B0: ModelSource, B1: ModelSource) -> None:
        models = {"A0": _weights(A0), "A1": _weights(A1), "B0": _weights(B0), "B1": _weights(B1)}
        self._norms: dict[str, list[float]] = {}
        for id, first in models["A0"].items():
            for label, weights in models.items():
                if id not in weights or weights[id].shape != first.shape:
                    raise popart_exception(
                        f"The model {label} has no float initializer {id!r} of shape "
                        f"{list(first.shape)}, as A0 does. All four must have the same weights."
                    )
            a0, a1, b0, b1 = (weights[id].astype(np.float64) for weights in models.values())
            a, b = a1 - a0, b1 - b0
            self._norms[id] = [float(np.linalg.norm(step)) for step in (a, b, a - b)]

    def getRelativeErrors(self) -> dict[str, float]:
        return {id: _error(*norms) for id, norms in self._norms.items()}

    def report(self, id: str) -> str:
        """Returns text with the relative error between the two runs' changes to the weight `id`."""
        if id not in self._norms:
            raise popart_exception(f"There is no report on {id!r}, only on {list(self._norms)}.")
        a, b, gap = self._norms[id]
        return (
            f"|dA - dB|^2 / (|dA| |dB| + 1e-8) = {_error(a, b, gap):.6g}, "
            f"where |dA| = {a:.6g}, |dB| = {b:.6g} and |dA - dB| = {gap:.6g}"
        )

    def fullReport(self) -> str:
        return "\n".join(f"{id}: {self.report(id)}" for id in self._norms)


def _error(a: float, b: float, gap: float) -> float:
    return gap * gap / (a * b + 1e-8)


def _weights(source: ModelSource) -> dict[str, np.ndarray]:
    proto, folder = files.read_model(source)
    return {t.name: files.read_tensor(t, folder) for t in proto.graph.initializer if is_float(t)}
