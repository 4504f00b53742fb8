"""An ONNX graph as a differentiable JAX function."""

import importlib.util

if importlib.util.find_spec("onnx") is None:
    raise ImportError(
        "ONNX models need the `onnx` extra. From a clone, install it with `pip install '.[onnx]'`."
    )
