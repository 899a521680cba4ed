"""Work that needs the engine, written without waiting for it.

An exchange is a generator that yields a request, is sent its completions, and at last returns a
reply. So one piece of code serves a blocking call, the server's event loop and a batch job.
"""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Generic, TypeVar

from causeway.service.request import Request
from causeway.service.results import Completion

T = TypeVar("T")
Exchange = Generator[Request, list[Completion], T]


@dataclass(frozen=True)
class Finished(Generic[T]):
    reply: T


def advance(exchange: Exchange[T], completions: list[Completion] | None) -> Request | Finished[T]:
    """Its next request, or its reply. The first call has no completions to give."""
    try:
        return next(exchange) if completions is None else exchange.send(completions)
    except StopIteration as stop:
        return Finished(stop.value)
