"""The work on a request before and after the engine, under one rule.

It is counted before it starts, refused with 429 beyond a bound, and dropped when its client
leaves. Costly work has lanes of its own, so it never holds a thread that a small request needs.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from fastapi import Request
from starlette.concurrency import run_in_threadpool

from causeway.base.machine import free_memory, usable_cores
from causeway.protocols.refusals import ClientGone, Refusal, queue_full

T = TypeVar("T")

LARGE_BODY = 2**15  # bytes
_PER_BYTE = 6  # of memory, for a body as it came, as text, and in a prompt
_PER_VALUE = 64  # for each value in it, once parsed


def departure(http: Request) -> "asyncio.Task[None]":
    """Return what finishes when the client leaves. Its body must have been read."""

    async def watch() -> None:
        while (await http.receive())["type"] != "http.disconnect":
            pass

    if http.state.departure is None:
        http.state.departure = asyncio.create_task(watch())
        http.state.closers.append(http.state.departure.cancel)
    task: asyncio.Task[None] = http.state.departure
    return task


class Lane:
    """Some threads, and a bounded queue for them."""

    def __init__(self, threads: int, most_waiting: int) -> None:
        self._threads, self._most_waiting = threads, most_waiting
        self._executor = ThreadPoolExecutor(threads, "causeway-lane")
        self._count = 0

    @property
    def running(self) -> int:
        return min(self._count, self._threads)

    @property
    def waiting(self) -> int:
        return self._count - self.running

    async def run(self, http: Request, work: Callable[..., T], *arguments: Any) -> T:
        if self.waiting >= self._most_waiting:
            raise queue_full(self._most_waiting)
        if (gone := departure(http)).done():
            raise ClientGone
        future = self._executor.submit(work, *arguments)
        result = asyncio.wrap_future(future)
        self._count += 1
        try:
            either: list[asyncio.Future[Any]] = [result, gone]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if future.cancel():
                raise ClientGone
            return await result  # what has begun stays counted until it ends
        finally:
            self._count -= 1
            result.cancel()


class Workers:
    """For the event loop's thread only."""

    def __init__(self, most_waiting: int) -> None:
        threads = max(1, min(4, usable_cores() // 4))
        # By whether the body is large, and by what else is costly about the work.
        self._lanes: dict[tuple[bool, str], Lane] = defaultdict(lambda: Lane(threads, most_waiting))
        self._memory = free_memory() // 4  # for all large bodies
        self._held = 0

    def count(self, http: Request, piece: bytes) -> None:
        """Count a further piece of a body, which is held until its request ends."""
        state = http.state
        state.body_bytes += len(piece)
        if state.body_bytes <= LARGE_BODY:
            return
        values = len(piece) - len(piece.translate(None, b",:[{"))
        size = _PER_BYTE * len(piece) + _PER_VALUE * values
        if self._held + size > self._memory and self._held > state.body_memory:
            raise Refusal(429, "too many large requests are under way: try again soon")

        def release() -> None:
            self._held -= state.body_memory

        if size and not state.body_memory:
            state.closers.append(release)
        state.body_memory += size
        self._held += size

    async def run(
        self, http: Request, work: Callable[..., T], *arguments: Any, costly: str = ""
    ) -> T:
        if any(kind := (http.state.body_bytes > LARGE_BODY, costly)):
            return await self._lanes[kind].run(http, work, *arguments)
        return await run_in_threadpool(work, *arguments)


def workers_of(http: Request) -> Workers:
    workers: Workers = http.app.state.workers
    return workers
