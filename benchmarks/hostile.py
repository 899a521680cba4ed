"""Requests that are inside every single limit, yet could crash, starve or exhaust a server."""

import json
from itertools import pairwise

_CHAT = "/v1/chat/completions"
_COMPLETE = "/v1/completions"


def _constrained(kind: str, value: object) -> dict:
    return {"prompt": "Hi", "max_tokens": 8, "grammar": {"type": kind, "value": value}}


def hostile_requests(context: int, vocabulary: int) -> dict[str, tuple[str, bytes]]:
    """Each one's path and body. It may be served or refused, and may do nothing else."""
    text = "Some words, and some more. " * 285_000
    names = [f"r{n}" for n in range(3001)]
    rules = [f"{a}: {b}" for a, b in pairwise(["start", *names])]
    links = {a: {"$ref": f"#/$defs/{b}"} for a, b in pairwise(names[:1501])}
    optional = {name: {"type": "boolean"} for name in names[:520]}
    short = {"prompt": "Hi", "max_tokens": 4}
    bad_words = [[4 + n % 97, 4 + n % 89, 4 + n % 83] for n in range(95_000)]
    requests = {
        "alternatives": (
            _COMPLETE,
            {"prompt": [5] * (context - 192), "n": 64, "logprobs": 100, "echo": True},
        ),
        "a huge text": (_COMPLETE, {"prompt": text}),
        "a huge text to score": ("/score", {"inputs": text}),
        "100,000 messages": (_CHAT, {"messages": [{"role": "user", "content": "Hi"}] * 100_000}),
        "a stride of 1": ("/score", {"inputs": [5] * (context + 4000), "stride": 1}),
        "suppress_tokens": (
            _COMPLETE,
            short | {"n": 32, "suppress_tokens": [n % (vocabulary - 9) for n in range(500_000)]},
        ),
        "bad_words_ids": (_COMPLETE, short | {"bad_words_ids": bad_words}),
        "chained references": (
            _COMPLETE,
            _constrained("json", {"$defs": links | {"r1500": {"const": 1}}, "$ref": "#/$defs/r0"}),
        ),
        "chained rules": (_COMPLETE, _constrained("lark", "\n".join([*rules, 'r3000: "a"']))),
        "optional parts": (_COMPLETE, _constrained("regex", "[xy] " + ".?" * 45_000)),
        "ambiguous rules": (_COMPLETE, _constrained("lark", 'start: a{20000}\na: "x"+')),
        "2,001 choices": (_COMPLETE, _constrained("choice", names[:2001])),
        "520 properties": (_COMPLETE, _constrained("json", {"properties": optional})),
        "50,000 calls": (
            _CHAT,
            {"messages": [{"role": "assistant", "tool_calls": [{"name": "f"}] * 50_000}]},
        ),
        "many branches": (
            _COMPLETE,
            _constrained("json", {"anyOf": [{"oneOf": [{"const": n} for n in range(200)]}] * 2000}),
        ),
        "a rule with stop": (_COMPLETE, _constrained("lark", 'start: "A: " b\nb[stop="."]: /.*/')),
    }
    return {name: (path, json.dumps(body).encode()) for name, (path, body) in requests.items()}
