"""Keeping web pages away from a server that has no API key.

A page may send a POST to any address without asking first, and by DNS rebinding it may also read
the reply. The first shows in the Origin header, and the second in the Host header.
"""

import ipaddress

from starlette.datastructures import Headers
from starlette.types import Scope

from causeway.base.errors import brief
from causeway.protocols.refusals import Refusal
from causeway.server.settings import Settings


def _is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return address.is_loopback


def _host_name(header: str) -> str:
    return header.partition("]")[0][1:] if header.startswith("[") else header.partition(":")[0]


def check_origin(scope: Scope, settings: Settings) -> None:
    headers = Headers(scope=scope)
    host = headers.get("host", "").lower()
    name = _host_name(host)
    is_local = _is_loopback(settings.host) and _is_loopback((scope.get("server") or [""])[0])
    is_known = _is_loopback(name) or name in ("", "0.0.0.0", *map(str.lower, settings.allowed_host))
    if is_local and not is_known:
        raise Refusal(
            403,
            f"this server does not answer to {brief(name)}: give it --allowed-host or --api-key",
        )
    origin = headers.get("origin")
    if origin is None or {origin, "*"}.intersection(settings.cors_origin):
        return
    # A proxy may rewrite Host, but only the browser sets Sec-Fetch-Site.
    if (
        headers.get("sec-fetch-site") != "same-origin"
        and origin.lower().partition("://")[2] != host
    ):
        raise Refusal(
            403, f"pages of {brief(origin)} may not call this server: give it --cors-origin"
        )
