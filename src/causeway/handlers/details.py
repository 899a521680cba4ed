"""The `details` of a reply, in the form that TGI gave them."""

from typing import Any

from causeway.service.results import Completion, Token


def token_json(token: Token) -> dict[str, Any]:
    return {"id": token.id, "text": token.text, "logprob": token.logprob, "special": token.special}


def finish_reason(completion: Completion) -> str:
    if completion.finish_reason == "stop":
        return "eos_token" if completion.stop is None else "stop_sequence"
    return completion.finish_reason


def details(completion: Completion) -> dict[str, Any]:
    found = {
        "finish_reason": finish_reason(completion),
        "generated_tokens": len(completion.tokens),
        "seed": completion.seed,
        "prefill": [
            {"id": t.id, "text": t.text, "logprob": t.logprob} for t in completion.prompt_tokens
        ],
        "tokens": [token_json(token) for token in completion.tokens],
    }
    if any(token.alternatives for token in completion.tokens):
        found["top_tokens"] = [list(map(token_json, t.alternatives)) for t in completion.tokens]
    return found
