"""`/v1/messages`, through Anthropic's client."""

import anthropic
import pytest

from tests.support.clients import HI, SAID, Weather

TOOLS = [{"name": "weather", "input_schema": {"type": "object"}}]


def api(server, key="none"):
    options = {"max_retries": 0, "_strict_response_validation": True}
    return anthropic.Anthropic(base_url=server.url, api_key=key, **options).messages


def both_ways(server, **request):
    request = {"model": "any", "max_tokens": 30, "messages": HI} | request
    whole = api(server).create(**request)
    with api(server).stream(**request) as stream:
        streamed = stream.get_final_message()

    def gist(message):
        blocks = [block.model_dump(exclude_none=True) for block in message.content]
        return blocks, message.stop_reason, message.stop_sequence, message.usage.input_tokens

    assert gist(streamed) == gist(whole)
    return whole


@pytest.mark.parametrize(
    ("asked", "text", "reason"),
    [
        ({}, SAID, "end_turn"),
        ({"max_tokens": 1}, "Why", "max_tokens"),
        ({"stop_sequences": ["It"]}, "Why?\n", "stop_sequence"),
    ],
)
def test_text_and_why_it_ended(server, asked, text, reason):
    reply = both_ways(server, **asked)
    assert (reply.content[0].text, reply.stop_reason) == (text, reason)


def test_thinking_and_a_call_go_back_as_they_came(caller):
    reply = both_ways(caller, tools=TOOLS, thinking={"type": "enabled", "budget_tokens": 1024})
    thought, text, call = reply.content
    assert (thought.thinking, text.text, call.input) == ("Hm.", "On it.", {"city": "Rome"})
    assert reply.stop_reason == "tool_use"

    def counted(result):
        block = {
            "type": "tool_result",
            "tool_use_id": call.id,
            "content": [{"type": "text", "text": result}],
        }
        chat = [
            *HI,
            {"role": "assistant", "content": reply.content},
            {"role": "user", "content": [block]},
        ]
        request = {"messages": chat, "tools": TOOLS, "system": [{"type": "text", "text": "S"}]}
        count = api(caller).count_tokens(model="any", **request).input_tokens
        assert count == both_ways(caller, **request).usage.input_tokens
        return count

    assert counted("###") - counted("#") == 2


def test_a_last_message_of_the_assistants_is_carried_on(server):
    begun = both_ways(server, messages=[*HI, {"role": "assistant", "content": "##"}])
    assert begun.usage.input_tokens == both_ways(server).usage.input_tokens + 2


def test_a_format_and_a_forced_call(real):
    request = {"model": "any", "max_tokens": 60, "messages": HI}
    assert isinstance(api(real).parse(**request, output_format=Weather).parsed_output, Weather)
    tools = [{"name": "weather", "input_schema": Weather.model_json_schema()}]
    reply = api(real).create(
        **request, tools=tools, tool_choice={"type": "tool", "name": "weather"}
    )
    Weather.model_validate(reply.content[0].input)


def test_a_call_that_is_cut_short_says_so(caller):
    reply = api(caller).create(model="any", max_tokens=6, messages=HI, tools=TOOLS)
    assert (reply.stop_reason, reply.content[-1].input) == ("max_tokens", {})


def test_errors(caller):
    with pytest.raises(anthropic.AuthenticationError, match="key is wrong"):
        api(caller, "other").create(model="any", max_tokens=1, messages=HI)
    image = [{"role": "user", "content": [{"type": "image", "source": {}}]}]
    with pytest.raises(anthropic.BadRequestError, match="an image part") as raised:
        api(caller).create(model="any", max_tokens=1, messages=image)
    assert raised.value.body["error"]["type"] == "invalid_request_error"
