"""Passes that replace this library's placeholder primitives (markers) with plain JAX."""
