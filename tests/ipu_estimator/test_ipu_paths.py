import importlib
import re
import subprocess
import sys
from types import ModuleType

import pytest
from paths import ROOT
from support import configure

import ipu_ops
from ipu_estimator import ipu

PAGE = (ROOT / "docs" / "porting.md").read_text()
ROWS = re.findall(r"^\| `([\w.]+)` \| (.*) \| `([\w.]+)` \|$", PAGE, re.M)


@pytest.mark.parametrize(("path", "names", "home"), ROWS, ids=[row[0] for row in ROWS])
def test_a_documented_path_holds_the_same_objects(path, names, home):
    module, home = map(importlib.import_module, (f"ipu_estimator.ipu.{path}", home))
    for name in re.findall(r"`(\w+)`", names) or home.__all__:
        assert getattr(module, name) is getattr(home, name)
        assert name in module.__all__
    *parents, last = path.split(".")
    assert importlib.import_module(f"ipu_estimator.ipu.{last}") is module is getattr(ipu, last)
    assert all(getattr(getattr(ipu, parent), last) is module for parent in parents)


def test_every_module_is_documented_and_exported():
    documented = {part for path, _, _ in ROWS for part in path.split(".")}
    assert {
        name for name in ipu.__all__ if isinstance(getattr(ipu, name), ModuleType)
    } == documented


def test_every_form_of_import_works_first_and_starts_no_backend():
    script = """
import sys
for statement in [
    "from ipu_estimator.ipu.ops.nn_ops import gelu",
    "import ipu_estimator.ipu.loops; ipu_estimator.ipu.loops.repeat",
    "from ipu_estimator import ipu; ipu.loops.repeat",
    "from ipu_estimator.ipu import loops",
    "from ipu_estimator.ipu.ops import pipelining_ops",
    "from ipu_estimator.ipu.scopes import ipu_scope",
]:
    exec(statement, {})
    del sys.modules["ipu_estimator"].ipu
    for name in [name for name in sys.modules if name.startswith("ipu_estimator.ipu")]:
        del sys.modules[name]
import jax
jax.config.update("jax_num_cpu_devices", 3)  # Refused once a backend has started.
print(jax.device_count("cpu"))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "3\n", done.stderr


def test_a_module_that_is_not_offered_is_an_import_error():
    with pytest.raises(ModuleNotFoundError, match=r"ipu\.ops\.custom_ops"):
        importlib.import_module("ipu_estimator.ipu.ops.custom_ops")


@pytest.mark.parametrize(("name", "replicas"), [("cpu", 1), ("/device:IPU:0", 1), ("ipu:1", 2)])
def test_tensorflows_contexts_wrap_a_program(name, replicas):
    configure([1, 2])

    @ipu.outlined_function
    def program():
        with ipu.control_dependencies([None]):
            return ipu_ops.cross_replica_sum(1)

    with ipu.device(name):
        assert ipu.ipu_compiler.compile(program) == [replicas]
