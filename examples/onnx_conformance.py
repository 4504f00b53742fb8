"""Runs ONNX's own node test cases in a PopART session, and counts each outcome.

Inputs that decide a shape become initializers, and all the others are streamed. A random result
has no single right value, so it is compared with the distribution of ONNX's reference evaluator.
"""

import argparse
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests
from onnx.reference import ReferenceEvaluator

from ipu_estimator import popart
from ipu_ops import errors
from ipu_ops.onnx.graph import Graph, opsets_of

RANDOM = re.compile("Bernoulli|Dropout|Multinomial|Random.*")
DRAWS = 400
OUTCOMES = ("passed", "random and distributed as expected", "refused", "wrong", "crashed")

Arrays = dict[str, np.ndarray]


def load_cases(pattern: str = "") -> list[Any]:
    with warnings.catch_warnings(action="ignore"):  # Some cases overflow on purpose.
        return [case for case in load_model_tests(kind="node") if re.search(pattern, case.name)]


def run_case(case: Any) -> str:
    """Returns one of the first two outcomes, or raises `popart_exception` or AssertionError."""
    graph, outcome = case.model.graph, OUTCOMES[0]
    runs = DRAWS if any(RANDOM.fullmatch(node.op_type) for node in graph.node) else 1
    for inputs, expected in case.data_sets:
        given = {value.name: to_array(x) for value, x in zip(graph.input, inputs, strict=False)}
        results = run_session(case.model, given, runs)
        for position, (draws, wanted) in enumerate(zip(results, expected, strict=True)):
            if runs > 1 and (draws != draws[0]).any():
                check_type(draws[0], to_array(wanted))
                compare_distributions(draws, reference_draws(case.model, given, position))
                outcome = OUTCOMES[1]
            else:
                compare(draws[0], to_array(wanted), case)
    return outcome


def run_session(model: onnx.ModelProto, given: dict[str, Any], runs: int) -> list[np.ndarray]:
    """Each output, with a leading axis for the runs."""
    constants = shape_like_inputs(model, given)
    outputs = [value.name for value in model.graph.output]
    session = popart.InferenceSession(
        with_initializers(model, constants).SerializeToString(),
        popart.DataFlow(1, outputs),
        popart.DeviceManager().createCpuDevice(),
    )
    session.prepareDevice()
    streamed = {name: x for name, x in given.items() if name not in constants}
    results = [session.initAnchorArrays() for _ in range(runs)]
    for anchors in results:
        session.run(popart.PyStepIO(streamed, anchors))
    return [np.stack([anchors[name] for anchors in results]) for name in outputs]


def shape_like_inputs(model: onnx.ModelProto, given: dict[str, Any]) -> Arrays:
    try:
        static = Graph(model.graph, opsets_of(model.opset_import)).static_values()
    except errors.OpError:
        return {}  # The session has to refuse it for itself.
    return {name: x for name, x in given.items() if name in static and isinstance(x, np.ndarray)}


def with_initializers(original: onnx.ModelProto, constants: Arrays) -> onnx.ModelProto:
    model = onnx.ModelProto.FromString(original.SerializeToString())
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, k) for k, x in constants.items())
    return model


def to_array(value: Any) -> Any:
    """Sequences and optionals stay as they are, for the session to refuse."""
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return value if value is None or isinstance(value, list) else np.asarray(value)


def check_type(result: np.ndarray, wanted: Any) -> None:
    assert isinstance(wanted, np.ndarray), f"a tensor is not a {type(wanted).__name__}"
    assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape), (
        f"{result.dtype}{result.shape} is not {wanted.dtype}{wanted.shape}"
    )


def compare(result: np.ndarray, wanted: np.ndarray, case: Any) -> None:
    check_type(result, wanted)
    if wanted.dtype.kind in "biu":
        np.testing.assert_array_equal(result, wanted)
    else:  # ONNX's own runner allows bfloat16 two units in the last place.
        rtol = max(case.rtol, 2**-6) if wanted.dtype.name == "bfloat16" else case.rtol
        np.testing.assert_allclose(result.astype(complex), wanted.astype(complex), rtol, case.atol)


def reference_draws(original: onnx.ModelProto, given: Arrays, output: int) -> np.ndarray:
    """With a seed, the evaluator repeats one draw for ever, so each draw gets a seed of its own."""
    model, draws = with_initializers(original, {}), []
    nodes = [node for node in model.graph.node if RANDOM.fullmatch(node.op_type)]
    for seed in range(DRAWS):
        for position, node in enumerate(nodes):
            value = (int if node.op_type == "Dropout" else float)(seed * len(nodes) + position)
            kept = [attribute for attribute in node.attribute if attribute.name != "seed"]
            del node.attribute[:]
            node.attribute.extend([*kept, onnx.helper.make_attribute("seed", value)])
        results: Sequence[Any] = list(ReferenceEvaluator(model).run(None, given))
        draws.append(results[output])
    return np.stack(draws)


def compare_distributions(draws: np.ndarray, wanted: np.ndarray) -> None:
    """Each element's first two moments must agree to five standard errors."""
    for power in (1, 2):
        ours, theirs = (np.float64(sample) ** power for sample in (draws, wanted))
        error = np.sqrt((ours.var(0) + theirs.var(0)) / DRAWS)
        assert (abs(ours.mean(0) - theirs.mean(0)) <= 5 * error).all(), f"moment {power} differs"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regex for the cases' names")
    counts, reasons = Counter[str](), defaultdict[str, list[str]](list)
    for case in load_cases(parser.parse_args().pattern):
        try:
            counts[run_case(case)] += 1
        except popart.popart_exception as error:
            counts["refused"] += 1
            reasons[re.sub(r" \(node .*?\)", "", str(error))[:150]].append(case.name)
        except Exception as error:
            counts["wrong" if isinstance(error, AssertionError) else "crashed"] += 1
            print(f"{case.name}: {type(error).__name__}: {' '.join(str(error).split())[:200]}")
    for reason, names in sorted(reasons.items()):
        print(f"refused {len(names)}, such as {names[0]}: {reason}")
    print(", ".join(f"{counts[outcome]} {outcome}" for outcome in OUTCOMES))


if __name__ == "__main__":
    main()
