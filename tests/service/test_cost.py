"""A request's cost is bounded before it runs, and the bound is true."""

import json
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from causeway import LLM, EndpointHandler, LikelihoodHandler, RequestError
from causeway.service.admission import Admission
from causeway.service.service import Service
from tests.support import command, eventually, watch_steps
from tests.support.server import Gate, gauges, serving

SMALL = {"max_request_memory": "20MB", "max_request_tokens": 50_000}
ENDLESS = {"eos_token_id": []}


@pytest.fixture(scope="module")
def server(tiny_folder):
    with serving(EndpointHandler(tiny_folder, **SMALL), max_prompts=10_000, max_queue=10_000) as up:
        yield up


@pytest.mark.parametrize(
    ("path", "body", "advice"),
    [
        (
            "/v1/completions",
            {"prompt": [5] * 500, "n": 64, "logprobs": 100, "echo": True},
            "max_request_memory) is 19.1 MiB: lower n or top_n_tokens (logprobs)",
        ),
        (
            "/v1/completions",
            {"prompt": "a", "n": 40, "max_tokens": 2000},
            "max_request_tokens) is 50000: lower n or max_new_tokens",
        ),
        ("/v1/completions", {"prompt": ["a"] * 5000}, "the number of prompts"),
        ("/score", {"inputs": [5] * 6000, "stride": 1}, "raise stride"),
        ("/score", {"inputs": "a b " * 100_000}, "send it in parts"),
        ("/score", {"inputs": ["a"] * 200, "context": "a b " * 1000}, "send it in parts"),
        ("/tokenize", {"inputs": "a b " * 100_000}, "send it in parts"),
    ],
)
def test_a_request_over_the_budget_is_refused_with_the_factor_to_lower(server, path, body, advice):
    reply = server.post(path, json=body)
    assert reply.status_code in (400, 422)
    assert advice in reply.text
    assert gauges(server)["inf_queue_size"] == 0


def test_logits_cost_more_as_json_than_as_an_array(tiny_folder):
    handler, body = LikelihoodHandler(tiny_folder, **SMALL), {"inputs": [5] * 2000}
    assert handler(body)[0].shape[1] == 2000
    with serving(handler) as client:
        assert "set return_logits to false" in client.post("/", json=body).json()["error"]


def test_handlers_and_batch_rows_have_the_budget_and_llm_does_not(tiny_folder, tmp_path):
    handler = EndpointHandler(tiny_folder, max_request_tokens=50)
    with pytest.raises(RequestError, match="lower max_new_tokens"):
        handler({"inputs": "a", "parameters": {"max_new_tokens": 60}})
    assert len(handler.llm.generate("a", max_new_tokens=60, **ENDLESS).tokens) == 60

    rows, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    rows.write_text('{"inputs": "a", "max_tokens": 60}\n{"inputs": "a", "max_tokens": 6}\n')
    command("batch", tiny_folder, "--input", rows, "--output", output, "--max-request-tokens", 50)
    large, small = map(json.loads, output.read_text().splitlines())
    assert "max_request_tokens" in large["error"]
    assert not small.get("error")


def test_large_batch_rows_give_back_their_memory(tiny_folder, tmp_path):
    rows, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    rows.write_text('{"inputs": "a", "max_tokens": 6}\n' * 9)
    files = ("--input", rows, "--output", output)
    assert command("batch", tiny_folder, *files, "--max-request-memory", "20KB").returncode == 0
    assert output.read_text().count("generated_text") == 9


def test_large_requests_take_turns_and_a_small_one_waits_for_none(tiny_folder):
    handler, sizes = EndpointHandler(tiny_folder, max_request_memory="4MB"), []
    large = {"prompt": "a", "max_tokens": 30, "logprobs": 100, **ENDLESS}
    watch_steps(handler.llm, lambda chunks: sizes.append(len(chunks)))
    gate = Gate(handler)
    with serving(handler) as client, ThreadPoolExecutor(4) as threads:
        bodies = [large] * 3 + [{"prompt": "a", "max_tokens": 2, **ENDLESS}]
        replies = [threads.submit(client.post, "/v1/completions", json=body) for body in bodies]
        loop = handler._service.engines.loops[0]
        eventually(lambda: loop.load == 2 and len(handler._service._admission._queued) == 2)
        gate.open()
        assert [reply.result().status_code for reply in replies] == [200] * 4
    assert max(sizes) == 2


def test_one_that_leaves_the_queue_makes_room_for_the_next():
    admission, started = Admission(100), []
    a, b, c = (lambda name=name: started.append(name) for name in "abc")
    for start, memory in ((a, 60), (b, 60), (c, 30)):
        admission.enter(start, memory)
    assert started == ["a"]
    admission.leave(b)
    assert started == ["a", "b", "c"]
    for start in (a, b, c, a):
        admission.leave(start)
    assert admission._free == 100


@pytest.fixture(scope="module")
def roomy(tiny_folder):
    with serving(EndpointHandler(LLM(tiny_folder))) as client:
        client.post("/v1/completions", json={"prompt": "a", "logprobs": 100})  # fills its tables
        yield client


@settings(max_examples=12)
@given(
    st.integers(1, 3),
    st.sampled_from([1, 4]),
    st.sampled_from([20, 150]),
    st.sampled_from([10, 60]),
    st.sampled_from([None, 0, 20]),
    st.sampled_from(["echo", "chat", "tgi"]),
)
def test_the_estimate_bounds_the_memory_that_is_used(roomy, prompts, n, length, new, top, kind):
    ids = [[5 + index] * length for index in range(prompts)]
    chat = [{"role": "user", "content": "a " * length}]
    path, body = {
        "echo": ("/v1/completions", {"prompt": ids, "echo": True, "logprobs": top}),
        "chat": (
            "/v1/chat/completions",
            {"messages": chat, "logprobs": top is not None, "top_logprobs": top},
        ),
        "tgi": ("/", {"inputs": ids, "decoder_input_details": True, "top_n_tokens": top}),
    }[kind]
    body |= {"n": n, "max_tokens": new, "temperature": 1, "seed": 1, **ENDLESS}
    generations, prepare = [], Service.prepare
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            Service, "prepare", lambda *a: generations.append(prepare(*a)) or generations[0]
        )
        tracemalloc.start()
        try:
            with roomy.stream("POST", path, json=body) as reply:
                assert reply.status_code == 200
                peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    estimate = generations[0].memory
    assert estimate / 10 < peak < estimate + 600_000  # what any call over HTTP takes
