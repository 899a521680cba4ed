"""Nothing inside the size limit ends the process, and a grammar that is accepted works."""

import json
import re
from itertools import pairwise

import pytest

from tests.support import python

LETTERS = "abcdefghijklmnopqrstuvwxyz"
NAMES = [a + b + c for a in LETTERS for b in LETTERS for c in LETTERS]


def chain(count, link, last='"a"'):
    rules = (f"{a}:{link % b}" for a, b in pairwise(NAMES[: count + 1]))
    return "\n".join(["start:aaa", *rules, f"{NAMES[count]}:{last}"])


def references(count):
    links = {NAMES[n]: {"$ref": f"#/$defs/{NAMES[n + 1]}"} for n in range(count)}
    return {"$defs": links | {NAMES[count]: {"const": 1}}, "$ref": "#/$defs/aaa"}


DEEP = {
    "references": ("json", references(2500)),
    "rules": ("lark", chain(10_500, "%s")),
    "terminals": ("lark", chain(10_500, "%s").upper().replace("START", "start")),
    "rules with text": ("lark", chain(6500, '%s "a"')),
    "terminals with text": ("lark", chain(6000, '%s? "a"').upper().replace("START", "start")),
    "brackets": ("lark", f'start: {"(" * 45_000}"a"{")" * 45_000}'),
    "regex groups": ("regex", "(" * 45_000 + "a" + ")" * 45_000),
    "regex options": ("regex", "a?" * 3000),
}


def test_a_deep_grammar_is_served_or_refused(tiny_folder):
    script = f"""
import json, sys, causeway
llm = causeway.LLM({str(tiny_folder)!r})
for name, (kind, value) in json.load(sys.stdin).items():
    try:
        llm.generate("Hi", grammar={{"type": kind, "value": value}}, max_new_tokens=3).raise_error()
    except causeway.RequestError as error:
        assert "characters, and the most" not in str(error), name
    print(name, flush=True)
"""
    result = python("-c", script, stdin=json.dumps(DEEP))
    assert (result.stdout.splitlines(), result.returncode) == (list(DEEP), 0), result.stderr


OPTIONAL = {
    "type": "object",
    "properties": {name: {"const": 1} for name in NAMES[:2000]},
    "additionalProperties": False,
}


@pytest.mark.parametrize(
    ("kind", "value", "pattern"),
    [
        ("choice", NAMES[:9000], "[a-z]{3}"),
        ("json", OPTIONAL, r'\{("[a-z]{3}": 1(, )?)*\}'),
        ("lark", 'start: "Say: " text\ntext[max_tokens=4]: /[a-z]+/', "Say: [a-z]+"),
        ("lark", 'start: "Say: " text\ntext[stop="."]: /[a-z]{2}/', r"Say: [a-z]{2}\.?"),
    ],
    ids=["choice", "optional properties", "max_tokens", "stop"],
)
def test_a_grammar_that_is_accepted_works(tiny_llm, kind, value, pattern):
    grammar = {"type": kind, "value": value}
    for reply in tiny_llm.generate("Hi", grammar=grammar, n=3, temperature=1, seed=1):
        assert reply.raise_error().finish_reason == "stop"
        assert re.fullmatch(pattern, reply.text)
