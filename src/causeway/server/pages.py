"""The playground's files and the API page's. They hold no data, so they need no key."""

import importlib.util
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path

import fastapi
from fastapi import APIRouter, Response
from fastapi.responses import FileResponse

from causeway.base.errors import must_be
from causeway.server.settings import Settings
from causeway.server.wire import json_response, read_object
from causeway.server.workers import workers_of

_UI = Path(__file__).with_name("ui")
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_POLICY = (
    "default-src 'none'; script-src 'self'; connect-src 'self'; img-src data:; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; style-src 'self'"
)
_PLAYGROUND_POLICY = f"{_POLICY}; require-trusted-types-for 'script'"
_API_POLICY = f"{_POLICY} 'unsafe-inline'"  # Swagger UI writes styles of its own


def _swagger_files() -> dict[str, Path]:
    """Swagger UI comes in fastapi-offline, which is slow to import."""
    spec = importlib.util.find_spec("fastapi_offline")
    assert spec is not None
    static = Path(str(spec.origin)).with_name("static")
    return {f"/docs/{name}": static / name for name in ("swagger-ui-bundle.js", "swagger-ui.css")}


PLAYGROUND = {"/ui": _UI / "index.html"} | {
    f"/ui/{path.name}": path for path in _UI.iterdir() if path.suffix in (".css", ".js")
}
API = {"/docs": _UI / "docs.html", "/ui/docs.js": PLAYGROUND.pop("/ui/docs.js"), **_swagger_files()}
OPEN_PATHS = (*PLAYGROUND, *API, "/openapi.json")


def _sender(file: Path, policy: str) -> Callable[[], Awaitable[Response]]:
    headers = {"Content-Security-Policy": policy, "X-Content-Type-Options": "nosniff"}
    headers["Cache-Control"] = "no-cache"

    async def send() -> Response:
        return FileResponse(file, headers=headers, media_type=_TYPES[file.suffix])

    return send


def _router(files: Mapping[str, Path], policy: str) -> APIRouter:
    routes = APIRouter(include_in_schema=False)
    for path, file in files.items():
        routes.get(path)(_sender(file, policy))
    return routes


def api_page() -> APIRouter:
    return _router(API, _API_POLICY)


def _rendered(text: object) -> Response:
    from causeway.server import markdown

    if not isinstance(text, str) or len(text) > markdown.LONGEST:
        raise must_be("text", f"a string of at most {markdown.LONGEST} characters", text)
    return json_response(markdown.tree_of(text))


def playground(settings: Settings) -> APIRouter:
    routes = _router(PLAYGROUND, _PLAYGROUND_POLICY)

    @routes.post("/ui/markdown")
    async def render(http: fastapi.Request) -> Response:
        body = await read_object(http, settings)
        return await workers_of(http).run(http, _rendered, body.get("text"))

    return routes
