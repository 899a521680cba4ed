"""A trained head's replies, in the shape of the hosting runtime's text-classification task."""

from collections.abc import Mapping
from typing import Any

from causeway.base.errors import must_be
from causeway.base.validation import Integer, Value, option
from causeway.checkpoint.heads import Activation
from causeway.handlers.payload import Payload
from causeway.handlers.preset import Preset
from causeway.service.exchange import Exchange
from causeway.service.inputs import Prompts, is_list_of
from causeway.service.view import ModelView
from causeway.tasks.heads import pair, run_head


class _Extras(Value):
    top_k: Integer = option(1, "How many labels to list, best first. Null lists all.", ge=1)
    function_to_apply: Activation | None = option(None, "What turns logits into scores.")


def reply_to(model: ModelView, preset: Preset, data: Any) -> Exchange[list[Any]]:
    payload = Payload.parse(data, _Extras, lenient=False).over(preset.parameters)
    extras: Any = payload.extras
    given = {**data, **(data.get("parameters") or {})}
    prompts, several = _pairs(model, payload.inputs) or payload.prompts(prefer_messages=True)
    head, logits, _ = yield from run_head(
        model, list(map(preset.instruct, prompts)), payload.parameters
    )
    replies: list[Any] = []
    for row in logits:
        scores = zip(head.labels, head.scores(row, extras.function_to_apply), strict=True)
        ranked = [{"label": k, "score": v} for k, v in sorted(scores, key=lambda one: -one[1])]
        replies.append(ranked[: given["top_k"] and extras.top_k] if "top_k" in given else ranked[0])
    return replies if several or "top_k" not in given else list(replies[0])


def _pairs(model: ModelView, inputs: Any) -> tuple[Prompts, bool] | None:
    items = inputs if isinstance(inputs, list) else [inputs]
    if not (is_list_of(items, Mapping) and all("text_pair" in item for item in items)):
        return None
    texts = [(item.get("text"), item["text_pair"]) for item in items]
    if not all(is_list_of(both, str) for both in texts):
        raise must_be("text and text_pair", "strings", inputs)
    return tuple(pair(model, *both) for both in texts), items is inputs
