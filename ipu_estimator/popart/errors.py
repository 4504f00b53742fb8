"""PopART's exceptions."""

import contextlib
import functools
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

from ipu_ops import errors
from ipu_ops.profiling.report import as_text


class popart_exception(Exception):
    """The base of PopART's own errors. The message is `args[0]`."""


class popart_internal_exception(popart_exception):
    """An internal error of the library."""


class popart_runtime_error(popart_exception):
    """A session was used incorrectly at run time."""


class OutOfMemoryException(popart_exception):
    """The model's estimated memory does not fit on a device created with `enforceMemory`."""

    def __init__(self, message: str = "", report: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self._report = report

    def getGraphReport(self) -> bytes:
        """Returns the memory and cycle estimates of the model that did not fit, as JSON."""
        return json.dumps(self._report or {}).encode()

    def getSummaryReport(self) -> str:
        """Returns the memory and cycle estimates of the model that did not fit, as text."""
        return as_text(self._report) if self._report else ""

    def getProfilePath(self) -> str:
        """Returns the path of a temporary file, written once, that holds `getGraphReport()`."""
        return str(self._file)

    @functools.cached_property
    def _file(self) -> Path:
        path = Path(tempfile.mkdtemp(prefix="ipu-profile-"), "graph.json")
        path.write_bytes(self.getGraphReport())
        return path


class poplar_exception(Exception):
    """The base class of errors that come from the device."""


class poplar_runtime_error(poplar_exception):
    """The device program stopped at an `abort` operator or a failed floating-point check."""


class poplibs_exception(Exception):
    """An exception that this library never raises. It exists for programs that catch it."""


@contextlib.contextmanager
def as_popart_errors() -> Iterator[None]:
    """Converts `ipu_ops` errors to `popart_exception`, in a `with` block or decorator."""
    try:
        yield
    except errors.OpError as error:
        raise popart_exception(error.message) from error


def check_type(name: str, value: Any, kind: Any) -> None:
    """Raises `popart_exception` unless `value`, the argument `name`, is an instance of `kind`."""
    if not isinstance(value, kind):
        expected = " or ".join(each.__name__ for each in get_args(kind) or [kind])
        raise popart_exception(f"`{name}` must be of type {expected}, got {value!r:.80}.")
