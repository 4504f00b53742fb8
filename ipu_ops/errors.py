"""The errors that a program raises while it is prepared or run, under TensorFlow's names."""

from typing import Any

__all__ = [
    "FailedPreconditionError",
    "InternalError",
    "InvalidArgumentError",
    "NotFoundError",
    "OpError",
    "OutOfRangeError",
    "ResourceExhaustedError",
    "UnimplementedError",
]


class OpError(Exception):
    """The base class of all runtime errors.

    Construct it from a message or, as in TensorFlow, from `(node_def, op, message)`.

    Attributes:
        node_def, op: In TensorFlow, the failing graph node and operation. This library sets `None`.
        message: What went wrong and what to do about it.
    """

    def __init__(self, node_def: object, op: object = None, message: str | None = None) -> None:
        if message is None:
            node_def, message = None, str(node_def)
        super().__init__(node_def, op, message)
        self.node_def, self.op, self.message = node_def, op, message

    def __str__(self) -> str:
        return self.message


class FailedPreconditionError(OpError):
    """The system is not in the state that the operation needs."""


class InternalError(OpError):
    """The program cannot be laid out on the configured IPUs."""


class InvalidArgumentError(OpError):
    """An argument, or a file's contents, is not valid for the program or the device."""


class NotFoundError(OpError):
    """A variable, checkpoint or queue does not exist."""


class OutOfRangeError(OpError):
    """An infeed ran out of elements."""


class ResourceExhaustedError(OpError):
    """The program does not fit in the device's memory.

    Attributes:
        report: The program's report, with the memory estimate, as a dict of JSON values.
    """

    report: dict[str, Any] | None = None


class UnimplementedError(OpError):
    """The program uses a combination of features that the runtime does not support."""


def check_format(what: object, version: int, newest: int) -> None:
    """Raises `InvalidArgumentError` if the format `version` of the file `what` exceeds `newest`.

    A `version` that is not a number raises `TypeError`.
    """
    if version > newest:
        raise InvalidArgumentError(
            f"{what} has format {version}, but this release reads up to format {newest}. "
            "Upgrade ipu-estimator."
        )
