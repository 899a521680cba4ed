"""Text and bad requests, over every generating route."""

import json

import pytest

from causeway import EndpointHandler
from testbed import tiny
from tests.support import python
from tests.support.server import events, serving

SAID = "Why?\nIt is 🦙 END"
ROUTES = pytest.mark.parametrize(
    "path", ["/", "/generate", "/v1/completions", "/v1/chat/completions"]
)


def post(server, path, prompt="Go", **parameters):
    body = {"prompt" if path == "/v1/completions" else "inputs": prompt}
    if "chat" in path:
        body = {"messages": [{"role": "user", "content": prompt}]}
    return server.post(path, content=json.dumps(body | parameters))


def text_of(reply):
    reply = reply[0] if isinstance(reply, list) else reply
    if "choices" not in reply:
        return reply["token"]["text"] if "token" in reply else reply["generated_text"]
    choice = reply["choices"][0]
    return (
        choice["text"]
        if "text" in choice
        else choice.get("delta", choice.get("message"))["content"]
    )


def said(server, path, **parameters):
    """The reply's text, which must be the same streamed."""
    whole = text_of(post(server, path, **parameters).json())
    pieces = events(post(server, path, **parameters, stream=True))
    assert "".join(text_of(piece) for piece in pieces if piece != "[DONE]") == whole
    return whole


@ROUTES
def test_a_character_across_tokens_arrives_whole(server, path):
    assert said(server, path) == SAID


@ROUTES
@pytest.mark.parametrize(("stop", "before"), [("\n", "Why?"), (" END", SAID[:-4])])
def test_a_stop_string_inside_or_across_tokens(server, path, stop, before):
    assert said(server, path, stop=[stop]) == before + stop * (path == "/generate")


@ROUTES
@pytest.mark.parametrize("limit", [5, 9])
def test_held_back_text_arrives_at_the_end(server, path, limit):
    assert said(server, path, stop=["ENDING"], max_tokens=limit) == SAID


@ROUTES
def test_a_stop_string_in_the_prompt_does_not_count(server, path):
    assert said(server, path, prompt="STOP #", stop=["STOP"]) == SAID


@ROUTES
def test_random_bytes_stream_as_they_come_whole(random_server, path):
    texts = [
        said(random_server, path, seed=s, temperature=3, top_k=0, max_tokens=40) for s in range(5)
    ]
    assert any("\ufffd" in text for text in texts)


@ROUTES
@pytest.mark.parametrize(
    "parameters",
    [
        {"prompt": [-1]},
        {"prompt": [10**6]},
        {"prompt": "\ud83d"},
        {"\ud83d": 1, "top_p": 7},
        {"logit_bias": {"cat": 1}},
        {"logit_bias": {"-1": 1}},
        {"logit_bias": {"5": float("nan")}},
        {"eos_token_id": 10**6},
        {"bad_words_ids": [[10**6]]},
        {"temperature": float("inf")},
    ],
    ids=lambda parameters: ascii(parameters)[:30],
)
def test_a_bad_request_is_refused_and_harms_no_other(server, path, parameters):
    reply = post(server, path, **parameters)
    assert reply.status_code == (422 if path == "/generate" else 400)
    assert not any(leak in reply.text for leak in ("Traceback", "/tmp", ".py"))
    assert text_of(post(server, path).json()) == SAID


@pytest.mark.parametrize("prompt", ["", [""], []])
def test_an_empty_prompt_is_refused(server, prompt):
    assert "empty" in post(server, "/v1/completions", prompt).json()["error"]["message"]


@ROUTES
def test_values_that_mean_off_are_accepted(server, path):
    for off in ({"top_k": -1, "top_p": 1, "seed": -1}, {"top_k": 0}, {"temperature": 1e-30}):
        assert said(server, path, **off) == SAID
    assert said(server, path, max_tokens=0) == ""


def test_tokens_beyond_the_tokenizer_are_harmless(tmp_path):
    with serving(EndpointHandler(tiny.random_model(tmp_path, spare_rows=20))) as server:
        assert said(server, "/v1/completions", logit_bias={"310": 100}, logprobs=2) == ""


@pytest.mark.parametrize(
    ("opening", "kind"),
    [
        (b"", "application/json; charset=utf-8"),
        (b"\xef\xbb\xbf", "application/json"),
        (b"", "application/x-www-form-urlencoded"),
    ],
)
def test_bodies_are_json_whatever_their_label(server, opening, kind):
    reply = server.post("/", content=opening + b'{"inputs": "Go"}', headers={"Content-Type": kind})
    assert text_of(reply.json()) == SAID


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"\xff\xfe\x00", b'{"n": ' + b"9" * 5000 + b"}"]
)
def test_a_body_that_is_no_json_object_is_refused(server, body):
    assert server.post("/", content=body).status_code == 400


@pytest.mark.slow
def test_schemathesis_finds_no_failure_and_no_untruth(random_server, tmp_path):
    truths = ("status_code", "content_type", "response_schema")
    checks = ",".join(["not_a_server_error", *(f"{truth}_conformance" for truth in truths)])
    arguments = ["run", f"{random_server.url}/openapi.json", "--checks", checks, "--seed", 1]
    arguments += ["--max-examples", 15, "--phases", "fuzzing", "--suppress-health-check", "all"]
    result = python(
        "-c", "from schemathesis.cli import schemathesis as s; s()", *arguments, cwd=tmp_path
    )
    assert result.returncode == 0, result.stdout
