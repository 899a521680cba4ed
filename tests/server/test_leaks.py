"""What one caller, or a web page, can learn that is not theirs."""

import pytest

from causeway import ChatHandler, EndpointHandler, LikelihoodHandler
from tests.support import command
from tests.support.server import gauges, serving

SECRET = "#%&@" * 20
HI = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize(
    ("variable", "value"),
    [("CAUSEWAY_API_KEY", ""), ("CAUSEWAY_API_KEY", "k3y\n"), ("CAUSEWAY_APIKEY", "k3y")],
)
@pytest.mark.slow
def test_a_key_that_went_wrong_does_not_leave_the_server_open(tiny_folder, variable, value):
    result = command("serve", tiny_folder, "--port", 0, **{variable: value})
    assert (result.returncode, "CAUSEWAY_API_KEY" in result.stderr) == (1, True)
    assert "k3y" not in result.stderr


@pytest.mark.parametrize(
    ("headers", "settings", "status"),
    [
        ({"origin": "https://other.example"}, {}, 403),
        ({"origin": "null"}, {}, 403),
        ({"origin": "http://localhost:1", "host": "localhost:2"}, {}, 403),
        ({"host": "other.example", "origin": "http://other.example"}, {}, 403),
        ({"host": "127.0.0.1.other.example"}, {}, 403),
        ({"host": "localhost:2", "origin": "http://localhost:2"}, {}, 200),
        ({"host": "[::1]:2"}, {}, 200),
        ({"origin": "https://proxy.example", "sec-fetch-site": "same-origin"}, {}, 200),
        ({"origin": "https://ours.example"}, {"cors_origin": ["https://ours.example"]}, 200),
        ({"host": "Ours.example:80"}, {"allowed_host": ["ours.example"]}, 200),
        ({"host": "other.example", "x-api-key": "k"}, {"api_key": "k"}, 200),
    ],
)
def test_a_web_page_cannot_use_a_server_with_no_key(tiny_llm, headers, settings, status):
    with serving(EndpointHandler(tiny_llm), **settings) as server:
        body = '{"inputs": "Hi", "max_new_tokens": 1}'
        response = server.post("/", content=body, headers=headers | {"content-type": "text/plain"})
    assert response.status_code == status


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/completions", {"prompt": SECRET, "max_tokens": 1}),
        ("/v1/responses", {"input": SECRET, "max_output_tokens": 1}),
        ("/v1/messages", {"messages": [{"role": "user", "content": SECRET}], "max_tokens": 1}),
        ("/v1/embeddings", {"input": SECRET}),
        ("/score", {"inputs": "a", "context": SECRET}),
    ],
)
def test_only_the_same_salt_finds_a_cached_prompt(tiny_folder, route, body):
    with serving(EndpointHandler(tiny_folder)) as server:

        def cached_so_far(**salt):
            assert server.post(route, json=body | salt).status_code == 200
            return gauges(server)["causeway_cached_tokens_total"]

        assert [cached_so_far(cache_salt="a"), cached_so_far(cache_salt="b"), cached_so_far()] == [
            0
        ] * 3
        assert cached_so_far(cache_salt="a") >= 64


@pytest.mark.parametrize("inputs", ["Hi", HI])
def test_no_reply_shows_the_operators_system_prompt(tiny_llm, inputs):
    asked = {"return_full_text": True, "decoder_input_details": True, "max_new_tokens": 0}
    (reply,) = ChatHandler(tiny_llm, system=SECRET)({"inputs": inputs, **asked})
    prefill = "".join(token["text"] for token in reply["details"]["prefill"])
    assert ("Hi" in reply["generated_text"], "Hi" in prefill) == (True, True)
    assert not set(SECRET) & set(reply["generated_text"] + prefill)
    logits, logprobs = LikelihoodHandler(tiny_llm, system=SECRET)({"inputs": inputs})
    assert logits.shape[1] == len(logprobs) + 1 == len(reply["details"]["prefill"])


def test_the_cache_does_not_confirm_a_guess_at_it(tiny_folder):
    handler = ChatHandler(tiny_folder, system=SECRET)
    handler({"inputs": "Hi", "max_new_tokens": 1})
    guess = [{"role": "system", "content": SECRET}, *HI]
    assert handler.llm.chat(guess, max_new_tokens=1).cached_length == 0
