"""Errors with an HTTP status. Each protocol formats them in its own way."""

from collections.abc import Callable
from typing import Any

from causeway.base.errors import CausewayError, RequestError


class Refusal(CausewayError):
    def __init__(self, status: int, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.field = field


class ClientGone(Refusal):
    def __init__(self) -> None:
        super().__init__(499, "the client disconnected")


def over_limit(what: str, found: object, most: object, setting: str) -> str:
    flag = f"--{setting.replace('_', '-')}"
    return f"{what} is {found}, above this server's limit of {most}: send less, or raise {flag}"


def status_of(error: CausewayError, invalid: int, failed: int) -> int:
    """Protocols differ on the status of a bad request, and of generation that broke."""
    if isinstance(error, Refusal):
        return error.status
    return invalid if isinstance(error, RequestError) else failed


# A protocol's status and body for an error.
ErrorFormat = Callable[[CausewayError], tuple[int, dict[str, Any]]]


def queue_full(most: int) -> Refusal:
    return Refusal(429, f"the queue is full at {most}: try again soon, or raise --max-queue")
