"""Describing routes that read their own bodies, from their protocols' types."""

import functools
import re
from typing import Any

from fastapi import FastAPI
from pydantic import TypeAdapter

from causeway.protocols.base import Route

# A value's titles are wording for errors, and its defaults may be overruled by a checkpoint's.
_UNSHOWN = ("title", "default", "$defs")


@functools.cache
def _schema(kind: Any) -> Any:
    """Return a schema with its references written out, as each route's stands alone."""
    top = TypeAdapter(kind).json_schema()

    def tidy(node: Any) -> Any:
        if isinstance(node, list):
            return list(map(tidy, node))
        if not isinstance(node, dict):
            return node
        if "$ref" in node:
            return tidy(top["$defs"][node["$ref"].rpartition("/")[2]])
        shown = {k: v for k, v in node.items() if k not in _UNSHOWN and v is not False}
        return {key: tidy(value) for key, value in shown.items()}

    return tidy(top)


def _content(kind: Any) -> dict[str, Any]:
    return {"application/json": {"schema": _schema(kind)}}


def describe(route: Route, error: Any) -> dict[str, Any]:
    """The parts of an OpenAPI operation that FastAPI cannot see for itself."""
    answer = _content(route.reply)
    if route.event is not None:
        data = {"type": "string", "contentMediaType": "application/json"}
        data["contentSchema"] = _schema(route.event)
        item = {"type": "object", "properties": {"data": data}, "required": ["data"]}
        answer["text/event-stream"] = {"itemSchema": item}
    problem = {"description": "The request was refused, or failed.", "content": _content(error)}
    replies = {"200": {"description": "The reply.", "content": answer}}
    operation: dict[str, Any] = {"responses": replies | {"4XX": problem, "5XX": problem}}
    if route.body is not None:
        operation["requestBody"] = {"required": True, "content": _content(route.body)}
        if route.example:
            operation["requestBody"]["content"]["application/json"]["example"] = route.example
    if variables := re.findall(r"\{(\w+)", route.path):
        in_path = {"in": "path", "required": True, "schema": {"type": "string"}}
        operation["parameters"] = [{"name": name, **in_path} for name in variables]
    return operation


def ask_for_key(app: FastAPI) -> None:
    """So that the API page offers a field for it."""
    usual = app.openapi

    def with_key() -> dict[str, Any]:
        schemes = {"securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}}
        schema = usual()
        return schema | {
            "components": schema.get("components", {}) | schemes,
            "security": [{"key": []}],
        }

    app.openapi = with_key  # type: ignore[method-assign]
