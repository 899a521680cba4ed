"""The application: every protocol's routes, health and metrics."""

import functools
import time

import fastapi
from fastapi import APIRouter, FastAPI, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import PlainTextResponse
from starlette.exceptions import HTTPException

import causeway
from causeway.base.errors import LoadError
from causeway.handlers.base import deployment_of
from causeway.handlers.loading import Called
from causeway.handlers.math import MathDialect
from causeway.protocols import endpoints, vertex
from causeway.protocols.base import Context, Protocol
from causeway.protocols.refusals import ErrorFormat, Refusal
from causeway.protocols.registry import all_protocols
from causeway.server import hosted, pages
from causeway.server.gateway import Backend, Gateway
from causeway.server.middleware import RequestMiddleware
from causeway.server.openapi import ask_for_key
from causeway.server.routes import Responder, router
from causeway.server.settings import Settings
from causeway.server.wire import error_response
from causeway.server.workers import Workers


def _operations(backend: Backend, health_paths: list[str]) -> APIRouter:
    routes = APIRouter(tags=["Operations"], default_response_class=PlainTextResponse)

    async def health() -> str:
        """Fails with 503 if the engine has died or is stuck."""
        backend.check_health()
        return "Ok"

    for path in health_paths:
        routes.get(path, responses={503: {"description": "Not healthy."}})(health)

    @routes.get("/metrics")
    async def metrics() -> Response:
        return Response(backend.metrics.render(), media_type="text/plain; version=0.0.4")

    return routes


def _error_format_for(protocols: list[Protocol], path: str) -> ErrorFormat:
    for protocol in protocols:
        has_route = any(route.path == path for route in protocol.routes)
        if has_route or (protocol.prefix and path.startswith(protocol.prefix)):
            return protocol.error_format
    return endpoints.error_format


async def _no_such_route(http: fastapi.Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    refusal = Refusal(error.status_code, f"{error.detail}: /docs lists the routes")
    response = error_response(refusal, http.state.error_format)
    response.headers.update(error.headers or {})
    return response


def _backend(
    handler: Called, settings: Settings, protocols: list[Protocol]
) -> tuple[Backend, list[APIRouter]]:
    if (deployment := deployment_of(handler)) is None:
        if settings.adapter_folder:
            raise LoadError("a handler.py loads its own adapters: leave out --adapter-folder")
        host = hosted.Host(handler, settings)
        return host, [router(hosted.protocol(), settings, host.respond)]
    service, dialect = deployment
    math = dialect if isinstance(dialect, MathDialect) else MathDialect(service)
    gateway = Gateway(service, settings)
    adapters = (service, settings.adapter_folder.resolve()) if settings.adapter_folder else None
    context = Context(service, dialect, math, settings, int(time.time()), adapters)
    respond = Responder(gateway, context)
    return gateway, [
        *(router(one, settings, respond) for one in protocols),
        pages.playground(settings),
    ]


def create_app(handler: Called, settings: Settings) -> FastAPI:
    protocols = all_protocols()
    backend, routers = _backend(handler, settings, protocols)
    health_paths = list(dict.fromkeys(["/", "/health", "/ping", *vertex.health_paths()]))
    app = FastAPI(title="Causeway", version=causeway.__version__, docs_url=None, redoc_url=None)
    app.state.backend = backend
    app.state.workers = Workers(settings.max_queue)
    for routes in (_operations(backend, health_paths), pages.api_page(), *routers):
        app.include_router(routes)
    if settings.api_key:
        ask_for_key(app)
    app.add_exception_handler(HTTPException, _no_such_route)
    app.add_middleware(
        RequestMiddleware,
        backend=backend,
        open_paths=[*health_paths, *pages.OPEN_PATHS],
        error_format_for=functools.partial(_error_format_for, protocols),
    )
    if settings.cors_origin:
        origins = settings.cors_origin
        app.add_middleware(
            CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"]
        )
    return app
