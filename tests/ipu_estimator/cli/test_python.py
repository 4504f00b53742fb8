"""`ipu-estimator python`. Starting TensorFlow is slow, so each program checks many things."""

import os
import subprocess
import sys

import pytest
from paths import FIXTURES, ROOT

from ipu_estimator import cli
from ipu_estimator.cli import python

PROGRAMS = FIXTURES / "programs"
SHOW_AND_FAIL = """
import multiprocessing, pickle, sys

class Point:
    pass

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.apply(type, [pickle.loads(pickle.dumps(Point()))]) is Point)
    print(sys.argv, sys.path, __file__, "jax" in sys.modules, sys.hidden_sitecustomize_ran)
    raise ValueError("the program's own")
"""


def run(*words, cwd=ROOT, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TF_")}
    options = {"cwd": cwd, "capture_output": True, "text": True, "timeout": 300}
    done = subprocess.run([sys.executable, *words], env=environment | variables, **options)
    return done.returncode, done.stdout, done.stderr


@pytest.fixture
def prepared(monkeypatch):
    """Sets the command's environment, which saves starting the command itself."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    python.prepare([])


@pytest.mark.parametrize(
    ("command", "program"),
    [(["ipu_estimator", "python"], ["é b.py"]), (["ipu_estimator.tensorflow"], ["-um", "é b"])],
)
def test_a_program_runs_exactly_as_under_python(tmp_path, command, program):
    (tmp_path / "é b.py").write_text(SHOW_AND_FAIL)
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.hidden_sitecustomize_ran = True")
    words = [*program, "--tf1", "-h", "--", "-I"]
    options = {"cwd": tmp_path, "PYTHONPATH": f"{ROOT}{os.pathsep}{tmp_path}"}
    status, output, errors = expected = run(*words, **options)
    assert (status, output[:4], errors[-18:]) == (1, "True", "the program's own\n")
    assert run("-m", *command, *words, **options) == expected


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["-I", "a.py"], "Leave out -E"),
        (["-W", "error", "-uS", "a.py"], "With -uS"),
        (["-u", "--tf1", "a.py"], "directly after"),
    ],
)
def test_options_that_would_be_lost_are_refused(words, message, capsys):
    with pytest.raises(SystemExit):
        cli.main(["python", *words])
    assert message in capsys.readouterr().err


def test_nothing_else_needs_tensorflow(prepared):
    status, output, errors = run(PROGRAMS / "without_tensorflow.py")
    assert (status, output) == (1, "trained\n"), errors
    assert "No module named 'tensorflow'\nTensorFlow programs need the `tensorflow` extra" in errors


def test_a_program_for_tensorflow_1():
    program = PROGRAMS / "tensorflow_1.py"
    status, output, errors = run("-m", "ipu_estimator", "python", "--tf1", program, "--rate=0.25")
    assert (status, output) == (7, "2.0\n"), errors
    assert "INFO:tensorflow:the program's own" in errors
    # The log of TensorFlow's C++ library. No setting hides its notice on a CPU that suits oneDNN.
    assert not [line for line in errors.splitlines() if ".cc:" in line and "oneDNN" not in line]


def test_a_notebook_may_import_tensorflow_first():
    status, output, errors = run(PROGRAMS / "tensorflow_first.py")
    assert (status, output) == (0, "done\n"), errors


def test_the_workers_of_a_job_get_the_modules(tmp_path):
    (script := tmp_path / "job.py").write_text(
        "import os, popdist; popdist.synchronize()\n"
        "os.write(1, b'<%d %d>' % (popdist.getNumTotalReplicas(), popdist.getNumInstances()))"
    )
    launch = ["-m", "ipu_estimator", "launch", "-n", "2", "python", script]
    status, output, errors = run(*launch, JAX_PLATFORMS="cpu")
    assert (status, output.count("<2 1>")) == (0, 2), errors
