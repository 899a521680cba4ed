"""Binding the port, and serving until a signal comes."""

import logging
import signal
import socket

import uvicorn
from fastapi import FastAPI

from causeway.base.errors import CausewayError
from causeway.server.settings import Settings, chosen_port
from causeway.server.wire import shutting_down

logger = logging.getLogger("causeway")

_BACKLOG = 2048
_KEEP_ALIVE = 75  # seconds: longer than load balancers', so that they are the ones to hang up


def bind(settings: Settings) -> socket.socket:
    """Done before the model loads, so that a port in use is found at once."""
    host = settings.host
    port = chosen_port(settings)
    listener = socket.socket(
        socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP
    )
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
        listener.listen(_BACKLOG)
    except OSError as error:
        listener.close()
        raise CausewayError(
            f"cannot listen on {host} port {port} ({error.strerror}): "
            "choose another --host or --port"
        ) from None
    return listener


class _Server(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        shutting_down.set()
        await super().shutdown(sockets)


def serve(app: FastAPI, listener: socket.socket, shutdown_seconds: int) -> None:
    """Until SIGTERM or Ctrl-C, which stop admitting and give what is running time to finish."""
    config = uvicorn.Config(
        app,
        log_level="warning",
        access_log=False,
        timeout_keep_alive=_KEEP_ALIVE,
        timeout_graceful_shutdown=shutdown_seconds,
    )
    server = _Server(config)
    # uvicorn raises the signal again once it has finished. By then it is no failure.
    signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
    host, port, *_ = listener.getsockname()
    logger.info("listening on http://%s:%d", f"[{host}]" if ":" in host else host, port)
    server.run([listener])
