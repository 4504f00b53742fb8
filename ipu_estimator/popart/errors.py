"""PopART's exceptions."""

import contextlib
from collections.abc import Iterator

from ipu_ops import errors


class popart_exception(Exception):
    """The base of PopART's own errors. The message is `args[0]`."""


class popart_internal_exception(popart_exception):
    """A fault in the library."""


class popart_runtime_error(popart_exception):
    """A session was run wrongly."""


class OutOfMemoryException(popart_exception):
    """The model does not fit on the device."""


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
