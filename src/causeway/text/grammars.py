"""The ways that clients describe a constraint, as llguidance's grammars."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from causeway.base.errors import RequestError, must_be
from causeway.text.keywords import misspelling
from causeway.text.optional_runs import longest_optional_run
from causeway.text.reasoning import Thinking
from causeway.text.schemas import narrowed

LARGEST = 100_000  # characters
LONGEST_RUN = 3000  # of optional parts. llguidance gives up on most shorter ones by itself.
USE_A_COUNT = "repeat a part by a count, as in a{0,500}, or use fewer optional parts"
_KINDS = "text, json_object, json_schema, json, regex, choice or lark"
_VALUE_KEYS = ("value", "json_schema", "schema")
# With unbounded white space, a model could emit it for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_FORCING = '\n%llguidance {"no_forcing": true}'


@dataclass(frozen=True)
class Grammar:
    """A Lark grammar, which may refer to its parts as @name."""

    lark: str
    parts: tuple[tuple[str, str], ...] = ()  # each one's name and Lark
    field: str = "grammar"  # what the client called it
    marks: str = ""  # a text with the special tokens that it may spell out

    @property
    def size(self) -> int:
        return len(self.lark) + sum(len(lark) for _, lark in self.parts)

    def inside(self, lark: str, name: str, *others: tuple[str, str]) -> "Grammar":
        return Grammar(lark, (*self.parts, (name, self.lark), *others), self.field, self.marks)

    def or_else(self, other: "Grammar") -> "Grammar":
        return other.inside("start: @first | @other", "other", *self.parts, ("first", self.lark))

    def after_thinking(self, marks: Thinking, opened: bool) -> "Grammar":
        """Allow free reasoning before the answer. The prompt may have `opened` it already."""
        thought = "thought /\\s{0,4}/"
        thinking = thought if opened else f"({json.dumps(marks.start)} {thought})?"
        end = lark_regex(marks.end)
        return self.inside(f"start: {thinking} @answer\nthought[lazy]: /(.|\\n)*{end}/", "answer")

    def serialise(self) -> str:
        parts = [{"name": name, "lark_grammar": lark} for name, lark in self.parts]
        text = json.dumps({"grammars": [{"lark_grammar": self.lark}, *parts]})
        if len(text) > LARGEST:
            raise RequestError(
                f"{self.field} has {len(text)} characters, and the most is {LARGEST}: simplify it",
                self.field,
            )
        larks = (self.lark, *(lark for _, lark in self.parts))
        if max(map(longest_optional_run, larks)) > LONGEST_RUN:
            raise RequestError(
                f"{self.field} has over {LONGEST_RUN} optional parts in a row: {USE_A_COUNT}",
                self.field,
            )
        return text


def lark_regex(text: str) -> str:
    """Escape a text for a regular expression between Lark's slashes."""
    return re.sub(r"([][|/\\(){}.*+?^$])", r"\\\1", text).replace("\n", "\\n")


def json_lark(schema: Any, field: str) -> str:
    try:
        schema = json.loads(schema) if isinstance(schema, str) else schema
        is_too_large = len(json.dumps(schema)) > LARGEST  # and so refused, by `serialise`
        if not is_too_large and (problem := misspelling(schema)):
            raise RequestError(f"{field} {problem}", field)
        laid_out = ({**schema} if is_too_large else narrowed({**schema})) | {"x-guidance": _LAYOUT}
        return f"start: %json {json.dumps(laid_out, allow_nan=False)}"
    except RequestError:
        raise
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError):
        raise must_be(field, "a JSON schema", schema) from None


def read_grammar(given: Any, field: str) -> Grammar | None:
    """Read OpenAI's `response_format`, TGI's `grammar` or a pydantic class. None is free text."""
    if hasattr(given, "model_json_schema"):
        given = {"type": "json", "value": given.model_json_schema()}
    kind = given.get("type") if isinstance(given, Mapping) else None
    value = next((given[key] for key in _VALUE_KEYS if key in given), None) if kind else None
    if kind == "text":
        return None
    if kind in ("json", "json_schema", "json_object"):
        if isinstance(value, Mapping) and "schema" in value:  # OpenAI's wrapper, with a name
            value = value["schema"]
        lark = json_lark(
            {"type": "object"} if value is None and kind == "json_object" else value, field
        )
    elif kind == "regex" and isinstance(value, str):
        from llguidance import regex_to_lark

        lark = f"start: /{regex_to_lark(value.encode(errors='replace').decode(), '')}/"
    elif (
        kind == "choice"
        and isinstance(value, list)
        and value
        and all(isinstance(v, str) for v in value)
    ):
        lark = "start: " + " | ".join(json.dumps(choice, ensure_ascii=False) for choice in value)
    elif kind == "lark" and isinstance(value, str):
        # llguidance panics where it would force the text that a rule's `stop` hides.
        lark = value + _NO_FORCING * bool(re.search(r"[\[,]\s*stop\s*=", value))
    else:
        raise must_be(field, f"an object with a type ({_KINDS}) and its value", given)
    return Grammar(lark, field=field)
