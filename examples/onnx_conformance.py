"""Runs ONNX's own node test cases, and counts those that pass, are refused, or are wrong.

Inputs that decide a shape are given as constants, and all the others are traced.
"""

import argparse
import re
import warnings
from collections import Counter, defaultdict
from typing import Any

import jax
import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

import ipu_ops
from ipu_ops import errors
from ipu_ops.onnx.graph import Graph, opsets_of

STRING = onnx.TensorProto.STRING


def load_cases(pattern: str = "") -> list[Any]:
    with warnings.catch_warnings(action="ignore"):  # Some cases overflow on purpose.
        return [case for case in load_model_tests(kind="node") if re.search(pattern, case.name)]


def run_case(case: Any) -> None:
    """Raises `errors.OpError` if the case is refused, and AssertionError if a result is wrong."""
    graph = Graph(case.model.graph, opsets_of(case.model.opset_import))
    for value in (*case.model.graph.input, *case.model.graph.output):
        if not value.type.HasField("tensor_type") or value.type.tensor_type.elem_type == STRING:
            raise errors.UnimplementedError(None, None, "Only numeric tensors are supported.")
    static = graph.static_values()
    for inputs, expected in case.data_sets:
        given = dict(zip(graph.inputs, map(to_array, inputs), strict=False))

        def outputs(traced: dict[str, Any], given: dict[str, Any] = given) -> list[Any]:
            values = graph(given | traced)
            return [values[name] for name in graph.outputs]

        with jax.enable_x64(True):
            results = ipu_ops.function(outputs)({k: v for k, v in given.items() if k not in static})
        for result, wanted in zip(results, map(to_array, expected), strict=True):
            compare(np.asarray(result), wanted, case)


def to_array(value: Any) -> np.ndarray:
    is_proto = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if is_proto else np.asarray(value)


def compare(result: np.ndarray, wanted: np.ndarray, case: Any) -> None:
    assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape), (
        f"{result.dtype}{result.shape} is not {wanted.dtype}{wanted.shape}"
    )
    if wanted.dtype.kind in "biu":
        np.testing.assert_array_equal(result, wanted)
    else:  # ONNX's own runner allows bfloat16 two units in the last place.
        rtol = max(case.rtol, 2**-6) if wanted.dtype.name == "bfloat16" else case.rtol
        np.testing.assert_allclose(result.astype(complex), wanted.astype(complex), rtol, case.atol)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regex for the cases' names")
    counts, reasons = Counter[str](), defaultdict[str, list[str]](list)
    for case in load_cases(parser.parse_args().pattern):
        try:
            run_case(case)
            counts["passed"] += 1
        except errors.OpError as error:
            counts["refused"] += 1
            reasons[re.sub(r" \(node .*?\)", "", str(error))[:150]].append(case.name)
        except Exception as error:
            counts["wrong" if isinstance(error, AssertionError) else "crashed"] += 1
            print(f"{case.name}: {type(error).__name__}: {' '.join(str(error).split())[:200]}")
    for reason, names in sorted(reasons.items()):
        print(f"refused {len(names)}, such as {names[0]}: {reason}")
    print(", ".join(f"{counts[kind]} {kind}" for kind in ("passed", "refused", "wrong", "crashed")))


if __name__ == "__main__":
    main()
