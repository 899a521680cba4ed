"""Agent libraries, each through a tool call and a structured reply."""

import pytest

from tests.support.clients import Weather

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("frameworks")]
ASK = "What is the weather in Rome?"


@pytest.mark.parametrize("responses", [False, True])
def test_langchain(real, responses):
    from langchain_openai import ChatOpenAI

    options = {"use_responses_api": responses, "max_tokens": 60, "temperature": 0}
    model = ChatOpenAI(base_url=f"{real.url}/v1", api_key="none", model="any", **options)
    called = model.bind_tools([Weather], tool_choice="Weather").invoke(ASK)
    (call,) = called.tool_calls
    Weather.model_validate(call["args"])
    result = {"role": "tool", "tool_call_id": call["id"], "content": "19 degrees"}
    assert model.invoke([("user", ASK), called, result]).text
    assert isinstance(model.with_structured_output(Weather).invoke(ASK), Weather)


def test_langchain_on_the_endpoint_route(random_server):
    from langchain_huggingface import HuggingFaceEndpoint

    def said(seed):
        options = {"max_new_tokens": 9, "seed": seed}
        return HuggingFaceEndpoint(endpoint_url=random_server.url, **options).invoke("a")

    assert said(1) == said(1) != said(2)  # it sends do_sample: false beside a temperature


@pytest.mark.parametrize(("provider", "path"), [("openai", "/v1"), ("anthropic", "")])
def test_litellm(real, provider, path, monkeypatch):
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    import litellm

    def ask(**more):
        where = {"model": f"{provider}/any", "api_base": real.url + path, "api_key": "none"}
        messages = [{"role": "user", "content": ASK}]
        return litellm.completion(**where, messages=messages, max_tokens=60, **more).choices[0]

    function = {"name": "weather", "parameters": Weather.model_json_schema()}
    tool = {"type": "function", "function": function}
    (call,) = ask(tools=[tool], tool_choice=tool).message.tool_calls
    Weather.model_validate_json(call.function.arguments)
    Weather.model_validate_json(ask(response_format=Weather).message.content)


@pytest.mark.parametrize("kind", ["OpenAIChatModel", "OpenAIResponsesModel"])
def test_pydantic_ai(real, kind):
    from pydantic_ai import Agent, NativeOutput, ToolOutput
    from pydantic_ai.models import openai
    from pydantic_ai.providers.openai import OpenAIProvider

    model = getattr(openai, kind)("any", provider=OpenAIProvider(f"{real.url}/v1", "none"))
    settings = {"max_tokens": 60, "parallel_tool_calls": False}
    for output in (ToolOutput, NativeOutput):
        agent = Agent(model, output_type=output(Weather), model_settings=settings)
        assert isinstance(agent.run_sync(ASK).output, Weather)
