"""Work that waits is counted, bounded, dropped with its client, and holds up no small request."""

import dataclasses
import os
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.client import request_bytes
from causeway import LLM, EndpointHandler, RequestError
from causeway.engine.scheduler import _taking_turns
from causeway.text.guides import Compiler
from tests.support import eventually
from tests.support.server import gauges, serving

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
ROUTE = "/v1/chat/completions"


def sent(server, body, path=ROUTE):
    """A client that reads nothing."""
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    connection.connect(("127.0.0.1", server.base_url.port))
    connection.sendall(request_bytes(path, body))
    return connection


def choice(*texts):
    return {"grammar": {"type": "choice", "value": list(texts)}}


class Compiles:
    """Notes each compilation, and holds those of grammars with a word in them."""

    def __init__(self, monkeypatch, word):
        self.seen, self.go, build = [], threading.Event(), Compiler._build

        def held(compiler, grammar):
            self.seen.append(grammar.lark)
            assert word not in grammar.lark or self.go.wait(60)
            return build(compiler, grammar)

        monkeypatch.setattr(Compiler, "_build", held)


def test_large_grammars_delay_no_small_one_and_go_with_their_clients(tiny_llm, monkeypatch):
    compiles = Compiles(monkeypatch, "large")
    with serving(EndpointHandler(tiny_llm)) as server:
        clients = [sent(server, CHAT | choice(f"large {n}", "x" * 40_000)) for n in range(50)]
        eventually(lambda: gauges(server)["inf_queue_size"] == 50)
        assert server.post(ROUTE, json=CHAT | choice("a", "b")).status_code == 200
        for client in clients:
            client.close()
        eventually(lambda: gauges(server)["inf_queue_size"] <= 4)
        compiles.go.set()
        eventually(lambda: gauges(server)["inf_queue_size"] == 0)
    assert len(compiles.seen) <= 5


def test_copies_of_a_grammar_are_compiled_once_even_if_it_is_wrong(tiny_folder, monkeypatch):
    llm, compiles = LLM(tiny_folder), Compiles(monkeypatch, "a")
    with ThreadPoolExecutor(8) as threads:
        replies = [threads.submit(llm.generate, "Hi", **choice("a")) for _ in range(8)]
        time.sleep(0.1)
        compiles.go.set()
    assert {reply.result().text for reply in replies} == {"a"}
    for _ in range(2):
        with pytest.raises(RequestError, match="invalid"):
            llm.generate("Hi", grammar={"type": "regex", "value": "("})
    assert len(compiles.seen) == 2


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_during_a_compile_leaves_the_child_able_to_compile(tiny_folder, monkeypatch):
    llm, compiles = LLM(tiny_folder), Compiles(monkeypatch, "held")
    threading.Thread(target=lambda: llm.generate("Hi", **choice("held"))).start()
    eventually(lambda: compiles.seen)
    threading.Timer(0.1, compiles.go.set).start()
    if (child := os.fork()) == 0:
        threading.Timer(20, os._exit, [2]).start()
        os._exit(llm.generate("Hi", **choice("b")).text != "b")
    assert os.waitpid(child, 0)[1] == 0


def test_large_bodies_beyond_their_memory_get_429_until_it_is_free(tiny_llm, monkeypatch):
    monkeypatch.setattr("causeway.server.workers.free_memory", lambda: 4 * 10**6)
    compiles, large = Compiles(monkeypatch, "held"), CHAT | {"user": "x" * 150_000}
    with serving(EndpointHandler(tiny_llm)) as server, sent(server, large | choice("held")):
        eventually(lambda: compiles.seen)
        assert server.post(ROUTE, json=large).status_code == 429
        assert server.post(ROUTE, json=CHAT).status_code == 200
        compiles.go.set()
        eventually(lambda: server.post(ROUTE, json=large).status_code == 200)


def test_unread_streams_delay_no_plain_chat_and_are_dropped(tiny_folder, caplog):
    handler = EndpointHandler(tiny_folder, max_request_memory="100MB")
    detailed = {"messages": CHAT["messages"], "stream": True, "ignore_eos": True, "n": 16}
    detailed |= {"logprobs": True, "top_logprobs": 20, "max_tokens": 200}
    plain = {"messages": CHAT["messages"], "n": 8, "max_time": 0.05}
    admission = handler._service._admission
    with (
        serving(handler, unread_seconds=1) as server,
        sent(server, detailed),
        sent(server, detailed),
    ):
        eventually(lambda: admission._queued)
        assert server.post(ROUTE, json=plain).status_code == 200
        assert admission._queued
        eventually(lambda: caplog.text.count("stopped reading") == 2 and not admission._held)


def test_slow_grammars_take_turns_and_nothing_else_waits():
    class Decode:
        def __init__(self, seconds):
            self.mask_seconds, self.masked_at = seconds, 0

    quick, slow = [Decode(0), Decode(0.001)], [Decode(0.1) for _ in range(3)]
    for step in range(1, 7):
        *always, turn = _taking_turns(quick + slow)
        assert (always, turn) == (quick, slow[(step - 1) % 3])
        turn.masked_at = step


def test_mean_pooled_embeddings_cost_what_their_width_takes(tiny_folder):
    handler = EndpointHandler(tiny_folder, max_request_memory="64MiB")
    pooling = handler._service.pooling
    handler._service.pooling = dataclasses.replace(pooling, modes=("mean",))
    with serving(handler) as server:
        reply = server.post("/v1/embeddings", json={"input": [[5] * 200] * 64})
    assert len(reply.json()["data"]) == 64
