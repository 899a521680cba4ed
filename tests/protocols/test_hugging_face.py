"""The routes of Inference Endpoints and TGI, through huggingface_hub's client and plain HTTP."""

import json

import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import ValidationError

from causeway.base import jsonio
from causeway.handlers import HANDLERS
from tests.support.server import events, serving

HI = [{"role": "user", "content": "Hi"}]
SAID = "Why?\nIt is 🦙 END"


@pytest.mark.parametrize("name", HANDLERS)
def test_the_reply_is_the_handlers(tiny_llm, name):
    handler, payload = HANDLERS[name](tiny_llm), {"inputs": "Hi", "seed": 1, "max_tokens": 9}
    expected = json.loads(jsonio.dumps(handler(payload)))
    with serving(handler) as server:
        for path in ("/", "/predict"):
            reply = server.post(path, json=payload).json()
            assert reply == (expected | {"speed": reply["speed"]} if name == "math" else expected)
        streamed = server.post("/", json=payload | {"stream": True})
    if name == "likelihood":
        assert (streamed.status_code, list(streamed.json())) == (400, ["error"])
        return
    one = expected[0] if isinstance(expected, list) else expected
    pieces = events(streamed)
    text = one.get("generated_text", one.get("answer"))
    assert "".join(e["token"]["text"] for e in pieces) == pieces[-1]["generated_text"] == text


def test_messages_alone_and_query_parameters(server):
    reply = server.post(
        "/?max_new_tokens=1&temperature=0.7&return_full_text=false", json={"messages": HI}
    )
    assert reply.json() == [{"generated_text": "Why", "finish_reason": "length"}]


def test_a_bad_request_is_400_with_its_message(server):
    reply = server.post("/", json={"inputs": "a", "parameters": {"top_p": 1.5}})
    assert reply.status_code == 400
    assert reply.json() == {"error": "top_p must be above 0 and at most 1, got 1.5"}


@pytest.mark.parametrize("path", ["", "/generate"])
def test_text_generation_with_details(server, path):
    client = InferenceClient(server.url + path)
    assert client.text_generation("Go") == SAID
    reply = client.text_generation(
        "##", details=True, decoder_input_details=True, top_n_tokens=2, seed=3, watermark=False
    )
    details = reply.details
    assert (details.finish_reason, details.generated_tokens, details.seed) == ("eos_token", 6, 3)
    assert [token.logprob is None for token in details.prefill] == [True, False]
    assert [token.special for token in details.tokens] == [False] * 5 + [True]
    assert [len(alternatives) for alternatives in details.top_tokens] == [2] * 6


@pytest.mark.parametrize("path", ["", "/generate_stream"])
def test_text_generation_streams(server, path):
    client = InferenceClient(server.url + path)
    assert "".join(client.text_generation("Go", stream=True)) == SAID
    *early, last = client.text_generation("##", stream=True, details=True, max_new_tokens=3)
    assert [(e.index, e.generated_text, e.details) for e in early] == [
        (1, None, None),
        (2, None, None),
    ]
    assert last.generated_text == "Why?\nIt is \ufffd"
    assert (last.details.finish_reason, last.details.input_length) == ("length", 2)


def test_chat_completion(server):
    client = InferenceClient(base_url=server.url)
    assert client.chat_completion(HI, max_tokens=20).choices[0].message.content == SAID
    assert (
        "".join(c.choices[0].delta.content for c in client.chat_completion(HI, stream=True)) == SAID
    )


def test_tgi_keeps_the_stop_string_and_reports_in_headers(server):
    reply = server.post(
        "/generate", json={"inputs": "##", "parameters": {"stop": ["It"], "details": True}}
    )
    assert reply.json()["generated_text"] == "Why?\nIt"
    assert reply.json()["details"]["finish_reason"] == "stop_sequence"
    assert (reply.headers["x-prompt-tokens"], reply.headers["x-generated-tokens"]) == ("2", "3")
    assert all(float(reply.headers[f"x-{n}-time"]) >= 0 for n in ("compute", "queue", "inference"))


def test_tgi_is_greedy_unless_asked_and_best_of_takes_the_likeliest(random_server):
    client = InferenceClient(f"{random_server.url}/generate")
    assert client.text_generation("a", max_new_tokens=9) == client.text_generation(
        "a", max_new_tokens=9
    )
    details = client.text_generation(
        "a", max_new_tokens=9, best_of=4, do_sample=True, details=True
    ).details
    means = [
        sum(t.logprob for t in d.tokens) / len(d.tokens)
        for d in (details, *details.best_of_sequences)
    ]
    assert len(set(means)) == 4
    assert means[0] == max(means)


def test_tgi_errors_reach_the_client_by_kind(server):
    with pytest.raises(ValidationError, match="temperature must be"):
        InferenceClient(f"{server.url}/generate").text_generation("a", temperature=-1)


def test_tokenize_and_info(server):
    tokens = server.post("/tokenize", json={"inputs": "é the"}).json()
    assert [(t["text"], t["start"], t["stop"]) for t in tokens] == [
        ("é", 0, 1),
        ("é", 0, 1),
        (" the", 1, 5),
    ]
    chat = server.post("/chat_tokenize", json={"messages": HI}).json()
    assert "".join(t["text"] for t in chat["tokenize_response"]) == chat["templated_text"]
    assert chat["templated_text"] == "<s>[user]Hi<|end|>[assistant]"
    info = server.get("/info").json()
    assert (info["model_id"], info["max_total_tokens"]) == ("llama", 128)
