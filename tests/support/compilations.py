"""Counts what XLA compiles."""

import contextlib

import jax


@contextlib.contextmanager
def compilations():
    """Yields a list that gains the name of each function compiled inside, on any thread.

    JAX also compiles each small eager operation the first time it meets it, so run the code once
    before asserting that the list stays empty.
    """
    names = []

    def listen(event, _duration, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
