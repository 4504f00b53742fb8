"""`popart.tensorinfo`, the module from which older programs import `TensorInfo`."""

from ipu_estimator.popart.models.tensor_info import TensorInfo

__all__ = ["TensorInfo"]
