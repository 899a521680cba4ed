"""Types that several protocols' bodies and replies are described with."""

from typing import Any

from pydantic import BaseModel, ConfigDict

from causeway.base.errors import must_be
from causeway.base.sampling import Sampling
from causeway.service.parameters import ALIASES, Parameters


class Shape(BaseModel):
    model_config = ConfigDict(defer_build=True)


class TextPart(Shape):
    text: str


class Message(Shape):
    role: str
    content: str | list[TextPart] | None


Prompts = str | list[str] | list[int] | list[list[int]]

CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 16}
TEXT = {"inputs": "Once upon a time", "parameters": {"max_new_tokens": 16}}


def objects_of(value: object, name: str) -> list[dict[str, Any]]:
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise must_be(name, "a list of objects", value)
    return value


def _as_written(schema: dict[str, Any]) -> None:
    named = schema["properties"]
    for name in Sampling.model_fields:
        description = named[name].pop("description")
        named[name] = {"anyOf": [named[name], {"type": "null"}], "description": description}
    named["stop_sequences"]["anyOf"].append({"type": "string"})
    named |= {alias: named[name] for alias, name in ALIASES.items()}


class WrittenParameters(Parameters):
    # As clients may write them: under any alias, and null where unset.
    model_config = ConfigDict(json_schema_extra=_as_written)
