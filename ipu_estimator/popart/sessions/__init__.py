"""PopART's sessions, which compile an ONNX model and run it on `ipu_ops`."""
