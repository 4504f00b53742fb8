"""PopART's module `popart.torch.torchwriter`, which exports `PytorchNetWriter`."""

from ipu_estimator.popart.torch.writers import PytorchNetWriter

__all__ = ["PytorchNetWriter"]
