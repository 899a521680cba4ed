"""Schemas as libraries emit them. A random model's replies must fit the original."""

import enum
import json
import pathlib
from typing import Annotated, Literal

import pytest
from pydantic import UUID4, BaseModel, Field, SecretStr, TypeAdapter

from causeway import RequestError

jsonschema = pytest.importorskip("jsonschema")


class Sail(BaseModel, extra="forbid"):
    kind: Literal["sail"] = "sail"


class Motor(BaseModel, extra="forbid"):
    kind: Literal["motor"] = "motor"


Side = enum.Enum("Side", {"port": "port", "bow": "bow"})
TYPES = [
    *(Annotated[Sail | Motor, Field(discriminator="kind")], pathlib.Path, UUID4, SecretStr),
    *(dict[Side, bool], dict[Annotated[str, Field(max_length=3)], bool], dict[UUID4, bool]),
]
FLAGS = {"type": "object", "additionalProperties": {"type": "boolean"}}
PAIR = {"type": "object", "properties": {key: {"type": "null"} for key in "ab"}}
SCHEMAS = [
    *(TypeAdapter(kind).json_schema() for kind in TYPES),
    FLAGS | {"propertyNames": {"type": "string"}, "maxProperties": 2},
    FLAGS | {"propertyNames": {"pattern": "^a{1,3}$"}},
    {"oneOf": [{"const": 1, "title": "One"}, {"const": 2}, {"type": "null"}]},
    {"anyOf": [{"not": {}}, {"type": "boolean"}]},
    PAIR | {"dependentRequired": {"a": ["b"]}, "unevaluatedProperties": False},
    PAIR | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}], "additionalProperties": False},
    PAIR | {"minProperties": 1, "additionalProperties": False},
    {
        "type": "object",
        "properties": {"format": {"const": {"not": {}}}},
        "required": ["format"],
        "additionalProperties": False,
    },
]


@pytest.mark.parametrize("schema", SCHEMAS)
def test_a_narrowed_schema_gives_only_what_the_original_allows(tiny_llm, schema):
    closers = dict.fromkeys(tiny_llm._service.vocabulary.encode('"}', framed=False), 5)
    asked = {"grammar": {"type": "json", "value": schema}, "logit_bias": closers}
    for reply in tiny_llm.generate("a", temperature=2, top_k=0, n=6, seed=0, **asked):
        jsonschema.validate(json.loads(reply.text), schema)


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        ({"oneOf": [{"const": 1}, {"const": 1.0}]}, "oneOf"),
        (PAIR | {"oneOf": [{"required": ["a"]}, {"required": ["a", "b"]}]}, "oneOf"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "string", "pattern": "^(?!a)b$"}, "in a pattern, look-around"),
        (PAIR | {"propertyNames": {"maxLength": 0}}, "propertyNames"),
    ],
)
def test_the_rest_are_refused_by_name(tiny_llm, schema, keyword):
    with pytest.raises(RequestError, match=keyword):
        tiny_llm.generate("a", grammar={"type": "json", "value": schema})
