"""Narrowing a JSON schema to keywords that llguidance enforces.

Whatever fits the result fits the original. A keyword with no such rewriting is left for llguidance
to refuse by name.
"""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

_FORMATS = (
    "date-time",
    "time",
    "date",
    "duration",
    "email",
    "hostname",
    "ipv4",
    "ipv6",
    "uuid",
    "uri",
)
_NARROWER_FORMATS = {"uri-reference": "uri", "iri": "uri", "url": "uri", "idn-email": "email"}
_ONE = (
    "items",
    "additionalItems",
    "additionalProperties",
    "propertyNames",
    "unevaluatedProperties",
)
_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems", "items")
_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_ANNOTATIONS = {"type", "title", "description", "format", "$ref"}
_TYPES = {str: "string", bool: "boolean", dict: "object", list: "array", type(None): "null"}
_MOST_BRANCHES = 200  # that are compared pair by pair

Schema = dict[str, Any]


def narrowed(root: Schema) -> Schema:
    def resolved(node: Any) -> Schema:
        """With what a local reference points to."""
        if not isinstance(node, dict):
            return {}
        target: Any = {}
        if str(node.get("$ref")).startswith("#/"):
            target = root
            for key in node["$ref"].split("/")[1:]:
                target = target.get(key, {}) if isinstance(target, dict) else {}
        return (target if isinstance(target, dict) else {}) | node

    def visit(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        if node.get("not") in ({}, True):  # as Zod writes "undefined"
            return False
        node = dict(node)
        if isinstance(branches := node.get("oneOf"), list) and "anyOf" not in node:
            _one_of(node, [_with_tags(resolved(branch), resolved) for branch in branches])
        if isinstance(node.get("propertyNames"), dict):
            _property_names(node, resolved(node["propertyNames"]))
        _simple_keywords(node)
        for key, value in node.items():
            if key in _LISTS and isinstance(value, list):
                node[key] = list(map(visit, value))
            elif key in _MAPS and isinstance(value, dict):
                node[key] = {name: visit(schema) for name, schema in value.items()}
            elif key in _ONE:
                node[key] = visit(value)
        return node

    return visit(root) or root


def _simple_keywords(node: Schema) -> None:
    # By the standard a format is only an annotation, so an unknown one may go.
    if isinstance(name := node.get("format"), str) and name not in _FORMATS:
        del node["format"]
        if known := _NARROWER_FORMATS.get(name, "uuid" * name.startswith("uuid")):
            node["format"] = known
    if node.get("uniqueItems") is False or node.get("maxItems") in (0, 1):
        node.pop("uniqueItems", None)
    if "unevaluatedProperties" in node and not node.keys() & {"$ref", "allOf", "anyOf", "oneOf"}:
        node.setdefault("additionalProperties", node.pop("unevaluatedProperties"))
    if isinstance(dependents := node.get("dependentRequired"), dict):
        del node["dependentRequired"]
        names = itertools.chain(node.get("required", ()), *dependents.values())
        node["required"] = list(dict.fromkeys(names))
    if "minProperties" in node and isinstance(declared := node.get("properties"), dict):
        required = list(dict.fromkeys([*node.get("required", ()), *declared]))
        if node["minProperties"] <= len(required) and "maxProperties" not in node:
            node["required"] = required[
                : max(node.pop("minProperties"), len(node.get("required", ())))
            ]


def _values(schema: Schema) -> set[str] | None:
    """All that it allows, if it lists them."""
    listed = [schema["const"]] if "const" in schema else schema.get("enum")
    if not isinstance(listed, list):
        return None
    return {json.dumps(float(v) if type(v) is int else v, sort_keys=True) for v in listed}


def _types(schema: Schema) -> set[str] | None:
    if (values := _values(schema)) is not None:
        return {_TYPES.get(type(json.loads(value)), "number") for value in values}
    named = schema.get("type")
    names = [named] if isinstance(named, str) else named
    return {"number" if name == "integer" else name for name in names} if names else None


def _with_tags(branch: Schema, resolved: Any) -> Schema:
    """With the values of those of its properties that list theirs."""
    declared = branch.get("properties") or {}
    tags = {key: _values(resolved(schema)) for key, schema in declared.items()}
    return branch | {"tags": {key: values for key, values in tags.items() if values is not None}}


def _one_of(node: Schema, branches: list[Schema]) -> None:
    """It is `anyOf` where no value fits two branches. A tag is made required to that end."""
    if len(branches) > _MOST_BRANCHES:
        return
    needed: list[dict[str, None]] = [{} for _ in branches]
    for (i, a), (j, b) in itertools.combinations(enumerate(branches), 2):
        if any(_are_apart(of(a), of(b)) for of in (_values, _types)):
            continue
        tag = next(
            (key for key in a["tags"] if _are_apart(a["tags"][key], b["tags"].get(key))), None
        )
        if tag is None:
            return
        needed[i][tag] = needed[j][tag] = None
    node["anyOf"] = [
        {"allOf": [given, {"type": "object", "required": list(tags)}]} if tags else given
        for given, tags in zip(node.pop("oneOf"), needed, strict=True)
    ]


def _are_apart(a: set[str] | None, b: set[str] | None) -> bool:
    return a is not None and b is not None and not a & b


def _property_names(node: Schema, names: Schema) -> None:
    rules = names.keys() - _ANNOTATIONS
    values = node.get("additionalProperties", {})
    if not rules and names.get("format") is None:
        del node["propertyNames"]
    elif node.get("properties") or node.get("patternProperties"):
        return
    elif rules in ({"enum"}, {"const"}):
        keys = names.get("enum", [names.get("const")])
        node |= {"properties": dict.fromkeys(keys, values), "additionalProperties": False}
        del node["propertyNames"]
    elif pattern := next(_name_patterns(names, rules), None):
        node |= {"patternProperties": {pattern: values}, "additionalProperties": False}
        del node["propertyNames"]


def _name_patterns(names: Schema, rules: set[str]) -> Iterator[str]:
    if rules == {"pattern"}:
        yield names["pattern"]
    elif str(names.get("format")).startswith("uuid") and not rules:
        yield re.sub("x", "[0-9a-f]", "^x{8}-x{4}-4x{3}-[89ab]x{3}-x{12}$")
    elif rules and rules <= {"minLength", "maxLength"}:
        yield f"^[A-Za-z0-9_ -]{{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$"
