"""A conversation's messages, checked and put in one form, whichever client wrote them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from causeway.base.errors import RequestError, must_be

Message = Mapping[str, Any]

_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_MOST_CALLS = 1024  # in a message: each result is looked for among them
_MEDIA = ("audio", "video", "file", "document")
_IMAGE_KEYS = ("image_url", "image", "url", "base64", "path", "source")
# Marks an image's place in a content's text. No caller's text may hold it.
IMAGE = "\ufdd0image\ufdd1"


@dataclass(eq=False)
class Image:
    """An image as its caller gave it: a URL, base64, bytes, a `Path` or a PIL image."""

    source: Any
    name: str  # of its field, for errors
    picture: Any = None  # what the service has made of it


class Parts(str):
    """Content that came in several parts. As a string, it has each on a line of its own."""

    texts: Sequence[str]
    images: Sequence[Image]

    @classmethod
    def of(cls, parts: Sequence[str | Image]) -> "Parts":
        texts = [IMAGE if isinstance(part, Image) else part for part in parts]
        joined = cls("\n".join(texts))
        joined.texts = texts
        joined.images = [part for part in parts if isinstance(part, Image)]
        return joined


def images_in(content: object) -> Sequence[Image]:
    return getattr(content, "images", ())


def followed_by(content: str, line: str) -> str:
    images = iter(images_in(content))
    if isinstance(content, Parts) and content.images:
        return Parts.of([*(next(images) if t == IMAGE else t for t in content.texts), line])
    return f"{content}\n{line}"


def read_message(message: object, name: str) -> Message:
    """Normalise a message: its content is a string, and empty `tool_calls` are dropped."""
    if not isinstance(message, Mapping):
        raise must_be(name, "an object with a role and content", message)
    if not isinstance(message.get("role"), str) or not message["role"]:
        raise must_be(f"{name}.role", "a role such as 'user'", message.get("role"))
    read = {key: value for key, value in message.items() if value is not None}
    if legacy := read.pop("function_call", None):
        read.setdefault("tool_calls", [{"type": "function", "function": legacy}])
    if read["role"] == "function":
        read["role"] = "tool"
    if calls := read.pop("tool_calls", None):
        if not isinstance(calls, list | tuple) or len(calls) > _MOST_CALLS:
            raise must_be(f"{name}.tool_calls", f"a list of at most {_MOST_CALLS} calls", calls)
        read["tool_calls"] = [_call(c, f"{name}.tool_calls[{n}]") for n, c in enumerate(calls)]
    may_be_empty = read["role"] == "assistant" or (read["role"] == "tool" and "content" in message)
    content = read.get("content", read.get("refusal", "") if may_be_empty else None)
    return read | {"content": read_content(content, f"{name}.content")}


def read_content(content: object, name: str) -> str:
    if isinstance(content, Parts):
        return content
    if not isinstance(content, list | str):
        raise must_be(name, "a string or a list of parts", content)
    if isinstance(content, str):
        parts: list[Any] = [content]
    else:
        parts = [_part(part, f"{name}[{n}]") for n, part in enumerate(content)]
    if any(isinstance(part, str) and IMAGE in part for part in parts):
        raise RequestError(f"{name} holds the noncharacter U+FDD0: take it out", name)
    is_plain = len(parts) < 2 and not any(isinstance(part, Image) for part in parts)
    return "".join(parts) if is_plain else Parts.of(parts)


def _part(part: object, name: str) -> str | Image:
    text = part
    if isinstance(part, Mapping):
        kind = str(part.get("type", "text"))
        if "image" in kind:
            return Image(_image_source(part, name), name)
        if medium := next((medium for medium in _MEDIA if medium in kind), None):
            raise RequestError(
                f"{name} is of type {medium}, and Causeway takes only text and images: "
                "leave it out",
                name,
            )
        text = part.get("text", part.get("refusal")) if kind in _TEXT_PARTS else None
    if not isinstance(text, str):
        raise must_be(name, "a text part, {'type': 'text', 'text': ...}, or an image", part)
    return text


def _image_source(part: Mapping[str, Any], name: str) -> Any:
    """Read OpenAI's, Anthropic's or transformers' form of an image part."""
    source = next((part[key] for key in _IMAGE_KEYS if part.get(key) is not None), None)
    if isinstance(source, Mapping):  # the last two are a data set's keys
        inner = source
        source = next(filter(None, map(inner.get, ("url", "data", "bytes", "path"))), None)
    if source is None:
        raise must_be(name, "an image part, {'type': 'image_url', 'image_url': {'url': ...}}", part)
    return source


def function_of(entry: object, field: str) -> Mapping[str, Any]:
    """Return the `function` object of a tool, a tool call or a tool choice."""
    function = entry.get("function") if isinstance(entry, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else None
    if not (
        isinstance(function, Mapping) and isinstance(name, str) and name and name.isprintable()
    ):
        raise must_be(field, "of the form {'type': 'function', 'function': {'name': ...}}", entry)
    return function


def _call(call: Any, name: str) -> Message:
    if isinstance(call, Mapping) and "function" not in call:  # as some templates' examples have it
        call = {"type": "function", "function": call} | {k: call[k] for k in call.keys() & {"id"}}
    function = function_of(call, name)
    return {**call, "function": {"name": function["name"], "arguments": function.get("arguments")}}
