"""Keeps the gradient of a lookup as ids and rows, so that an update skips the rest of the table."""
