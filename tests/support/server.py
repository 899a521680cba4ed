"""A real server on a real socket, in this process so that a test can reach its engine."""

import json
import threading
from contextlib import contextmanager

import httpx
import uvicorn

from causeway.server.app import create_app
from causeway.server.listening import bind
from causeway.server.settings import Settings
from tests.support import watch_steps


@contextmanager
def serving(handler, **settings):
    """Yields an HTTP client of it, which also knows its `url` and `handler`."""
    checked = Settings(port=0, **settings)
    server = uvicorn.Server(uvicorn.Config(create_app(handler, checked), log_level="warning"))
    with bind(checked) as listener:
        listener.listen()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        with httpx.Client(base_url=url, timeout=60) as client:
            client.url, client.handler = url, handler
            try:
                yield client
            finally:
                server.should_exit = True
        thread.join(30)


def events(response):
    lines = [line.removeprefix("data: ") for line in response.text.splitlines() if line]
    return [line if line == "[DONE]" else json.loads(line) for line in lines]


def gauges(client):
    lines = (line for line in client.get("/metrics").text.splitlines() if line[0] != "#")
    return {name: float(value) for name, value in (line.rsplit(" ", 1) for line in lines)}


class Gate:
    """Makes each of the engine's steps wait for a pass, until it is opened."""

    def __init__(self, handler):
        self.passes, self.reached, self.steps = threading.Semaphore(0), threading.Event(), 0
        watch_steps(handler.llm, self._wait)

    def _wait(self, chunks):
        self.reached.set()
        self.passes.acquire(timeout=60)
        self.steps += 1

    def open(self):
        self.passes.release(10**6)
