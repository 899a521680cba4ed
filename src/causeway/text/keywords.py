"""Finding the mistakes in a JSON schema that would leave a reply unconstrained.

By the standard, an unknown keyword is only an annotation, so no validator reports these.
"""

import difflib
from collections.abc import Iterator
from typing import Any

from causeway.base.errors import brief
from causeway.text.schemas import subschemas

_CONSTRAINING = frozenset(
    """type enum const properties required additionalProperties patternProperties propertyNames
    minProperties maxProperties dependentRequired dependentSchemas dependencies items prefixItems
    additionalItems unevaluatedItems unevaluatedProperties contains minContains maxContains minItems
    maxItems uniqueItems minLength maxLength pattern format minimum maximum exclusiveMinimum
    exclusiveMaximum multipleOf allOf anyOf oneOf not if then else $ref $dynamicRef""".split()  # noqa: SIM905
)
_ANNOTATING = frozenset(
    """title description default examples example deprecated readOnly writeOnly definitions
    $schema $id $defs $comment $anchor id nullable discriminator propertyOrdering propertyOrder
    enumNames enumDescriptions contentEncoding contentMediaType""".split()  # noqa: SIM905
)
_MOST_COMPARED = 200  # unknown keywords


def _nodes(schema: Any) -> Iterator[dict[str, Any]]:
    if isinstance(schema, dict):
        yield schema
        for inner in subschemas(schema):
            yield from _nodes(inner)


def misspelling(schema: dict[str, Any]) -> str | None:
    """Return what is wrong with the schema, to follow the name of its field, or None."""
    known = _CONSTRAINING | _ANNOTATING
    unknown = {key for node in _nodes(schema) for key in node.keys() - known}
    unknown = {key for key in unknown if not key.startswith("x-")}
    if not schema.keys() & _CONSTRAINING and (strays := sorted(unknown & schema.keys())):
        return (
            f"has no keyword of JSON Schema, only {brief(strays)}, and would allow any JSON: "
            "give a schema itself, or one under the key 'schema'"
        )
    by_spelling = {keyword.lower(): keyword for keyword in _CONSTRAINING}
    for key in sorted(unknown)[:_MOST_COMPARED]:
        for near in difflib.get_close_matches(key[:40].lower(), by_spelling, n=1, cutoff=0.85):
            return f"has the unknown keyword {brief(key)}; did you mean {by_spelling[near]!r}?"
    return None
