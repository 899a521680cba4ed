"""Between the event loop and the engine: limits, the queue, delivery and disconnection."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from typing import Protocol

import fastapi

from causeway.protocols.refusals import ClientGone, Refusal, queue_full
from causeway.server.metrics import Metrics
from causeway.server.settings import Settings
from causeway.server.workers import departure, workers_of
from causeway.service.cost import AS_JSON
from causeway.service.exchange import Exchange, Finished, T, advance
from causeway.service.generation import Generation, in_order
from causeway.service.request import Request
from causeway.service.results import Delta
from causeway.service.service import Service


class Backend(Protocol):
    """What the health and metrics routes need: a `Gateway`, or the `Host` of a user's handler."""

    settings: Settings
    metrics: Metrics

    def check_health(self) -> None: ...


class Run:
    """A generation on behalf of one client. Its deltas wait here for a client that reads slowly."""

    def __init__(self, generation: Generation, http: fastapi.Request) -> None:
        self.generation = generation
        self.inbox: asyncio.Queue[Delta | None] = asyncio.Queue()
        self._departure = departure(http)
        self._departure.add_done_callback(self._abandon)
        http.state.closers.append(self.close)

    async def deltas(self) -> AsyncIterator[Delta]:
        unfinished = len(self.generation.sequences)
        while unfinished:
            if (delta := await self.inbox.get()) is None:
                raise ClientGone
            unfinished -= delta.completion is not None
            yield delta
        self.close()

    def close(self) -> None:
        self._departure.remove_done_callback(self._abandon)
        self.generation.cancel()

    def _abandon(self, _: object) -> None:
        self.generation.cancel()
        self.inbox.put_nowait(None)


class Gateway:
    def __init__(self, service: Service, settings: Settings) -> None:
        self.service = service
        self.settings = settings
        self.metrics = Metrics(self.queued, self._running, service.engines)
        self._unfinished = 0  # sequences, from before they are tokenised
        self._outbox: deque[tuple[Run, Delta]] = deque()  # filled on the engines' threads
        self._events: asyncio.AbstractEventLoop | None = None
        service.engines.observe(self._flush)

    def queued(self) -> int:
        return max(0, self._unfinished - self._running())

    def _running(self) -> int:
        return sum(len(scheduler.running) for scheduler in self.service.engines.schedulers)

    def check_health(self) -> None:
        if trouble := self.service.engines.trouble(self.settings.stall_seconds):
            raise Refusal(503, trouble)

    async def start(self, request: Request, http: fastapi.Request, streaming: bool = False) -> Run:
        count = len(request.prompts) * request.samples
        self._admit(request, count)
        self._events = asyncio.get_running_loop()
        self._unfinished += count
        try:
            arguments = (request, AS_JSON, http.state.pins)
            generation = await workers_of(http).run(
                http, self.service.prepare, *arguments, costly=request.costly_part
            )
            run = Run(generation, http)
            run.generation.start(lambda delta: self._outbox.append((run, delta)), streaming)
        except BaseException:
            self._unfinished -= count
            raise
        http.state.sequences += run.generation.sequences
        return run

    async def drive(
        self, exchange: Exchange[T], http: fastapi.Request
    ) -> AsyncIterator[tuple[Request, int] | Finished[T]]:
        """Yield each request with how many of its replies have ended, and last the result.

        The exchange's own work runs on a thread, and waiting for the engine on none.
        """
        step = await workers_of(http).run(http, advance, exchange, None)
        while not isinstance(step, Finished):
            run = await self.start(step, http)
            ended: list[Delta] = []
            yield step, 0
            async for delta in run.deltas():
                ended.append(delta)
                yield step, len(ended)
            step = await workers_of(http).run(http, advance, exchange, in_order(ended))
        yield step

    async def complete(self, exchange: Exchange[T], http: fastapi.Request) -> T:
        steps = self.drive(exchange, http)
        (reply,) = [step.reply async for step in steps if isinstance(step, Finished)]
        return reply

    def _admit(self, request: Request, count: int) -> None:
        self.settings.check("the number of prompts", len(request.prompts), "max_prompts")
        self.settings.check("n", request.samples, "max_n")
        stops = len(request.parameters.stop_sequences or ())
        self.settings.check("the number of stop strings", stops, "max_stop_strings")
        self.settings.check("the number of replies", count, "max_queue")
        if self.queued() + count > self.settings.max_queue:
            raise queue_full(self.settings.max_queue)

    def _flush(self) -> None:
        """On the engine's thread. It wakes the event loop once a step, not once a token."""
        if self._outbox and self._events and not self._events.is_closed():
            self._events.call_soon_threadsafe(self._distribute)

    def _distribute(self) -> None:
        for _ in range(len(self._outbox)):
            run, delta = self._outbox.popleft()
            run.inbox.put_nowait(delta)
            if delta.completion:
                self._unfinished -= 1
                self.metrics.count_reply(delta.completion, run.generation.adapter_name)
