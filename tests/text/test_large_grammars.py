"""Nothing inside the size limit ends the process, and a grammar that is accepted works."""

import json
import re
from itertools import pairwise

import pytest

from causeway import RequestError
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


def doubled(times):
    terminals = (f"T{n + 1}: T{n} T{n}" for n in range(times))
    return "\n".join([f'start: T{times} "!"', *terminals, "T0: /.?/"])


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("regex", "[xy] " + ".?" * 3001),
        ("json", {"type": "string", "pattern": ".?" * 3001}),
        ("lark", "start: " + '"a"? ' * 3001),
        ("lark", doubled(12)),
    ],
    ids=["regex", "pattern", "rule", "terminals"],
)
def test_a_long_run_of_optional_parts_is_refused(tiny_llm, kind, value):
    with pytest.raises(RequestError, match=r"over 3000 optional parts in a row: .* a\{0,500\}"):
        tiny_llm.generate("Hi", grammar={"type": kind, "value": value})


def test_many_optional_parts_are_served_if_they_make_no_run(tiny_llm):
    pattern = "|".join(f"{name}s?" for name in NAMES[:5000])
    reply = tiny_llm.generate("Hi", grammar={"type": "regex", "value": pattern})
    assert re.fullmatch(pattern, reply.raise_error().text)


def test_an_ambiguous_grammar_meets_the_parsers_limit(tiny_llm):
    grammar = {"type": "lark", "value": 'start: a{500} "!"\na: "x"+'}
    assert "Too many items" in tiny_llm.generate("Hi", grammar=grammar, max_new_tokens=3).error
