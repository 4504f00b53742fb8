"""Lookups that turn strings into ids, with equal results on the host and in device code."""
