"""Distinguishes user code and data, which may change between calls, from library internals."""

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
_LIBRARY_PACKAGES = {
    *sys.stdlib_module_names,
    *("ipu_estimator", "ipu_ops", "jax", "jaxlib", "numpy", "pandas", "tensorflow", "torch"),
}
_MODEL_PACKAGES = ("ipu_ops.layers.", "ipu_ops.training.")
_SETTINGS_TYPES = (
    argparse.Namespace,
    collections.ChainMap,
    collections.UserDict,
    jax.custom_jvp,
    jax.custom_vjp,
    type(os.environ),
    types.SimpleNamespace,
)


def has_settings(kind: type) -> bool:
    """Returns whether instances of `kind` may have attributes that affect a trace."""
    is_listed = issubclass(kind, _SETTINGS_TYPES) or _is_layer_or_optimizer(kind)
    return is_listed or _package_of(kind) not in _LIBRARY_PACKAGES


def is_bookkeeping(owner: Any, name: str, value: Any) -> bool:
    """Returns whether an attribute is a private dict or sub-object of a layer or an optimizer."""
    is_record = isinstance(value, dict) or _is_layer_or_optimizer(type(value))
    return is_record and name.startswith("_") and _is_layer_or_optimizer(type(owner))


def is_user_code(definition: Any, home: str) -> bool:
    """Returns whether a function, class or module is in package `home` or outside site-packages."""
    package = _package_of(definition)
    return package not in _LIBRARY_PACKAGES and (package == home or not _is_installed(package))


def package_of_callable(fn: Any) -> str:
    """Returns the top-level package that defines a callable, looking through wrappers."""
    fn = inspect.unwrap(fn)
    return package_of_callable(fn.func) if isinstance(fn, functools.partial) else _package_of(fn)


def _is_layer_or_optimizer(kind: type) -> bool:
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
