"""Servers of scripted, random and real models, as fixtures."""

import pytest

from causeway import EndpointHandler
from testbed import tiny
from tests.support.server import serving


@pytest.fixture(scope="module")
def random_server(tiny_folder):
    with serving(EndpointHandler(tiny_folder, max_context=128)) as client:
        yield client


@pytest.fixture(scope="module")
def real(smollm2):
    with serving(EndpointHandler(smollm2)) as client:
        yield client


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    """Always thinks "Hm.", says "On it.", and calls weather with {"city": "Rome"}."""
    call = ['<tool_call>{"name": "weather", "arguments": {"ci', 'ty": "Rome"}}</tool_call>']
    script = ["<think>", "Hm.", "</think>", "On ", "it.", *call, "</s>"]
    folder = tiny.scripted_model(
        tmp_path_factory.mktemp("caller"), script, max_position_embeddings=2048
    )
    with serving(EndpointHandler(folder), api_key="none") as client:
        client.headers["x-api-key"] = "none"
        yield client


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Always says "Why?\\nIt is 🦙 END", with the llama in two tokens, and then stops."""
    script = ["Why", "?\n", "It is \U0001f999".encode()[:-2], b"\xa6\x99 E", "ND", "</s>"]
    folder = tiny.scripted_model(tmp_path_factory.mktemp("models") / "llama", script)
    with serving(EndpointHandler(folder, max_context=128)) as client:
        yield client
