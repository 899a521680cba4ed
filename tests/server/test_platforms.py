"""SageMaker, Vertex AI, and the command under each platform's conventions."""

import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager

import httpx
import pytest

from causeway import LoadError
from causeway.server import settings
from tests.support import command
from tests.support.server import events

HI = [{"role": "user", "content": "Hi"}]
SAID = "Why?\nIt is 🦙 END"


def test_sagemaker_tells_bodies_apart(server):
    def invoke(**body):
        return server.post("/invocations", json=body)

    assert server.get("/ping").status_code == 200
    assert invoke(inputs="Go").json() == [{"generated_text": SAID}]
    assert invoke(messages=HI).json()["choices"][0]["message"]["content"] == SAID
    assert invoke(prompt="Go").json()["choices"][0]["text"] == SAID
    assert events(invoke(inputs="Go", stream=True))[-1]["generated_text"] == SAID
    assert invoke(inputs=3).json()["error_type"] == "validation"
    assert invoke(prompt=3).json()["error"]["param"] == "prompt"


def test_vertex_answers_each_instance(server):
    instances = [{"inputs": "Go", "parameters": {"max_new_tokens": 1}}, {"messages": HI}]
    reply = server.post("/vertex", json={"instances": instances, "parameters": {"max_tokens": 2}})
    assert reply.json() == {"predictions": ["Why", "Why?\n"]}
    assert server.post("/vertex", json={"instances": [*instances, {}]}).status_code == 422


@contextmanager
def started(*arguments, **variables):
    with subprocess.Popen(
        [sys.executable, "-m", "causeway", "serve", *map(str, arguments)],
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | variables,
    ) as process:
        try:
            line = next(line for line in process.stderr if "listening" in line)
            yield process, re.search(r"http://127\.0\.0\.1:\d+", line)[0]
        finally:
            process.kill()


def test_the_command_takes_vertexs_variables(scripted):
    routes = {
        "AIP_HEALTH_ROUTE": "/v1/e/1",
        "AIP_PREDICT_ROUTE": "/v1/e/1:predict",
        "AIP_HTTP_PORT": "0",
    }
    with started(HF_MODEL_DIR=str(scripted("Fine", "</s>")), **routes) as (_, url):
        assert httpx.get(f"{url}/v1/e/1").text == "Ok"
        reply = httpx.post(f"{url}/v1/e/1:predict", json={"instances": [{"inputs": "Go"}]})
        assert reply.json() == {"predictions": ["Fine"]}


def test_sigterm_finishes_what_is_running(scripted):
    body = {"inputs": "A secret", "stream": True, "max_new_tokens": 20_000}
    folder = scripted("a1", "b2", max_position_embeddings=30_000)
    with started(folder, "--port", 0, "--handler", "plain", "--no-speculate") as (process, url):
        with httpx.stream("POST", url, json=body) as reply:
            lines = reply.iter_lines()
            next(lines)
            process.send_signal(signal.SIGTERM)
            assert '"generated_tokens":20000' in [line for line in lines if line][-1]
        assert process.wait(60) == 0
        with pytest.raises(httpx.ConnectError):
            httpx.get(url)
        log = process.stderr.read()
    assert re.fullmatch(
        rf"{reply.headers['x-request-id']} POST / 200 \d+ ms, \d+ \+ 20000 tokens\n", log
    )


def test_a_mounted_model_sets_the_port(tmp_path, monkeypatch):
    def port():
        return settings.chosen_port(settings.Settings())

    monkeypatch.setattr(settings, "MOUNTS", {str(tmp_path): 8080})
    with pytest.raises(LoadError, match="no model is named"):
        settings.platform_model()
    monkeypatch.setenv("HF_MODEL_ID", "some/model")
    monkeypatch.setenv("HF_REVISION", "v2")
    assert (settings.platform_model(), port()) == (("some/model", "v2"), 8000)
    (tmp_path / "config.json").touch()
    assert (settings.platform_model(), port()) == ((str(tmp_path), None), 8080)


def test_a_port_in_use_is_one_line(tiny_folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = command("serve", tiny_folder, "--port", taken.getsockname()[1])
    assert re.fullmatch(r"error: cannot listen .* another --host or --port\n", result.stderr)
