"""Runs a traced program as compiled kernels, with the host moving data between them."""
