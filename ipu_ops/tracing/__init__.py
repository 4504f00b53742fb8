"""Traces device code to jaxprs, with mutable state, control flow, collectives and checks."""
