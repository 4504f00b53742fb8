"""A sample of ONNX's own node cases. `examples/onnx_conformance.py` runs them all."""

import re
import runpy
from pathlib import Path

import pytest

from ipu_ops import errors

# docs/onnx.md explains why these differ from ONNX's expected values.
KNOWN = "bernoulli|training_dropout|dft_inverse|geglu_tanh|small_log.*expanded|averagepool_3d_dil"


def test_each_sampled_case_passes_or_is_refused():
    script = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "onnx_conformance.py"))
    cases = sorted(script["load_cases"](), key=lambda case: case.name)
    sample = [case for case in cases if not re.search(KNOWN, case.name)][::25]
    refused = []
    for case in sample:
        try:
            script["run_case"](case)
        except errors.UnimplementedError:
            refused.append(case.name)
        except Exception as error:
            pytest.fail(f"{case.name}: {error!r}")
    assert len(refused) < 0.15 * len(sample), refused
