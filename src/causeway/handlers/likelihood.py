"""The dialect that generates nothing, and returns a text's logits and log-probabilities."""

import importlib.util
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from pydantic import Field

from causeway.base.errors import RequestError, install_hint
from causeway.base.validation import Value
from causeway.handlers.base import Handler
from causeway.handlers.dialect import Call, PayloadDialect
from causeway.service.parameters import Parameters
from causeway.service.request import Request
from causeway.service.results import Completion

_RELEVANT = {"truncate", "chat_template_kwargs", "adapter_id", "cache_salt"}


class LikelihoodParameters(Value):
    return_logits: bool = Field(True, title="true or false")
    return_tensors: Literal["np", "pt"] = Field("np", title="'np' or 'pt'")
    # Sent by this dialect's clients, and of no effect.
    no_generation: Any = None
    function_to_apply: Any = None
    return_text: Any = None


class LikelihoodDialect(PayloadDialect):
    columns = ("logits", "log_likelihood")
    extras = LikelihoodParameters

    def parse(self, data: object) -> Call:
        call = super().parse(data)
        if call.extras.return_tensors == "pt" and not importlib.util.find_spec("torch"):
            raise RequestError(f"return_tensors 'pt' needs torch: {install_hint('torch')}")
        asked = call.request.parameters.given()
        kept = {name: asked[name] for name in asked.keys() & _RELEVANT}
        parameters = Parameters(**kept, max_new_tokens=0, decoder_input_details=True)
        request = Request(call.request.prompts, parameters, keep_logits=call.extras.return_logits)
        return replace(call, request=request)

    def _reply_to(self, call: Call, completion: Completion) -> tuple[Any, Any]:
        tokens = completion.raise_error().prompt_tokens
        logprobs = np.array([token.logprob for token in tokens[1:]], np.float32)
        logits = None if completion.logits is None else completion.logits[np.newaxis]
        if call.extras.return_tensors == "np":
            return logits, logprobs
        import torch

        return None if logits is None else torch.from_numpy(logits), torch.from_numpy(logprobs)


class LikelihoodHandler(Handler):
    """Replies with logits [1, T, vocabulary] and the T - 1 log-probabilities, in float32."""

    _dialect_type = LikelihoodDialect
