"""Any protocol's routes, over HTTP."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable

import fastapi
from fastapi import APIRouter, Response
from starlette.concurrency import run_in_threadpool

from causeway.protocols.base import (
    DONE,
    Answerer,
    Context,
    Forward,
    Incoming,
    Json,
    Parallel,
    Progress,
    Protocol,
    Route,
    Stream,
    Whole,
)
from causeway.server.gateway import Gateway
from causeway.server.openapi import describe
from causeway.server.settings import Settings
from causeway.server.wire import EventStream, json_response, read_object
from causeway.server.workers import workers_of
from causeway.service.exchange import Finished

Respond = Callable[[Route, Incoming, fastapi.Request], Awaitable[Response]]


def router(protocol: Protocol, settings: Settings, respond: Respond) -> APIRouter:
    routes = APIRouter(tags=[protocol.name])

    def add(route: Route) -> None:
        async def endpoint(http: fastapi.Request) -> Response:
            body = {} if route.body is None else await read_object(http, settings)
            agent = http.headers.get("user-agent", "")
            return await respond(
                route, Incoming(body, http.query_params, http.path_params, agent), http
            )

        routes.add_api_route(
            route.path,
            endpoint,
            methods=["GET" if route.body is None else "POST"],
            name=route.answer.__name__,
            description=inspect.getdoc(route.answer),
            openapi_extra=describe(route, protocol.error),
        )

    for route in protocol.routes:
        add(route)
    return routes


class Responder:
    """Carries out an answer. A protocol's own code runs on a thread, as bodies may be large."""

    def __init__(self, gateway: Gateway, context: Context) -> None:
        self._gateway = gateway
        self._context = context

    async def __call__(self, route: Route, incoming: Incoming, http: fastapi.Request) -> Response:
        return await self._respond(route.answer, incoming, http)

    async def _respond(
        self, answerer: Answerer, incoming: Incoming, http: fastapi.Request
    ) -> Response:
        match answer := await workers_of(http).run(http, answerer, self._context, incoming):
            case Forward():
                http.state.error_format = answer.error_format
                return await self._respond(answer.answer, incoming, http)
            case Stream():
                return await self._stream(answer, http)
            case Progress():
                return EventStream(
                    self._progress(answer, http), answer.error_format, DONE, named=False
                )
            case Parallel():
                reply = await self._gather(answer, http)
            case Whole():
                reply = answer
            case _:
                reply = await self._gateway.complete(answer, http)
        return await run_in_threadpool(json_response, reply.body, headers=reply.headers)

    async def _stream(self, stream: Stream, http: fastapi.Request) -> Response:
        run = await self._gateway.start(stream.request, http, streaming=True)
        events = (e async for delta in run.deltas() for e in stream.events(delta, run.generation))
        return EventStream(events, stream.error_format, stream.closing, stream.named)

    async def _progress(self, progress: Progress, http: fastapi.Request) -> AsyncIterator[Json]:
        async for step in self._gateway.drive(progress.exchange, http):
            yield {"reply": step.reply} if isinstance(step, Finished) else progress.event(*step)

    async def _gather(self, parallel: Parallel, http: fastapi.Request) -> Whole:
        tasks = [asyncio.create_task(self._gateway.complete(p, http)) for p in parallel.parts]
        try:
            return parallel.join(await asyncio.gather(*tasks))
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
