"""Graphcore's PopART interface: build, transform, train and run ONNX models."""

import ipu_ops.onnx  # noqa: F401 (first, to say how to install `onnx` if it is missing)
