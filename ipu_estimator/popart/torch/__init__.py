"""Sessions that take PyTorch modules, optimizers and losses. They import PyTorch on first use."""

from ipu_estimator.popart.torch.sessions import InferenceSession, TrainingSession

# This is relative, because the package may also be imported under the name `popart`.
from . import torchwriter

__all__ = ["InferenceSession", "TrainingSession", "torchwriter"]
