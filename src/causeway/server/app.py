"""The application: every protocol's routes, health and metrics."""

import fastapi
from fastapi import APIRouter, FastAPI, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import PlainTextResponse
from starlette.exceptions import HTTPException

import causeway
from causeway.handlers.base import Handler
from causeway.handlers.loading import Called
from causeway.handlers.math import MathHandler
from causeway.handlers.score import ScoreHandler
from causeway.server import endpoints, openai, playground, sagemaker, score, solve, tgi, vertex
from causeway.server.gateway import Backend, Gateway
from causeway.server.hosted import Host
from causeway.server.middleware import Envelope
from causeway.server.refusals import Refusal, Wording
from causeway.server.settings import Settings
from causeway.server.wire import error_response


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


def _wording_for(path: str) -> Wording:
    if path in (*tgi.PATHS, sagemaker.PATH, vertex.predict_path()):
        return tgi.wording
    return openai.wording if path.startswith("/v1/") else endpoints.wording


async def _no_such_route(http: fastapi.Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    refusal = Refusal(error.status_code, f"{error.detail}: /docs lists the routes")
    response = error_response(refusal, http.state.wording)
    response.headers.update(error.headers or {})
    return response


def _protocols(handler: Called, settings: Settings) -> tuple[Backend, list[APIRouter]]:
    if not isinstance(handler, Handler) or type(handler).__call__ is not Handler.__call__:
        return (host := Host(handler, settings)), [host.router()]
    gateway = Gateway(handler._service, settings)
    return gateway, [
        vertex.router(gateway),  # first, since Vertex may name any path
        endpoints.router(gateway, handler),
        score.router(gateway, ScoreHandler(handler.llm)),
        solve.router(
            gateway, handler if isinstance(handler, MathHandler) else MathHandler(handler.llm)
        ),
        playground.router(),
        tgi.router(gateway),
        openai.router(gateway),
        sagemaker.router(gateway),
    ]


def create_app(handler: Called, settings: Settings) -> FastAPI:
    backend, protocols = _protocols(handler, settings)
    health_paths = list(dict.fromkeys(["/", "/health", "/ping", *vertex.health_paths()]))
    app = FastAPI(title="Causeway", version=causeway.__version__, redoc_url=None)
    app.state.backend = backend
    for routes in (_operations(backend, health_paths), *protocols):
        app.include_router(routes)
    app.add_exception_handler(HTTPException, _no_such_route)
    app.add_middleware(
        Envelope,
        backend=backend,
        open_paths=[*health_paths, *playground.PATHS],
        wording_for=_wording_for,
    )
    if settings.cors_origin:
        origins = settings.cors_origin
        app.add_middleware(
            CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"]
        )
    return app
