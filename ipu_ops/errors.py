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
    """The base of all runtime errors.

    It takes a message alone or, as in TensorFlow, `(node_def, op, message)`.

    Attributes:
        node_def: The graph node at fault. There is no graph here, so the library gives `None`.
        op: The operation at fault, likewise `None`.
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
    """An argument does not suit the program or the device."""


class NotFoundError(OpError):
    """A variable, checkpoint or queue does not exist."""


class OutOfRangeError(OpError):
    """An infeed ran out of elements."""


class ResourceExhaustedError(OpError):
    """The program does not fit on the device.

    Attributes:
        report: The estimate that says so, as a dict of JSON values.
    """

    report: dict[str, Any] | None = None


class UnimplementedError(OpError):
    """The program uses a combination that the runtime cannot run."""


def check_format(what: object, version: int, newest: int) -> None:
    """Refuses what a later release wrote. A version that is no number is a `TypeError`."""
    if version > newest:
        message = (
            f"{what} has format {version}, but this release reads up to format {newest}. "
            "Upgrade ipu-estimator."
        )
        raise InvalidArgumentError(message)
