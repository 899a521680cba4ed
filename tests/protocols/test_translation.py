"""What a protocol's body becomes on its way to the chat template."""

from causeway.protocols.anthropic.body import chat_body
from causeway.protocols.openai.chat import ChatCall
from tests.support.clients import HI


def test_a_developer_message_is_a_system_message(tiny_llm):
    messages = [{"role": "developer", "content": "Be brief."}, *HI]
    (chat,) = ChatCall({"messages": messages}, tiny_llm._service).request.prompts
    assert [message["role"] for message in chat.messages] == ["system", "user"]


def test_a_tool_result_says_that_it_is_an_error():
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": "No such city", "is_error": failed}
        for failed in (True, False)
    ]
    messages = chat_body({"messages": [{"role": "user", "content": results}]})["messages"]
    assert [message["content"] for message in messages] == ["Error: No such city", "No such city"]


def test_parallel_tool_use_can_be_disabled():
    for disabled in (True, False):
        choice = {"type": "any", "disable_parallel_tool_use": disabled}
        assert chat_body({"messages": HI, "tool_choice": choice})["parallel_tool_calls"] != disabled
