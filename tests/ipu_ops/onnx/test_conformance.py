"""A sample of ONNX's own node cases. `examples/onnx_conformance.py` runs them all."""

import runpy

import numpy as np
import pytest
from paths import ROOT

from ipu_estimator import popart

SCRIPT = runpy.run_path(str(ROOT / "examples" / "onnx_conformance.py"))


@pytest.fixture(scope="module")
def cases():
    return {case.name: case for case in SCRIPT["load_cases"]()}


@pytest.mark.usefixtures("default_emitter")  # The older one casts some floats to 8 bits wrongly.
def test_each_sampled_case_passes_or_is_refused(cases):
    # The inverse DFT's expected values have more rounding error than its cases allow.
    sample = [name for name in sorted(cases) if "dft_inverse" not in name][::40]
    refused = []
    for name in sample:
        try:
            SCRIPT["run_case"](cases[name])
        except popart.popart_exception:
            refused.append(name)
        except Exception as error:
            pytest.fail(f"{name}: {error!r}")
    assert len(refused) < 0.15 * len(sample), refused


@pytest.mark.parametrize(
    "name", ["test_geglu_tanh", "test_logsoftmax_small_log_probability_float32_axis_1_expanded"]
)
def test_results_near_zero_are_accurate(cases, name):
    assert SCRIPT["run_case"](cases[name]) == "passed"


def test_a_random_case_is_judged_by_its_distribution(cases):
    assert SCRIPT["run_case"](cases["test_training_dropout"]).startswith("random")


def test_a_wrong_distribution_is_noticed():
    uniform = np.random.default_rng(0).random((2, SCRIPT["DRAWS"], 10))
    with pytest.raises(AssertionError, match="moment 1"):
        SCRIPT["compare_distributions"](uniform[0] < 0.5, uniform[1] < 0.7)
