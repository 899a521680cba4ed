"""`/v1/responses`, through OpenAI's client and against its types."""

import openai
import pytest

from tests.support.clients import SAID, Weather, strict

TOOL = {"type": "function", "name": "weather", "parameters": {"type": "object"}, "strict": False}


def both_ways(server, **request):
    api = strict(server).responses
    whole = api.create(model="", **request)
    with api.stream(model="", **request) as stream:
        events = list(stream)
        streamed = stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (streamed.output_text, streamed.usage.output_tokens) == (
        whole.output_text,
        whole.usage.output_tokens,
    )
    assert [item.type for item in streamed.output] == [item.type for item in whole.output]
    return whole, [event.type.removeprefix("response.") for event in events]


def test_text_and_its_events(server):
    reply, kinds = both_ways(server, input="Hi", instructions="Be brief.", store=True)
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    assert (reply.output_text, reply.status) == (SAID, "completed")
    assert reply.usage.input_tokens == server.handler.llm.chat(chat).prompt_length
    assert list(dict.fromkeys(kinds)) == [
        *("created", "in_progress", "output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.done", "content_part.done", "output_item.done", "completed"),
    ]


def test_a_cut_reply_is_incomplete_and_has_its_logprobs(server):
    include = ["message.output_text.logprobs"]
    reply = strict(server).responses.create(
        model="", input="Hi", max_output_tokens=2, include=include
    )
    assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [one.token for one in reply.output[0].content[0].logprobs] == ["Why", "?\n"]


def test_reasoning_and_a_call_go_back_as_they_came(caller):
    reply, kinds = both_ways(caller, input="Hi", tools=[TOOL], reasoning={"effort": "low"})
    thought, _, call = reply.output
    assert (thought.content[0].text, reply.output_text) == ("Hm.", "On it.")
    assert (call.name, call.arguments) == ("weather", '{"city": "Rome"}')
    assert reply.usage.output_tokens_details.reasoning_tokens == 2
    assert kinds.count("function_call_arguments.delta") == 2

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "19"}
    hi = {"role": "user", "content": "Hi"}
    again = strict(caller).responses.create(model="", input=[hi, *reply.output, result])
    made = {
        "id": "1",
        "type": "function",
        "function": {"name": call.name, "arguments": call.arguments},
    }
    chat = [hi, {"role": "assistant", "content": "On it.", "tool_calls": [made]}]
    chat.append({"role": "tool", "content": "19"})
    assert again.usage.input_tokens == caller.handler.llm.chat(chat).prompt_length


def test_a_format(real):
    reply = strict(real).responses.parse(model="", input="Weather?", text_format=Weather)
    assert isinstance(reply.output_parsed, Weather)


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"previous_response_id": "resp_1"}, "keeps no responses"),
        ({"input": [{"type": "item_reference", "id": "1"}]}, "keeps no responses"),
        ({"tools": [TOOL | {"parameters": {"maximum": 2**70}}]}, "cannot be echoed"),
        ({"tools": [{"type": "file_search"}]}, "only function tools"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "an image part"),
    ],
)
def test_what_it_cannot_do_is_named(server, asked, message):
    with pytest.raises(openai.BadRequestError, match=message):
        strict(server).responses.create(**{"model": "", "input": "Hi"} | asked)
