"""The images of a row: paths beside the input file, data URLs, or a Parquet file's own bytes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from causeway.base.errors import RequestError
from causeway.service.inputs import is_list_of

IMAGE_COLUMNS = ("image", "images", "image_path", "image_url")
_LONGEST_PATH = 255  # characters. A longer text is taken for base64.


def with_images(prompt: Any, cell: Any, folder: Path) -> Any:
    """Return a text or a conversation with a cell's images in it.

    They fill a conversation's empty image parts, as in TRL's data sets, or else open its first
    user's turn.
    """
    listed = cell if isinstance(cell, list) else [cell] if cell else []
    parts = [{"type": "image", "image": _source(image, folder)} for image in listed]
    if parts and isinstance(prompt, str):
        return {"text": prompt, "images": [part["image"] for part in parts]}
    if not parts or not is_list_of(prompt, Mapping):
        return prompt

    def fill(part: Any) -> Any:
        is_empty = isinstance(part, dict) and part.get("type") == "image" and not _is_given(part)
        return parts.pop(0) if is_empty and parts else part

    messages = [
        {**m, "content": list(map(fill, m["content"]))} if isinstance(m.get("content"), list) else m
        for m in prompt
    ]
    if parts:
        at = next((n for n, message in enumerate(messages) if message.get("role") == "user"), None)
        if at is None:
            raise RequestError("this row has images, and no user's message to put them in")
        content = messages[at].get("content")
        rest = content if isinstance(content, list) else [content]
        messages[at] = {**messages[at], "content": [*parts, *rest]}
    return messages


def _is_given(part: Mapping[str, Any]) -> bool:
    return any(value for key, value in part.items() if key not in ("type", "index"))


def _source(image: Any, folder: Path) -> Any:
    image = image.get("bytes") or image.get("path") if isinstance(image, Mapping) else image
    is_path = isinstance(image, str) and len(image) <= _LONGEST_PATH
    return (
        folder / image if is_path and not image.startswith(("data:", "http:", "https:")) else image
    )
