"""One worker process of a job, which connects to the other workers and runs the user's script."""

import functools
import os
import runpy
import signal
import sys
import threading
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import jax

# A thread outside Python sends the heartbeats, so a worker that is only slow never misses one.
_HEARTBEAT_SECONDS = 20
_SHUTDOWN_SECONDS = 1800  # The timeout of a collective. The chief may finish much later.


def join(coordinator: str, count: int, index: int, *, lifeline: int | None) -> None:
    """Connects this process to the job without starting a backend, so the script can configure JAX.

    Args:
        lifeline: For a job started on this machine, the descriptor of a pipe that closes when the
            launcher exits. This process then exits too.
    """
    if lifeline is not None:
        threading.Thread(target=_exit_when_closed, args=[lifeline], daemon=True).start()
    if coordinator.startswith(("127.", "localhost:")):
        _keep_gloo_on_loopback()
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    jax.distributed.initialize(
        coordinator,
        count,
        index,
        local_device_ids=None if lifeline is None else [index],  # A GPU each, if there are GPUs.
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator,
        heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
        shutdown_timeout_seconds=_SHUTDOWN_SECONDS,
    )
    # A script that joins a job by itself would otherwise be refused for joining twice.
    jax.distributed.initialize = lambda *_, **__: None


def _keep_gloo_on_loopback() -> None:
    """Makes Gloo, JAX's CPU collectives, listen on 127.0.0.1. JAX has no setting for this."""
    from jaxlib import _jax  # A private module, so only this command imports it.

    gloo = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    _jax.make_gloo_tcp_collectives = gloo


def run(argv: Sequence[str]) -> None:
    """Runs a script as `python` would, but ends the process at once if it fails."""
    sys.argv = list(argv)
    sys.path.insert(0, str(Path(argv[0]).resolve().parent))
    try:
        runpy.run_path(argv[0], run_name="__main__")
    except SystemExit as request:
        if not isinstance(request.code, int | None):
            print(request.code, file=sys.stderr)
            _exit_now(1)
        if request.code:
            _exit_now(request.code)
    except KeyboardInterrupt:
        _exit_now(128 + signal.SIGINT)
    except BaseException:
        traceback.print_exc()
        _exit_now(1)


def _exit_now(status: int) -> NoReturn:
    """Exits without JAX's exit handler, which would deadlock with workers waiting for this one."""
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)


def _exit_when_closed(lifeline: int) -> None:
    os.read(lifeline, 1)
    os._exit(1)
