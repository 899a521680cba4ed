import pytest

from causeway import EndpointHandler
from tests.support import tiny
from tests.support.server import serving


@pytest.fixture(scope="module")
def random_server(tiny_folder):
    with serving(EndpointHandler(tiny_folder, max_context=128)) as client:
        yield client


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Always says "Why?\\nIt is 🦙 END", with the llama in two tokens, and then stops."""
    script = ["Why", "?\n", "It is \U0001f999".encode()[:-2], b"\xa6\x99 E", "ND", "</s>"]
    folder = tiny.scripted_model(tmp_path_factory.mktemp("models") / "llama", script)
    with serving(EndpointHandler(folder, max_context=128)) as client:
        yield client
