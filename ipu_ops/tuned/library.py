"""Loads the compiled kernels that suit this processor, and registers them with XLA."""

import ctypes
import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import jax

from ipu_ops.tuned import build

VARIABLE = "IPU_ESTIMATOR_KERNELS"
_CHOICES = "auto", "avx512", "avx2", "portable"
_BUILD = "run `ipu-estimator kernels --build`"


class Library(NamedTuple):
    """The name by which XLA calls a library, and the number of each of its operations."""

    target: str
    operations: Mapping[str, int]


class Route(NamedTuple):
    """How programs run on the CPU: `name` is `avx512`, `avx2` or `portable`, for a `reason`."""

    name: str
    reason: str
    library: Library | None = None


@functools.cache
def route() -> Route:
    """Returns the fastest route that this machine has, unless `IPU_ESTIMATOR_KERNELS` names one."""
    choice = os.environ.get(VARIABLE) or "auto"
    if choice not in _CHOICES:
        raise ValueError(f"{VARIABLE} must be one of {', '.join(_CHOICES)}, got {choice!r}.")
    asked = f"{VARIABLE} is {choice}"
    if choice == "portable":
        return Route(choice, asked)
    try:
        names = instruction_sets()
        if choice not in ("auto", *names):
            raise OSError("this processor lacks that instruction set")
        name = names[0] if choice == "auto" else choice
        reason = "it is the best that this processor has" if choice == "auto" else asked
        return Route(name, reason, load(build.folder() / f"{name}.so"))
    except OSError as error:
        if choice == "auto":
            return Route("portable", str(error))
        raise ValueError(f"{asked}, but {error}. Unset it to use what this machine has.") from error


def instruction_sets() -> list[str]:
    """Returns the libraries that this processor can run, the fastest first."""
    if not (folder := build.folder()).exists():
        build.compiler()  # If it raises, that is the reason.
        raise OSError(f"the kernels are not compiled; {_BUILD}")
    if not (names := _words(ctypes.CDLL(str(folder / "processor.so")), "ipu_instruction_sets")):
        raise OSError("this processor lacks AVX2")
    return names


@functools.cache
def load(path: Path) -> Library:
    library = ctypes.CDLL(str(path))
    target = f"ipu_{path.stem}_{path.parent.name}"  # It is in the key of JAX's compilation cache.
    jax.devices()  # Before JAX has started, a refusal would come later and stop it from starting.
    try:
        jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(library.ipu_kernel), platform="cpu")
    except jax.errors.JaxRuntimeError as error:
        raise OSError(f"the kernels were compiled for another version of JAX; {_BUILD}") from error
    return Library(target, {name: i for i, name in enumerate(_words(library, "ipu_operations"))})


def _words(library: ctypes.CDLL, function: str) -> list[str]:
    return ctypes.CFUNCTYPE(ctypes.c_char_p)((function, library))().decode().split()
