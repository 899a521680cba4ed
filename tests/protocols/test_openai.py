"""OpenAI's routes, through OpenAI's client and against its types."""

import openai
import pytest
from openai.types import Completion, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from causeway import ChatHandler
from tests.support.clients import HI, SAID, client, strict
from tests.support.server import events, serving


def test_chat(server):
    reply = strict(server).chat.completions.create(model="any", messages=HI, n=2)
    ChatCompletion.model_validate(reply.to_dict(), strict=True)
    assert [(c.index, c.message.content, c.finish_reason) for c in reply.choices] == [
        (0, SAID, "stop"),
        (1, SAID, "stop"),
    ]
    assert (reply.model, reply.usage.completion_tokens) == ("llama", 12)
    assert reply.usage.prompt_tokens == server.handler.llm.chat(HI).prompt_length


def test_chat_stream(server):
    usage = {"include_usage": True}
    *chunks, last = strict(server).chat.completions.create(
        model="llama", messages=HI, n=2, stream=True, stream_options=usage, max_completion_tokens=5
    )
    for index in (0, 1):
        own = [c.choices[0] for c in chunks if c.choices[0].index == index]
        assert "".join(choice.delta.content for choice in own) == SAID
        assert [choice.delta.role for choice in own] == ["assistant", *[None] * (len(own) - 1)]
        assert [choice.finish_reason for choice in own] == [*[None] * (len(own) - 1), "length"]
    assert (last.choices, last.usage.completion_tokens) == ([], 10)
    *raw, done = events(server.post("/v1/chat/completions", json={"messages": HI, "stream": True}))
    assert done == "[DONE]"
    assert all(ChatCompletionChunk.model_validate(chunk, strict=True) for chunk in raw)


def test_chat_logprobs(server):
    request = {"model": "llama", "messages": HI, "logprobs": True, "top_logprobs": 2}
    content = strict(server).chat.completions.create(**request).choices[0].logprobs.content
    assert b"".join(bytes(token.bytes) for token in content).decode() == SAID
    assert all(len(t.top_logprobs) == 2 and t.top_logprobs[0].logprob == t.logprob for t in content)
    chunks = strict(server).chat.completions.create(**request, stream=True)
    assert [token for chunk in chunks for token in chunk.choices[0].logprobs.content] == content


def test_a_seed_repeats_and_usage_counts_cached_tokens(random_server):
    request = {
        "model": "",
        "messages": [{"role": "developer", "content": "#" * 70}],
        "max_tokens": 9,
    }
    first, again, other = (
        strict(random_server).chat.completions.create(**request, seed=seed) for seed in (5, 5, 6)
    )
    assert first.choices == again.choices != other.choices
    assert [r.usage.prompt_tokens_details.cached_tokens for r in (first, again)] == [0, 64]


@pytest.mark.parametrize(
    ("prompt", "count"), [("a", 1), (["a", "b"], 2), ([5, 6], 1), ([[5], [6]], 2)]
)
def test_completions_take_every_form_of_prompt(server, prompt, count):
    reply = strict(server).completions.create(model="llama", prompt=prompt, n=2, stop="\n")
    Completion.model_validate(reply.to_dict(), strict=True)
    assert [(c.index, c.text) for c in reply.choices] == [(i, "Why?") for i in range(2 * count)]


@pytest.mark.parametrize("new_tokens", [0, 1])
def test_echo_scores_the_prompt_cold_or_warm(random_server, new_tokens):
    tokens = list(range(40 + new_tokens, 120))
    expected = random_server.handler.llm.score(tokens).logprobs.tolist()
    for _ in range(2):
        reply = client(random_server).completions.create(
            model="", prompt=[tokens], echo=True, logprobs=1, max_tokens=new_tokens, temperature=0
        )
        scores = reply.choices[0].logprobs
        assert scores.token_logprobs[: len(tokens)] == pytest.approx([None, *expected])
        assert len(scores.tokens) == len(scores.top_logprobs) == len(tokens) + new_tokens
        assert scores.top_logprobs[0] is None
        assert max(scores.top_logprobs[1].values()) >= scores.token_logprobs[1]


def test_a_streamed_echo_adds_up_to_the_whole(server):
    request = {"model": "llama", "prompt": "é #", "echo": True, "logprobs": 0}
    whole = client(server).completions.create(**request).choices[0]
    pieces = [
        chunk.choices[0] for chunk in client(server).completions.create(**request, stream=True)
    ]
    assert "".join(piece.text for piece in pieces) == whole.text == f"é #{SAID}"
    offsets = [offset for piece in pieces for offset in piece.logprobs.text_offset]
    assert offsets == whole.logprobs.text_offset
    assert whole.text[offsets[-2] :] == "ND"


def test_models(server):
    (model,) = strict(server).models.list()
    assert Model.model_validate(model.to_dict(), strict=True).id == "llama"
    assert strict(server).models.retrieve("llama") == model
    with pytest.raises(openai.NotFoundError):
        client(server).models.retrieve("other")


def test_adapters_are_models(tmp_path):
    from tests.support.adapters import oracle, train

    base = oracle.build(tmp_path / "base", "llama", **oracle.AWKWARD)
    train(base, tmp_path / "tuned", target_modules="all-linear")
    with serving(ChatHandler(base, adapters={"tuned": tmp_path / "tuned"})) as server:
        assert [model.id for model in client(server).models.list()] == ["base", "tuned"]
        create, texts = client(server).completions.create, set()
        for model, adapter in (("base", None), ("tuned", "tuned")):
            reply = create(model=model, prompt="Hi", temperature=0)
            expected = server.handler.llm.generate("Hi", max_tokens=16, adapter_id=adapter)
            assert (reply.model, reply.choices[0].text) == (model, expected.text)
            texts.add(expected.text)
        assert len(texts) == 2
        with pytest.raises(openai.NotFoundError, match="use one of base, tuned") as raised:
            create(model="tunde", prompt="Hi")
        assert raised.value.code == "model_not_found"


@pytest.mark.parametrize(
    ("arguments", "param", "code"),
    [
        ({"prompt": "#" * 200}, "prompt", "context_length_exceeded"),
        ({"prompt": "a", "top_p": 2}, "top_p", None),
        ({"prompt": "a", "suffix": "b"}, "suffix", None),
        ({"prompt": "a", "extra_body": {"tempreture": 1}}, "tempreture", None),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_errors(server, arguments, param, code, stream):
    with pytest.raises(openai.BadRequestError) as raised:
        client(server).completions.create(model="llama", stream=stream, **arguments)
    assert (raised.value.param, raised.value.code) == (param, code)


@pytest.mark.parametrize("stream", [False, True])
def test_constraints_that_allow_nothing_are_the_clients_mistake(server, stream):
    everything = {"suppress_tokens": list(range(server.handler._service.capacity.vocabulary))}
    with pytest.raises(openai.APIError, match="no token allowed") as raised:
        list(
            client(server).completions.create(
                model="", prompt="a", stream=stream, extra_body=everything
            )
        )
    assert raised.value.type == "invalid_request_error"
