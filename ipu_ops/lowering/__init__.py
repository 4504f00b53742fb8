"""Passes that turn a traced program, with its marker primitives, into plain JAX."""
