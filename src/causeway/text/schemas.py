"""Narrowing a JSON schema to keywords that llguidance enforces.

Whatever fits the result fits the original. A keyword with no such rewriting is left for llguidance
to refuse by name.
"""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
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
_MOST_BRANCHES = 400  # of a schema, as they are compared pair by pair

Schema = dict[str, Any]


@dataclass(frozen=True)
class _Branch:
    """What may set one branch of a `oneOf` apart. None is unknown."""

    values: set[str] | None
    types: set[str] | None
    tags: dict[str, set[str]]  # the values of each property that lists them
    required: tuple[str, ...]


def subschemas(node: Schema) -> Iterator[Any]:
    for key, value in node.items():
        if key in _LISTS and isinstance(value, list):
            yield from value
        elif key in _MAPS and isinstance(value, dict):
            yield from value.values()
        elif key in _ONE:
            yield value


def narrowed(root: Schema) -> Schema:
    return _Narrower(root).visit(root) or root


class _Narrower:
    def __init__(self, root: Schema) -> None:
        self._root = root
        self._branches_left = _MOST_BRANCHES
        self._listed: dict[int, set[str]] = {}  # by a list's id, as many may refer to a long one

    def visit(self, node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        if node.get("not") in ({}, True):  # as Zod writes "undefined"
            return False
        node = dict(node)
        if isinstance(branches := node.get("oneOf"), list) and "anyOf" not in node:
            self._branches_left -= len(branches)
            if self._branches_left >= 0:
                _one_of(node, [self._branch(self._resolved(branch)) for branch in branches])
        if isinstance(node.get("propertyNames"), dict):
            _property_names(node, self._resolved(node["propertyNames"]))
        _simple_keywords(node)
        for key, value in node.items():
            if key in _LISTS and isinstance(value, list):
                node[key] = list(map(self.visit, value))
            elif key in _MAPS and isinstance(value, dict):
                node[key] = {name: self.visit(schema) for name, schema in value.items()}
            elif key in _ONE:
                node[key] = self.visit(value)
        return node

    def _resolved(self, node: Any) -> Schema:
        """Merge into a schema what its local `$ref` points to."""
        if not isinstance(node, dict):
            return {}
        target: Any = {}
        if str(node.get("$ref")).startswith("#/"):
            target = self._root
            for key in node["$ref"].split("/")[1:]:
                target = target.get(key, {}) if isinstance(target, dict) else {}
        return (target if isinstance(target, dict) else {}) | node

    def _values(self, schema: Schema) -> set[str] | None:
        """Return every value that a schema allows, if it lists them."""
        if "const" in schema:
            return _spelt([schema["const"]])
        if not isinstance(listed := schema.get("enum"), list):
            return None
        if id(listed) not in self._listed:
            self._listed[id(listed)] = _spelt(listed)
        return self._listed[id(listed)]

    def _branch(self, schema: Schema) -> _Branch:
        values = self._values(schema)
        named = schema.get("type") or []
        names = [named] if isinstance(named, str) else named
        types = {"number" if name == "integer" else name for name in names}
        declared = (schema.get("properties") or {}).items()
        tags = {key: self._values(self._resolved(one)) for key, one in declared}
        return _Branch(
            values,
            types or (values and {value.partition(" ")[0] for value in values}) or None,
            {key: listed for key, listed in tags.items() if listed},
            tuple(schema.get("required", ())),
        )


def _spelt(values: list[Any]) -> set[str]:
    """Return the values in a comparable form. All objects count as one, and so do arrays."""

    def spell(value: Any) -> str:
        kind = _TYPES.get(type(value), "number")
        if kind in ("object", "array"):
            return kind
        return f"{kind} {value + 0.0 if kind == 'number' else value}"

    return set(map(spell, values))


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


def _one_of(node: Schema, branches: list[_Branch]) -> None:
    """Rewrite `oneOf` as `anyOf` if no value fits two branches.

    If need be, a branch must have its tag, or must lack a key that only another one requires.
    """
    needed: list[dict[str, None]] = [{} for _ in branches]
    barred: list[dict[str, bool]] = [{} for _ in branches]
    for (i, a), (j, b) in itertools.combinations(enumerate(branches), 2):
        if _are_apart(a.values, b.values) or _are_apart(a.types, b.types):
            continue
        if tag := next((key for key in a.tags if _are_apart(a.tags[key], b.tags.get(key))), None):
            needed[i][tag] = needed[j][tag] = None
            continue
        for index, own, other in ((i, a, b), (j, b, a)):
            kept = {*own.required, *node.get("required", ())}
            key = next((key for key in other.required if key not in kept), None)
            if key is None:
                return
            barred[index][key] = False
    node["anyOf"] = [
        {"allOf": [given, {"type": "object", "required": list(tags), "properties": absent}]}
        if tags or absent
        else given
        for given, tags, absent in zip(node.pop("oneOf"), needed, barred, strict=True)
    ]


def _are_apart(a: set[str] | None, b: set[str] | None) -> bool:
    return a is not None and b is not None and a.isdisjoint(b)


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
