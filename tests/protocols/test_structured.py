"""Structured replies, tools and reasoning, through the real clients."""

import json
import re

import openai
import pytest
from huggingface_hub import InferenceClient

from causeway import EndpointHandler
from testbed import tiny, tokenizers
from tests.support.clients import Weather, strict
from tests.support.server import serving

ASK = [{"role": "user", "content": "What is the weather in Paris?"}]


TOOLS = [
    openai.pydantic_function_tool(Weather),
    {"type": "function", "function": {"name": "wait", "strict": True}},
]


def both_ways(server, **request):
    """The choice as it comes whole, which must be what the client assembles from a stream."""
    api, request = strict(server).chat.completions, {"model": "", "seed": 1, **request}
    whole = api.parse(**request).choices[0]
    with api.stream(**request) as stream:
        streamed = stream.get_final_completion().choices[0]

    def gist(choice):
        calls = [
            (c.id, c.function.name, c.function.arguments) for c in choice.message.tool_calls or ()
        ]
        thought = getattr(choice.message, "reasoning_content", None)
        return choice.finish_reason, choice.message.content or "", calls, thought

    assert gist(streamed) == gist(whole)
    return whole


def test_parse(real):
    assert isinstance(
        both_ways(real, messages=ASK, response_format=Weather).message.parsed, Weather
    )


def test_inference_client_with_a_grammar(real):
    client = InferenceClient(real.url)
    assert re.fullmatch(
        r"\d{3}",
        client.text_generation("Pick:", grammar={"type": "regex", "value": "[0-9]{3}"}),
    )
    Weather.model_validate_json(
        client.text_generation(
            "JSON:", grammar={"type": "json", "value": Weather.model_json_schema()}
        )
    )


@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "Weather"}}]
)
def test_a_round_trip_with_a_template_that_knows_no_tools(real, choice):
    asked = both_ways(
        real, messages=ASK, tools=TOOLS[:1], tool_choice=choice, parallel_tool_calls=False
    )
    (call,) = asked.message.tool_calls
    assert (asked.finish_reason, asked.message.content) == ("tool_calls", None)
    assert isinstance(call.function.parsed_arguments, Weather)
    result = {"role": "tool", "tool_call_id": call.id, "content": "It is 19 degrees in Paris."}
    answer = strict(real).chat.completions.create(
        model="",
        messages=[*ASK, asked.message, result],
        tools=TOOLS,
        tool_choice="none",
        temperature=0,
        max_tokens=40,
    )
    assert "19" in answer.choices[0].message.content


def test_the_checkpoints_own_template_and_parallel_calls(scripted):
    template = "{{ tools | map(attribute='function.name') | list }}{% for m in messages %}"
    template += "{{ m.content }}{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}"
    template += "{% endfor %}"
    pieces = [
        "On it.<tool_c",
        'all>{"name": "Weather", "arguments": {"city": "Ro',
        'me", "unit": "C"}}',
    ]
    folder = scripted(*pieces, '</tool_call><tool_call>{"name": "wait"}</tool_call>', "</s>")
    tools = [{"type": "function", "function": {"name": name}} for name in ("Weather", "wait")]
    earlier = {
        "id": "1",
        "type": "function",
        "function": {"name": "Weather", "arguments": '{"city": "#"}'},
    }
    messages = [
        *ASK,
        {"role": "assistant", "tool_calls": [earlier]},
        {"role": "tool", "content": "?"},
    ]
    with serving(EndpointHandler(folder, chat_template=template)) as server:
        api = strict(server).chat.completions
        message = api.create(model="", messages=messages, tools=tools).choices[0].message
        assert (message.content, [c.function.name for c in message.tool_calls]) == (
            "On it.",
            ["Weather", "wait"],
        )
        chunks = strict(server).chat.completions.create(
            model="", messages=messages, tools=tools, stream=True
        )
        deltas = [
            c.function.arguments
            for chunk in chunks
            for c in chunk.choices[0].delta.tool_calls or ()
        ]
        assert deltas == ['{"city": "Ro', 'me", "unit": "C"}', "{}"]
        usage = (
            strict(server).chat.completions.create(model="", messages=messages, tools=tools).usage
        )
        call = '{"name": "Weather", "arguments": {"city": "#"}}'
        prompt = f"['Weather', 'wait']{ASK[0]['content']}{call}?"
        assert usage.prompt_tokens == len(server.handler.llm.score(prompt).tokens)
        with pytest.raises(openai.BadRequestError, match="tool_choice must be"):
            api.create(
                model="", messages=messages, tools=tools, tool_choice={"function": {"name": "x"}}
            )


