"""The names and opsets of a model, which a builder shares with the builders of its subgraphs."""

from collections.abc import Iterable, Mapping

import onnx
from onnx import defs

from ipu_estimator.popart.errors import popart_exception
from ipu_ops.onnx.graph import opsets_of
from ipu_ops.onnx.loading import find_messages
from ipu_ops.onnx.support import OLDEST_OPSET

defaultAiOnnxOpset = 10
defaultAiOnnxMlOpset = 1
defaultAiGraphcoreOpset = 1

VERSIONS = {
    "": range(OLDEST_OPSET, defs.onnx_opset_version() + 1),
    "ai.onnx.ml": range(1, defs.onnx_ml_opset_version() + 1),
    "ai.graphcore": range(1, 2),
}


class UniqueNames:
    """Makes names unique, by adding a numeric suffix to a name that is already taken.

    >>> names = UniqueNames(["x/1"])
    >>> [names.take("x") for _ in range(3)]
    ['x', 'x/2', 'x/3']
    """

    def __init__(self, taken: Iterable[str]) -> None:
        self._suffixes = dict.fromkeys(taken, 0)

    def take(self, stem: str) -> str:
        name = stem
        while name in self._suffixes:
            self._suffixes[stem] += 1
            name = f"{stem}/{self._suffixes[stem]}"
        self._suffixes[name] = 0
        return name


class ModelNamespace:
    """The tensor, node and graph names that a model has used, and its opset versions.

    The argument `opsets` sets versions only for the domains that the model does not import.

    Attributes:
        opsets: The version of each domain that has been chosen so far. ONNX's own domain is "".
    """

    def __init__(self, model: onnx.ModelProto, opsets: Mapping[str, int]) -> None:
        graphs = list(find_messages(model, onnx.GraphProto))
        nodes = [node for graph in graphs for node in graph.node]
        given = [value.name for graph in graphs for value in (*graph.input, *graph.initializer)]
        self.ids = UniqueNames([*given, *(name for node in nodes for name in node.output)])
        self.nodes = UniqueNames(node.name for node in nodes)
        self.graphs = UniqueNames(graph.name for graph in graphs)
        self.opsets = opsets_of(model.opset_import)
        for name, version in opsets.items():
            if (domain := "" if name == "ai.onnx" else name) not in self.opsets:
                self.choose(domain, version)

    def choose(self, domain: str, version: int | None = None) -> int:
        """Returns a domain's opset version, first setting it to `version` if it has none yet."""
        name = domain or "ai.onnx"
        if domain not in self.opsets:
            if version is None:
                version = 1 if domain else defaultAiOnnxOpset
            if domain in VERSIONS and version not in (known := VERSIONS[domain]):
                raise popart_exception(
                    f"There is no opset {version!r} of {name}. Use {known[0]} to {known[-1]}."
                )
            self.opsets[domain] = int(version)
        if version not in (None, self.opsets[domain]):
            raise RuntimeError(
                f"Cannot use opset {version} of {name}: the model already uses opset "
                f"{self.opsets[domain]}, and can have only one."
            )
        return self.opsets[domain]

    def write_opsets(self, model: onnx.ModelProto) -> None:
        """Writes the opsets into a model, and increases its IR version if they require that."""
        opsets = {"": defaultAiOnnxOpset} | self.opsets
        imports = [onnx.helper.make_opsetid(*entry) for entry in opsets.items()]
        model.ClearField("opset_import")
        model.opset_import.extend(imports)
        oldest = onnx.helper.find_min_ir_version_for(imports, ignore_unknown=True)
        model.ir_version = max(model.ir_version, oldest)
