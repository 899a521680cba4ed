"""SageMaker, Vertex AI, and the command under each platform's conventions."""

import importlib
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress

import httpx
import pytest
from huggingface_hub import snapshot_download

from causeway import LLM, LoadError
from causeway.server import settings
from testbed.processes import free_port
from tests.support import SMOLLM2, command, eventually, python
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


@pytest.mark.slow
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


SLOW_HANDLER = """
import os, time

class EndpointHandler:
    def __init__(self, path):
        while not os.path.exists(os.path.join(path, "go")):
            time.sleep(0.01)

    def __call__(self, data):
        return [data["inputs"], data.get("parameters")]
"""


@pytest.mark.slow
def test_your_own_handler_is_503_as_it_loads_and_then_on_every_platforms_route(tmp_path):
    (tmp_path / "handler.py").write_text(SLOW_HANDLER)
    command = [sys.executable, "-m", "causeway", "serve", tmp_path, "--handler", "handler.py"]
    variables = {"CAUSEWAY_PORT": "tcp://10.0.0.1:80", "PORT": str(port := free_port())}

    def status():
        with suppress(httpx.ConnectError):
            return http.get("/ping").status_code

    with (
        subprocess.Popen(command, cwd=tmp_path, env=os.environ | variables) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60) as http,
    ):
        try:
            eventually(lambda: status() == 503)
            assert "still loading" in http.post("/", content=b" " * 10**6).json()["error"]
            (tmp_path / "go").touch()
            eventually(lambda: status() == 200)
            assert http.post("/invocations", json={"inputs": "a"}).json() == ["a", None]
            reply = http.post(
                "/vertex", json={"instances": [{"inputs": "a"}], "parameters": {"n": 1}}
            )
            assert reply.json() == {"predictions": [["a", {"n": 1}]]}
        finally:
            process.kill()


@pytest.mark.parametrize("variable", ["HF_MODEL_REVISION", "REVISION"])
def test_sagemaker_with_no_mount(monkeypatch, variable):
    for name, value in {"SAGEMAKER_REGION": "r", "HF_MODEL_ID": "a/b", variable: "v2"}.items():
        monkeypatch.setenv(name, value)
    assert settings.platform_model() == ("a/b", "v2")
    assert settings.chosen_port(settings.Settings()) == 8080


def test_it_imports_without_what_windows_lacks():
    code = """
import asyncio, os, random, signal, sys, psutil, concurrent.futures.thread
del os.register_at_fork, os.sysconf, os.sched_getaffinity, signal.alarm
sys.modules.update(fcntl=None, resource=None)
import causeway.cli.main, causeway.server.app
print(causeway.base.machine.free_memory(causeway.base.machine.Path("nowhere")) > 0)
"""
    result = python("-c", code)
    assert result.stdout == "True\n", result.stderr


def test_kernels_that_cannot_be_imported_fall_back_to_torch(tiny_folder, monkeypatch):
    def refuse(name, package=None, usual=importlib.import_module):
        if name.startswith("causeway.runners.cpu._"):
            raise ImportError("version `GLIBCXX_3.4.32' not found")
        return usual(name, package)

    monkeypatch.setattr(importlib, "import_module", refuse)
    assert LLM(tiny_folder)._service.runner.description.startswith("torch")
    with pytest.raises(LoadError, match="GLIBCXX"):
        LLM(tiny_folder, runner="native")


def test_a_download_that_left_files_out_works_offline(tmp_path):
    wanted = ["config.json", "tokenizer.json", "tokenizer_config.json"]
    snapshot_download(SMOLLM2, allow_patterns=wanted, cache_dir=tmp_path)
    shown = command("inspect", SMOLLM2, "--prompt", HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path))
    assert "<|im_start|>user" in shown.stdout, shown.stderr
