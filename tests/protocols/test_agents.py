"""What coding agents send: Codex to `/v1/responses`, and Claude Code to `/v1/messages`."""

import pytest

from tests.support.clients import client

ASK = [{"role": "user", "content": "Hi"}]
WEATHER = {"type": "function", "name": "weather", "parameters": {"type": "object"}}


def calls_of(server, tools, streams, input="Hi"):
    asked = {
        "model": "m",
        "input": input,
        "tools": tools,
        "extra_body": {"client_metadata": {"a": "b"}},
    }
    api = client(server).responses
    if not streams:
        return api.create(**asked).output[2:]
    with api.stream(**asked) as stream:
        done = [event.item for event in stream if event.type == "response.output_item.done"]
        assert len(stream.get_final_response().output) == len(done)
    return done[2:]


@pytest.mark.parametrize("streams", [False, True])
def test_a_tool_in_a_namespace_is_called_there(caller, streams):
    tools = [{"type": "namespace", "name": "sky", "description": "", "tools": [WEATHER]}]
    (call,) = calls_of(caller, [*tools, {"type": "web_search"}], streams)
    assert (call.type, call.namespace, call.name) == ("function_call", "sky", "weather")


@pytest.mark.parametrize("streams", [False, True])
def test_a_custom_tool_takes_free_text_and_its_result_comes_back(caller, streams):
    tools = [{"type": "custom", "name": "weather"}]
    (call,) = calls_of(caller, tools, streams)
    assert (call.type, call.input) == ("custom_tool_call", "Rome")
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Sun"}
    assert calls_of(caller, tools, streams, [*ASK, call.model_dump(), result, *ASK])


def test_tools_may_come_as_an_item(caller):
    added = {"type": "additional_tools", "role": "developer", "tools": [WEATHER]}
    assert [call.name for call in calls_of(caller, [], False, [added, *ASK])] == ["weather"]


def test_a_search_that_is_insisted_on_is_refused(caller):
    search = {"type": "web_search"}
    reply = caller.post(
        "/v1/responses", json={"input": "Hi", "tools": [search], "tool_choice": search}
    )
    assert (reply.status_code, "web_search" in reply.text) == (400, True)


def tokens(server, **body):
    return server.post("/v1/messages/count_tokens", json={"messages": ASK} | body).json()[
        "input_tokens"
    ]


def test_a_billing_line_is_no_part_of_the_prompt(caller):
    line = "x-anthropic-billing-header: cc_version=2; cch=1a;"
    blocks = [{"type": "text", "text": text} for text in (line, "Be brief.")]
    counts = {tokens(caller, system=one) for one in (blocks, f"{line}\nBe brief.", "Be brief.")}
    assert len(counts) == 1


def test_a_deferred_tool_joins_the_prompt_once_it_is_found(caller):
    find, tide = ({"name": name, "input_schema": {"type": "object"}} for name in ("find", "tide"))
    deferred = [find, tide | {"defer_loading": True}]
    assert tokens(caller, tools=deferred) == tokens(caller, tools=[find])
    call = {"type": "tool_use", "id": "t", "name": "find", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "t"}
    result["content"] = [{"type": "tool_reference", "tool_name": "tide"}]
    chat = [*ASK, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    assert tokens(caller, messages=chat, tools=deferred) == tokens(
        caller, messages=chat, tools=[find, tide]
    )


def test_messages_take_the_handlers_parameters_and_name_a_full_context(random_server):
    def reason(**body):
        asked = {"messages": ASK, "ignore_eos": True} | body
        return random_server.post("/v1/messages", json=asked).json()["stop_reason"]

    assert reason(max_tokens=3) == "max_tokens"
    assert reason(max_tokens=32_000) == "model_context_window_exceeded"
