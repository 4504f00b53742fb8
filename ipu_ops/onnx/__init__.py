"""Runs ONNX graphs as differentiable JAX functions."""

import importlib.util

if importlib.util.find_spec("onnx") is None:
    raise ImportError(
        "ONNX models need the `onnx` extra, and so does PopART. Run `pip install onnx`, or from a "
        "clone `pip install '.[onnx]'`."
    )
