"""The names that PopART keeps in `popart.writer`."""

from ipu_estimator.popart.pytorch.writers import NetWriter

__all__ = ["NetWriter"]
