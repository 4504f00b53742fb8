"""Tells the user's code and data, which may change between two calls, from a library's."""

import argparse
import collections
import functools
import inspect
import os
import sys
import types
from typing import Any

import jax

# These packages' objects hold caches, locks and device state, on which no trace depends.
_CLOSED_PACKAGES = {
    *sys.stdlib_module_names,
    *("ipu_estimator", "ipu_ops", "jax", "jaxlib", "numpy", "pandas", "tensorflow", "torch"),
}
_MODEL_PACKAGES = ("ipu_ops.layers.", "ipu_ops.training.")
_OPEN_TYPES = (
    argparse.Namespace,
    collections.ChainMap,
    collections.UserDict,
    jax.custom_jvp,
    jax.custom_vjp,
    type(os.environ),
    types.SimpleNamespace,
)


def is_open(kind: type) -> bool:
    """Whether the attributes of such an object may be settings that a trace takes."""
    is_listed = issubclass(kind, _OPEN_TYPES) or _is_of_a_model(kind)
    return is_listed or _package_of(kind) not in _CLOSED_PACKAGES


def is_bookkeeping(owner: Any, name: str, value: Any) -> bool:
    """Whether an attribute is a layer's or an optimizer's own record, which any call may renew."""
    is_record = isinstance(value, dict) or _is_of_a_model(type(value))
    return is_record and name.startswith("_") and _is_of_a_model(type(owner))


def is_users(definition: Any, home: str) -> bool:
    """Whether a function, class or module is in the package `home`, or in no installed one."""
    package = _package_of(definition)
    return package not in _CLOSED_PACKAGES and (package == home or not _is_installed(package))


def home_of(fn: Any) -> str:
    """The package whose code a callable runs."""
    fn = inspect.unwrap(fn)
    return home_of(fn.func) if isinstance(fn, functools.partial) else _package_of(fn)


def _is_of_a_model(kind: type) -> bool:
    return any(str(base.__module__).startswith(_MODEL_PACKAGES) for base in kind.__mro__)


def _package_of(definition: Any) -> str:
    if isinstance(definition, types.FunctionType):  # `functools.wraps` replaces `__module__`.
        module = definition.__globals__.get("__name__")
    elif isinstance(definition, types.ModuleType):
        module = definition.__name__
    else:
        module = getattr(definition, "__module__", None)
    return str(module).partition(".")[0]


@functools.cache
def _is_installed(package: str) -> bool:
    module = sys.modules.get(package)
    location = str(getattr(module, "__path__", None) or getattr(module, "__file__", ""))
    return "site-packages" in location or "dist-packages" in location
