"""The fields that OpenAI's, vLLM's and TGI's clients send."""

import json

import pytest
from huggingface_hub import InferenceClient
from openai.types.chat.completion_create_params import CompletionCreateParamsBase

from causeway import LLM, EndpointHandler
from tests.support import ids, watch_steps
from tests.support.clients import HI, SAID, strict
from tests.support.server import serving
from tests.support.templates import turns

FUNCTION = {"name": "weather", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": one} for one in (FUNCTION, {"name": "wait"})]
HARMLESS = {
    "model": "dummy",
    "messages": HI,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "n": 1,
    "logit_bias": {},
    "logprobs": True,
    "top_logprobs": 1,
    "seed": 1,
    "stop": ["never"],
    "max_tokens": 9,
    "max_completion_tokens": 9,
    "temperature": 1,
    "top_p": 0,
    "store": True,
    "metadata": {"a": "b"},
    "modalities": ["text"],
    "user": "u",
    "safety_identifier": "s",
    "prediction": {"type": "content", "content": "Why"},
    "service_tier": "flex",
    "prompt_cache_key": "k",
    "prompt_cache_options": {},
    "prompt_cache_retention": "24h",
    "reasoning_effort": "high",
    "verbosity": "low",
    "response_format": {"type": "text"},
    "stream_options": {},
    "tools": [],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "functions": None,
    "function_call": None,
}
REFUSED = {"audio", "moderation", "web_search_options"}


def chat(server, **body):
    reply = server.post("/v1/chat/completions", json={"messages": HI} | body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def text(server, **body):
    return chat(server, **body)["choices"][0]["message"]["content"]


def test_every_field_of_the_clients_request_is_taken_or_named(server):
    assert CompletionCreateParamsBase.__annotations__.keys() <= HARMLESS.keys() | REFUSED
    assert text(server, **HARMLESS) == SAID
    for name in REFUSED:
        reply = server.post("/v1/chat/completions", json={"messages": HI, name: {}})
        assert reply.json()["error"]["message"].startswith(f"{name} is not supported")


def test_vllms_ways_to_end(server):
    second = ids(server.handler.llm.chat(HI))[1]
    assert text(server, stop=["It"], include_stop_str_in_output=True) == "Why?\nIt"
    assert text(server, stop_token_ids=[second]) == "Why"
    assert text(server, ignore_eos=True, max_tokens=7) == f"{SAID}Why"
    assert (
        text(server, ignore_eos=True, max_tokens=7, skip_special_tokens=False) == f"{SAID}</s>Why"
    )
    assert chat(server, min_tokens=9, max_tokens=9)["usage"]["completion_tokens"] == 9


@pytest.mark.parametrize(
    "constraint",
    [
        {"guided_choice": ['"b"']},
        {"guided_regex": '"b"'},
        {"guided_json": {"const": "b"}},
        {"guided_grammar": 'root ::= "\\"b\\""'},
        {"structured_outputs": {"json": {"const": "b"}, "regex": None}},
        {"response_format": {"type": "json_object", "schema": {"const": "b"}}},
    ],
)
def test_constraints_under_other_names(server, constraint):
    assert text(server, **constraint) == '"b"'


def test_fields_for_the_template(tiny_folder):
    source = turns(head="{{ reasoning_effort }}{{ verbosity }}")
    with serving(EndpointHandler(tiny_folder, chat_template=source)) as server:
        seen = []
        watch_steps(server.handler.llm, lambda chunks: seen.append(chunks[0].tokens))

        def prompt(**body):
            chat(server, max_tokens=1, **body)
            return server.post("/detokenize", json={"tokens": seen.pop()}).json()["prompt"]

        assert prompt(reasoning_effort="a", verbosity="b") == "ab(user) Hi</s>(assistant) "
        assert prompt(add_generation_prompt=False) == "(user) Hi</s>"
        assert prompt(continue_final_message=True) == "(user) Hi"
        assert prompt(messages=[*HI, {"role": "assistant", "content": None}]).endswith(
            "</s>(assistant) "
        )


def test_allowed_tools_and_tgis_forms(caller):
    def called(**body):
        calls = chat(caller, **{"tools": TOOLS} | body)["choices"][0]["message"].get("tool_calls")
        return [call["function"]["name"] for call in calls or ()]

    def allowing(mode, tools):
        return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}

    assert called(tool_choice=allowing("auto", TOOLS[:1])) == ["weather"]
    assert called(tool_choice=allowing("auto", TOOLS[1:])) == []
    assert called(tool_choice=allowing("required", TOOLS[1:]), parallel_tool_calls=False) == [
        "wait"
    ]
    assert called(tool_choice="wait") == ["wait"]
    schema = {"properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}
    old = [{"type": "function", "function": {"name": "f", "arguments": schema}}]
    plain, prompted = (
        chat(caller, tools=old, tool_choice="f", tool_prompt=p) for p in ("#", "###")
    )
    assert json.loads(plain["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"]) == {
        "a": 1
    }
    assert prompted["usage"]["prompt_tokens"] - plain["usage"]["prompt_tokens"] == 2


def test_the_older_functions(caller):
    api = strict(caller).chat.completions
    (choice,) = api.create(model="", messages=HI, functions=[FUNCTION]).choices
    assert (choice.finish_reason, choice.message.function_call.name) == ("function_call", "weather")
    chunks = api.create(model="", messages=HI, functions=[FUNCTION], stream=True)
    calls = filter(None, (chunk.choices[0].delta.function_call for chunk in chunks))
    assert "".join(call.arguments for call in calls) == choice.message.function_call.arguments


def test_a_prediction_saves_steps_and_changes_nothing(smollm2, untimed):
    llm = LLM(smollm2._service.name)
    asked = {"prompt": "My favourite river", "max_new_tokens": 40, "seed": 1, "temperature": 1}
    plain, steps = llm.generate(**asked), []
    watch_steps(llm, steps.append)
    assert llm.generate(**asked, prediction=plain.text).tokens == plain.tokens
    assert len(steps) < len(plain.tokens) * 0.75
    assert llm.generate(**asked, prediction="Nothing like it.").tokens == plain.tokens


@pytest.mark.parametrize("path", ["", "/generate"])
def test_tgis_clients_sample_and_stop_as_tgi_does(random_server, server, path):
    def said(**parameters):
        client = InferenceClient(random_server.url + path)
        return client.text_generation("a", max_new_tokens=9, seed=1, **parameters)

    assert said(do_sample=False, temperature=0.8) == said(do_sample=True, temperature=0.8) != said()
    assert said(do_sample=False, temperature=1.0) == said()
    assert InferenceClient(server.url + path).text_generation("a", stop=["It"]) == "Why?\nIt"


def test_the_handlers_own_payloads_keep_their_meaning(server):
    def post(**parameters):
        return server.post("/", json={"inputs": "a", "parameters": {"stop": ["It"], **parameters}})

    assert post().json() == [{"generated_text": "Why?\n", "finish_reason": "stop"}]
    assert post(watermark=False).json() == [{"generated_text": "Why?\nIt", "finish_reason": "stop"}]
    refused = post(watermark=False, top_p=2)
    assert (refused.status_code, refused.json()["error_type"]) == (400, "validation")


def test_detokenize_undoes_tokenize(server):
    tokens = [token["id"] for token in server.post("/tokenize", json={"inputs": "é🦙</s>"}).json()]
    assert server.post("/detokenize", json={"tokens": tokens}).json()["prompt"] == "é🦙</s>"
    assert server.post("/detokenize", json={"tokens": [-1]}).status_code == 400
