"""Keys, limits, health, metrics and clients that misbehave."""

import json
import logging
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from causeway import EndpointHandler
from tests.support import eventually
from tests.support.server import Gate, gauges, serving

GO = {"inputs": "Go", "max_tokens": 3}


@pytest.fixture
def handler(scripted):
    return EndpointHandler(scripted("a1", "b2", max_position_embeddings=30_000), speculate=False)


def connect(server, body, path="/"):
    """Send a request, and read nothing."""
    client, data = socket.socket(), json.dumps(body)
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    client.connect(("127.0.0.1", server.base_url.port))
    client.sendall(
        f"POST {path} HTTP/1.1\r\nHost: [::1]\r\nContent-Length: {len(data)}\r\n\r\n{data}".encode()
    )
    return client


def test_the_key_guards_every_route_but_health_and_pages(handler):
    with serving(handler, api_key="sésame") as server:
        key = {"Authorization": "Bearer sésame".encode()}
        paths = server.get("/openapi.json", headers=key).json()["paths"]
        routes = [(method.upper(), path) for path, methods in paths.items() for method in methods]
        for wrong in ({}, {"Authorization": "Bearer sesame"}):
            passed = {
                (method, path)
                for method, path in [
                    *routes,
                    ("POST", "/ui/markdown"),
                    ("GET", "/docs"),
                    ("GET", "/openapi.json"),
                ]
                if server.request(method, path, json=GO, headers=wrong).status_code != 401
            }
            assert passed == {
                ("GET", p) for p in ("/", "/health", "/ping", "/docs", "/openapi.json")
            }
        assert server.post("/", json=GO, headers=key).status_code == 200
        assert server.get("/v1/models").json()["error"]["code"] == "invalid_api_key"


