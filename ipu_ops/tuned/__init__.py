"""The tuned route on a CPU: native kernels, and the pass that fuses equations into them."""

from ipu_ops.tuned.library import Route, route
from ipu_ops.tuned.tuning import is_available, tune

__all__ = ["Route", "is_available", "route", "tune"]