@pytest.mark.parametrize("opened", [False, True])
def test_reasoning_comes_apart_and_a_constraint_waits_for_it(scripted, opened):
    folder = scripted(
        *["<think>"] * (not opened), "Free words.", "</think>", "\n\n", "Not JSON", "</s>"
    )
    template = tokenizers.TEMPLATE + "{# </think> #}" + "<think>\n" * opened
    with serving(EndpointHandler(folder, chat_template=template)) as server:
        free, bound = (
            both_ways(server, messages=ASK, **more).message
            for more in ({}, {"response_format": Weather})
        )
    assert (free.reasoning_content, free.content) == ("Free words.", "Not JSON")
    assert (bound.reasoning_content, list(json.loads(bound.content))) == (
        "Free words.",
        ["city", "unit"],
    )


def test_a_strict_tool_holds_to_its_schema_under_auto(scripted):
    opening = ["On it.", "<tool_call>", '\n{"name": "Weather", "arguments": ']
    with serving(EndpointHandler(scripted(*opening, '{"town": 7}}', "</s>"))) as server:
        choice = both_ways(server, messages=ASK, tools=TOOLS, parallel_tool_calls=False)
    (call,) = choice.message.tool_calls
    assert choice.message.content == "On it."
    assert isinstance(call.function.parsed_arguments, Weather)


def test_a_strict_tool_need_not_be_called(scripted):
    with serving(EndpointHandler(scripted("It is ", "{sunny}.", "</s>"))) as server:
        message = both_ways(server, messages=ASK, tools=TOOLS).message
    assert (message.content, message.tool_calls) == ("It is {sunny}.", None)


@pytest.mark.parametrize(
    ("wrapper", "said"),
    [
        ({"name": "x", "parameters": {"type": "object"}}, "only .'name', 'parameters'."),
        ({"name": "x", "schema": {"type": "object", "requried": ["a"]}}, "mean 'required'"),
        ({"schema": {"properties": {"a": {"maxlength": 3}}}}, "mean 'maxLength'"),
    ],
)
def test_a_schema_that_would_constrain_nothing_is_refused(server, wrapper, said):
    body = {"messages": ASK, "response_format": {"type": "json_schema", "json_schema": wrapper}}
    response = server.post("/v1/chat/completions", json=body)
    assert response.status_code == 400
    assert re.search(said, response.json()["error"]["message"])


@pytest.mark.parametrize(("budget", "thought"), [(0, ""), (3, "ab"), (50, "abcd")])
def test_a_thought_is_closed_when_its_budget_is_spent(scripted, budget, thought):
    vocabulary = tokenizers.byte_level()
    folder = scripted("<think>", *"abcd", "</think>", "Done", "</s>", tokenizer=vocabulary)
    tiny.edit_json(folder / "tokenizer_config.json", additional_special_tokens=["</think>"])
    body = {"messages": ASK, "max_tokens": 20, "temperature": 0}
    body["thinking"] = {"type": "enabled", "budget_tokens": budget}
    with serving(EndpointHandler(folder)) as server:
        blocks = server.post("/v1/messages", json=body).json()["content"]
    assert "".join(block.get("thinking", "") for block in blocks) == thought
    assert blocks[-1]["text"] == "Done"
