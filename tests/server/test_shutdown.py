"""SIGTERM has a deadline."""

import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from testbed.processes import http_server
from tests.support import eventually
from tests.support.server import events, gauges

SLOW = """
import time
from causeway import EndpointHandler as Standard
from tests.support import watch_steps

class EndpointHandler(Standard):
    def __init__(self, path):
        super().__init__(path)
        watch_steps(self.llm, lambda _: time.sleep(0.2))
"""


@pytest.mark.slow
def test_requests_that_outlast_it_get_an_error(tiny_folder, tmp_path):
    (handler := tmp_path / "handler.py").write_text(SLOW)
    serve = (sys.executable, "-m", "causeway", "serve", tiny_folder, "--handler", handler)
    body = {"prompt": "a", "max_tokens": 2000, "eos_token_id": []}
    with (
        http_server(*serve, "--shutdown-seconds", 1) as (process, url),
        httpx.Client(base_url=url, timeout=60) as client,
        ThreadPoolExecutor(2) as threads,
    ):
        whole, streamed = (
            threads.submit(client.post, "/v1/completions", json=body | {"stream": stream})
            for stream in (False, True)
        )
        eventually(lambda: gauges(client)["inf_batch_current_size"] == 2)
        process.send_signal(signal.SIGTERM)
        assert whole.result().status_code == 503
        assert "shut down" in whole.result().json()["error"]["message"]
        assert "shut down" in events(streamed.result())[-1]["error"]["message"]
        assert process.wait(60) == 0
