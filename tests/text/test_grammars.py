"""Constrained replies, judged by jsonschema and by `re`."""

import json
import re

import jsonschema
import pydantic
import pytest

from causeway import LLM, ChatHandler, RequestError
from testbed import tiny, tokenizers
from tests.support import ids, watch_steps


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def array(items, most=3, **more):
    return {"type": "array", "items": items, "maxItems": most, **more}


WORD, SMALL = {"type": "string", "maxLength": 8}, {"type": "integer", "minimum": -5, "maximum": 99}
TREE = {
    "$defs": {"node": record(n=SMALL, kids=array({"$ref": "#/$defs/node"}, 1))},
    "$ref": "#/$defs/node",
}
SCHEMAS = [
    WORD,
    SMALL,
    TREE,
    {"type": "boolean"},
    {"type": "null"},
    {"const": {"a": [1, "é"]}},
    {"enum": ["red", "grün", "青", 3, None]},
    {"type": "number", "exclusiveMinimum": 0, "maximum": 1, "multipleOf": 0.25},
    {"type": "integer", "multipleOf": 7, "minimum": 10, "maximum": 100},
    {"type": "string", "minLength": 3, "maxLength": 5},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "string", "pattern": "^[а-я]{2,5}$"},
    {"type": "string", "format": "date"},
    {"type": ["integer", "null"], "minimum": 0, "maximum": 9},
    {"anyOf": [SMALL, record(name=WORD)]},
    {"oneOf": [{"type": "boolean"}, array(SMALL)]},
    {"allOf": [SMALL, {"minimum": 50}]},
    array(SMALL, minItems=2),
    array(array(SMALL, 2), 2),
    array(record(ok={"type": "boolean"})),
    {"type": "array", "prefixItems": [SMALL, WORD], "items": False, "minItems": 2},
    record(),
    record(name=WORD, age=SMALL),
    record(a=record(b=record(c=SMALL))),
    record(**{"größe": SMALL, "名前": WORD, "🦙": {"type": "boolean"}}),
    record(**{'say "hi"\n': WORD}),
    record(a=SMALL, b=WORD) | {"required": ["b"]},
    {"type": "object", "additionalProperties": SMALL, "maxProperties": 1},
    {"$defs": {"unit": {"enum": ["kg", "lb"]}}}
    | record(a={"$ref": "#/$defs/unit"}, b={"$ref": "#/$defs/unit"}),
    {
        "anyOf": [
            record(kind={"const": "cat"}, lives=SMALL),
            record(kind={"const": "dog"}, name=WORD),
        ]
    },
]
ASK = [{"role": "user", "content": "Give an example as JSON."}]


def assert_valid(llm, schema, **parameters):
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    replies = llm.chat(ASK, response_format=form, temperature=1, seed=0, n=4, **parameters)
    finished = [reply.text for reply in replies if reply.raise_error().finish_reason == "stop"]
    assert finished
    for text in finished:
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize("schema", SCHEMAS, ids=map(str, range(len(SCHEMAS))))
@pytest.mark.slow
def test_every_finished_reply_validates(smollm2, schema):
    assert_valid(smollm2, schema, max_new_tokens=60)


@pytest.fixture(scope="module", params=["native", "torch", "sentencepiece"])
def llm(request, tmp_path_factory):
    tokenizer = tokenizers.sentencepiece() if request.param == "sentencepiece" else None
    folder = tiny.random_model(tmp_path_factory.mktemp("model"), tokenizer, spare_rows=5)
    return LLM(folder, runner="torch" if request.param == "torch" else "native")


def test_a_random_model_keeps_to_schemas(llm):
    for schema in SCHEMAS[20:26]:
        assert_valid(llm, schema)


@pytest.mark.parametrize(
    ("grammar", "pattern"),
    [
        ({"type": "regex", "value": r" [0-9]{2}/[a-c]\."}, r" \d\d/[a-c]\."),
        ({"type": "choice", "value": ["yes", 'n"o', "🦙"]}, 'yes|n"o|🦙'),
        (
            {"type": "lark", "value": 'start: "(" D ("+" D)? ")"\nD: /[1-3]/'},
            r"\([1-3](\+[1-3])?\)",
        ),
    ],
)
def test_other_kinds_of_grammar(llm, grammar, pattern):
    for reply in llm.chat(ASK, grammar=grammar, temperature=1, n=8):
        assert re.fullmatch(pattern, reply.text)


def test_a_pydantic_class_and_a_handlers_parameters(llm):
    class Verdict(pydantic.BaseModel, extra="forbid"):
        guilty: bool

    Verdict.model_validate_json(llm.chat(ASK, response_format=Verdict).text)
    parameters = {"response_format": {"type": "json_object"}, "max_tokens": 1}
    assert (
        ChatHandler(llm)({"inputs": ASK, "parameters": parameters})[0]["generated_text"][0] == "{"
    )
    assert llm.chat(ASK, response_format=Verdict, max_tokens=3).finish_reason == "length"


def test_forced_tokens_share_a_step_and_neighbours_do_not_notice(tiny_folder):
    llm, steps, text = LLM(tiny_folder), [], "The quick brown fox, in many tokens"
    alone = ids(llm.generate("Hi", max_new_tokens=200, eos_token_id=[]))
    neighbour = llm._service.prepare(
        ChatHandler(llm)
        ._dialect.parse({"inputs": "Hi", "temperature": 0, "max_tokens": 200, "eos_token_id": []})
        .request
    )
    watch_steps(llm, steps.append)
    reply = llm.generate("Go", grammar={"type": "choice", "value": [text]})
    assert (reply.text, len(steps) <= 3, len(reply.tokens) > 15) == (text, True, True)

    payload = {"inputs": "Go", "grammar": {"type": "json", "value": array(WORD, 9, minItems=9)}}
    constrained = llm._service.prepare(ChatHandler(llm)._dialect.parse(payload).request)
    llm._service.engines.loops[0].submit(constrained.sequences)
    assert ids(neighbour.completions()[0]) == alone
    assert any(len(chunks) == 2 for chunks in steps)


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ({"type": "yaml"}, "response_format must be an object with a type"),
        ({"type": "json", "value": "{"}, "must be a JSON schema"),
        ({"type": "json", "value": {"type": "banana"}}, "invalid or unsupported.*banana"),
        ({"type": "json", "value": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"type": "json", "value": {"$ref": "#/nowhere"}}, "invalid or unsupported"),
        ({"type": "regex", "value": "("}, "invalid or unsupported"),
        ({"type": "choice", "value": ["x" * 200_000]}, "the most is 100000"),
    ],
)
def test_a_bad_grammar_is_refused_by_name(tiny_llm, form, message):
    with pytest.raises(RequestError, match=message):
        tiny_llm.generate("Go", response_format=form)
