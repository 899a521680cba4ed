"""Starting a program or a server on loopback, and stopping it afterwards."""

import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx

LOG = Path("build/processes.log")


@contextmanager
def spawn(*command: object, **streams: object) -> Iterator[subprocess.Popen]:
    LOG.parent.mkdir(parents=True, exist_ok=True)
    with LOG.open("a") as log:
        streams = {"stdout": log, "stderr": log, **streams}
        with subprocess.Popen(list(map(str, command)), text=True, **streams) as process:
            try:
                yield process
            finally:
                process.kill()


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def http_server(*command: object) -> Iterator[tuple[subprocess.Popen, str]]:
    """Start a server that takes --port on loopback, and wait until it is healthy."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    with (
        spawn(*command, "--host", "127.0.0.1", "--port", port) as process,
        httpx.Client() as client,
    ):
        while process.poll() is None:
            try:
                if client.get(f"{url}/health").is_success:
                    break
            except httpx.TransportError:
                pass
            time.sleep(0.02)
        else:
            raise RuntimeError(f"{command[0]} ended early: see {LOG}")
        yield process, url
