"""Answers TensorFlow Serving's REST calls from an export."""

from ipu_estimator.serving.limits import Limits
from ipu_estimator.serving.server import serve

__all__ = ["Limits", "serve"]
