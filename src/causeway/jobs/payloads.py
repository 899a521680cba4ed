"""The payload that each row of a file stands for."""

import string
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from causeway.base.errors import RequestError, brief, first_line
from causeway.jobs.examples import (
    INSTRUCTION,
    INSTRUCTION_INPUTS,
    conversation_or_text,
    instruction_prompt,
    structured,
    without_reference,
)
from causeway.jobs.images import with_images
from causeway.jobs.rows import InputError, Row, as_text, find_column
from causeway.jobs.source import Source
from causeway.service.inputs import is_list_of
from causeway.service.parameters import unset_defaults
from causeway.text.template import CONTINUE

_VARIABLES = "chat_template_kwargs"


class RowTemplate:
    """A text with {column} in it. It is parsed once, so a cell's own braces mean nothing."""

    def __init__(self, text: str) -> None:
        try:
            parts = list(string.Formatter().parse(text))
        except ValueError as error:
            raise InputError(
                f"--template cannot be read ({first_line(error)}): write a brace as {{{{ or }}}}"
            ) from None
        # A column's name may hold the characters that would begin a format.
        self._parts = [
            (before, name and name + (f"!{kind}" if kind else "") + (f":{spec}" if spec else ""))
            for before, name, spec, kind in parts
        ]
        self.columns = [name for _, name in self._parts if name]
        if not self.columns or "" in (name for _, name in self._parts):
            raise InputError(f"--template must name columns, as in {{text}}, got {brief(text)}")

    def bind(self, source: Source) -> None:
        """Finds each of its columns, in any case."""
        fix = "--template, where a brace is {{ or }}"
        self._parts = [(b, name and source.column_named([name], fix)) for b, name in self._parts]

    def fill(self, row: Row) -> str:
        if absent := [name for _, name in self._parts if name and name not in row.fields]:
            raise RequestError(f"this row has no {absent[0]!r}")
        return "".join(b + (as_text(row.value(name)) if name else "") for b, name in self._parts)


@dataclass(frozen=True)
class Payloads:
    source: Source
    parameters: Mapping[str, Any] = field(default_factory=dict)
    chat: bool = False  # a text is a user's turn
    template: RowTemplate | None = None
    context_column: str | None = None
    reserved: str | None = None  # a column of known answers, which must stay out of the prompt
    keeps_reference: bool = False  # a conversation is scored whole, with its last reply
    image_column: str | None = None

    def __post_init__(self) -> None:
        taken = {self.context_column, self.reserved, "chosen"}
        for rivals in () if self.template else self.source.rival_columns:
            names = [name for name in rivals if name not in taken]
            if find_column(names, [INSTRUCTION]):
                names = [name for name in names if name not in self._inputs_among(names)]
            if len(names) > 1:
                raise InputError(
                    f"in {self.source.path}, the columns {names[0]!r} and {names[1]!r} could each "
                    "be the prompt: choose one with --column, or join them with --template"
                )

    def of(self, row: Row, index: int) -> dict[str, Any]:
        """Only a JSON row with `inputs` or `messages` is a payload. Other columns are mere data."""
        is_padded = self.source.kind == "parquet"
        payload: dict[str, Any]
        if self.template:
            payload = {"inputs": self.template.fill(row)}
        elif self.source.holds_payloads and row.fields.keys() & {"inputs", "messages"}:
            payload = dict(row.fields)
        else:
            payload = {"inputs": self._prompt(row)}
        if "messages" in payload:
            payload["messages"] = structured(payload["messages"], "messages", is_padded)
        if self.chat and isinstance(payload.get("inputs"), str) and payload["inputs"]:
            payload["inputs"] = [{"role": "user", "content": payload["inputs"]}]
        if self.image_column:
            key = "messages" if payload.get("messages") else "inputs"
            cell = row.value(self.image_column)
            payload[key] = with_images(payload.get(key), cell, self.source.path.parent)
        if self.context_column:
            payload["context"] = row.value(self.context_column)
        own = payload.get("parameters") or {}
        if not isinstance(own, dict):
            return payload
        own = {name: value for name, value in own.items() if value is not None}
        own = job_defaults(payload | own, self.parameters, index) | own
        variables = own.get(_VARIABLES) or payload.get(_VARIABLES) or {}
        if isinstance(variables, dict) and _is_chat(payload):
            variables = self._template_variables(row, payload) | variables
            own |= {_VARIABLES: variables} if variables else {}
            if not (self.keeps_reference or variables.get(CONTINUE)):
                for key in payload.keys() & {"inputs", "messages"}:
                    payload[key] = without_reference(payload[key])
        return payload | {"parameters": own} if own else payload

    def _prompt(self, row: Row) -> Any:
        source = self.source
        free = [name for name in row.fields if name not in (self.context_column, self.reserved)]
        instruction = None if source.is_column_given else find_column(free, [INSTRUCTION])
        if instruction and row.value(instruction):
            return instruction_prompt(row, instruction, self._inputs_among(free))
        if (text := source.text_of(row, free)) in (None, ""):
            raise RequestError(f"this row has no {source.column!r}")
        return conversation_or_text(text, source.column, source.kind == "parquet")

    @staticmethod
    def _inputs_among(columns: list[str]) -> list[str]:
        return [found for name in INSTRUCTION_INPUTS if (found := find_column(columns, [name]))]

    def _template_variables(self, row: Row, payload: dict[str, Any]) -> dict[str, Any]:
        """Return the columns that a chat template reads, and take them out of the payload."""
        found = {}
        for name in ("tools", "documents", CONTINUE):
            payload.pop(name, None)
            value = structured(row.value(name), name, self.source.kind == "parquet")
            if name == CONTINUE:
                value = as_text(value).lower() in ("true", "1")
            if value and isinstance(value, list | bool):
                found[name] = value
        return found


def _is_chat(payload: Mapping[str, Any]) -> bool:
    prompt = payload.get("messages") or payload.get("inputs")
    return is_list_of(prompt[0] if is_list_of(prompt, list) else prompt, Mapping)  # type: ignore[index]


def job_defaults(own: Mapping[str, Any], defaults: Mapping[str, Any], index: int) -> dict[str, Any]:
    """Return the job's parameters that a row does not set itself. Each row has its own seed."""
    added = unset_defaults(own, defaults)
    if added.get("seed", -1) != -1:
        added["seed"] = (added["seed"] + index) % 2**64
    return added
