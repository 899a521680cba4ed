"""The payload grammar that all handlers read."""

import functools
import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from causeway.base.errors import RequestError, must_be, unknown
from causeway.base.validation import Value, validate
from causeway.service.inputs import Prompts, parse_inputs
from causeway.service.parameters import KNOWN, Parameters, parse_parameters
from causeway.text.prompts import Chat

logger = logging.getLogger("causeway")


@dataclass(frozen=True)
class Payload:
    inputs: Any
    messages: Any
    parameters: Parameters
    extras: Value  # the parameters that only one handler has

    @classmethod
    def parse(cls, payload: object, extras: type[Value], lenient: bool) -> "Payload":
        """`lenient` lets unknown parameters pass with a warning."""
        if not isinstance(payload, Mapping):
            raise must_be("the payload", "a JSON object", payload)
        inner = {} if payload.get("parameters") is None else payload["parameters"]
        if not isinstance(inner, Mapping):
            raise must_be("parameters", "an object", inner)
        own = extras.model_fields.keys()
        for name in inner:
            if name not in KNOWN and name not in own and inner[name] is not None:
                message = unknown("parameter", name, KNOWN | own)
                if not lenient:
                    raise RequestError(message, str(name))
                warn_once(f"ignoring an {message}")
        layers = (payload, inner)
        shared = (
            {k: v for k, v in layer.items() if k in KNOWN and k not in own} for layer in layers
        )
        given = {k: v for layer in layers for k, v in layer.items() if k in own and v is not None}
        return cls(
            payload.get("inputs"),
            payload.get("messages"),
            parse_parameters(*shared),
            validate(extras, given, "parameter"),
        )

    def over(self, defaults: Mapping[str, Any]) -> "Payload":
        """Fill in from `defaults`, which are checked already, what the payload leaves unset."""
        own = type(self.extras).model_fields
        shared = Parameters.model_construct(**{k: v for k, v in defaults.items() if k not in own})
        unset = own.keys() - self.extras.model_fields_set
        extras = self.extras.model_copy(update={k: v for k, v in defaults.items() if k in unset})
        return replace(self, parameters=self.parameters.over(shared), extras=extras)

    def prompts(self, prefer_messages: bool) -> tuple[Prompts, bool]:
        """The prompts, and whether they came as a list."""
        if self.messages and (prefer_messages or not self.inputs):
            return (Chat.parse(self.messages),), False
        if self.inputs is None:
            raise RequestError("the payload needs inputs (text) or messages (a chat)", "inputs")
        return parse_inputs(self.inputs, "inputs")


def shared_parameters(given: Mapping[str, Any], extras: type[Value]) -> dict[str, Any]:
    """Parameters for many payloads, checked once, under their usual names and types."""
    checked = Payload.parse({"parameters": given}, extras, lenient=False)
    return checked.parameters.given() | checked.extras.model_dump(exclude_unset=True)


@functools.lru_cache(maxsize=256)
def warn_once(message: str) -> None:
    logger.warning("%s", message)
