"""PopART's module `popart.session`, which exports the sessions and their exceptions."""

from ipu_estimator.popart.errors import OutOfMemoryException
from ipu_estimator.popart.sessions.session import InferenceSession, Session, TrainingSession

PrepareDeviceException = OutOfMemoryException

__all__ = [
    "InferenceSession",
    "OutOfMemoryException",
    "PrepareDeviceException",
    "Session",
    "TrainingSession",
]
