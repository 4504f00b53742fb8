"""Finds the fsspec file system for a URL, and gives its errors one form."""

import contextlib
import errno
import re
import time
import weakref
from collections.abc import Iterator
from typing import Any

from ipu_ops.files.urls import hide_secrets, scrub

_OBJECT_STORES = frozenset({"s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "oss"})
_ERROR_NUMBERS = {
    FileNotFoundError: errno.ENOENT,
    FileExistsError: errno.EEXIST,
    NotADirectoryError: errno.ENOTDIR,
    IsADirectoryError: errno.EISDIR,
    PermissionError: errno.EACCES,
}
_IDLE_SECONDS = 60
_last_used = weakref.WeakKeyDictionary[Any, float]()


def check_drivers(url: str, argument: str) -> None:
    """Raises if fsspec cannot open `url`, which is the value of the option `argument`."""
    import fsspec

    for protocol in _protocols(url):
        try:
            fsspec.get_filesystem_class(protocol)
        except ImportError as error:
            message = f"`{argument}` is {hide_secrets(url)}, which needs a driver: {error}"
            raise ImportError(message) from error
        except ValueError:
            raise ValueError(
                f"`{argument}` is {hide_secrets(url)}, but fsspec knows no protocol {protocol!r}. "
                "Use a local path, or one of `fsspec.available_protocols()`, such as s3 or gs."
            ) from None


def is_object_store(url: str) -> bool:
    return _protocols(url)[-1] in _OBJECT_STORES


@contextlib.contextmanager
def connected(url: str) -> Iterator[tuple[Any, str]]:
    """Yields the file system, with no cached listings, and the path in it.

    Raises:
        OSError: For any error in the block. It names `url` and the cause, but no credentials.
    """
    store = None
    try:
        store, key = _connect(url)
        store.invalidate_cache()
        store.dircache.clear()
        yield store, key
    except Exception as error:
        known = (number for kind, number in _ERROR_NUMBERS.items() if isinstance(error, kind))
        number = next(known, None) or getattr(error, "errno", None) or errno.EIO
        cause, shown = scrub(f"{type(error).__name__}: {error}", url), hide_secrets(url)
        if number not in _ERROR_NUMBERS.values() and store is not None and store in _last_used:
            store.clear_instance_cache()  # The connection may be broken.
        raise OSError(number, cause, shown) from (error if shown == url else None)


def _connect(url: str) -> tuple[Any, str]:
    import fsspec

    # Threads share an asynchronous file system, so one could refill what another has cleared.
    shared = (x for x in _protocols(url) if fsspec.get_filesystem_class(x).async_impl)
    options = {protocol: {"use_listings_cache": False} for protocol in shared}
    store, key = fsspec.url_to_fs(url, **options)
    if "host" in store.storage_options:
        # Servers close a connection between two saves, and FTP and SFTP do not open another.
        if (now := time.monotonic()) - _last_used.pop(store, now) >= _IDLE_SECONDS:
            store.clear_instance_cache()
            store, key = fsspec.url_to_fs(url, **options)
        _last_used[store] = now
    return store, key


def _protocols(url: str) -> list[str]:
    return re.findall(r"(?:^|(?<=::))([\w+-]+)(?=::|://)", url)
