"""OpenAI's routes, as the OpenAPI page shows them."""

from typing import Any

from causeway.server import openapi as api
from causeway.server.openai.chat import ChatFields
from causeway.server.openai.completions import CompletionFields

_MAYBE_TEXT = api.nullable(api.TEXT)
ERROR = api.record(
    error=api.record(message=api.TEXT, type=api.TEXT, param=_MAYBE_TEXT, code=_MAYBE_TEXT)
)
MODEL = api.record(id=api.TEXT, object=api.TEXT, created=api.WHOLE, owned_by=api.TEXT)
_USAGE = api.record(prompt_tokens=api.WHOLE, completion_tokens=api.WHOLE, total_tokens=api.WHOLE)


def _reply(**content: api.Schema) -> api.Schema:
    choice = api.record(
        {"logprobs": api.ANY}, index=api.WHOLE, finish_reason=_MAYBE_TEXT, **content
    )
    head = {"id": api.TEXT, "object": api.TEXT, "created": api.WHOLE, "model": api.TEXT}
    return api.record({"usage": _USAGE}, **head, choices=api.array(choice))


def chat() -> dict[str, Any]:
    body = api.record(api.parameters() | api.fields(ChatFields), messages=api.MESSAGES)
    message = api.record(role=api.TEXT, content=_MAYBE_TEXT)
    chunk = _reply(delta=api.record({"role": api.TEXT, "content": api.TEXT}))
    return api.describe(_reply(message=message), ERROR, body, chunk)


def completions() -> dict[str, Any]:
    body = api.record(api.parameters() | api.fields(CompletionFields), prompt=api.PROMPTS)
    return api.describe(_reply(text=api.TEXT), ERROR, body, _reply(text=api.TEXT))