def test_only_named_origins_may_call(handler):
    def allowed(server, origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        return server.options("/", headers=headers).headers.get("access-control-allow-origin")

    with serving(handler) as server:
        assert allowed(server, "https://a.example") is None
    with serving(handler, cors_origin="https://a.example", api_key="k") as server:
        assert allowed(server, "https://a.example") == "https://a.example"
        assert allowed(server, "https://b.example") is None


@pytest.mark.parametrize(
    ("body", "status", "flag"),
    [
        ({"inputs": "#" * 5000}, 413, "--max-body-bytes"),
        ({"inputs": "a", "x": [[[[1]]]]}, 400, "--max-json-depth"),
        ({"inputs": ["a"] * 4}, 400, "--max-prompts"),
        ({"inputs": "a", "n": 10**12}, 400, "--max-n"),
        ({"inputs": "a", "stop": list("abcd")}, 400, "--max-stop-strings"),
        ({"inputs": ["a"] * 3, "n": 3}, 400, "--max-queue"),
    ],
)
def test_each_limit_names_its_flag(handler, body, status, flag):
    limits = {
        "max_prompts": 3,
        "max_n": 3,
        "max_stop_strings": 3,
        "max_queue": 8,
        "max_json_depth": 4,
    }
    with serving(handler, max_body_bytes=4500, **limits) as server:
        reply = server.post("/", json=body)
        assert (reply.status_code, reply.json()["error"].split()[-1]) == (status, flag)
        within = {"inputs": ["a"] * 2, "n": 3, "stop": list("xyz"), "x": [[[1]]], "max_tokens": 1}
        assert server.post("/", json=within).status_code == 200


def test_a_body_is_counted_as_it_arrives(handler):
    with serving(handler, max_body_bytes=5000) as server:
        assert "--max-json-depth" in server.post("/", content="[" * 4000).text
        with socket.create_connection(("127.0.0.1", server.base_url.port), 60) as client:
            head = b"POST / HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n"
            client.sendall(head + b"2000\r\n" + b" " * 0x2000 + b"\r\n")  # and it never ends
            assert client.recv(12) == b"HTTP/1.1 413"


def test_a_full_queue_is_429(handler):
    gate = Gate(handler)
    with serving(handler, max_queue=2) as server, ThreadPoolExecutor() as threads:
        served = [threads.submit(server.post, "/", json=GO)]
        gate.reached.wait()
        served.append(threads.submit(server.post, "/", json=GO | {"n": 2}))
        eventually(lambda: gauges(server)["inf_queue_size"] == 2)
        assert gauges(server)["inf_batch_current_size"] == 1
        refused = server.post("/generate", json=GO)
        gate.open()
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert refused.json()["error_type"] == "overloaded"
        assert [reply.result().status_code for reply in served] == [200, 200]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_blocks_within_a_step(handler, stream):
    gate = Gate(handler)
    with serving(handler) as server:
        with connect(server, {"inputs": "Go", "stream": stream}):
            gate.reached.wait()
            assert gauges(server)["causeway_kv_blocks_used"] == 1
        eventually(lambda: handler._service.engines.loops[0]._cancelled)
        gate.open()
        eventually(lambda: gauges(server).get('causeway_replies_total{finish_reason="cancelled"}'))
        assert (gate.steps, gauges(server)["causeway_kv_blocks_used"]) == (1, 0)


def test_a_client_that_does_not_read_holds_up_no_one(handler):
    body = {"inputs": "Go", "stream": True, "max_tokens": 2000, "top_n_tokens": 100}  # 12 MB
    with serving(handler) as server, connect(server, body):
        eventually(lambda: gauges(server)["causeway_generated_tokens_total"] == 2000)
        assert server.post("/", json=GO).status_code == 200


def test_tokenising_does_not_block_other_requests(handler):
    vocabulary, entered, release = handler._service.vocabulary, threading.Event(), threading.Event()
    encode = vocabulary.encode

    def slow(text, framed=True):
        if text == "huge":
            entered.set()
            release.wait(60)
        return encode(text, framed)

    vocabulary.encode = slow
    with serving(handler) as server, ThreadPoolExecutor() as threads:
        huge = threads.submit(server.post, "/", json=GO | {"inputs": "huge"})
        entered.wait()
        assert server.post("/", json=GO).status_code == 200
        assert not huge.done()
        release.set()


def test_health_fails_while_the_engine_is_stuck_and_once_it_has_stopped(handler):
    gate = Gate(handler)
    with serving(handler, stall_seconds=0.05) as server, ThreadPoolExecutor() as threads:
        assert server.get("/health").text == "Ok"
        reply = threads.submit(server.post, "/", json=GO)
        eventually(lambda: server.get("/health").status_code == 503)
        gate.open()
        reply.result()
        eventually(lambda: server.get("/").text == "Ok")
        handler.llm.close()
        assert "stopped" in server.get("/health").json()["error"]


def test_metrics_count_tokens_and_errors(handler):
    with serving(handler) as server:
        for body in ({"inputs": "#" * 40, "max_tokens": 3},) * 2 + ({},):
            server.post("/", json=body)
        eventually(lambda: 'causeway_errors_total{status="400"}' in gauges(server))
        assert (
            gauges(server).items()
            >= {
                "causeway_prompt_tokens_total": 80,
                "causeway_cached_tokens_total": 32,
                "causeway_generated_tokens_total": 6,
                "causeway_first_token_seconds_count": 2,
                "causeway_token_seconds_count": 2,
                'causeway_requests_total{route="/",status="200"}': 2,
            }.items()
        )


def test_a_fault_shows_no_traceback_and_a_path_forges_no_log_line(handler, caplog):
    handler._dialect.parse = lambda data: open("/no/such/secret")  # noqa: SIM115
    with caplog.at_level(logging.INFO, "causeway"), serving(handler) as server:
        reply = server.post("/", json=GO)
        assert server.get("/a%0Ab").status_code == 404
    assert reply.status_code == 500
    assert reply.json() == {
        "error": f"the server failed: its log has request {reply.headers['x-request-id']}"
    }
    assert " GET /a%0Ab 404 " in caplog.text
