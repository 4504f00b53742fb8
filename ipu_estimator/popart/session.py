"""The names that PopART keeps in `popart.session`."""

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
