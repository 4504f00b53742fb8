"""No kernel touches memory outside its buffers."""

import os
import subprocess
import sys
from pathlib import Path

import kernel_cases
import pytest

from ipu_ops.tuned import build, library


def test_the_kernels_are_clean_under_address_sanitizer(libraries, tmp_path):
    """The variables `SANITIZED_KERNELS` and `SANITIZED_SEEDS` choose a library and a longer run."""
    runtime = subprocess.check_output([*build.compiler(), "-print-file-name=libasan.so"], text=True)
    if not Path(runtime := runtime.strip()).is_absolute():
        pytest.skip("the compiler has no AddressSanitizer")
    name = os.environ.get("SANITIZED_KERNELS") or library.instruction_sets()[0]
    guard = Path(kernel_cases.__file__).with_name("guarded_kernel.cc")
    flags = "-Og", "-fsanitize=address", "-Dipu_kernel=unguarded_kernel", str(guard)
    build.compile_library(name, output := tmp_path / "sanitized.so", flags)

    # The sanitizer must find C++'s exceptions when it starts.
    settings = {
        "LD_PRELOAD": f"{runtime} libstdc++.so.6",
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0",
    }
    command = [
        sys.executable,
        kernel_cases.__file__,
        output,
        "0",
        os.environ.get("SANITIZED_SEEDS", "3"),
    ]
    result = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert result.stdout == "done\n", result.stderr[-4000:]
