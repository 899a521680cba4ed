"""A container's health check: `python -m causeway.server.probe` fails unless the server is well."""

import http.client
import sys

from causeway.base.options import read_settings
from causeway.server.settings import Settings, chosen_port


def trouble() -> str | None:
    settings = read_settings(Settings, {})
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    connection = http.client.HTTPConnection(host, chosen_port(settings), timeout=5)
    try:
        connection.request("GET", "/health")
        reply = connection.getresponse()
        return None if reply.status == 200 else reply.read().decode(errors="replace")
    except (OSError, http.client.HTTPException) as error:
        return f"no answer from {host} port {connection.port}: {error}"


if __name__ == "__main__":
    sys.exit(trouble())
