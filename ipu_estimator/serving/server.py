"""`serve`, which runs the server and the search for new versions in threads of their own."""

import asyncio
import contextlib
import logging
import math
import socket
import threading
import urllib.parse
from collections.abc import Iterator
from typing import Any

from ipu_estimator.checkpoints.directory import latest_checkpoint
from ipu_estimator.serving.limits import Limits
from ipu_estimator.serving.versions import Versions
from ipu_ops import arguments, errors
from ipu_ops.files import AnyPath, PathLike, as_path

_logger = logging.getLogger("ipu_estimator")


@contextlib.contextmanager
def serve(
    path: PathLike,
    *,
    name: str | None = None,
    host: str = "127.0.0.1",
    port: int = 8501,
    poll_seconds: float = 1,
    **limits: int,
) -> Iterator[str]:
    """Answers TensorFlow Serving's REST calls in the background, during a `with` block.

    The block starts when the model is ready, and gets the model's URL, such as
    `http://127.0.0.1:8501/v1/models/NAME`. Leaving it finishes the requests that are open.

    Args:
        path: A folder of exports, of which the newest is served, or one export. It may be a URL.
        name: The model's name in its URL. The default is the name of the folder of exports.
        host: The address to listen on. The server has neither authentication nor encryption.
        port: With 0, the system chooses a free one.
        poll_seconds: How often to look for a new version. With 0, it never does.
        **limits: `max_batch_size`, `max_examples`, `max_axis_size`, `max_request_bytes`,
            `max_response_values` and `max_open_requests`.
    """
    from ipu_estimator.serving.rest import RestApi  # It needs the `serve` extra.

    base, bounds = as_path(path).absolute(), Limits(**limits)
    name = _checked_name(_folder_name(base) if name is None else name)
    if not 0 <= poll_seconds < math.inf:
        raise ValueError(f"`poll_seconds` must be a number from 0 up, got {poll_seconds}.")
    versions = Versions(base, bounds.max_batch_size)
    with _listener(host, port) as listener:
        address = f"[{host}]" if ":" in host else host
        url = f"http://{address}:{listener.getsockname()[1]}/v1/models/{urllib.parse.quote(name)}"
        _load_first(versions)
        api = RestApi(name, versions, bounds)
        with _watching(versions, poll_seconds), _in_a_thread(api.listening(listener)):
            yield url


def _folder_name(base: AnyPath) -> str:
    return (base.parent if base.name.isdecimal() else base).name


def _checked_name(name: str) -> str:
    if arguments.text("name", name) in ("", ".", "..") or set(name) & set("/:"):
        raise ValueError(f"The model needs a name for its URL, without / or :, but has {name!r}.")
    return name


def _listener(host: str, port: int) -> socket.socket:
    if not arguments.text("host", host) or arguments.integer("port", port, 0) > 65535:
        raise ValueError(f"Expected an address and a port up to 65535, got {host!r} and {port}.")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        raise OSError(
            f"Cannot listen on port {port} of {host}: {error.strerror}. Choose another port, or 0 "
            "for any free one."
        ) from error


def _load_first(versions: Versions) -> None:
    versions.refresh()
    if versions.current:
        return
    if versions.failures:
        newest = versions.failures[max(versions.failures)]
        raise errors.FailedPreconditionError(f"No version can be served. {newest.message}")
    if (exports := versions.base / "export").is_dir() or latest_checkpoint(versions.base):
        raise ValueError(
            f"{versions.base} is an estimator's `model_dir`. Name a folder of numbered exports: "
            f"the one given to `export_saved_model`, or an exporter's folder in {exports}."
        )
    _logger.warning("%s has no numbered export yet. Waiting for the first.", versions.base)


@contextlib.contextmanager
def _watching(versions: Versions, seconds: float) -> Iterator[None]:
    thread = threading.Thread(
        target=versions.watch, args=[seconds], name="ipu-versions", daemon=True
    )
    thread.start()
    try:
        yield
    finally:
        versions.stop()
        thread.join()


@contextlib.contextmanager
def _in_a_thread(context: contextlib.AbstractAsyncContextManager[Any]) -> Iterator[None]:
    """Enters an asynchronous context on a new event loop, which runs during the block."""
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        thread = threading.Thread(target=loop.run_forever, name="ipu-serve", daemon=True)
        thread.start()
        stack = contextlib.AsyncExitStack()
        try:
            asyncio.run_coroutine_threadsafe(stack.enter_async_context(context), loop).result()
            yield
        finally:
            try:
                asyncio.run_coroutine_threadsafe(stack.aclose(), loop).result()
            finally:
                loop.call_soon_threadsafe(loop.stop)
                thread.join()
