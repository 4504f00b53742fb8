"""The names that PopART keeps in `popart.torch.torchwriter`."""

from ipu_estimator.popart.pytorch.writers import PytorchNetWriter

__all__ = ["PytorchNetWriter"]
