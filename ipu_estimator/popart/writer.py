"""PopART's module `popart.writer`, which exports `NetWriter`."""

from ipu_estimator.popart.torch.writers import NetWriter

__all__ = ["NetWriter"]
