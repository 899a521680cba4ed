"""The playground's files. They hold no data, so they need no key: the page asks for that."""

from collections.abc import Awaitable, Callable
from pathlib import Path

from fastapi import APIRouter, Response

_FILES = {
    "/ui": ("index.html", "text/html"),
    "/ui/style.css": ("style.css", "text/css"),
    "/ui/app.js": ("app.js", "text/javascript"),
    "/ui/api.js": ("api.js", "text/javascript"),
}
PATHS = tuple(_FILES)
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
}


def _sender(name: str, kind: str) -> Callable[[], Awaitable[Response]]:
    content = (Path(__file__).with_name("ui") / name).read_bytes()

    async def send() -> Response:
        return Response(content, headers=_HEADERS, media_type=kind)

    return send


def router() -> APIRouter:
    routes = APIRouter(include_in_schema=False)
    for path, (name, kind) in _FILES.items():
        routes.get(path)(_sender(name, kind))
    return routes
