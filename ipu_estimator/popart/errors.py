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
    """A fault in the library."""


class popart_runtime_error(popart_exception):
    """A session was run wrongly."""


class OutOfMemoryException(popart_exception):
    """By the estimate, the model does not fit on a device that has `enforceMemory`."""

    def __init__(self, message: str = "", report: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self._report = report

    def getGraphReport(self) -> bytes:
        """The report as JSON."""
        return json.dumps(self._report or {}).encode()

    def getSummaryReport(self) -> str:
        """The report as readable text."""
        return as_text(self._report) if self._report else ""

    def getProfilePath(self) -> str:
        """A file that holds the report. The first call writes it, in a new temporary directory."""
        return str(self._file)

    @functools.cached_property
    def _file(self) -> Path:
        path = Path(tempfile.mkdtemp(prefix="ipu-profile-"), "graph.json")
        path.write_bytes(self.getGraphReport())
        return path


class poplar_exception(Exception):
    """The base of the device's errors."""


class poplar_runtime_error(poplar_exception):
    """The device stopped, at an `abort` or a floating-point check."""


class poplibs_exception(Exception):
    """Never raised here. It exists for programs that catch it."""


@contextlib.contextmanager
def as_popart_errors() -> Iterator[None]:
    """Raises the runtime's errors as `popart_exception`. It also works as a decorator."""
    try:
        yield
    except errors.OpError as error:
        raise popart_exception(error.message) from error


def check_type(name: str, value: Any, kind: Any) -> None:
    """Raises unless the argument `name` is an instance of `kind`, which may be a union."""
    if not isinstance(value, kind):
        expected = " or ".join(each.__name__ for each in get_args(kind) or [kind])
        raise popart_exception(f"`{name}` must be of type {expected}, got {value!r:.80}.")
