"""Work that needs the engine, written without waiting for it.

An exchange is a generator that yields a request, is sent its completions, and at last returns a
reply. So one piece of code serves a blocking call, the server's event loop and a batch job.
"""

import queue
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Generic, TypeVar

from causeway.base.errors import CausewayError
from causeway.service.adapters import Version
from causeway.service.generation import Generation, in_order
from causeway.service.request import Request
from causeway.service.results import Completion, Delta

T = TypeVar("T")
Exchange = Generator[Request, list[Completion], T]
Pins = dict[str | None, Version]  # the adapters that an exchange has used, which it keeps to


@dataclass(frozen=True)
class Finished(Generic[T]):
    reply: T


def advance(exchange: Exchange[T], completions: list[Completion] | None) -> Request | Finished[T]:
    """Return an exchange's next request, or its reply. The first call has no completions."""
    try:
        return next(exchange) if completions is None else exchange.send(completions)
    except StopIteration as stop:
        return Finished(stop.value)


class ExchangePool(Generic[T]):
    """Drives many exchanges at once, on the caller's thread. Each is known by a number."""

    def __init__(self, prepare: Callable[[Request, Pins], Generation]) -> None:
        self._prepare = prepare
        self._inbox: queue.SimpleQueue[tuple[int, Delta]] = queue.SimpleQueue()
        self.running: dict[int, tuple[Exchange[T], Generation, list[Delta], Pins]] = {}
        self.results: dict[int, T | CausewayError] = {}
        self.sequences = 0  # that are in the engine
        self.tokens = 0  # that were generated or scored

    def advance(
        self,
        key: int,
        exchange: Exchange[T],
        completions: list[Completion] | None = None,
        pins: Pins | None = None,
    ) -> None:
        """Start an exchange's next request, or else keep its result."""
        pins = pins or {}
        try:
            step = advance(exchange, completions)
            if isinstance(step, Finished):
                self.results[key] = step.reply
                return
            generation = self._prepare(step, pins)
        except CausewayError as error:
            self.results[key] = error
            return
        self.running[key] = (exchange, generation, [], pins)
        self.sequences += len(generation.sequences)
        generation.start(lambda delta: self._inbox.put((key, delta)), streaming=False)

    def wait(self) -> None:
        """Block until one more sequence has ended."""
        key, delta = self._inbox.get()
        assert delta.completion is not None
        self.sequences -= 1
        self.tokens += len(delta.completion.tokens) or len(delta.completion.prompt_tokens)
        exchange, generation, ended, pins = self.running[key]
        ended.append(delta)
        if len(ended) == len(generation.sequences):
            generation.cancel()
            del self.running[key]
            self.advance(key, exchange, in_order(ended), pins)

    def close(self) -> None:
        for _, generation, *_ in self.running.values():
            generation.cancel()
