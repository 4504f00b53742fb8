"""What `popart.torch` and `popart.writer` offer. PyTorch is imported on first use."""
