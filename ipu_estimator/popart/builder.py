"""`popart.builder`, the module from which older programs import the builder."""

from ipu_estimator.popart.models.builder import Builder, reshape_const

__all__ = ["Builder", "reshape_const"]
