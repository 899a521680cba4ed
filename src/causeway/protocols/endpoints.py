"""The protocol of the Inference Endpoints runtime: a handler behind `POST /`."""

import re
from typing import Any

from causeway.base.errors import CausewayError
from causeway.base.validation import Value, option, validate
from causeway.handlers.text import StandardDialect
from causeway.protocols import tgi
from causeway.protocols.base import Answer, Context, Forward, Incoming, Json, Protocol, Route, whole
from causeway.protocols.refusals import status_of
from causeway.protocols.shapes import TEXT, Message, Prompts, Shape, WrittenParameters

PATHS = ("/", "/predict")
_TEXTS = ("stop", "stop_sequences", "stop_strings", "adapter_id")


class _Delivery(Value):
    stream: bool = option(False, "Send TGI's events.")


class _AllParameters(WrittenParameters, _Delivery):
    pass


class _Body(_AllParameters):
    inputs: Prompts | list[Message] | None = None
    messages: list[Message] | None = None
    parameters: _AllParameters | None = None


class Error(Shape):
    error: str


def error_format(error: CausewayError) -> tuple[int, Json]:
    return status_of(error, invalid=400, failed=400), {"error": str(error)}


def payload_of(incoming: Incoming) -> Json:
    """Query parameters stand in for absent `parameters`, converted as the runtime converts them."""

    def converted(name: str, text: str) -> object:
        if re.fullmatch("0|[1-9][0-9]{0,19}", text) and name not in _TEXTS:
            return int(text)
        return {"true": True, "false": False}.get(text, text)

    if not incoming.query or "parameters" in incoming.body:
        return incoming.body
    return incoming.body | {"parameters": {k: converted(k, v) for k, v in incoming.query.items()}}


def _wants_stream(payload: Json) -> bool:
    """Takes the key out, since it is the server's and not the handler's."""
    inner = payload.get("parameters")
    stream = payload.pop("stream", None)
    if isinstance(inner, dict) and (own := inner.pop("stream", None)) is not None:
        stream = own
    return validate(_Delivery, {"stream": stream}, "parameter").stream


def _is_for_tgi(incoming: Incoming) -> bool:
    """Whether it comes from huggingface_hub's client, or has a parameter that only TGI has."""
    body = incoming.body
    inner = body.get("parameters") or {}
    if (
        not isinstance(inner, dict)
        or not isinstance(body.get("inputs"), str)
        or body.get("messages")
    ):
        return False
    is_one = not (body.keys() | inner.keys()) & {"n", "num_return_sequences"}
    return is_one and ("hf_hub/" in incoming.agent or bool(inner.keys() & {"watermark", "best_of"}))


def _wording_for_tgi(error: CausewayError) -> tuple[int, Json]:
    return error_format(error)[0], tgi.error_format(error)[1]


def _as_tgi(context: Context, incoming: Incoming) -> Answer:
    """With the handler's own system prompt and defaults, and its `finish_reason`."""
    payload = payload_of(incoming)
    streams = _wants_stream(payload)
    best_of = (payload.get("parameters") or {}).pop("best_of", None)
    extras = validate(tgi.Extras, {"best_of": best_of, "stream": streams}, "parameter")
    request = tgi.as_tgi_would(context.dialect.stream_request(payload))
    return tgi.answer(request, extras, in_list=True, with_reason=True)


def predict(context: Context, incoming: Incoming) -> Answer:
    """The reply of the handler that `--handler` names."""
    if isinstance(context.dialect, StandardDialect) and _is_for_tgi(incoming):
        return Forward(_as_tgi, _wording_for_tgi)
    payload = payload_of(incoming)
    if _wants_stream(payload):
        return tgi.stream(context.dialect.stream_request(payload))
    return whole(context.dialect.exchange(payload))


_ROUTES = [Route(path, predict, _Body, Any, tgi.Event, TEXT) for path in PATHS]
PROTOCOL = Protocol("Inference Endpoints", _ROUTES, error_format, Error)
