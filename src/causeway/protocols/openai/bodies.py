"""The fields that OpenAI's and vLLM's clients send, as Causeway's own."""

from collections.abc import Mapping
from typing import Any

from causeway.base.errors import RequestError, brief, must_be
from causeway.protocols.base import Json
from causeway.protocols.refusals import Refusal
from causeway.service.view import ModelView

# None of these can change a reply.
_BOOKKEEPING = (
    *("user", "metadata", "safety_identifier", "service_tier", "store", "storage_routing"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "access_programs"),
    *("request_id", "priority", "guided_decoding_backend", "client_metadata"),
)
# What is not supported, and the values that turn each off.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "suffix": ("",),
    "modalities": (["text"],),
    "use_beam_search": (False,),
    "spaces_between_special_tokens": (True,),
    **dict.fromkeys(["audio", "moderation", "web_search_options"], ()),
}
_CONSTRAINTS = {"json": "json", "regex": "regex", "choice": "choice", "grammar": "lark"}
_PLACEHOLDERS = (None, "", "tgi", "dummy")


def without_inert(body: Mapping[str, Any]) -> Json:
    rest = {
        key: value
        for key, value in body.items()
        if value is not None and key not in _BOOKKEEPING and value not in _NEUTRAL.get(key, ())
    }
    if unsupported := rest.keys() & _NEUTRAL.keys():
        key = min(unsupported)
        raise RequestError(f"{key} is not supported, got {brief(rest[key])}: leave it out", key)
    return rest


def as_parameters(fields: Json) -> Json:
    """OpenAI's `top_p` of 0 keeps one token, and vLLM has names of its own for a constraint."""
    rest = dict(fields)
    if rest.get("top_p") == 0 and rest["top_p"] is not False:
        rest |= {"top_p": None, "top_k": 1}
    structured = rest.pop("structured_outputs", {})
    if not isinstance(structured, dict):
        raise must_be("structured_outputs", "an object", structured)
    given = {key: value for key, value in structured.items() if value not in (None, False)}
    given |= {key: rest.pop(f"guided_{key}") for key in _CONSTRAINTS if f"guided_{key}" in rest}
    if given.pop("json_object", None):
        given["json"] = {"type": "object"}
    if given.keys() - _CONSTRAINTS.keys() or len(given) + ("grammar" in rest) > 1:
        raise must_be("structured_outputs", "one of json, regex, choice and grammar", sorted(given))
    for key, value in given.items():
        if key == "grammar" and isinstance(value, str) and "::=" in value:
            value = _from_gbnf(value)
        rest["grammar"] = {"type": _CONSTRAINTS[key], "value": value}
    return rest


def _from_gbnf(grammar: str) -> str:
    from llguidance.gbnf_to_lark import any_to_lark

    try:
        return str(any_to_lark(grammar))
    except Exception:  # it raises nothing narrower
        raise must_be("grammar", "a grammar in GBNF or Lark", grammar) from None


def adapter_named(asked: str | None, model: ModelView) -> str | None:
    """Clients send any name to a server with one model. With several, a typo must show."""
    if asked in model.adapters:
        return asked
    is_placeholder = asked in _PLACEHOLDERS or str(asked).startswith(("http://", "https://"))
    if model.has_named_adapters and not is_placeholder and asked != model.public_name:
        known = ", ".join([model.public_name, *model.adapters])
        raise Refusal(404, f"there is no model {brief(asked)}: use one of {known}", "model")
    return None
