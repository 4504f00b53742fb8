"""How much work a server accepts, and the error with which it refuses a request."""

import dataclasses
from http import HTTPStatus
from typing import Any

from ipu_ops import arguments


def _limit(default: int, meaning: str) -> Any:
    return dataclasses.field(default=default, metadata={"help": meaning})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Limits:
    """The server's limits. Each is an option of `serve`, in Python and on the command line."""

    max_batch_size: int = _limit(32, "the most examples that are run together")
    max_examples: int = _limit(1024, "the most examples in a request")
    max_axis_size: int = _limit(4096, "the largest size of a free axis that has no `max`")
    max_request_bytes: int = _limit(2**24, "the largest body of a request")
    max_response_values: int = _limit(2**22, "the most numbers in an answer")
    max_open_requests: int = _limit(256, "the most requests that wait or run at one time")

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            arguments.integer(name, value, minimum=1)

    def check(self, name: str, size: int, what: str) -> None:
        """Refuses a request if `size`, a number of `what`, is above the limit with that name."""
        if size > (limit := getattr(self, name)):
            raise Refusal(
                f"The request has {size} {what}, but the limit is {limit}. Send less at a time, or "
                f"start the server with a higher --{name}.",
                HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
            )


class Refusal(Exception):
    """A request that gets an error as its answer."""

    def __init__(self, message: str, status: HTTPStatus = HTTPStatus.BAD_REQUEST) -> None:
        super().__init__(message)
        self.status = status
