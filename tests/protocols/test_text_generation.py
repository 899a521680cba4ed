"""TGI's own client, which needs huggingface_hub 0.x: `make test-installs` runs this."""

import pytest

text_generation = pytest.importorskip("text_generation")
HI = [{"role": "user", "content": "Hi"}]
SAID = "Why?\nIt is 🦙 END"


def test_generate(server):
    client = text_generation.Client(server.url)
    assert client.generate("Go", stop_sequences=["It"]).generated_text == "Why?\nIt"
    assert "".join(event.token.text for event in client.generate_stream("Go")) == SAID
    with pytest.raises(text_generation.errors.ValidationError, match="no room"):
        client.generate("#" * 200)


def test_chat_with_a_tool(caller):
    client = text_generation.Client(caller.url, headers={"x-api-key": "none"})
    tools = [{"type": "function", "function": {"name": "weather", "arguments": {"type": "object"}}}]
    (call,) = client.chat(HI, tools=tools).choices[0].message.tool_calls
    deltas = [chunk.choices[0].delta for chunk in client.chat(HI, tools=tools, stream=True)]
    pieces = (delta.tool_calls.function.arguments for delta in deltas if delta.tool_calls)
    assert "".join(pieces) == call["function"]["arguments"] == '{"city": "Rome"}'
