"""Telling the shapes of a prompt apart. Each parser also says whether it was given several."""

from collections.abc import Mapping
from typing import Any

from causeway.base.errors import must_be
from causeway.text.prompts import Chat, Prompt

Prompts = tuple[Prompt, ...]


def is_list_of(value: object, kind: Any) -> bool:
    """Whether a value is a non-empty list whose items are all of one kind."""
    return (
        isinstance(value, list | tuple)
        and len(value) > 0
        and all(isinstance(item, kind) and not isinstance(item, bool) for item in value)
    )


def parse_texts(value: Any, name: str) -> tuple[Prompts, bool]:
    """Read one text or a list of texts, each a string or token ids."""

    def is_text(item: object) -> bool:
        return isinstance(item, str) or is_list_of(item, int)

    several = not is_text(value)
    texts = value if several else [value]
    if not is_list_of(texts, object) or not all(map(is_text, texts)):
        raise must_be(name, "a string, a list of token ids, or a non-empty list of either", value)
    return tuple(text if isinstance(text, str) else tuple(text) for text in texts), several


def parse_inputs(value: Any, name: str) -> tuple[Prompts, bool]:
    """Read texts as `parse_texts` does, or a conversation, or a list of conversations."""
    if is_list_of(value, Mapping):
        return (Chat.parse(value, name),), False
    if is_list_of(value, list) and all(is_list_of(item, Mapping) for item in value):
        return tuple(Chat.parse(item, f"{name}[{i}]") for i, item in enumerate(value)), True
    return parse_texts(value, name)
