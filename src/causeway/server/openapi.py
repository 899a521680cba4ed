"""Describing routes that read their own bodies. Schemas come from the values that check them."""

from typing import Any

from pydantic import TypeAdapter

from causeway.base.validation import Value
from causeway.service.parameters import ALIASES, Parameters

Schema = dict[str, Any]

TEXT: Schema = {"type": "string"}
WHOLE: Schema = {"type": "integer"}
NUMBER: Schema = {"type": "number"}
SWITCH: Schema = {"type": "boolean"}
ANY: Schema = {}


def array(items: Schema) -> Schema:
    return {"type": "array", "items": items}


def either(*schemas: Schema) -> Schema:
    return {"anyOf": list(schemas)}


def nullable(schema: Schema) -> Schema:
    return either(schema, {"type": "null"})


def record(optional: dict[str, Schema] | None = None, **required: Schema) -> Schema:
    return {"type": "object", "properties": required | (optional or {}), "required": list(required)}


def fields(kind: type[Value]) -> dict[str, Schema]:
    """A value's titles are wording for errors, so they are left out."""
    described = TypeAdapter(kind).json_schema()["properties"]
    return {
        name: {k: v for k, v in field.items() if k != "title"} for name, field in described.items()
    }


def parameters() -> dict[str, Schema]:
    named = fields(Parameters)
    stops = nullable(either(TEXT, array(TEXT))) | {
        "description": named["stop_sequences"]["description"]
    }
    named["stop_sequences"] = stops
    return named | {alias: named[name] for alias, name in ALIASES.items()}


MESSAGES = array(record(role=TEXT, content=nullable(either(TEXT, array(record(text=TEXT))))))
PROMPTS = either(TEXT, array(TEXT), array(WHOLE), array(array(WHOLE)))


def describe(
    reply: Schema, error: Schema, body: Schema | None = None, event: Schema | None = None
) -> dict[str, Any]:
    """Arguments for a route's decorator. An empty `reply` is any JSON; `event` is a stream's."""

    def content(schema: Schema) -> dict[str, Any]:
        return {"application/json": {"schema": schema}}

    answer = content(reply)
    if event is not None:
        data = TEXT | {"contentMediaType": "application/json", "contentSchema": event}
        answer["text/event-stream"] = {"itemSchema": record(data=data)}
    problem = {"description": "The request was refused, or failed.", "content": content(error)}
    return {
        "responses": {
            200: {"description": "The reply.", "content": answer},
            "4XX": problem,
            "5XX": problem,
        },
        "openapi_extra": {"requestBody": {"required": True, "content": content(body)}}
        if body
        else None,
    }
