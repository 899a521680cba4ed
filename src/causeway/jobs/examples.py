"""A row of a data set as a prompt: conversations, Alpaca's columns, and tools."""

import json
from collections.abc import Mapping
from typing import Any

from causeway.base.errors import RequestError, first_line
from causeway.jobs.rows import Row, as_text, find_column
from causeway.service.inputs import is_list_of

INSTRUCTION = "instruction"
# The columns that carry an instruction's input: Alpaca's, and Dolly's.
INSTRUCTION_INPUTS = ("input", "context")


def structured(value: Any, name: str, is_padded: bool) -> Any:
    """Parse a list of objects that is held as JSON text, as in a table. Leave any other text.

    Parquet gives each object the keys of all the others, as nulls. `is_padded` takes those out.
    """
    if not (isinstance(value, str) and "".join(value[:64].split()).startswith(("[{", "[]"))):
        return _without_nulls(value) if is_padded else value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{name!r} is not valid JSON ({first_line(error)})") from None


def conversation_or_text(value: Any, name: str, is_padded: bool) -> Any:
    """Return a prompt's cell, parsed if it holds messages. JSON of another kind stays text."""
    if isinstance(value, str) and "role" not in value:
        return value
    try:
        found = structured(value, name, is_padded)
    except RequestError:
        if find_column([name], ["messages"]):
            raise
        return value
    is_chat = is_list_of(found, Mapping) and all("role" in item for item in found)
    return found if is_chat or not isinstance(value, str) else value


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def instruction_prompt(row: Row, instruction: str, inputs: list[str]) -> Any:
    """Return Alpaca's instruction with its input. A system prompt or a history makes it a chat."""
    texts = (as_text(row.value(column)) for column in (instruction, *inputs))
    text = "\n\n".join(filter(str.strip, texts))
    system, history = (row.value(find_column(row.fields, [n]) or "") for n in ("system", "history"))
    messages = [{"role": "system", "content": as_text(system)}] if system else []
    for pair in history if is_list_of(history, list) else ():
        turns = zip(("user", "assistant"), pair, strict=False)
        messages += [{"role": role, "content": content} for role, content in turns]
    return [*messages, {"role": "user", "content": text}] if messages else text


def without_reference(prompt: Any) -> Any:
    """Drop a conversation's last turn if it is the assistant's, which is the known answer."""
    if is_list_of(prompt, list):
        return list(map(without_reference, prompt))
    if not is_list_of(prompt, Mapping):
        return prompt
    end = len(prompt)
    while end and prompt[end - 1].get("role") == "assistant":
        end -= 1
    return prompt[:end]
