"""`getSupportedOperations`, against the builder's methods and the manual's list of exceptions."""

import re
from pathlib import Path

from onnx import defs

from ipu_estimator import popart

OPERATIONS = popart.getSupportedOperations(False)


def types_of(domain):
    return {op.type for op in OPERATIONS if op.domain == domain}


def test_graphcores_operators_are_the_builders():
    renamed = {"Ctc": "ctcloss", "L1": "l1loss", "Nll": "nllloss"}
    methods = {name.lower() for name in dir(popart.Builder().aiGraphcore) if name[0] != "_"}
    assert {renamed.get(name, name.lower()) for name in types_of("ai.graphcore")} == methods


def test_only_the_operators_that_the_manual_excepts_are_missing():
    page = (Path(__file__).parents[3] / "docs/reference/onnx.md").read_text(encoding="utf-8")
    (sentence,) = re.findall("These are not supported: .*", page)
    every = {schema.name for schema in defs.get_all_schemas() if not schema.domain}
    on_other_types = set(
        filter(re.compile("String|Regex|(?<!Reverse)Sequence|Optional").search, every)
    )
    named = every.intersection(re.findall(r"`(\w+)`", sentence))
    assert types_of("ai.onnx") == every - on_other_types - named
    assert not types_of("ai.onnx.ml")


def test_each_version_is_listed_once_from_opset_6():
    assert [op.version for op in OPERATIONS if op.type == "Relu"][:3] == [6, 13, 14]
    assert popart.OperatorIdentifier("ai.onnx", "Conv", 1) in OPERATIONS
    assert popart.getSupportedOperations(True) == sorted(set(OPERATIONS))
