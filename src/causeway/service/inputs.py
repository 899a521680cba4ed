"""Telling the shapes of a prompt apart. Each parser also says whether it was given several."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from causeway.base.errors import must_be
from causeway.text.messages import read_content
from causeway.text.prompts import Chat, Prompt, images_of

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
    """Read texts as `parse_texts` does, or a conversation or a text with images, or a list."""
    if _is_captioned(value):
        return (_captioned(value, name),), False
    if is_list_of(value, Mapping) and all(map(_is_captioned, value)):
        return tuple(_captioned(item, f"{name}[{i}]") for i, item in enumerate(value)), True
    if is_list_of(value, Mapping):
        return (Chat.parse(value, name),), False
    if is_list_of(value, list) and all(is_list_of(item, Mapping) for item in value):
        return tuple(Chat.parse(item, f"{name}[{i}]") for i, item in enumerate(value)), True
    return parse_texts(value, name)


def _is_captioned(value: Any) -> bool:
    """Whether it is the input of transformers' image-text-to-text pipeline."""
    return isinstance(value, Mapping) and "text" in value and "role" not in value


def _captioned(value: Mapping[str, Any], name: str) -> Prompt:
    if stray := value.keys() - {"text", "image", "images"}:
        raise must_be(name, "an object with text and images", min(stray))
    given = value.get("images", value.get("image"))
    images = given if isinstance(given, list) else [] if given is None else [given]
    if is_list_of(value["text"], Mapping) and not images:
        return Chat.parse(value["text"], f"{name}.text")
    parts = [{"type": "image", "image": image} for image in images]
    return read_content([*parts, value["text"]], name)


def with_local_images(prompts: Prompts) -> Prompts:
    """Let images be named by their paths. This is for a program's own calls, never a client's."""
    for image in (image for prompt in prompts for image in images_of(prompt)):
        if isinstance(image.source, str) and os.path.isfile(image.source):
            image.source = Path(image.source)
    return prompts
