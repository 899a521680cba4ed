"""Answering 503 while the model loads, as Vertex AI restarts a container whose port stays shut."""

import contextlib
import json
import select
import socket
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler

_GRACE = 2.0  # seconds that early clients wait instead, in which a small model loads
_POLL = 0.02
_BODY = json.dumps({"error": "the model is still loading: try again soon"}).encode()
_PAGE = b"""<!doctype html>
<html lang="en"><title>Causeway</title><meta http-equiv="refresh" content="2">
<meta name="color-scheme" content="light dark">
<p style="font: 1.1rem system-ui; margin: 20vh 0; text-align: center">
The model is still loading. This page opens by itself when it is ready.</p></html>"""


class _NotReady(BaseHTTPRequestHandler):
    timeout = 5

    def do_GET(self) -> None:
        is_browser = "text/html" in self.headers.get("Accept", "")
        body = _PAGE if is_browser else _BODY
        self.send_response(503)
        self.send_header("Content-Type", "text/html" if is_browser else "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Retry-After", "5")
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))
        # To close with the body unread would reset the connection, and lose the reply.
        self.connection.shutdown(socket.SHUT_WR)
        while self.rfile.read1(2**16):
            pass

    do_HEAD = do_POST = do_GET

    def log_message(self, *_: object) -> None:
        pass


def _refuse(connection: socket.socket, address: object) -> None:
    with connection, contextlib.suppress(OSError):
        _NotReady(connection, address, None)  # type: ignore[arg-type]


@contextlib.contextmanager
def not_ready(listener: socket.socket) -> Iterator[None]:
    """The model loads on the main thread, where a user's handler may expect to be."""
    loaded = threading.Event()

    def accept() -> None:
        loaded.wait(_GRACE)
        while not loaded.is_set():
            if select.select([listener], [], [], _POLL)[0]:
                with contextlib.suppress(OSError):
                    threading.Thread(target=_refuse, args=listener.accept(), daemon=True).start()

    thread = threading.Thread(target=accept, daemon=True)
    thread.start()
    try:
        yield
    finally:
        loaded.set()
        thread.join()
