"""Compiles the kernels in `csrc/`. The package's build runs this file, without importing JAX."""

import hashlib
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).with_name("csrc")
_FLAGS = "-std=c++17 -O2 -ftree-vectorize -ffp-contract=fast -fPIC -shared -fvisibility=hidden"
# Each library's source and instruction set. `processor` says which of the others can run.
LIBRARIES = {
    "processor": ("processor.cc", ""),
    "avx2": ("library.cc", "-mavx2 -mfma"),
    "avx512": ("library.cc", "-mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma"),
}


class BuildError(OSError):
    """The kernels cannot be compiled here."""


def folder() -> Path:
    """Returns where the libraries belong. Its name changes with the sources, so none is stale."""
    sources = sorted([*SOURCES.glob("*.h"), *SOURCES.glob("*.cc")])
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, sources)))
    return SOURCES.with_name("compiled") / digest.hexdigest()[:16]


def compiler() -> list[str]:
    """Returns the command that `CXX` names, or else `c++`."""
    if sys.platform != "linux" or platform.machine() != "x86_64":
        raise BuildError("the kernels are for x86-64 processors, on Linux")
    command = shlex.split(os.environ.get("CXX") or "c++")
    if not shutil.which(command[0]):
        raise BuildError(f"there is no C++ compiler named {command[0]}")
    return command


def compile_library(name: str, output: Path, extra_flags: Sequence[str] = ()) -> None:
    source, instruction_set = LIBRARIES[name]
    program, jaxlib = compiler(), importlib.util.find_spec("jaxlib")
    if not (jaxlib and jaxlib.origin):
        raise BuildError("jaxlib, which has XLA's header, is not installed")
    headers = "-isystem", Path(jaxlib.origin).with_name("include")
    flags = *_FLAGS.split(), *instruction_set.split(), *extra_flags
    command = [*program, *flags, *headers, SOURCES / source, "-o", output]
    result = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, errors="replace"
    )
    if result.returncode:
        raise BuildError(f"{command[0]} could not compile the kernels:\n{result.stderr[-2000:]}")


def build() -> Path:
    """Compiles all the libraries, replaces any earlier ones, and returns their folder."""
    target = folder()
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool:
        list(pool.map(lambda name: compile_library(name, Path(scratch, f"{name}.so")), LIBRARIES))
        shutil.rmtree(target.parent, ignore_errors=True)
        shutil.copytree(scratch, target)
    target.chmod(0o755)  # A temporary folder is private.
    return target
