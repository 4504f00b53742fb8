"""An fsspec store that promises as little as any can, and that fails when it is told to."""

import contextlib
import io
import itertools
import math
import secrets

import fsspec
from fsspec.spec import AbstractFileSystem

PASSWORD = "hunter2"


class Outage(Exception):
    """Like many drivers' errors, it is no `OSError`, and it shows the password."""


class WeakStore(AbstractFileSystem):
    """`weak://user:password@host/path`. It has no folders, renaming, appending or locks.

    It writes in place, so a failed write leaves half of a file, and it caches its listings.
    """

    protocol = "weak"
    files = {}  # noqa: RUF012 (every connection shares them)
    changes_left = math.inf
    requests = 0
    is_closed = False

    @classmethod
    def _strip_protocol(cls, path):
        return path.removeprefix("weak://").rpartition("@store/")[2].strip("/")

    @staticmethod
    def _get_kwargs_from_urls(path):
        options = fsspec.utils.infer_storage_options(path)
        return {"host": options["host"], "password": options.get("password")}

    def _request(self, changes=0):
        WeakStore.requests += 1
        WeakStore.changes_left -= changes
        if self.is_closed:
            raise ConnectionResetError("the server has closed this connection")
        if self.storage_options["password"] != PASSWORD:
            raise PermissionError("wrong password")
        if WeakStore.changes_left < 0:
            raise Outage(f"the line to ada:{PASSWORD} is down")

    def ls(self, path, detail=True, **kwargs):
        if path not in self.dircache:
            self._request()
            self.dircache[path] = self._list(path)
        if not (found := self.dircache[path]):
            raise FileNotFoundError(path)
        return found if detail else [info["name"] for info in found]

    def _list(self, path):
        found, start = {}, f"{path}/".lstrip("/")
        for key, contents in self.files.copy().items():
            if key == path or key.startswith(start):
                name = key if key == path else start + key[len(start) :].partition("/")[0]
                kind, size = ("file", len(contents)) if name == key else ("directory", 0)
                found[name] = {"name": name, "type": kind, "size": size}
        return list(found.values())

    def _open(self, path, mode="rb", **kwargs):
        assert mode in ("rb", "wb")
        self._request()
        if mode == "wb":
            return _Upload(self, path)
        if path not in self.files:
            raise FileNotFoundError(path)
        file = io.BytesIO(self.files[path])
        file.size = len(self.files[path])
        return file

    def _rm(self, path):
        self._request(changes=1)
        if self.files.pop(path, None) is None:
            raise FileNotFoundError(path)


class _Upload(io.BytesIO):
    def __init__(self, store, path):
        self.store, self.path = store, path

    def close(self):
        if self.closed:
            return
        contents = self.getvalue()
        super().close()
        if WeakStore.changes_left >= 0:
            self.store.files[self.path] = contents[: len(contents) // 2]
        self.store._request(changes=1)
        self.store.files[self.path] = contents


fsspec.register_implementation("weak", WeakStore, clobber=True)


def new_url():
    """An empty folder, whose name has what a careless program would take for a pattern."""
    return f"weak://ada:{PASSWORD}@store/{secrets.token_hex(4)}/é [1]"


def stored_under(url):
    start = f"{WeakStore._strip_protocol(url)}/"
    return {k.removeprefix(start): v for k, v in WeakStore.files.items() if k.startswith(start)}


@contextlib.contextmanager
def failing_after(changes):
    """Lets that many writes and deletions succeed. Then every request fails, as after a crash."""
    WeakStore.changes_left = changes
    try:
        yield
    finally:
        WeakStore.changes_left = math.inf


def each_failure(prepare, act):
    """Yields a prepared URL and the error of `act`, for each point at which the store can fail."""
    for changes in itertools.count():
        prepare(url := new_url())
        try:
            with failing_after(changes):
                act(url)
                if WeakStore.changes_left >= 0:
                    return
        except OSError as error:
            yield url, error
